"""The loss of the `dinov2` family's pixel map: its foreground, its centers and its anchors."""

import torch
from torch import Tensor
from torch.nn import functional as F

from carq_cli.model.anchored.pixel_decoder import (
    ANCHOR,
    CELL_SIZE,
    CENTER,
    FOREGROUND,
    compute_cell_coordinates,
)
from carq_cli.training.data.augmentation import IGNORE_ID

MIN_VARIANCE = 0.25
"""Added to each object's variance, in cells², so that an object of one cell has a spread."""
CENTER_PRECISION = 2.0
"""A center's target is exp(−this · d²), at d standard deviations of the object."""
MIN_NORMALIZER = 50.0
"""In cells. It bounds the loss of a sample that has few or no objects."""


def compute_target_anchors(masks: Tensor, coordinates: Tensor) -> Tensor:
    """Return anchors [..., K, 4] of `masks` [..., K, P] over the cells `coordinates` [2, P]."""
    weights = masks / masks.sum(-1, keepdim=True).clamp(min=1)
    centroids = weights @ coordinates.T
    variances = (weights @ coordinates.T**2 - centroids**2).clamp(min=0) + MIN_VARIANCE
    return torch.cat([variances.log() / 2, centroids], -1)


def compute_anchor_loss(pixels: Tensor, id_maps: Tensor, object_count: int) -> Tensor:
    """Return the mean loss over the samples of the pixel maps `pixels` [B, F, D, H/4, W/4].

    `id_maps` [B, F, H, W] number up to `object_count` objects, as in `Sample`.
    """
    cells, coordinates = pixels.flatten(3), compute_cell_coordinates(pixels).flatten(1)
    ids = id_maps[..., CELL_SIZE // 2 :: CELL_SIZE, CELL_SIZE // 2 :: CELL_SIZE].flatten(2)
    masks = (ids[:, :, None] == torch.arange(object_count, device=ids.device)[:, None] + 1).float()
    # Each cell's target is the anchor of its object, or zero on the background.
    targets = compute_target_anchors(masks, coordinates).mT @ masks
    log_spread, centroid = targets.split(2, 2)
    foreground, is_valid = (ids > 0).float(), ids != IGNORE_ID

    distances = ((coordinates - centroid) / log_spread.exp()).square().sum(2)
    centers = (-CENTER_PRECISION * distances).clamp(min=-30).exp() * foreground
    dense_loss = sum(
        weight * F.binary_cross_entropy_with_logits(cells[:, :, channel], target, reduction="none")
        for channel, target, weight in ((FOREGROUND, foreground, 1), (CENTER, centers, 2))
    )
    normalizer = foreground.sum((1, 2)) + MIN_NORMALIZER
    dense_loss = (dense_loss * is_valid).sum((1, 2)) / normalizer

    # Every object has the same weight, and a centroid's error is in its standard deviations.
    areas = masks.sum(3, keepdim=True)
    mask_counts = (areas > 0).sum((1, 2))[..., None].clamp(min=1)
    weights = (masks / areas.clamp(min=1)).sum(2) / mask_counts
    scales = torch.cat([torch.ones_like(log_spread), log_spread.exp()], 2)
    errors = ((cells[:, :, ANCHOR] - targets) / scales).abs().sum(2)
    return (dense_loss + (errors * weights).sum((1, 2))).mean()
