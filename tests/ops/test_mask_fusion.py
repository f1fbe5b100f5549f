import numpy as np
import torch
from torch.nn import functional as F

from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.mask_fusion import WeightedMask, fuse_masks


def create_rectangle_logits(left, right, logit=5.0):
    return CroppedLogits(
        np.array([left / 10, 0, right / 10, 1]), np.full((2, 2), logit, np.float32)
    )


def test_resizing_full_frame_logits_is_bilinear():
    logits = np.random.default_rng(0).normal(-1.5, 1, (6, 9)).astype(np.float32)
    expected = F.interpolate(torch.from_numpy(logits)[None, None], (48, 72), mode="bilinear")[0, 0]
    region, resized = CroppedLogits.from_full_frame(logits).resize_to_frame(48, 72)
    np.testing.assert_allclose(resized, expected[region], atol=1e-5)
    assert (resized > 0).sum() == (expected > 0).sum() > 0


def test_window_is_clipped_to_the_frame():
    assert fuse_masks([WeightedMask(7, create_rectangle_logits(-4, 3), 1)], 2, 10, 0)[7].box == (
        0,
        0,
        3,
        2,
    )
    assert fuse_masks([WeightedMask(7, create_rectangle_logits(11, 14), 1)], 2, 10, 0) == {}


def test_pixel_goes_to_the_highest_weight_times_probability():
    weighted_masks = [
        WeightedMask(1, create_rectangle_logits(0, 6, 0.1), 1.0),
        WeightedMask(2, create_rectangle_logits(4, 9), 0.6),
    ]
    boxes = {id: mask.box for id, mask in fuse_masks(weighted_masks, 1, 10, 0).items()}
    assert boxes == {1: (0, 0, 4, 1), 2: (4, 0, 5, 1)}


def test_masks_that_share_an_id_are_united():
    weighted_masks = [
        WeightedMask(1, create_rectangle_logits(0, 2), 1.0),
        WeightedMask(1, create_rectangle_logits(7, 9), 0.6),
    ]
    assert fuse_masks(weighted_masks, 1, 10, 0)[1].to_array().tolist() == [
        [1, 1, 0, 0, 0, 0, 0, 1, 1, 0]
    ]


def test_mask_below_min_kept_fraction_is_dropped():
    weighted_masks = [
        WeightedMask(1, create_rectangle_logits(0, 6), 0.9),
        WeightedMask(2, create_rectangle_logits(4, 9), 1.0),
    ]
    assert list(fuse_masks(weighted_masks, 1, 10, 0.6)) == [1, 2]
    assert list(fuse_masks(weighted_masks, 1, 10, 0.8)) == [2]
