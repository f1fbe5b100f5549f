"""Operations on boxes in PyTorch tensors. `numpy_boxes` has those for arrays.

A box is left, top, right and bottom in the last dimension. Normalized coordinates are fractions of
the frame's width and height.
"""

import torch
from torch import Tensor

GAUSSIAN_SIGMA_FRACTION = 0.22
"""A standard deviation, over a box's side, that gives the background little weight."""


def compute_box_area(boxes: Tensor) -> Tensor:
    """Return the areas [...] of `boxes` [..., 4]. An inverted box has area 0."""
    widths, heights = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).unbind(-1)
    return widths * heights


def compute_box_centers(boxes: Tensor) -> Tensor:
    """Return the (x, y) centers [..., 2] of `boxes` [..., 4]."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_box_iou(first: Tensor, second: Tensor, generalized: bool = False) -> Tensor:
    """Return the IoU [...], or the GIoU if `generalized`, of boxes [..., 4] that broadcast."""
    maxima, minima = torch.maximum(first, second), torch.minimum(first, second)
    intersection = compute_box_area(torch.cat([maxima[..., :2], minima[..., 2:]], -1))
    union = (compute_box_area(first) + compute_box_area(second) - intersection).clamp(min=1e-9)
    if not generalized:
        return intersection / union
    hull = compute_box_area(torch.cat([minima[..., :2], maxima[..., 2:]], -1)).clamp(min=1e-9)
    return intersection / union - (hull - union) / hull


def masks_to_boxes(masks: Tensor) -> Tensor:
    """Return normalized boxes [..., 4] of boolean `masks` [..., h, w], of area 0 if empty."""

    def find_bounds(is_occupied: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalized start and end of the true cells in the last axis; 1, 0 if none."""
        length = is_occupied.shape[-1]
        edges = torch.arange(length, device=masks.device) / length
        return (
            torch.where(is_occupied, edges, 1).amin(-1),
            torch.where(is_occupied, edges + 1 / length, 0).amax(-1),
        )

    (left, right), (top, bottom) = find_bounds(masks.any(-2)), find_bounds(masks.any(-1))
    return torch.stack([left, top, right, bottom], -1)


def compute_gaussian_weights(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return weights [..., height·width] over the cells of a feature map, which sum to 1.

    They are a Gaussian on the center of each of the normalized `boxes` [..., 4].
    """
    center, size = compute_box_centers(boxes), boxes[..., 2:] - boxes[..., :2]

    def compute_axis_weights(axis: int, length: int) -> Tensor:
        """Return each box's Gaussian weights [..., length] along `axis`: 0 is x and 1 is y."""
        cells = (torch.arange(length, device=boxes.device) + 0.5) / length
        sigma = GAUSSIAN_SIGMA_FRACTION * size[..., axis, None] + 0.25 / length
        return (-0.5 * ((cells - center[..., axis, None]) / sigma) ** 2).softmax(-1)

    rows, columns = compute_axis_weights(1, height), compute_axis_weights(0, width)
    return (rows[..., None] * columns[..., None, :]).flatten(-2)


def find_duplicate_boxes(boxes: Tensor, scores: Tensor, max_iou: float) -> Tensor:
    """Return which of `boxes` [..., N, 4] exceed `max_iou` with one of higher `scores` [..., N]."""
    is_overlapping = compute_box_iou(boxes[..., :, None, :], boxes[..., None, :, :]) > max_iou
    return (is_overlapping & (scores[..., None, :] > scores[..., :, None])).any(-1)
