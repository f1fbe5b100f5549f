"""A soft mask stored as logits within a window of the frame."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

Region = tuple[slice, slice]
"""Rows and columns of a frame."""


def resample_image(
    image: np.ndarray, origin: Iterable[float], step: Iterable[float], size: Sequence[int]
) -> np.ndarray:
    """Sample `image` bilinearly on a grid of `size` (width, height), replicating its border.

    `origin` is the grid's first point and `step` its spacing, as x and y in pixels of `image`.
    """
    (x, y), (x_step, y_step) = origin, step
    return cv2.warpAffine(
        image,
        np.array([[x_step, 0, x], [0, y_step, y]]),
        size,
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


@dataclass(frozen=True)
class CroppedLogits:
    """One object's mask logits, at the network's resolution."""

    window: np.ndarray
    """[4]: left, top, right and bottom, normalized to the frame. It may exceed the frame."""
    logits: np.ndarray
    """[h, w], spanning `window`. The mask is where they are positive."""

    @classmethod
    def from_full_frame(cls, logits: np.ndarray) -> Self:
        """Wrap `logits` [h, w] that span the whole frame."""
        return cls(np.array([0.0, 0, 1, 1]), logits)

    def resize_to_frame(self, height: int, width: int) -> tuple[Region, np.ndarray]:
        """Return the mask's region in a `height` × `width` frame, and a logit for each pixel."""
        left, top, columns, rows = cv2.boundingRect((self.logits > 0).view(np.uint8))
        window, (row_count, column_count) = self.window.tolist(), self.logits.shape
        x_span = _find_pixel_span(window[::2], column_count, left, left + columns, width)
        y_span = _find_pixel_span(window[1::2], row_count, top, top + rows, height)
        if not (columns and x_span and y_span):
            return np.s_[0:0, 0:0], np.zeros((0, 0), np.float32)
        (x0, x1, x_origin, x_step), (y0, y1, y_origin, y_step) = x_span, y_span
        origin, step = (x_origin, y_origin), (x_step, y_step)
        logits = resample_image(self.logits, origin, step, (x1 - x0, y1 - y0))
        return np.s_[y0:y1, x0:x1], logits


def _find_pixel_span(
    window: Sequence[float], cell_count: int, first_cell: int, end_cell: int, pixel_count: int
) -> tuple[int, int, float, float] | None:
    """Locate the cells from `first_cell` up to `end_cell` along one axis of a frame.

    `cell_count` cells span the normalized `window` (start, end), and the axis has `pixel_count`
    pixels. Returns the first and the end pixel, then the first pixel's position and the distance
    between pixels in cells. Returns None if they cover no pixel.
    """
    start, end = window[0] * pixel_count, window[1] * pixel_count
    cell_size = (end - start) / cell_count
    # Interpolation extends half a cell beyond the positive cells.
    first_pixel = max(round(max(start + (first_cell - 0.5) * cell_size, start)), 0)
    end_pixel = min(round(min(start + (end_cell + 0.5) * cell_size, end)), pixel_count)
    if first_pixel >= end_pixel:
        return None
    return first_pixel, end_pixel, (first_pixel + 0.5 - start) / cell_size - 0.5, 1 / cell_size
