"""The crop of the frame in which each object is segmented.

Boxes are arrays of left, top, right and bottom, in frame pixels.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from carq_cli.propagation.budget import TokenBudget

MAX_ASPECT_RATIO = 1.8
"""A crop is resized to a square. SAM was trained on 16:9 frames that were resized so."""
MIN_MARGIN_TOKENS = 2.0


class SearchRegion(NamedTuple):
    """A crop of the frame, in pixels, that is resized to `side` × `side` tokens."""

    left: int
    top: int
    right: int
    bottom: int
    side: int

    @property
    def box(self) -> np.ndarray:
        """The crop's left, top, right and bottom [4] in frame pixels."""
        return np.array(self[:4], float)

    @property
    def size(self) -> np.ndarray:
        """The crop's width and height in frame pixels."""
        return np.array([self.right - self.left, self.bottom - self.top], float)

    def normalize_points(self, points: ArrayLike) -> np.ndarray:
        """Convert x and y [..., 2] from frame pixels to fractions of the crop."""
        return (np.asarray(points) - self[:2]) / self.size


class RegionTarget(NamedTuple):
    """An object that is expected in `box`. Its `thickness` is twice its area over its perimeter."""

    box: np.ndarray
    thickness: float


def get_full_frame_region(frame_size: np.ndarray, budget: TokenBudget) -> SearchRegion:
    """Return the region of a whole frame, whose width and height are `frame_size`."""
    preferred_side = np.sqrt(frame_size.prod()) / budget.min_token_size
    sides = sorted(budget.batch_sizes)
    side = next((side for side in sides if side >= preferred_side), sides[-1])
    return SearchRegion(0, 0, int(frame_size[0]), int(frame_size[1]), side)


def plan_regions(
    targets: Mapping[int, RegionTarget], frame_size: np.ndarray, budget: TokenBudget
) -> dict[int, SearchRegion]:
    """Return a region around each target, by id. Thin objects get more tokens than compact ones."""
    if not targets:
        return {}
    boxes = np.stack([target.box for target in targets.values()]).reshape(-1, 2, 2)
    boxes = boxes.clip(0, frame_size)
    box_sizes = np.maximum(boxes[:, 1] - boxes[:, 0], 1)
    thicknesses = np.array([target.thickness for target in targets.values()])
    token_sizes = np.maximum(budget.token_size_ratio * thicknesses, budget.min_token_size)
    margins = budget.context_ratio * np.sqrt(box_sizes.prod(1))
    sizes = box_sizes + 2 * np.maximum(margins, MIN_MARGIN_TOKENS * token_sizes)[:, None]
    sizes = np.minimum(np.maximum(sizes, sizes[:, ::-1] / MAX_ASPECT_RATIO), frame_size)
    sides = budget.assign_sides(np.sqrt(sizes.prod(1)) / token_sizes)
    # Tokens that the bucket has to spare go to context, not to further magnification.
    growth = np.maximum(budget.min_token_size * np.array(sides) / np.sqrt(sizes.prod(1)), 1)
    sizes = np.minimum(sizes * growth[:, None], frame_size).round()
    corners = (boxes.mean(1) - sizes / 2).round().clip(0, frame_size - sizes)
    edges = np.hstack([corners, corners + sizes]).astype(int).tolist()
    return {
        id: SearchRegion(left, top, right, bottom, side)
        for id, (left, top, right, bottom), side in zip(targets, edges, sides, strict=True)
    }
