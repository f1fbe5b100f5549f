"""An image file of several frames as a source: a TIFF stack, or an animated WebP or AVIF."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageSequence

from carq_cli.errors import CarqError
from carq_cli.media.bit_depth import SampleRange, estimate_sample_range, select_evenly
from carq_cli.media.frame_range import select_frames
from carq_cli.media.images import (
    decode_image,
    has_deep_samples,
    open_image,
    read_deep_samples,
    read_image_size,
)
from carq_cli.media.limits import check_frame_size
from carq_cli.media.source import DecodedFrame

_SUBFILE_TYPE_TAG, _THUMBNAIL_OR_MASK_FLAGS = 254, 0b101


def list_pages(image: Image.Image) -> list[int]:
    """Return the numbers of the pages of `image` that are frames, not thumbnails or masks."""
    # A camera's MPO is a JPEG with a thumbnail or a depth map behind it.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return [0]
    if image.format != "TIFF":
        return list(range(getattr(image, "n_frames", 1)))
    pages = [0]
    try:
        with warnings.catch_warnings(action="ignore"):
            for page in islice(ImageSequence.Iterator(image), 1, None):
                if not page.getexif().get(_SUBFILE_TYPE_TAG, 0) & _THUMBNAIL_OR_MASK_FLAGS:
                    pages.append(page.tell())
    except (OSError, SyntaxError, TypeError, ValueError):  # Pillow's errors for a damaged page.
        pages.append(pages[-1] + 1)  # Reading this page reports the damage.
    return pages


class MultipageSource:
    """A `FrameSource` for the `pages` of one image file."""

    seekable = True

    def __init__(self, path: Path, pages: list[int]) -> None:
        self.path: Path | None = path
        self.name = path.stem
        self.incomplete: str | None = None
        self.width, self.height = read_image_size(path)
        self._file, self._pages = path, pages

    def count_frames(
        self, start: float = 0.0, end: float | None = None, stride: int = 1
    ) -> int | None:
        """Return the number of frames at `stride`, or None if `start` or `end` is set."""
        return None if start or end else -(-len(self._pages) // stride)

    def pictures(
        self, start: float = 0.0, end: float | None = None, stride: int = 1, after: int = -1
    ) -> Iterator[DecodedFrame]:
        """Yield the pages that the arguments select, as in `FrameSource.pictures`.

        Each is resized to the first page's size. A damaged page ends the frames and sets
        `incomplete`.
        """
        index = after + 1
        try:
            with open_image(self._file) as image:
                for index, time, page in select_frames(
                    self._enumerate_pages(image), start, end, stride, after
                ):
                    image.seek(page)
                    check_frame_size(self._file, *image.size)
                    pixels = decode_image(image, self._file, self._sample_range)
                    yield DecodedFrame(index, cv2.resize(pixels, (self.width, self.height)), time)
        except (CarqError, EOFError, TypeError):
            self.incomplete = self.incomplete or f"damaged or cut short near frame {index}"

    @cached_property
    def _sample_range(self) -> SampleRange | None:
        """The range of the sampled pages with over 8 bits per sample, or None if there are none."""
        return estimate_sample_range(self._read_sampled_pages())

    def _read_sampled_pages(self) -> Iterator[np.ndarray]:
        """Yield the samples of evenly spaced TIFF pages of over 8 bits, up to a damaged page."""
        # `pictures` reports a damaged page when it reaches it.
        with suppress(CarqError, EOFError, TypeError), open_image(self._file) as image:
            for page in select_evenly(self._pages) if image.format == "TIFF" else ():
                image.seek(page)
                check_frame_size(self._file, *image.size)
                if has_deep_samples(image):
                    yield read_deep_samples(image, self._file)

    def _enumerate_pages(self, image: Image.Image) -> Iterator[tuple[int, float | None, int]]:
        """Yield each frame's index, time in seconds and page number.

        The time is None in a TIFF, and after the first frame of an animation without durations.
        """
        for index, page in enumerate(self._pages):
            if image.format == "TIFF":
                yield index, None, page
            else:  # Each frame depends on the previous one, and has a timestamp once decoded.
                image.seek(page)
                image.load()
                time = image.info["timestamp"] / 1000
                # Some animations have no durations.
                yield index, time if time or not index else None, page
