"""Exported ONNX graphs, run on ONNX Runtime."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from footage import CATEGORIES, PERSON, build_toy_network, generate_moving_frames, render_scene

from carq_cli.checkpoints.store import build_network, save_checkpoint
from carq_cli.deploy.onnx import export_model, write_onnx
from carq_cli.errors import CarqError
from carq_cli.model import trunk
from carq_cli.model.config import LinearProbeConfig, ModelConfig
from carq_cli.model.detr import network as detr
from carq_cli.model.detr.crop_classifier import CROP_DESCRIPTOR_DIM
from carq_cli.model.dinov2 import Dinov2
from carq_cli.model.resnet import ResNet

SIZES = {"queries": 6, "dim": 16, "heads": 2, "ffn": 16, "blocks": 3, "grid": (3, 5)}
PLAIN_ENCODER = {
    "backbone": "plain",
    "depths": [1] * 4,
    "width": 8,
    "layers": 1,
    "ffn": 8,
    "groups": 1,
}
CONFIGS = {
    "mask2former": SIZES | {"encoder": PLAIN_ENCODER, "context": 3},
    "detr": SIZES
    | {
        "family": "detr",
        "dim": 256,
        "blocks": 2,
        "lessons": (LinearProbeConfig(5, 1, True, True),),
    },
}


def to_onnx_input(pixels):
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def run_onnx_stream(path, images):
    """Yield the outputs of the graph at `path` for each of `images`, as docs/formats.md shows."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    state = {
        x.name: np.zeros(x.shape, bool if "bool" in x.type else np.float32)
        for x in session.get_inputs()[1:]
    }
    for image in images:
        outputs = dict(zip(names, session.run(None, {"image": image, **state}), strict=True))
        state = {name: outputs[f"next_{name}"] for name in state}
        yield outputs


def add_crop_classifier_weights(network):
    """Give `network` a one-block DINOv2, and a crop classifier that raises every likely object."""
    network.dinov2 = Dinov2(CROP_DESCRIPTOR_DIM, 6, 1, 140)
    probe = network.lessons[0]
    for tensor in *network.dinov2.parameters(), probe.weight, probe.crop_classifier.weight:
        tensor.normal_(std=0.1)
    probe.crop_classifier.bias.fill_(2)
    probe.crop_classifier.min_logits.fill_(-10)


@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_onnx_runtime_matches_torch_over_20_frames(family, tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(detr, "ENCODER_LAYER_COUNT", 1)
    monkeypatch.setattr(trunk, "ResNet", lambda: ResNet((1, 1, 1, 1)))
    network = build_network(ModelConfig(categories=CATEGORIES, **CONFIGS[family])).eval()
    network.decoder.table.normal_()
    for detector in getattr(network, "dense_detectors", ()):
        detector.predict.weight[0] *= 1000  # so that rounding cannot reorder its proposals
    if family == "detr":
        add_crop_classifier_weights(network)
    images = [to_onnx_input(pixels[:64, 32:128]) for pixels in generate_moving_frames(20)]
    write_onnx(network, tmp_path / "step.onnx", 64, 96)

    state, carried = None, []
    for image, outputs in zip(images, run_onnx_stream(tmp_path / "step.onnx", images), strict=True):
        frame = network.encode_images(torch.from_numpy(image))
        queries, state = network.decode_frame(frame, state or network.create_initial_state(frame))
        masks = network.predict_masks(frame, queries[0], network.predict_boxes(frame, queries)[0])
        expected = {
            "scores": network.predict_probabilities(frame, queries)[0],
            "boxes": network.predict_boxes(frame, queries)[0],
            "masks": masks.logits,
            "windows": masks.windows,
            "next_queries": state.queries,
            "next_carried": state.carried,
        }
        if family == "detr":
            expected["stuff"] = network.stuff_head([x[:, 0] for x in frame.pixels])[0]
        for name, value in expected.items():
            np.testing.assert_allclose(outputs[name], value, atol=1e-3, err_msg=name)
        carried.append(state.carried.any())
    assert any(carried)


def test_an_exported_model_detects_objects_and_stores_class_names(tmp_path):
    save_checkpoint(build_toy_network(context=1), model := tmp_path / "toy.safetensors")
    path = export_model(str(model), tmp_path / "out", 96, 160, overwrite=False)
    (outputs,) = run_onnx_stream(path, [to_onnx_input(render_scene([(PERSON, 40, 24, 40, 48)]))])
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"])[outputs["scores"][0].argmax()]["name"] == "person"
    assert outputs["boxes"][0] == pytest.approx([0.25, 0.25, 0.5, 0.75], abs=0.03)
    assert b"network.py" not in path.read_bytes()
    path.write_text("mine")
    with pytest.raises(CarqError, match="--overwrite"):
        export_model(str(model), path, 96, 160, overwrite=False)


def test_the_exported_step_preserves_track_ids(tmp_path):
    """The toy network gives every person the same query, so its index cannot tell them apart."""
    write_onnx(build_toy_network(context=1), tmp_path / "step.onnx", 96, 160)
    lefts = [4, 6, 8, 10, None, None, 16, 18, 140, 138]
    images = [
        to_onnx_input(render_scene([(PERSON, left, 30, 12, 20)] if left else [])) for left in lefts
    ]
    ids = [outputs["ids"][0] for outputs in run_onnx_stream(tmp_path / "step.onnx", images)]
    assert ids == [1, 1, 1, 1, 0, 0, 1, 1, 2, 2]
