"""Appearance descriptors, which distinguish objects of one class."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from carq_cli.model.features import WindowedMasks
from carq_cli.model.heads import compute_sample_coordinates, crop_feature_map

POOL_SIZE, BAND_COUNT = 12, 3


def compute_appearance(
    feature_maps: Sequence[Tensor], boxes: Tensor, masks: WindowedMasks
) -> Tensor:
    """Return unit-length descriptors [K, BAND_COUNT, Σc] of K objects in one frame.

    Each of `feature_maps` [c, h, w] is averaged over the top, middle and bottom bands of each of
    `boxes` [K, 4], weighted by `masks`. Boxes are fractions of the frame.
    """
    origin, size = masks.windows[:, :2], masks.windows[:, 2:] - masks.windows[:, :2]
    relative_boxes = (boxes - origin.repeat(1, 2)) / size.repeat(1, 2)
    x, y = compute_sample_coordinates(relative_boxes, POOL_SIZE)
    grid = torch.stack(torch.broadcast_tensors(x, y), -1)
    weights = F.grid_sample(masks.logits[:, None].float(), grid, align_corners=False)
    weights = weights.sigmoid().square().view(len(boxes), 1, BAND_COUNT, -1) + 1e-4
    descriptors = []
    for feature_map in feature_maps:
        crops = crop_feature_map(feature_map, boxes, POOL_SIZE).reshape(
            len(boxes), len(feature_map), BAND_COUNT, -1
        )
        descriptors.append(F.normalize(((crops * weights).sum(3) / weights.sum(3)).flatten(1)))
    return F.normalize(torch.cat(descriptors, 1)).unflatten(1, (-1, BAND_COUNT)).transpose(1, 2)
