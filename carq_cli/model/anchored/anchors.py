"""Operations on anchors [B, N, 4], which are log σx, log σy, x and y, as in the pixel map.

`pixels` is always one frame's pixel map [B, D, h, w]. Every shape is constant, so these functions
can be captured in a CUDA graph.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from carq_cli.model.anchored.pixel_decoder import ANCHOR, CENTER, FOREGROUND, MONOMIALS

MIN_SUPPORT = 0.05
"""The weight, in cells, of an anchor's previous value. An anchor with no object stays in place."""
MIN_SCORE = 1e-20
MIN_LOGIT = -20.0
"""Lower logits would give subnormal products, which are many times slower on a CPU."""


def compute_distance_coefficients(anchors: Tensor, precision: Tensor | float = 1.0) -> Tensor:
    """Return coefficients [..., 5] of the `MONOMIALS` for each of `anchors` [..., 4].

    Their product is −`precision` times the squared distance, in standard deviations, between the
    anchor and the centroid that a cell predicts.
    """
    log_spread, centroid = anchors.split(2, -1)
    weight = precision * (-2 * log_spread).exp()
    constant = (weight * centroid * centroid).sum(-1, keepdim=True)
    return torch.cat([2 * weight * centroid, -weight, -constant], -1)


def shift_anchors(
    anchors: Tensor, mask_logits: Tensor, pixels: Tensor, sharpness: float, scores: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Move `anchors` to the mean of the anchors that their cells predict: a step of mean shift.

    A foreground cell's weight follows `mask_logits` [B, N, h·w], and a lower `sharpness` extends it
    beyond the mask. With `scores` [B, N, 1], the queries compete for each cell. Returns the new
    anchors, the mean [B, N, D] of each query's cells, and their total weight [B, N, 1].
    """
    cells = pixels.flatten(2)
    foreground = cells[:, FOREGROUND, None]
    affinity = mask_logits - foreground
    weights = (sharpness * affinity).clamp(min=MIN_LOGIT).sigmoid()
    weights = weights * foreground.clamp(min=MIN_LOGIT / 2).sigmoid().square()
    if scores is not None:
        logits = affinity + scores.clamp(min=MIN_SCORE).log()
        weights = weights * (logits - logits.amax(1, True)).clamp(min=MIN_LOGIT).softmax(1)
    support = weights.sum(2, keepdim=True) + MIN_SUPPORT
    means = weights @ cells.mT / support
    return means[..., ANCHOR] + anchors * MIN_SUPPORT / support, means, support


def find_peaks(pixels: Tensor, anchors: Tensor, is_carried: Tensor) -> tuple[Tensor, Tensor]:
    """Return an anchor [B, N, 4] and a score [B, N] for each query where `is_carried` is false.

    They are the highest local maxima of the `CENTER` channel that no carried anchor covers.
    """
    cells, centers = pixels.flatten(2), pixels[:, CENTER, None]
    is_peak = (centers == F.max_pool2d(centers, 3, 1, 1)).flatten(1)
    log_overlaps = compute_distance_coefficients(anchors, 0.5) @ cells[:, MONOMIALS]
    coverage = (log_overlaps.clamp(min=MIN_LOGIT).exp() * is_carried[..., None]).amax(1)
    candidates = cells[:, CENTER].sigmoid() * is_peak * (1 - coverage)
    scores, indices = candidates.topk(min(anchors.shape[1], cells.shape[2]))
    ranks = ((~is_carried).long().cumsum(1) - 1).clamp(0, scores.shape[1] - 1)
    indices = indices.gather(1, ranks)[..., None].expand_as(anchors)
    return cells[:, ANCHOR].mT.gather(1, indices), scores.gather(1, ranks)


def compute_duplicate_scores(anchors: Tensor, priorities: Tensor) -> Tensor:
    """Return each anchor's greatest overlap [B, N], from 0 to 1, with one of a higher priority.

    Equal `priorities` [B, N] are ordered by index.
    """
    log_spread, centroid = anchors.split(2, -1)
    spread = torch.minimum(log_spread[:, :, None], log_spread[:, None]).exp()
    distances = ((centroid[:, :, None] - centroid[:, None]) / spread).square().sum(-1)
    own, other = priorities[:, :, None], priorities[:, None]
    indices = torch.arange(anchors.shape[1], device=anchors.device)
    is_outranked = (other > own) | ((other == own) & (indices < indices[:, None]))
    return ((-distances / 2).clamp(min=MIN_LOGIT).exp() * is_outranked).amax(2)


def sample_center_scores(pixels: Tensor, anchors: Tensor) -> Tensor:
    """Return the `CENTER` probability [B, N] at the centroid of each of `anchors`."""
    height, width = pixels.shape[2:]
    grid = torch.stack([anchors[..., 2] * 2 / width, anchors[..., 3] * 2 / height], -1)
    scores = F.grid_sample(pixels[:, CENTER, None].sigmoid(), grid[:, None], align_corners=False)
    return scores[:, 0, 0]
