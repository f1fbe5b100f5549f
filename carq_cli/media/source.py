"""The `FrameSource` protocol, and the frames that it yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np


@dataclass(frozen=True, slots=True)
class DecodedFrame:
    """One decoded frame. `index`, `time` and `name` are as in `Frame`."""

    index: int
    pixels: np.ndarray
    """RGB uint8 [H, W, 3], as a player displays it."""
    time: float | None = None
    name: str | None = None


class FrameSource(Protocol):
    """A sequence of frames of one size."""

    name: str
    path: Path | None
    width: int
    height: int
    seekable: bool
    """Whether `pictures` can be called again. A pipe yields each frame once."""
    incomplete: str | None
    """The reason why some frames could not be read. Valid once `pictures` is exhausted."""

    def pictures(
        self, start: float = 0.0, end: float | None = None, stride: int = 1, after: int = -1
    ) -> Iterator[DecodedFrame]:
        """Yield every `stride`-th frame from `start` up to `end` seconds.

        Frames whose index is at most `after`, which a resumed run already has, are skipped.
        """
        ...
