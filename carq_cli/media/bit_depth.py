"""Conversion of samples of more than 8 bits to 8, with one range for all frames of a source."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

SAMPLED_FRAME_COUNT = 16
"""The maximum number of frames from which a source's range is estimated."""
_BIT_DEPTHS = 8, 10, 12, 14, 16
# The fraction of a frame's samples that is ignored at each extreme, as hot or dead pixels.
_OUTLIER_FRACTION = 0.001
# A range is too wide if the typical frame spans less than this fraction of it.
_MIN_RANGE_USAGE = 1 / 8


class SampleRange(NamedTuple):
    """The sample values that map to black and to white."""

    low: float
    high: float


def select_evenly[T](items: Sequence[T]) -> list[T]:
    """Return up to `SAMPLED_FRAME_COUNT` evenly spaced items, including the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(len(items), SAMPLED_FRAME_COUNT))
    return [items[round(index)] for index in indices]


def estimate_sample_range(frames: Iterable[np.ndarray]) -> SampleRange | None:
    """Estimate the range that a camera uses, which files do not state. None without `frames`.

    It is the smallest standard range that holds the samples: 0 to 1, or 8 to 16 bits. If none
    does, or the samples use little of it, as a thermal camera's do, it is their own range.
    """
    statistics = [(*_compute_quantiles(frame), frame.dtype.kind == "f") for frame in frames]
    if not statistics:
        return None
    lows, medians, highs, is_float = np.array(statistics).T
    # The range covers the typical frame and every frame's median. It extends to the extremes of
    # the other frames too, except those so distant that the typical frame would lose its contrast.
    low, high = min(np.median(lows), medians.min()), max(np.median(highs), medians.max())
    max_span = (high - low) / _MIN_RANGE_USAGE or np.inf
    low, high = (
        float(lows.min(where=high - lows <= max_span, initial=low)),
        float(highs.max(where=highs - low <= max_span, initial=high)),
    )
    # Resampling and HDR push floating-point samples slightly past their range.
    tolerance = 0.25 if is_float.any() else 0
    for limit in [1.0] * bool(tolerance) + [2.0**bits for bits in _BIT_DEPTHS]:
        if -tolerance * limit <= low and high < limit * (1 + tolerance):
            is_used = low == high or high - low >= limit * _MIN_RANGE_USAGE
            return SampleRange(0.0, limit) if is_used else SampleRange(low, high)
    return SampleRange(low, high)


def _compute_quantiles(frame: np.ndarray) -> list[float]:
    """Return the minimum, median and maximum of the finite samples, without outliers.

    All three are 0 if `frame` has no finite sample.
    """
    values = frame[np.isfinite(frame)]
    if not values.size:
        return [0.0, 0.0, 0.0]
    outlier_count = int(values.size * _OUTLIER_FRACTION)
    ranks = [outlier_count, values.size // 2, values.size - 1 - outlier_count]
    values.partition(ranks)
    return [float(values[rank]) for rank in ranks]


def to_eight_bits(samples: np.ndarray, sample_range: SampleRange | None) -> np.ndarray:
    """Scale `samples` to uint8, with saturation. NaN becomes 0.

    `sample_range` maps to 0 to 255, and defaults to the range of `samples`.
    """
    sample_range = sample_range or estimate_sample_range([samples])
    assert sample_range is not None
    low, high = sample_range
    scaled = (samples.astype(np.float32) - low) * (256 / (high - low or 1))
    return np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)
