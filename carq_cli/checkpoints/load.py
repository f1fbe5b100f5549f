"""Resolution of a `--model` value to a network, its categories or its training preset."""

import copy
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from carq_cli.annotations import Category
from carq_cli.checkpoints.detectors import is_detector, read_detector_categories
from carq_cli.checkpoints.hub import PretrainedModel, is_hub_name
from carq_cli.checkpoints.runs import MODEL_FILENAME, find_run_checkpoint
from carq_cli.checkpoints.store import load_checkpoint, read_checkpoint
from carq_cli.errors import CarqError, UsageError
from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.config import ModelConfig, PropagatorConfig
from carq_cli.model.meta_device import use_meta_device
from carq_cli.model.network import Network

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The wheel holds weights/ inside the package; a checkout has it beside the package.
WEIGHTS_DIRECTORY = (
    _PACKAGE_DIRECTORY / "weights"
    if (_PACKAGE_DIRECTORY / "weights").is_dir()
    else _PACKAGE_DIRECTORY.parent / "weights"
)

ARCHITECTURES = {
    "r50": ModelConfig(),
    "swin-l": ModelConfig(
        queries=200,
        encoder={
            "backbone": "swin",
            "depths": [2, 2, 18, 2],
            "width": 192,
            "swin_heads": 6,
            "swin_window": 12,
        },
    ),
    "small": ModelConfig(
        preset="small",
        encoder={
            "backbone": "plain",
            "depths": [2, 2, 2, 1],
            "width": 32,
            "layers": 1,
            "ffn": 96,
            "groups": 1,
        },
        queries=12,
        dim=48,
        heads=4,
        ffn=128,
        blocks=6,
        grid=(8, 12),
        size=64,
    ),
    "dinov2": ModelConfig(
        family="dinov2",
        preset="dinov2",
        queries=16,
        dim=48,
        heads=2,
        ffn=96,
        blocks=2,
        grid=(8, 12),
    ),
}
"""The Mask2Former family in three sizes, and the DINOv2 family. None has released weights."""


def _resolve_model_path(model: str) -> Path:
    """Resolve `model` to a carq checkpoint, a Detectron2 pickle or a `transformers` directory."""
    if model in ARCHITECTURES:
        raise UsageError(
            f"--model {model} is an architecture with no released weights. Train it with `carq "
            "train` and give the run's directory, or give a Mask2Former checkpoint"
        )
    path = WEIGHTS_DIRECTORY / "coco.safetensors" if model == "coco" else Path(model)
    if is_detector(model):
        raise CarqError(
            f"{model}: no such model of carq's own. A detector from transformers can annotate "
            "and be scored, but not be trained or exported"
        )
    if is_hub_name(model):
        return PretrainedModel(model).fetch_directory()
    if (path / "config.json").is_file():
        return path
    if path.is_dir() or path.name == MODEL_FILENAME:
        path = find_run_checkpoint(path if path.is_dir() else path.parent)
    if not path.is_file():
        raise CarqError(f"{path}: no such model")
    return path


def _is_mask2former_checkpoint(path: Path) -> bool:
    """Return whether `path` is a directory or a `.pkl` file, rather than a carq checkpoint."""
    return path.is_dir() or path.suffix == ".pkl"


def load_network(model: str) -> Network:
    """Load the network that the `--model` value `model` names, on the CPU in evaluation mode."""
    path = _resolve_model_path(model)
    if _is_mask2former_checkpoint(path):
        from carq_cli.checkpoints.mask2former import load_mask2former

        return load_mask2former(path)
    return load_checkpoint(path)


def load_propagator(network: Network) -> Propagator:
    """Return a CPU copy of the propagator of `network`, or the default model's if it has none."""
    if network.propagator is not None:
        return copy.deepcopy(network.propagator).cpu().eval()
    config, tensors = read_checkpoint(_resolve_model_path("coco"))
    assert config.propagator is not None
    with use_meta_device():
        propagator = Propagator(config.propagator)
    state_dict = {name: tensors[f"propagator.{name}"] for name in propagator.state_dict()}
    propagator.load_state_dict(state_dict, assign=True)
    return propagator.eval()


def accelerate_propagator(propagator: Propagator) -> Propagator:
    """Return `propagator` on ONNX Runtime if that is installed and the shipped graph fits it."""
    if propagator.config != PropagatorConfig() or not find_spec("onnxruntime"):
        return propagator
    from carq_cli.model.runtime.onnx_propagator import OnnxPropagator

    return OnnxPropagator(propagator, WEIGHTS_DIRECTORY / "propagator.onnx")


def read_model_categories(model: str) -> Sequence[Category] | None:
    """Return the categories of `model`, or None if it takes its classes as text prompts."""
    return (
        read_detector_categories(model)
        if is_detector(model)
        else load_network(model).config.categories
    )


def read_model_preset(model: str) -> str:
    """Return the name of the training preset for `model`, which may be an architecture's name."""
    if model in ARCHITECTURES:
        return ARCHITECTURES[model].preset
    path = _resolve_model_path(model)
    return (
        load_network(model).config if _is_mask2former_checkpoint(path) else read_checkpoint(path)[0]
    ).preset
