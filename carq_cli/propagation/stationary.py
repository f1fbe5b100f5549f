"""Reuse of a stationary object's mask while the image around it does not change."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from carq_cli.mask import Mask
from carq_cli.ops.numpy_boxes import expand_box
from carq_cli.prompts import compute_bounding_box
from carq_cli.propagation.masks import MaskCrop

MAX_REUSE_COUNT = 7
"""After this many frames SAM runs again, so that its memory follows slow changes of lighting."""
MAX_BOX_SHIFT_PIXELS = 2
"""An object is stationary if no edge of its box moved further in one frame."""
MARGIN_FRACTION = 0.1
MIN_CELL_PIXELS, MAX_CELL_COUNT = 3, 96
"""The image is compared as the means of square cells, with at most that many along a side."""
MAX_RELATIVE_CHANGE = 0.25
"""Of one cell, over the standard deviation of all. A shift of one pixel at an edge exceeds it."""


@dataclass
class StationaryMask:
    """An object's last predicted mask, and the image around it. The field names are stored."""

    mask: Mask
    predicted_iou: float
    cells: np.ndarray
    """From `_compute_cells`."""
    reuse_count: int = 0

    @classmethod
    def from_prediction(
        cls, mask: MaskCrop, predicted_iou: float, previous_box: np.ndarray, image: np.ndarray
    ) -> Self | None:
        """Return `mask` in the RGB `image`, or None if it has moved from `previous_box`."""
        if np.abs(mask.box - previous_box).max() > MAX_BOX_SHIFT_PIXELS:
            return None
        encoded = mask.to_mask(np.array(image.shape[1::-1]))
        return cls(encoded, predicted_iou, _compute_cells(image, encoded))

    def is_reusable(self, image: np.ndarray) -> bool:
        """Return whether the mask also holds for the RGB `image`, of a later frame."""
        if self.reuse_count >= MAX_REUSE_COUNT:
            return False
        max_change = MAX_RELATIVE_CHANGE * self.cells.std((0, 1)).max()
        return bool(cv2.absdiff(_compute_cells(image, self.mask), self.cells).max() <= max_change)


def _compute_cells(image: np.ndarray, mask: Mask) -> np.ndarray:
    """Return the mean colors [h, w, 3] of the cells of the RGB `image` in and around `mask`."""
    box = expand_box(np.array(compute_bounding_box(mask), float), MARGIN_FRACTION)
    left, top, right, bottom = (
        (box + np.array([-1, -1, 1, 1]) * MIN_CELL_PIXELS).clip(0).astype(int)
    )
    crop = image[top:bottom, left:right]
    cell_pixels = max(MIN_CELL_PIXELS, max(crop.shape) / MAX_CELL_COUNT)
    size = [max(round(side / cell_pixels), 1) for side in crop.shape[1::-1]]
    return cv2.resize(crop, size, interpolation=cv2.INTER_AREA)
