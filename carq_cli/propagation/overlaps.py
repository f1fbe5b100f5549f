"""Joint assignment of pixels that several objects' masks claim.

A pixel goes to the object with the highest log posterior: its mask logit plus the log density of
a Gaussian at the object's expected position. The density separates look-alikes by motion, and
favours a small object over a large one under it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from carq_cli.propagation.masks import MaskCrop

LOGIT_WEIGHT, MAX_LOGIT = 0.4, 6.0
"""Between two confident masks the logits are noise, so they are capped."""
POSITION_VARIANCE_RATIO = 0.05
"""The uncertainty of the expected position, relative to the trace of the mask's covariance."""
MIN_KEPT_RATIO = 0.3
"""An object that keeps less of its mask has jumped onto another object, and gets no mask."""


@dataclass(frozen=True)
class PixelClaim:
    mask: MaskCrop
    logits: np.ndarray | None
    """At each of `mask.pixels`. None for a user's mask, which loses no pixel."""
    center: np.ndarray
    covariance: np.ndarray
    """With `center`, the Gaussian that describes where the object is expected."""
    min_area: float = 1.0
    """With fewer pixels left, the claim is withdrawn."""
    priority: float = 0.0
    """Added to the log posterior."""

    def compute_log_posterior(self, x: np.ndarray, y: np.ndarray) -> np.ndarray | float:
        """Return the unnormalised log posterior at the frame's pixels `x` and `y` [N].

        It is infinite for a user's mask, which has no logits.
        """
        if self.logits is None:
            return np.inf
        logits = np.minimum(self.logits[y - self.mask.top, x - self.mask.left], MAX_LOGIT)
        density = compute_log_density(x, y, self.center, self.covariance)
        return LOGIT_WEIGHT * logits + density + self.priority


def compute_log_density(
    x: np.ndarray, y: np.ndarray, center: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """Return the log density, up to a constant, of an object's Gaussian at pixels `x`, `y` [N]."""
    variance = POSITION_VARIANCE_RATIO * np.trace(covariance) + 1
    (xx, xy), (_, yy) = covariance + variance * np.eye(2)
    dx, dy, determinant = x + 0.5 - center[0], y + 0.5 - center[1], xx * yy - xy**2
    distances = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / determinant
    return -(distances + np.log(determinant)) / 2


def resolve_claims(claims: Mapping[int, PixelClaim]) -> dict[int, MaskCrop]:
    """Return the pixels that each claim wins, by id. Only users' masks may still overlap.

    A claim that keeps less than its `min_area` is omitted, and its pixels go to the others.
    """
    masks = {id: claim.mask for id, claim in claims.items()}
    boxes = {id: claim.mask.box.astype(int).tolist() for id, claim in claims.items()}
    for (first_id, first), (second_id, second) in combinations(claims.items(), 2):
        a, b = boxes[first_id], boxes[second_id]
        left, top, right, bottom = (
            max(a[0], b[0]),
            max(a[1], b[1]),
            min(a[2], b[2]),
            min(a[3], b[3]),
        )
        if left >= right or top >= bottom or (first.logits is None and second.logits is None):
            continue
        first_pixels, second_pixels = (
            m.pixels[top - m.top : bottom - m.top, left - m.left : right - m.left]
            for m in (first.mask, second.mask)
        )
        rows, columns = np.nonzero(first_pixels & second_pixels)
        x, y = columns + left, rows + top
        first_wins = np.asarray(
            first.compute_log_posterior(x, y) >= second.compute_log_posterior(x, y)
        )
        for id, lost in (first_id, ~first_wins), (second_id, first_wins):
            if lost.any():
                masks[id] = masks[id].remove_pixels(x[lost], y[lost])
    remaining = {id: claim for id, claim in claims.items() if masks[id].area >= claim.min_area}
    return masks if len(remaining) == len(claims) else resolve_claims(remaining)
