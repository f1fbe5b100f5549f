"""Export of a network as an ONNX graph of one frame, with its state as inputs and outputs."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch

from carq_cli.checkpoints.load import load_network
from carq_cli.deploy.stream_step import StreamStep
from carq_cli.errors import CarqError
from carq_cli.model.network import Network
from carq_cli.storage.destination import DEFAULT_EXPORT_DIRECTORY, ExportDestination

FORMAT_VERSION = 2


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Silence the exporter's internal warnings, which a user cannot act on."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def write_onnx(network: Network, path: Path, height: int, width: int) -> None:
    """Write `network` to `path` as a graph for inputs of exactly `height` × `width` pixels."""
    step, image = StreamStep(network).eval(), torch.zeros(1, 3, height, width)
    with torch.no_grad(), _suppress_warnings():
        outputs = step(image, {})
        names = (name.removeprefix("next_") for name in outputs if name.startswith("next_"))
        state = {name: torch.zeros_like(outputs[f"next_{name}"]) for name in names}
        program = torch.onnx.export(
            step,
            kwargs={"image": image, "state": state},
            input_names=["image", *state],
            output_names=list(outputs),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(
        format_version=str(FORMAT_VERSION),
        classes=json.dumps([category.to_dict() for category in network.classes]),
        stuff_classes=json.dumps([category.to_dict() for category in network.stuff_classes]),
    )
    # Each node's metadata holds a stack trace, which would disclose local paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path, external_data=False)


def export_model(model: str, output: Path | None, height: int, width: int, overwrite: bool) -> Path:
    """Export `model` to ONNX for frames of `height` × `width` pixels, and return the file's path.

    `output` is an .onnx file, or a directory for model.onnx. An existing file is replaced only with
    `overwrite`.
    """
    if find_spec("onnxscript") is None:
        raise CarqError("--to onnx needs onnxscript: install carq's `onnx` extra")
    output = output or DEFAULT_EXPORT_DIRECTORY
    path = output if output.suffix.lower() == ".onnx" else output / "model.onnx"
    destination = ExportDestination(path, Path(model), overwrite)
    destination.protect_paths([Path(model)] if Path(model).is_file() else [])
    with destination.stage_files() as staged:
        network = load_network(model)
        write_onnx(network, staged / path.name, *network.compute_input_size(height, width))
    return path
