"""Reuse of the masks of objects that do not move."""

import cv2
import numpy as np
import pytest

from carq_cli.mask import Mask
from carq_cli.media.source import DecodedFrame
from carq_cli.prompts import Prompt
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.state import TrackerState
from carq_cli.propagation.stationary import MAX_REUSE_COUNT, StationaryMask

SQUARE = MaskCrop(np.ones((30, 30), bool), 40, 30)


def render_square(left=40, contrast=100, noise=0, seed=0):
    image = np.random.default_rng(seed).normal(60, noise, (90, 140, 3))
    image[30:60, left : left + 30] += contrast
    return image.round().astype(np.uint8)


def create_stationary_mask(image):
    return StationaryMask.from_prediction(SQUARE, 0.9, SQUARE.box, image)


def test_noise_and_distant_motion_keep_the_mask():
    image = render_square(noise=3, seed=1)
    image[:, 100:] = 255
    assert create_stationary_mask(render_square(noise=3)).is_reusable(image)


@pytest.mark.parametrize("contrast", [10, 100])
def test_shift_of_one_pixel_ends_reuse_at_any_contrast(contrast):
    stationary = create_stationary_mask(render_square(40, contrast))
    assert not stationary.is_reusable(render_square(41, contrast))


def test_small_occluder_ends_reuse():
    occluded = cv2.circle(render_square(), (55, 45), 2, (60, 60, 60), -1)
    assert not create_stationary_mask(render_square()).is_reusable(occluded)


def test_object_that_moved_is_not_stationary():
    assert StationaryMask.from_prediction(SQUARE, 0.9, SQUARE.box + 3, render_square()) is None


def test_sam_runs_only_to_refresh_and_when_the_object_moves():
    engine, tracker, encoded_indices = PropagationEngine("cpu"), TrackerState(), set()
    engine.predictor.sam.backbone.register_forward_hook(lambda *_: encoded_indices.add(index))
    refresh_index = MAX_REUSE_COUNT + 2
    prompt = Prompt(1, 0, Mask.from_crop(SQUARE.pixels, 40, 30, 90, 140))
    for index, left in enumerate([40] * (refresh_index + 2) + [46]):
        request = StepRequest([] if index else [prompt])
        frame = engine.track_frame(tracker, DecodedFrame(index, render_square(left)), request)
        assert frame.masks[1].box == pytest.approx((left, 30, 30, 30), abs=2)
    assert encoded_indices == {0, 1, refresh_index, refresh_index + 2}
