"""Masks interpolated between keyframes, compared with the objects' true positions."""

import numpy as np
import pytest
from footage import HEIGHT, WIDTH, render_scene

from carq_cli.ops import optical_flow
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.mask_fusion import WeightedMask, fuse_masks
from carq_cli.segmenters.queries.interpolation import KeyFrame, interpolate_masks, smooth_masks


def create_thumbnail(left, **scene_options):
    gray = optical_flow.create_thumbnail(render_scene([], **scene_options))
    gray[30:70, left : left + 24] = render_scene([], seed=9)[:80:2, :48:2, 0] // 2 + 150
    return gray


def create_keyframe(left, ids=(1,), **scene_options):
    """Return a keyframe with a mask for each of `ids`, in a window with an 8-pixel margin."""
    window = np.array([left - 8, 22, left + 32, 78]) / (WIDTH, HEIGHT, WIDTH, HEIGHT)
    logits = np.pad(np.full((80, 48), 4, np.float32), 16, constant_values=-4)
    return KeyFrame(
        0,
        create_thumbnail(left, **scene_options),
        [WeightedMask(id, CroppedLogits(window, logits), 1) for id in ids],
        None,
    )


def compute_masks(thumbnail, fraction, before, after, cut=False):
    flow = None if cut else optical_flow.compute_flow(after.thumbnail, before.thumbnail)
    return fuse_masks(interpolate_masks(thumbnail, fraction, before, after, flow), HEIGHT, WIDTH, 0)


def compute_boxes(*arguments, **options):
    return {id: mask.box for id, mask in compute_masks(*arguments, **options).items()}


@pytest.mark.parametrize("left", [47, 50, 53])
def test_mask_follows_nonlinear_motion(left):
    actual = compute_masks(create_thumbnail(left), 0.5, create_keyframe(40), create_keyframe(60))[
        1
    ].to_array()
    expected = np.zeros_like(actual)
    expected[30:70, left : left + 24] = True
    assert (expected & actual).sum() / (
        expected | actual
    ).sum() > 0.93  # Linear motion alone gives 0.78.


def test_object_in_one_keyframe_appears_in_the_nearer_half():
    before, after = create_keyframe(40, ids=[1]), create_keyframe(46, ids=[2])
    assert compute_boxes(create_thumbnail(42), 1 / 3, before, after) == {
        1: pytest.approx((42, 30, 24, 40), abs=1)
    }
    assert compute_boxes(create_thumbnail(44), 2 / 3, before, after) == {
        2: pytest.approx((44, 30, 24, 40), abs=1)
    }


@pytest.mark.parametrize(("seed", "id", "left"), [(0, 1, 20), (1, 2, 100)])
def test_frame_at_a_cut_takes_the_masks_of_its_own_shot(seed, id, left):
    before, after = create_keyframe(20, ids=[1]), create_keyframe(100, ids=[2], seed=1)
    actual = compute_boxes(create_thumbnail(left, seed=seed), 0.5, before, after, cut=True)
    assert actual == {id: pytest.approx((left, 30, 24, 40), abs=1)}


def test_masks_that_share_an_id_are_all_kept():
    keyframe = create_keyframe(20)
    keyframe.claims += create_keyframe(100).claims
    assert compute_boxes(create_thumbnail(20), 0.5, keyframe, keyframe) == {
        1: pytest.approx((20, 30, 104, 40), abs=1)
    }


def test_smoothing_restores_a_part_that_the_image_still_shows():
    keyframe = create_keyframe(46)
    keyframe.claims[0].patch.logits[76:] = -1  # The lowest quarter of the object is missed.
    smoothed = smooth_masks(keyframe.claims, keyframe.thumbnail, create_keyframe(40))
    assert fuse_masks(keyframe.claims, HEIGHT, WIDTH, 0)[1].box == (46, 30, 24, 30)
    assert fuse_masks(smoothed, HEIGHT, WIDTH, 0)[1].box == pytest.approx((46, 30, 24, 40), abs=1)


def test_smoothing_does_not_restore_a_part_that_is_occluded():
    keyframe = create_keyframe(40)
    keyframe.claims[0].patch.logits[56:] = -4
    keyframe.thumbnail[50:] = 0
    smoothed = smooth_masks(keyframe.claims, keyframe.thumbnail, create_keyframe(40))
    assert fuse_masks(smoothed, HEIGHT, WIDTH, 0)[1].box == pytest.approx((40, 30, 24, 20), abs=1)
