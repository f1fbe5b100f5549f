import numpy as np
import pytest
from pycocotools import mask as coco

from carq_cli.mask import (
    Mask,
    compute_mask_areas,
    compute_mask_boxes,
    intersect_masks,
    merge_masks,
    subtract_mask,
)


@pytest.mark.parametrize("seed", range(60))
def test_a_crop_encodes_as_pycocotools_encodes_the_frame(seed):
    random = np.random.default_rng(seed)
    height, width = random.integers(1, 7, 2).tolist()
    top, left = int(random.integers(height)), int(random.integers(width))
    crop = (
        random.random((random.integers(1, height - top + 1), width - left)) < random.random() * 1.3
    )
    frame = np.zeros((height, width), np.uint8, order="F")
    frame[top : top + len(crop), left:] = crop
    expected = coco.encode(frame)["counts"].decode()
    assert Mask.from_crop(crop, left, top, height, width).counts == expected


def test_area_and_box():
    pixels = np.zeros((5, 8), bool)
    pixels[1:3, 2:7] = True
    mask = Mask.from_array(pixels)
    assert (mask.area, mask.box) == (10, (2, 1, 5, 2))
    assert (mask.to_array() == pixels).all()


@pytest.mark.parametrize("seed", range(40))
def test_operations_on_runs_equal_those_on_pixels(seed):
    random = np.random.default_rng(seed)
    a, b = random.random((2, 3, 4)) < random.random((2, 1, 1)) * 1.4
    first, second = Mask.from_array(a), Mask.from_array(b)
    for mask, pixels in [
        (subtract_mask(first, second), a & ~b),
        (intersect_masks(first, second), a & b),
    ]:
        assert mask == (Mask.from_array(pixels) if pixels.any() else None)
    assert merge_masks([first, second]) == Mask.from_array(a | b)
    assert compute_mask_areas([first, second] * 200) == [a.sum(), b.sum()] * 200
    assert (
        compute_mask_boxes([first, second] * 200).tolist()
        == [list(first.box), list(second.box)] * 200
    )
