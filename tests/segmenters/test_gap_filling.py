"""Gaps in finished tracks, on hand-worked frames of rectangles at 25 frames per second."""

import numpy as np
import pytest

from carq_cli.annotations import Frame
from carq_cli.mask import Mask
from carq_cli.segmenters.queries.gap_filling import fill_gaps


def create_mask(left, width=20):
    return Mask.from_crop(np.ones((20, width), bool), left, 10, 40, 200)


def create_frames(masks_by_index, stride=1):
    """Return frames up to the last of `masks_by_index`, by index. The others are empty."""
    masks = {k: masks_by_index.get(k, {}) for k in range(0, max(masks_by_index) + 1, stride)}
    return {k: Frame(k, x, scores=dict.fromkeys(x, 0.9)) for k, x in masks.items()}


def run_fill_gaps(frames, id_mapping, stride=1):
    """Revise `frames` in place, and return the indices that were revised."""
    indices = []
    for revised in fill_gaps(frames.get, max(frames), stride, id_mapping):
        frames |= {frame.index: frame for frame in revised}
        indices += [frame.index for frame in revised]
    return indices


@pytest.mark.parametrize("stride", [1, 3])
def test_position_and_size_are_interpolated(stride):
    frames = create_frames({0: {1: create_mask(10)}, 3 * stride: {1: create_mask(40, 50)}}, stride)
    assert run_fill_gaps(frames, {1: [1]}, stride) == [stride, 2 * stride]
    assert frames[stride].masks[1].box == pytest.approx((20, 10, 30, 20), abs=1)
    assert frames[2 * stride].masks[1].box == pytest.approx((30, 10, 40, 20), abs=1)
    assert frames[stride].scores == {1: 0}


@pytest.mark.parametrize(("last_index", "filled_count"), [(12, 11), (13, 0)])
def test_gap_of_over_half_a_second_stays(last_index, filled_count):
    frames = create_frames({0: {1: create_mask(10)}, last_index: {1: create_mask(10)}})
    assert len(run_fill_gaps(frames, {1: [1]})) == filled_count


@pytest.mark.parametrize(
    ("id_mapping", "expected"), [({1: [1], 2: [1]}, [1]), ({1: [1], 2: [2]}, [])]
)
def test_gap_between_two_ids_is_filled_if_they_are_one_track(id_mapping, expected):
    frames = create_frames({0: {1: create_mask(10)}, 2: {2: create_mask(10)}})
    assert run_fill_gaps(frames, id_mapping) == expected


def test_only_kept_things_occlude_and_a_second_call_changes_nothing():
    mask, mapping = create_mask(10), {1: [1], 2: [2], -1: [3]}
    frames = create_frames(
        {
            0: {1: mask},
            1: {2: create_mask(15)},
            2: {2: create_mask(25)},
            3: {9: mask},
            4: {-1: create_mask(0, 100)},
            5: {1: mask},
        }
    )
    assert run_fill_gaps(frames, mapping) == [2, 3, 4]
    assert frames[2].masks == {1: create_mask(10, 15), 2: create_mask(25)}
    assert frames[3].masks == {1: mask}
    assert frames[4].masks[-1].area == 2000 - mask.area
    assert run_fill_gaps(frames, mapping) == []
