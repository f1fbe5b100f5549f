"""Point sampling, so that mask costs and losses need not be computed at every pixel.

Points are (x, y), as fractions of the width and the height.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

OVERSAMPLING_FACTOR, UNCERTAIN_FRACTION = 3, 0.75
MIN_LOGIT = -20.0
"""The probability of a lower logit is negligible, and slow on a CPU if it is subnormal."""


def sample_bilinear(maps: Tensor, points: Tensor) -> Tensor:
    """Sample `maps` [M, c, h, w] bilinearly at `points` [M, P, 2]. Returns [M, c, P]."""
    # Clamping is equivalent to padding_mode="border", which MPS lacks.
    edge = 1 - 1 / points.new_tensor(maps.shape[:1:-1])
    grid = (2 * points[:, None] - 1).clamp(-edge, edge)
    return F.grid_sample(maps.float(), grid, align_corners=False)[:, :, 0]


def sample_nearest(maps: Tensor, map_indices: Tensor, points: Tensor) -> Tensor:
    """Return the values [M, P] of `maps[map_indices]` at `points` [M, P, 2], copying no map."""
    _, height, width = maps.shape
    x, y = (points[..., 0] * width).long(), (points[..., 1] * height).long()
    return maps[map_indices[:, None], y, x]


@torch.no_grad()
def sample_uncertain_points(logits: Tensor, count: int) -> Tensor:
    """Draw `count` points [M, count, 2], most of them where `logits` [M, h, w] are near zero."""
    points = torch.rand(len(logits), OVERSAMPLING_FACTOR * count, 2, device=logits.device)
    uncertain_count = int(UNCERTAIN_FRACTION * count)
    chosen = (
        sample_bilinear(logits[:, None], points)[:, 0]
        .abs()
        .topk(uncertain_count, largest=False, sorted=False)[1]
    )
    uniform_points = torch.rand_like(points[:, : count - uncertain_count])
    return torch.cat([points.gather(1, chosen[..., None].expand(-1, -1, 2)), uniform_points], 1)


def compute_bce_and_dice(logits: Tensor, targets: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pairwise BCE and dice [..., N, K] of `logits` [..., N, P] and `targets` [...,
    K, P]. Only the points in `valid` [..., 1, P] count."""
    with torch.autocast(logits.device.type, enabled=False):  # These sums overflow half precision.
        logits, valid = logits.float(), valid.float()
        bounded = logits.clamp(min=MIN_LOGIT)
        targets, probabilities = (targets * valid).transpose(-1, -2), bounded.sigmoid() * valid
        # BCE is softplus(x) − x·y, which makes the pairwise term one product.
        bce = (F.softplus(bounded) * valid).sum(-1, keepdim=True) - logits @ targets
        sizes = probabilities.sum(-1, keepdim=True) + targets.sum(-2, keepdim=True)
        dice = 1 - (2 * probabilities @ targets + 1) / (sizes + 1)
        return bce / valid.sum(-1, keepdim=True).clamp(min=1), dice
