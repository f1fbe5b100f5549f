"""Run-length decoding and polygon conversion, checked against pycocotools."""

import numpy as np
import pytest
from formats_helpers import make_random_video, make_rectangle_mask
from pycocotools import mask as coco

from carq_cli.labels import rle
from carq_cli.labels.polygons import mask_to_polygon
from carq_cli.mask import (
    Mask,
    crop_mask,
    decode_run_lengths,
    merge_masks,
    paint_masks,
    split_label_map,
)


@pytest.mark.parametrize("seed", range(20))
def test_crop_paint_and_split_agree_with_pycocotools(seed):
    video = make_random_video(seed)
    for frame in video.frames:
        labels = np.zeros((video.height, video.width), int)
        for key, mask in frame.masks.items():
            labels[mask.to_array()] = key
            pixels, left, top = crop_mask(mask)
            assert (left, top, *pixels.shape[::-1]) == mask.box
            assert Mask.from_crop(pixels, left, top, video.height, video.width) == mask
            assert rle.from_counts(mask.counts, video.height, video.width) == mask
        assert np.array_equal(paint_masks(np.zeros_like(labels), frame.masks.items()), labels)
        assert split_label_map(labels) == frame.masks


def test_long_runs_and_negative_differences_decode():
    runs = [40_000_000, 3, 20_000_000, 700_000, 1, 2]
    runs.append(8192 * 8192 - sum(runs))
    counts = coco.frPyObjects({"size": [8192, 8192], "counts": runs}, 8192, 8192)["counts"]
    assert decode_run_lengths(counts.decode()).tolist() == runs


def test_zero_length_runs_do_not_widen_the_box():
    assert rle.from_counts([1, 0, 4, 1, 0, 1, 9, 0], 4, 4).box == (1, 1, 1, 2)
    assert rle.from_counts([16], 4, 4) is None


@pytest.mark.parametrize(
    "counts",
    ["", "é", "4 4", "o" * 40 + "0", "48P", "44", "O0a0", [], [20, -4], [8, 9], [2**64 + 8, 8]],
)
def test_invalid_counts_are_rejected(counts):
    with pytest.raises(ValueError, match=r"RLE|add up"):
        rle.from_counts(counts, 4, 4)


@pytest.mark.parametrize(
    "polygon", [[0, 0, 1e12, 0, 5, 5], [0, 0, float("nan"), 0, 5, 5], [0, 0, 4, 0, 4]]
)
def test_invalid_polygons_are_rejected(polygon):
    with pytest.raises(ValueError, match="polygon"):
        rle.from_polygons([polygon], 24, 32)


def test_two_point_polygon_is_ignored():
    square = [2, 3, 8, 3, 8, 7, 2, 7]
    assert rle.from_polygons([[1, 1, 20, 20], square], 24, 32) == make_rectangle_mask(2, 3, 6, 4)


def roundtrip_polygon(mask):
    return rle.from_polygons([mask_to_polygon(mask).ravel().tolist()], mask.height, mask.width)


@pytest.mark.parametrize(
    "boxes",
    [
        [(5, 6, 1, 1)],
        [(0, 0, 32, 24)],
        [(3, 2, 1, 20)],
        [(0, 0, 4, 4), (20, 9, 6, 8), (9, 20, 3, 3)],
    ],
)
def test_an_outline_covers_exactly_the_pixels_of_rectangles(boxes):
    mask = merge_masks([make_rectangle_mask(*box) for box in boxes])
    assert roundtrip_polygon(mask) == mask


def test_an_outline_fills_holes_and_follows_curves():
    y, x = np.mgrid[:80, :90]
    distance = np.hypot(x - 40, y - 38)
    ring, disc = Mask.from_array((distance < 30) & (distance > 9)), Mask.from_array(distance < 30)
    assert coco.iou([roundtrip_polygon(ring).rle], [disc.rle], [0])[0, 0] > 0.97
    assert len(mask_to_polygon(ring)) < 80


@pytest.mark.parametrize("seed", range(5))
def test_batch_validation_accepts_only_canonical_counts(seed):
    rng = np.random.default_rng(seed)
    strings, expected = ["", "é", None], {}
    for _ in range(300):
        runs = rng.integers(-1, rng.choice([8, 5000]), rng.integers(1, 9)).tolist()
        rows = {"size": [1, 1], "counts": [max(run, 0) for run in runs]}
        strings.append(counts := coco.frPyObjects(rows, 1, 1)["counts"].decode())
        if len(runs) > 1 and min(runs[1:]) > 0:
            expected[counts] = sum(rows["counts"])
    assert rle.check_counts_batch([*strings, "O5", "5O", "555J"]) == expected
