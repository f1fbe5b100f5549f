"""Reading image files, and an image or a directory of images as a frame source."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from carq_cli.errors import CarqError
from carq_cli.media.bit_depth import (
    SampleRange,
    estimate_sample_range,
    select_evenly,
    to_eight_bits,
)
from carq_cli.media.frame_range import select_frames
from carq_cli.media.limits import build_size_error, check_frame_size
from carq_cli.media.ordering import argsort_stems
from carq_cli.media.source import DecodedFrame
from carq_cli.storage.files import wrap_read_errors

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Without this list, Pillow would pass a PostScript file named .jpg to Ghostscript.
_ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")


def list_files(directory: Path, suffixes: frozenset[str]) -> list[Path]:
    """List the files in `directory` with one of `suffixes`, in the order of `argsort_stems`.

    Hidden files, such as macOS's `._1.jpg`, are skipped.
    """
    with wrap_read_errors(directory):
        candidates = (path for path in directory.iterdir() if path.suffix.lower() in suffixes)
        files = [path for path in candidates if path.name[0] != "." and not path.is_dir()]
    files.sort(key=lambda path: path.name)
    return [files[index] for index in argsort_stems([path.stem for path in files])]


def list_input_files(path: Path) -> list[Path]:
    """Return the image files in `path` if it is a directory, and otherwise `path` itself."""
    return list_files(path, IMAGE_SUFFIXES) if path.is_dir() else [path]


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open the image at `path`, reading only its header. Raise `CarqError` if it is invalid."""
    with wrap_read_errors(path):
        try:
            with warnings.catch_warnings(action="ignore"):  # The size is checked below.
                image = Image.open(path, formats=_ALLOWED_FORMATS)
            with image:
                check_frame_size(path, *image.size)
                yield image
        except Image.DecompressionBombError as error:
            raise build_size_error(path) from error
        except (UnidentifiedImageError, SyntaxError) as error:
            raise CarqError(f"{path}: not an image, or a damaged one") from error


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the displayed width and height of the image at `path`, from its header."""
    with open_image(path) as image:
        return get_displayed_size(image)


def get_displayed_size(image: Image.Image) -> tuple[int, int]:
    """Return the width and height of `image` after its EXIF orientation is applied."""
    # The base method reads the header alone; PNG's own would decode every pixel.
    is_transposed = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size[::-1] if is_transposed and image.format != "TIFF" else image.size


def read_image(path: Path) -> np.ndarray:
    """Read the image at `path` as RGB uint8 [H, W, 3], upright and composited on white."""
    with open_image(path) as image:
        return decode_image(image, path)


def read_directory_frame(path: Path) -> np.ndarray:
    """Read `path` like `read_image`, scaling samples of over 8 bits by its directory's range."""
    with open_image(path) as image:
        if not has_deep_samples(image):
            return decode_image(image, path)
        directory = path.parent.absolute()
        sample_range = _estimate_directory_range(
            directory, directory.stat().st_mtime_ns, image.mode, get_displayed_size(image)
        )
        return decode_image(image, path, sample_range)


@lru_cache(256)
def _list_sampled_files(directory: Path, modified_ns: int) -> list[Path]:
    """List evenly spaced images of `directory`. `modified_ns` only invalidates the cache."""
    return select_evenly(list_files(directory, IMAGE_SUFFIXES))


@lru_cache(256)
def _estimate_directory_range(
    directory: Path, modified_ns: int, mode: str, size: tuple[int, int]
) -> SampleRange | None:
    """Estimate the range of the sampled files with this `mode` and `size`, if there are any."""

    def read_frames() -> Iterator[np.ndarray]:
        """Yield the samples of each sampled file that is readable and has `mode` and `size`."""
        for file in _list_sampled_files(directory, modified_ns):
            with suppress(CarqError), open_image(file) as image:
                if has_deep_samples(image) and (image.mode, get_displayed_size(image)) == (
                    mode,
                    size,
                ):
                    yield read_deep_samples(image, file)

    return estimate_sample_range(read_frames())


def has_deep_samples(image: Image.Image) -> bool:
    """Return whether the current page, not yet loaded, has more than 8 bits per sample."""
    is_deep_rgb = image.mode == "RGB" and ";16" in str(getattr(image, "tile", ""))
    return image.mode[0] in "IF" or (is_deep_rgb and image.format != "BMP")  # BMP: 16 per pixel


def read_deep_samples(image: Image.Image, path: Path) -> np.ndarray:
    """Return the upright, unscaled samples of the current page: [H, W] or RGB [H, W, 3]."""
    if image.mode != "RGB":
        return np.asarray(_apply_orientation(image))
    # Pillow would keep only the top 8 bits.
    page, flags = image.tell(), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    _, pages = cv2.imdecodemulti(np.memmap(path, mode="r"), flags, range=(page, page + 1))
    if not pages:
        raise CarqError(f"{path}: not an image, or a damaged one")
    return cv2.cvtColor(pages[0], cv2.COLOR_BGR2RGB)


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Return `image` rotated and flipped by its EXIF orientation, or itself if it has none."""
    if ExifTags.Base.Orientation in image.getexif():
        return ImageOps.exif_transpose(image) or image
    return image


def decode_image(
    image: Image.Image, path: Path, sample_range: SampleRange | None = None
) -> np.ndarray:
    """Decode the current page of `image`, opened from `path`, like `read_image`.

    `sample_range` scales samples of more than 8 bits, and defaults to the page's own range.
    """
    if has_deep_samples(image):
        samples = read_deep_samples(image, path)
        image = Image.fromarray(to_eight_bits(samples, sample_range))
    else:
        image = _apply_orientation(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


class ImageSequenceSource:
    """A `FrameSource` for one image, or for a directory of images of the same size."""

    seekable = True

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        """Read the frame size from `files`. Raise `CarqError` if sizes differ or none is read."""
        self.path: Path | None = path
        self.name = path.resolve().name if path.is_dir() else path.stem
        self.files = files
        self.incomplete: str | None = None
        sizes: dict[tuple[int, int], str] = {}
        for file in files:
            try:
                sizes.setdefault(read_image_size(file), file.name)
            except CarqError:
                if file == files[-1] and not sizes:
                    raise
        if len(sizes) > 1:
            description = " and ".join(
                f"{name} is {w}×{h}" for (w, h), name in list(sizes.items())[:2]
            )
            raise CarqError(f"{path}: the frames differ in size: {description}")
        self.width, self.height = next(iter(sizes))

    def count_frames(
        self, start: float = 0.0, end: float | None = None, stride: int = 1
    ) -> int | None:
        """Return the number of files that `pictures` selects with these arguments."""
        return sum(1 for _ in select_frames(self._enumerate_files(), start, end, stride, -1))

    def pictures(
        self, start: float = 0.0, end: float | None = None, stride: int = 1, after: int = -1
    ) -> Iterator[DecodedFrame]:
        """Yield the images that the arguments select, as in `FrameSource.pictures`.

        An unreadable file is skipped, and the first one is named in `incomplete`.
        """
        for index, _, file in select_frames(self._enumerate_files(), start, end, stride, after):
            try:
                pixels = read_image(file) if file == self.path else read_directory_frame(file)
            except CarqError:
                self.incomplete = self.incomplete or f"{file.name!a} cannot be read"
            else:
                yield DecodedFrame(index, pixels, name=None if file == self.path else file.name)

    def _enumerate_files(self) -> Iterator[tuple[int, None, Path]]:
        """Yield (index, None, path) for each file. None is the time, which images lack."""
        return ((index, None, file) for index, file in enumerate(self.files))
