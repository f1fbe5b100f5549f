"""Every segmenter resumes on a second device type: a GPU if there is one, else a fake device."""

import dataclasses
from contextlib import closing
from functools import partial

import pytest
import torch
from fake_accelerator import enable_fake_accelerator
from footage import CAR, CATEGORIES, STATELESS_CONFIG, build_toy_network, render_scene, write_clip
from torch.utils._pytree import tree_leaves

from carq_cli.annotations import Box
from carq_cli.checkpoints import frozen
from carq_cli.mask import compute_mask_iou
from carq_cli.media.frames import open_source
from carq_cli.segmenters.detected import hub
from carq_cli.segmenters.detected.detector import FrameDetection
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

FRAME_COUNT = 4
SEGMENTERS = {
    "default": (Settings(task="vps"), partial(build_toy_network, **STATELESS_CONFIG)),
    "fast": (Settings(fast=True), partial(build_toy_network, **STATELESS_CONFIG)),
    "query-identity": (Settings(), partial(build_toy_network, identity="query")),
    "refine": (Settings(refine=True), build_toy_network),
    "prompts": (Settings(objects=("car@2:34,20,94,68",)), lambda: None),
    "detector": (Settings(model="owner/detector"), lambda: None),
}


class CarDetector:
    categories, threshold, fingerprint = CATEGORIES[:2], 0.5, "car"

    def __call__(self, decoded_frame):
        return [
            FrameDetection(
                0.9, 3, Box(30 + 2 * decoded_frame.index, 20, 90 + 2 * decoded_frame.index, 68)
            )
        ]


@pytest.fixture
def accelerator():
    if device := torch.accelerator.current_accelerator(check_available=True):
        yield device.type
    else:
        with enable_fake_accelerator() as device:
            yield device.type


def list_tensor_devices(state):
    """Return the device type of each tensor in `state`, in field order."""
    devices = []
    for leaf in tree_leaves(state):
        if isinstance(leaf, torch.Tensor):
            devices.append(leaf.device.type)
        elif dataclasses.is_dataclass(leaf):
            fields = dataclasses.fields(leaf)
            devices += list_tensor_devices([getattr(leaf, field.name) for field in fields])
    return devices


def collect_masks(annotator, source, journal=None):
    with annotator.annotate(source, journal) as video:
        return [frame.masks for frame in video.frames]


def test_the_accelerator_rejects_cpu_tensors(accelerator):
    tensor = torch.ones(2).to(accelerator) * 2
    assert (tensor.device.type, (tensor.cpu() + torch.ones(2)).tolist()) == (accelerator, [3, 3])
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(2)


@pytest.mark.parametrize("name", SEGMENTERS)
def test_a_run_resumes_on_the_same_device_and_on_another(name, accelerator, tmp_path, monkeypatch):
    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    monkeypatch.setattr(hub, "HubDetector", lambda *args: CarDetector())
    frames = [render_scene([(CAR, 30 + 2 * index, 20, 60, 48)]) for index in range(FRAME_COUNT)]
    source = open_source(write_clip(tmp_path / "clip.mp4", frames))
    settings, build_network = SEGMENTERS[name]
    if not torch.accelerator.is_available():  # The fake device's float16 is very slow.
        monkeypatch.setattr(frozen, "select_dtype", lambda *args: torch.float32)
    annotators = {
        device: Annotator(settings, device, build_network()) for device in (accelerator, "cpu")
    }
    expected = collect_masks(annotators["cpu"], source)
    assert all(expected)

    # Each step is a new run. It resumes on the same accelerator, from it, and onto it.
    previous_device, saved_devices = None, []
    for device in [accelerator, accelerator, "cpu", accelerator] * FRAME_COUNT:
        with annotators[device].open_driver(source, tmp_path / "journal") as driver:
            if device == previous_device:
                assert list_tensor_devices(driver.state) == saved_devices
            with closing(driver.run_steps()) as steps:
                if next(steps, None) is None:
                    break
                previous_device, saved_devices = device, list_tensor_devices(driver.state)

    actual = collect_masks(annotators[accelerator], source, tmp_path / "journal")
    for actual_masks, expected_masks in zip(actual, expected, strict=True):
        assert actual_masks.keys() == expected_masks.keys()
        for track_id, mask in actual_masks.items():
            assert compute_mask_iou([mask], [expected_masks[track_id]]).item() > 0.85
