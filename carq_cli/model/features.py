"""The tensors that pass between a network's stages. Journals store these field names."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor


class Features(NamedTuple):
    """Encoded frames. Every tensor is [B, T, channels, h, w], oldest frame first."""

    levels: tuple[Tensor, ...]
    """The maps that the queries attend to, coarsest first."""
    guides: tuple[Tensor, ...] = ()
    """For masked attention: the mask features resized to each level. Resizing is linear, so a
    query's product with these equals its resized mask, and costs much less."""
    pixels: tuple[Tensor, ...] = ()
    """The maps that masks are predicted from."""

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> "Features":
        """Return the features with `transform` applied to every tensor."""
        return Features(*(tuple(transform(x) for x in group) for group in self))

    def split_batch(self) -> list["Features"]:
        """Split the batch into B features with a batch size of 1."""
        return [self.map_tensors(itemgetter(slice(b, b + 1))) for b in range(len(self.levels[0]))]

    @staticmethod
    def concatenate_all(parts: Sequence["Features"], dim: int) -> "Features":
        """Concatenate `parts` along the batch (`dim` 0) or time (`dim` 1)."""
        return Features(
            *(
                tuple(torch.cat(maps, dim) for maps in zip(*groups, strict=True))
                for groups in zip(*parts, strict=True)
            )
        )


class DecoderState(NamedTuple):
    """The state that the decoder passes from one frame to the next. Its shapes are constant."""

    queries: Tensor
    """[B, N, C]: the last block's output."""
    carried: Tensor
    """[B, N] bool: which `queries` are propagated. The others restart from the learned queries."""
    bank: Features
    """The last T − 1 frames, without `pixels`."""
    filled: Tensor
    """[T − 1] bool: false for the frames of `bank` that precede the start of the video."""


class WindowedMasks(NamedTuple):
    """Masks that each cover a window of the frame, and are empty outside it."""

    windows: Tensor
    """[K, 4]: left, top, right, bottom, as fractions of the frame. May extend outside it."""
    logits: Tensor
    """[K, h, w]."""
