"""Infers which frames are labelled, in formats that store unlabelled and empty frames alike.

An ambiguous frame counts as unlabelled. That only loses a negative example, whereas the opposite
error would train and score real objects as background.
"""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise

from carq_cli.errors import WarningCallback


def compute_stride(indices: Sequence[int]) -> int:
    """Return the greatest common divisor of the gaps in sorted `indices`, or 1 if there is none."""
    return math.gcd(*(b - a for a, b in pairwise(indices))) or 1


def fill_stride_gaps(shape_indices: Collection[int]) -> Sequence[int]:
    """Return the labelled frame indices, given the frames with shapes, `shape_indices`.

    If these cover more than half of their regular stride, the gaps count as labelled too.
    """
    order = sorted(shape_indices)
    grid = range(order[0], order[-1] + 1, compute_stride(order)) if order else ()
    return grid if len(grid) < 2 * len(order) else order


def find_labelled_frames(
    row_indices: Collection[int], from_start: bool, on_warning: WarningCallback
) -> tuple[Sequence[int], bool]:
    """Return the labelled frame indices of MOT or MOTS text, and whether they are consecutive.

    `row_indices` are the frames that have rows. By convention such text covers every frame, unless
    its rows have a stride. The frames start at 0 if `from_start`, and otherwise at the first row,
    since the file may cover only a span of its video.
    """
    order = sorted(row_indices)
    span = range(0 if from_start else order[0], order[-1] + 1)
    indices: Sequence[int] = span
    if len(order) > 2 and compute_stride(order) > 1:
        indices = fill_stride_gaps(order)
    elif len(span) > 1000 + 100 * len(order):  # A few rows must not stand for hours of frames.
        indices = order
    if skipped_count := span.stop - len(indices):
        on_warning(f"{skipped_count} frames without rows count as unlabelled")
    return indices, len(indices) == len(span)
