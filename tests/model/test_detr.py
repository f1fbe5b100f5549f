"""The default model, compared with its pretrained base. These tests download the base's weights."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from footage import InMemorySource
from peers import load_transformers_detr

from carq_cli.checkpoints.load import load_network
from carq_cli.media.frames import open_source
from carq_cli.model.preprocessing import to_input_tensor
from carq_cli.model.runtime.engine import prepare_for_inference
from carq_cli.ops.boxes import compute_box_iou
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

CLIP = Path(__file__).parents[2] / "examples/clip.mp4"


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def network():
    return load_network("coco")


@pytest.fixture(scope="module")
def image():
    return to_input_tensor(list(open_source(CLIP).pictures())[12].pixels, (192, 352))[None]


def predict_first_frame(network, image):
    """Return the class logits and boxes of `image`, decoded as a video's first frame."""
    features = network.encode_images(image)
    queries, _ = network.decode_frame(features, network.create_initial_state(features))
    return network.classifier(queries)[0], network.predict_boxes(features, queries)[0]


def test_first_frame_predictions_match_transformers(network, image):
    expected = load_transformers_detr()(network.normalize_images(image))
    center, size = expected.pred_boxes[0].chunk(2, -1)
    rows = [category.id for category in network.classes] + [-1]
    logits, boxes = predict_first_frame(network, image)
    torch.testing.assert_close(logits, expected.logits[0, :, rows], atol=1e-3, rtol=0)
    corners = torch.cat([center - size / 2, center + size / 2], 1)
    torch.testing.assert_close(boxes, corners, atol=1e-4, rtol=0)


def test_int8_detections_match_fp32(network, image):
    logits, boxes = predict_first_frame(network, image)
    quantized = prepare_for_inference(network, torch.device("cpu"), "auto")
    int8_logits, int8_boxes = predict_first_frame(quantized, image)
    is_confident = logits.softmax(-1)[:, :-1].amax(-1) > 0.98
    assert is_confident.any() and not logits.equal(int8_logits)
    assert logits[is_confident].argmax(1).equal(int8_logits[is_confident].argmax(1))
    assert compute_box_iou(boxes[is_confident], int8_boxes[is_confident]).min() > 0.9


def test_a_blank_frame_has_no_things_or_stuff():
    frames = [np.full((96, 160, 3), gray_level, np.uint8) for gray_level in (0, 255)]
    with Annotator(Settings(task="vps"), "cpu").annotate(InMemorySource(frames)) as video:
        assert not video.tracks and len(video.frames) == 2


def test_the_bundled_model_segments_the_example_clip():
    with Annotator(Settings(stride=35), "cpu").annotate(open_source(CLIP)) as video:
        names = {category.id: category.name for category in video.categories}
        masks = [
            {
                names[video.tracks[id].category_id]: mask.to_array()
                for id, mask in frame.masks.items()
            }
            for frame in video.frames
        ]
    # Points inside each object's mask, and points inside its box but outside its mask.
    for frame, name, inside, outside in [
        (0, "cup", [(200, 120), (200, 30), (200, 220)], [(108, 25), (305, 28)]),
        (0, "person", [(570, 90), (480, 260), (560, 250)], [(470, 60), (445, 130), (630, 130)]),
        (1, "cat", [(300, 130), (420, 210), (220, 280)], [(620, 100), (600, 330)]),
    ]:
        expected = [True] * len(inside) + [False] * len(outside)
        assert [masks[frame][name][y, x] for x, y in inside + outside] == expected


def test_loading_the_default_model_does_not_import_sympy():
    """The import would add a tenth to the start-up time."""
    script = (
        "import sys; from carq_cli.stream.annotator import Annotator; Annotator(device='cpu');"
        "print('sympy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
