"""Operations on boxes in NumPy arrays. Unlike `boxes`, this module does not import PyTorch.

A box is left, top, right and bottom in the last dimension, unless its name says `xywh`: left, top,
width and height. Two arrays of boxes broadcast against each other.
"""

import numpy as np
from numpy.typing import ArrayLike


def xywh_to_xyxy(xywh: np.ndarray) -> np.ndarray:
    """Convert `xywh` boxes [..., 4] to left, top, right and bottom."""
    return np.concatenate([xywh[..., :2], xywh[..., :2] + xywh[..., 2:]], -1)


def compute_box_area(boxes: ArrayLike) -> np.ndarray:
    """Return the areas [...] of `boxes` [..., 4]. An inverted box has area 0."""
    boxes = np.asarray(boxes)
    return (boxes[..., 2] - boxes[..., 0]).clip(0) * (boxes[..., 3] - boxes[..., 1]).clip(0)


def compute_intersection_area(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Return the areas [...] that the boxes `first` and `second` [..., 4] have in common."""
    corners = np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:]
    return compute_box_area(np.concatenate(corners, -1))


def compute_box_iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Return the IoU [...] of the boxes `first` and `second` [..., 4]. It is 0 for empty boxes."""
    intersection = compute_intersection_area(first, second)
    return _compute_iou(intersection, compute_box_area(first) + compute_box_area(second))


def compute_xywh_iou(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the IoU [R, C] of every pair of the xywh boxes `rows` [R, 4] and `columns` [C, 4]."""
    first, second = rows.reshape(-1, 1, 4), columns.reshape(1, -1, 4)
    intersection = compute_intersection_area(xywh_to_xyxy(first), xywh_to_xyxy(second))
    return _compute_iou(intersection, first[..., 2:].prod(-1) + second[..., 2:].prod(-1))


def _compute_iou(intersection: np.ndarray, area_sum: np.ndarray) -> np.ndarray:
    """Return the IoU from `intersection` and the sum of both areas, or 0 for an empty union."""
    union = area_sum - intersection
    return intersection / np.where(union > 0, union, 1)


def compute_box_coverage(boxes: ArrayLike, containers: ArrayLike) -> np.ndarray:
    """Return the fraction [...] of each of `boxes` [..., 4] that lies in `containers` [..., 4]."""
    areas = compute_box_area(boxes)
    return compute_intersection_area(boxes, containers) / np.where(areas > 0, areas, 1)


def compute_center_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distances [N] between the centers of the boxes `first` and `second` [N, 4].

    The unit is the square root of the larger box's area.
    """
    offsets = (first - second).reshape(-1, 2, 2).mean(1)
    areas = np.maximum(compute_box_area(first), compute_box_area(second))
    return np.hypot(*offsets.T) / np.sqrt(areas)


def expand_box(box: np.ndarray, ratio: float) -> np.ndarray:
    """Return `box` [4] with `ratio` of its width and height added on each side."""
    margins = ratio * (box[2:] - box[:2])
    return box + np.concatenate([-margins, margins])


def enclose_boxes(*boxes: np.ndarray) -> np.ndarray:
    """Return the smallest box [4] that contains all of `boxes`."""
    stacked = np.stack(boxes)
    return np.concatenate([stacked[:, :2].min(0), stacked[:, 2:].max(0)])
