import numpy as np
import pytest
from pycocotools import mask as coco
from skimage.measure import regionprops

from carq_cli.mask import Mask
from carq_cli.ops.region_properties import compute_region_properties


def assert_equal_to_regionprops(masks):
    rows = np.transpose(compute_region_properties(masks))
    for mask, (*actual, angle, major_axis, minor_axis) in zip(masks, rows, strict=True):
        (region,) = regionprops(mask.to_array().astype(np.uint8))
        top, left, bottom, right = region.bbox
        expected = [*region.centroid[::-1], region.area, left, top, right - left, bottom - top]
        assert actual == pytest.approx(expected)
        expected_axes = [region.axis_major_length, region.axis_minor_length]
        assert [major_axis, minor_axis] == pytest.approx(expected_axes, abs=1e-4)
        if major_axis - minor_axis > 1e-4:  # A circle has no angle, and −90° equals 90°.
            assert (angle - np.degrees(region.orientation) + 90) % 180 == pytest.approx(90)


@pytest.mark.parametrize("size", [(1, 1), (1, 7), (7, 1), (3, 4), (23, 31)])
def test_random_masks_equal_regionprops(size):
    rng = np.random.default_rng(size)
    arrays = [rng.random(size) < density for density in [1, *rng.random(30)]]
    assert_equal_to_regionprops([Mask.from_array(array) for array in arrays if array.any()])


def test_thin_masks_in_the_far_corner_of_a_4k_frame_keep_their_precision():
    crops = np.eye(40, dtype=bool), np.ones((1, 40), bool), np.tri(9, 40, dtype=bool)
    assert_equal_to_regionprops([Mask.from_crop(crop, 3800, 2120, 2160, 3840) for crop in crops])


def test_runs_of_length_zero_do_not_extend_the_box():
    rle = coco.frPyObjects({"size": [4, 5], "counts": [1, 0, 8, 2, 9, 0]}, 4, 5)
    assert_equal_to_regionprops([Mask.from_rle(rle)] * 2)


def test_angles_of_symmetric_masks_are_those_of_regionprops():
    crops = [np.ones(shape, bool) for shape in [(9, 2), (2, 9), (4, 4)]] + [np.eye(5, dtype=bool)]
    masks = [Mask.from_crop(crop, 3, 2, 20, 20) for crop in crops]
    expected = [regionprops(crop.astype(np.uint8))[0].orientation for crop in crops]
    assert compute_region_properties(masks).angle == pytest.approx(np.degrees(expected))
