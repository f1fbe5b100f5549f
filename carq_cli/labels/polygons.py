"""Converts masks to polygons, for the formats that cannot store a mask."""

import cv2
import numpy as np

from carq_cli.mask import Mask, crop_mask

SIMPLIFY_TOLERANCE_PIXELS = 0.75
"""The maximum distance between a simplified polygon and the mask's pixel boundary."""


def mask_to_polygon(mask: Mask) -> np.ndarray:
    """Return one polygon [n ≥ 3, 2] of (x, y) along the pixel edges of `mask`.

    Holes are filled, and disconnected parts are joined by zero-width bridges.
    """
    pixels, left, top = crop_mask(mask)
    # OpenCV traces pixel centres. At twice the size, these round to the pixels' corners.
    doubled = cv2.resize(pixels.T.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygon, *others = (_simplify_polygon((contour[:, 0, ::-1] + 1) // 2) for contour in contours)
    for part in others:
        j = _find_nearest_index(part, polygon[_find_nearest_index(polygon, part[0])])
        i = _find_nearest_index(polygon, part[j])
        polygon = np.concatenate([polygon[: i + 1], part[j:], part[: j + 1], polygon[i:]])
    return polygon + np.array([left, top])


def _simplify_polygon(points: np.ndarray) -> np.ndarray:
    """Simplify `points` [n, 2] by Douglas-Peucker, unless that changes the area by 2% or more."""
    points = np.ascontiguousarray(points[(points != np.roll(points, 1, 0)).any(1)])
    simple = cv2.approxPolyDP(points, SIMPLIFY_TOLERANCE_PIXELS, closed=True)[:, 0]
    # On a tiny or thin part, the tolerance is a large share of the area.
    area = cv2.contourArea(points)
    return simple if abs(cv2.contourArea(simple) - area) < 0.02 * area else points


def _find_nearest_index(points: np.ndarray, point: np.ndarray) -> int:
    """Return the index of the row of `points` [n, 2] nearest to `point` by L1 distance."""
    # Columns are added one by one, because NumPy's sum over an axis of length 2 is slow.
    return int((abs(points[:, 0] - point[0]) + abs(points[:, 1] - point[1])).argmin())
