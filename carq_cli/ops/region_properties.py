"""The centroid, area, bounding box and ellipse of masks, computed from their run lengths."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carq_cli.mask import Mask, decode_run_lengths_batch


class RegionProperties(NamedTuple):
    """An array [N] for each property of N masks, defined as in scikit-image's `regionprops`.

    Lengths are in pixels, and the center of the top left pixel is (0, 0).
    """

    x: np.ndarray
    y: np.ndarray
    area: np.ndarray
    left: np.ndarray
    top: np.ndarray
    width: np.ndarray
    height: np.ndarray
    angle: np.ndarray
    """Degrees counterclockwise from the vertical to the major axis, from −90 to 90."""
    major_axis: np.ndarray
    """The full length of the longer axis of the ellipse that has the mask's second moments."""
    minor_axis: np.ndarray


def compute_region_properties(masks: Sequence[Mask]) -> RegionProperties:
    """Return the properties of one or more nonempty `masks` of equal size."""
    columns, tops, lengths, offsets = _list_column_segments(masks)

    def sum_by_mask(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, offsets)

    left, top = columns[offsets], np.minimum.reduceat(tops, offsets)
    width = np.maximum.reduceat(columns, offsets) + 1 - left
    height = np.maximum.reduceat(tops + lengths, offsets) - top
    weights = lengths.astype(np.float64)
    centers = tops + (weights - 1) / 2
    weighted_x, weighted_y = weights * columns, weights * centers
    area, sum_x, sum_y = sum_by_mask(weights), sum_by_mask(weighted_x), sum_by_mask(weighted_y)
    # n consecutive rows have a variance of (n² − 1) / 12 about their center.
    sum_yy = sum_by_mask(weighted_y * centers + (weights * weights - 1) * weights / 12)
    # Dividing last keeps the moments of a symmetric mask exactly equal, or exactly 0.
    variance_x = (area * sum_by_mask(weighted_x * columns) - sum_x * sum_x) / area**2
    variance_y = (area * sum_yy - sum_y * sum_y) / area**2
    covariance = (area * sum_by_mask(weighted_x * centers) - sum_x * sum_y) / area**2
    angle = np.degrees(np.arctan2(2 * covariance, variance_y - variance_x)) / 2
    angle[(variance_x == variance_y) & (covariance == 0)] = -45  # regionprops' angle of a circle
    mean, radius = (
        (variance_x + variance_y) / 2,
        np.hypot((variance_x - variance_y) / 2, covariance),
    )
    major_axis, minor_axis = 4 * np.sqrt(np.maximum([mean + radius, mean - radius], 0))
    return RegionProperties(
        sum_x / area,
        sum_y / area,
        area.astype(np.int64),
        left,
        top,
        width,
        height,
        angle,
        major_axis,
        minor_axis,
    )


def _list_column_segments(masks: Sequence[Mask]) -> tuple[np.ndarray, ...]:
    """Return the column, top row and length of each vertical foreground segment of `masks`.

    The fourth array is the index of each mask's first segment.
    """
    height = masks[0].height
    starts, lengths, offsets = _list_foreground_runs(masks)
    columns = starts // height
    tops = starts - columns * height
    if lengths.all() and (tops + lengths).max() <= height:
        return columns, tops, lengths, offsets
    # Split the runs that continue in the next column, and drop those of length 0.
    segment_counts = ((tops + lengths - 1) // height + 1) * (lengths > 0)
    first_segments = segment_counts.cumsum() - segment_counts
    columns = np.repeat(columns - first_segments, segment_counts) + np.arange(segment_counts.sum())
    tops = np.maximum(np.repeat(starts, segment_counts) - columns * height, 0)
    bottoms = np.minimum(np.repeat(starts + lengths, segment_counts) - columns * height, height)
    return columns, tops, bottoms - tops, first_segments[offsets]


def _list_foreground_runs(masks: Sequence[Mask]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the column-major start and the length of each foreground run of `masks`.

    The third array is the index of each mask's first run.
    """
    runs, first_indices = decode_run_lengths_batch([mask.counts for mask in masks])
    run_counts = np.diff(first_indices, append=len(runs)) // 2
    offsets = run_counts.cumsum() - run_counts
    gap_indices = np.repeat(first_indices - 2 * offsets, run_counts)
    gap_indices += np.arange(0, 2 * len(gap_indices), 2)
    starts = runs.cumsum()[gap_indices] % (masks[0].height * masks[0].width)
    return starts, runs[gap_indices + 1], offsets
