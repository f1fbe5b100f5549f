"""How many tokens a device spends on each object, and the input shapes that result."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

MIN_DRAWING_TOKENS = 7
"""Along an object that is drawn from a prompt. With fewer, its mask takes in its surroundings."""


@dataclass(frozen=True)
class TokenBudget:
    """A token is 16×16 pixels of the network's input, which is a square crop of the frame."""

    batch_sizes: Mapping[int, tuple[int, ...]]
    """The only input shapes: for each side in tokens (a bucket), its batch sizes, ascending."""
    pads_batches: bool
    """Whether a batch is padded to the next batch size, or else split into exact sizes."""
    frame_tokens: int
    """Shared by all objects of a frame. Each gets at least the smallest bucket."""
    token_size_ratio: float
    """The preferred size of a token in the frame, relative to the object's thickness."""
    min_token_size: float
    """In frame pixels. Magnifying any further shows only blur."""
    context_ratio: float
    """The margin on each side of an object, relative to the geometric mean of its box's sides."""
    max_crop_side: int
    """The largest bucket for a crop. A full frame may use a larger one."""
    max_memory_side: int
    """Memories of larger crops are subsampled to this many tokens per side."""
    search_interval: int
    """The frames between two searches of the full frame for a lost object."""
    max_refined_objects: int
    """How many of a frame's objects `--refine` redraws, largest first."""
    min_refined_area: int
    """In pixels. `--refine` only fills the gaps of a smaller object."""

    def scale_tokens(self, factor: float) -> "TokenBudget":
        """Return this budget with `frame_tokens` multiplied by `factor`."""
        return replace(self, frame_tokens=round(factor * self.frame_tokens))

    def reserve_tokens(self, object_count: int) -> "TokenBudget":
        """Return this budget without the smallest bucket's tokens for `object_count` objects."""
        reserved = object_count * min(self.batch_sizes) ** 2
        return replace(self, frame_tokens=self.frame_tokens - reserved)

    def magnify_for_drawing(self, object_length: float) -> "TokenBudget":
        """Return this budget with tokens small enough to outline an object of that many pixels.

        Tracking keeps the larger tokens, whose crop leaves the object room to move.
        """
        token_size = np.clip(object_length / MIN_DRAWING_TOKENS, 1, self.min_token_size)
        return replace(self, min_token_size=float(token_size))

    def assign_sides(self, preferred_sides: Sequence[float]) -> list[int]:
        """Return the bucket nearest to each preferred side, capped to fit `frame_tokens`."""
        buckets = np.array(sorted(side for side in self.batch_sizes if side <= self.max_crop_side))
        distances = np.abs(np.log(np.reshape(preferred_sides, (-1, 1)) / buckets))
        sides = buckets[distances.argmin(1)]
        fits = (np.minimum(sides, buckets[:, None]) ** 2).sum(1) <= self.frame_tokens
        return np.minimum(sides, buckets[fits].max(initial=buckets[0])).tolist()

    def split_batches(self, side: int, count: int) -> list[int]:
        """Return the batch sizes that cover `count` objects of the bucket `side`."""
        sizes, batches = self.batch_sizes[side], []
        while count > 0:
            if self.pads_batches:
                batches.append(next((size for size in sizes if size >= count), sizes[-1]))
            else:
                batches.append(max(size for size in sizes if size <= count))
            count -= batches[-1]
        return batches


CPU_BUDGET = TokenBudget(
    batch_sizes={14: (1, 2, 3, 5), 18: (1, 2, 3), 22: (1, 2), 28: (1,), 40: (1,)},
    pads_batches=False,
    frame_tokens=1800,
    token_size_ratio=0.3,
    min_token_size=5.0,
    context_ratio=0.2,
    max_crop_side=28,
    max_memory_side=28,
    search_interval=4,
    max_refined_objects=12,
    min_refined_area=48**2,
)
GPU_BUDGET = TokenBudget(
    batch_sizes={28: (4, 10, 16), 42: (1, 3), 56: (1, 2), 64: (1,)},
    pads_batches=True,
    frame_tokens=7000,
    token_size_ratio=0.2,
    min_token_size=4.0,
    context_ratio=0.3,
    max_crop_side=64,
    max_memory_side=64,
    search_interval=2,
    max_refined_objects=sys.maxsize,
    min_refined_area=10**2,
)
