"""Regions, motion and overlap resolution, on hand-worked cases."""

import numpy as np
import pytest

from carq_cli.propagation.budget import CPU_BUDGET, GPU_BUDGET
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.motion import MotionState
from carq_cli.propagation.overlaps import PixelClaim, resolve_claims
from carq_cli.propagation.regions import RegionTarget, SearchRegion, plan_regions

FRAME_SIZE = np.array([400, 300])


def create_rectangle(left, top, width, height):
    return MaskCrop(np.ones((height, width), bool), left, top)


def create_claim(mask, expected, logit=8.0, **options):
    return PixelClaim(mask, np.full(mask.pixels.shape, logit), *expected.moments, **options)


def create_motion(*lefts):
    motion = MotionState.from_mask(create_rectangle(lefts[0], 100, 20, 20))
    for left in lefts[1:]:
        motion.update_from_mask(create_rectangle(left, 100, 20, 20))
    return motion


@pytest.mark.parametrize("budget", [CPU_BUDGET, GPU_BUDGET], ids=["cpu", "gpu"])
def test_a_region_lies_in_the_frame_and_contains_its_target(budget):
    random = np.random.default_rng(0)
    for _ in range(200):
        size = random.integers(2, 4000, 2)
        box = np.sort(random.integers(0, size + 1, (2, 2)), 0).ravel().astype(float)
        [region] = plan_regions(
            {1: RegionTarget(box, random.uniform(1, 99))}, size, budget
        ).values()
        assert region.side in budget.batch_sizes and (region.size >= 1).all()
        assert (region.box[:2] >= 0).all() and (region.box[2:] <= size).all()
        assert (region.box[:2] <= box[:2]).all() and (region.box[2:] >= box[2:]).all()


def test_a_thin_object_gets_more_tokens_than_a_compact_one():
    box = np.array([100.0, 50, 300, 250])
    regions = plan_regions(
        {1: RegionTarget(box, 4), 2: RegionTarget(box, 80)}, FRAME_SIZE, CPU_BUDGET
    )
    assert regions[1].side > regions[2].side


def test_a_mask_is_resampled_to_its_position_in_a_region():
    actual = create_rectangle(14, 22, 2, 4).resample_to_region(SearchRegion(10, 20, 18, 28, 1), 4)
    assert actual.tolist() == [[0, 0, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]]


def test_a_hidden_object_is_extrapolated_at_constant_velocity():
    motion = create_motion(50, 55, 60)
    motion.missed_count = 3
    assert motion.predict_center().tolist() == [70 + 4 * 5, 110]


def test_a_partial_mask_next_to_a_look_alike_hardly_changes_the_velocity():
    motion = create_motion(50, 55, 60)
    motion.update_from_mask(create_rectangle(65, 100, 8, 20), motion.predict_center())
    assert motion.velocity == pytest.approx([5, 0], abs=0.1)


def test_an_object_that_left_the_frame_returns_only_where_it_left():
    motion = create_motion(360, 370, 380)
    motion.missed_count = 50
    assert motion.can_reach(create_rectangle(380, 140, 20, 20), FRAME_SIZE)
    assert not motion.can_reach(create_rectangle(0, 100, 20, 20), FRAME_SIZE)


def test_look_alikes_with_one_mask_are_split_by_their_expected_positions():
    both = create_rectangle(0, 0, 40, 20)
    left, right = create_rectangle(0, 0, 20, 20), create_rectangle(20, 0, 20, 20)
    masks = resolve_claims({1: create_claim(both, left), 2: create_claim(both, right)})
    assert [mask.box.tolist() for mask in masks.values()] == [[0, 0, 20, 20], [20, 0, 40, 20]]


def test_a_small_object_keeps_its_pixels_on_a_large_one():
    large, small = create_rectangle(0, 0, 100, 100), create_rectangle(45, 45, 10, 10)
    masks = resolve_claims({1: create_claim(large, large), 2: create_claim(small, small, 6.0)})
    assert [mask.area for mask in masks.values()] == [9900, 100]


def test_an_object_that_jumped_onto_another_gets_no_mask():
    owner, elsewhere = create_rectangle(0, 0, 20, 20), create_rectangle(60, 0, 20, 20)
    claims = {1: create_claim(owner, elsewhere, 12.0, min_area=120), 2: create_claim(owner, owner)}
    assert {id: mask.area for id, mask in resolve_claims(claims).items()} == {2: 400}
