"""A frame source over RGB arrays that a Python program supplies."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from carq_cli.media.frame_range import select_frames
from carq_cli.media.limits import MAX_FRAME_PIXELS
from carq_cli.media.source import DecodedFrame


class ArraySource:
    """A `FrameSource` that reads `arrays` once, at `frame_rate` frames per second.

    It ends at an invalid array, which `incomplete` then describes. `width` and `height` are 0 if
    there is no valid first array.
    """

    name = "arrays"
    path: Path | None = None
    seekable = False

    def __init__(self, arrays: Iterable[ArrayLike], frame_rate: float) -> None:
        self.incomplete: str | None = None
        self.height = self.width = 0
        frames = self._read_arrays(arrays, frame_rate)
        self._frames = chain(list(islice(frames, 1)), frames)  # The first array gives the size.

    def pictures(
        self, start: float = 0.0, end: float | None = None, stride: int = 1, after: int = -1
    ) -> Iterator[DecodedFrame]:
        """Yield the frames that the arguments select, as in `FrameSource.pictures`."""
        for index, time, pixels in select_frames(self._frames, start, end, stride, after):
            yield DecodedFrame(index, pixels, time)

    def _read_arrays(
        self, arrays: Iterable[ArrayLike], frame_rate: float
    ) -> Iterator[tuple[int, float, np.ndarray]]:
        """Yield (index, time in seconds, pixels) for each of `arrays`, up to an invalid one."""
        for index, array in enumerate(arrays):
            # A copy, because frames wait for a keyframe and a camera may reuse its buffer.
            pixels = np.asarray(array).copy()
            if problem := self._describe_invalid_pixels(pixels):
                self.incomplete = f"frame {index} {problem}"
                return
            self.height, self.width = pixels.shape[:2]
            yield index, index / frame_rate, pixels

    def _describe_invalid_pixels(self, pixels: np.ndarray) -> str | None:
        """Return why `pixels` cannot be the next frame, or None if it can."""
        if pixels.dtype.kind in "OSU":
            return "is not an array of pixels; to annotate a file, use segment()"
        if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            is_image_row = pixels.ndim == 2 and pixels.shape[1] == 3
            hint = "; pass a single image as [image]" if is_image_row else ""
            return f"has shape {pixels.shape}, not RGB (height, width, 3){hint}"
        if pixels.dtype != np.uint8:
            return f"has dtype {pixels.dtype}, not uint8 with values from 0 to 255"
        height, width = pixels.shape[:2]
        if self.width and (width, height) != (self.width, self.height):
            return f"is {width}×{height}, but the frames before it are {self.width}×{self.height}"
        if width * height > MAX_FRAME_PIXELS:
            return f"is {width}×{height}, which is over the limit of {MAX_FRAME_PIXELS:,} pixels"
        return None
