"""The maximum frame size, which bounds memory use on malformed input."""

from pathlib import Path

from carq_cli.errors import CarqError

MAX_FRAME_PIXELS = 8192 * 8192


def build_size_error(path: Path) -> CarqError:
    """Return the error for a frame of `path` that exceeds `MAX_FRAME_PIXELS`."""
    return CarqError(f"{path}: the frame size exceeds carq's limit of 8192×8192 pixels in total")


def check_frame_size(path: Path, width: int, height: int) -> None:
    """Raise a `CarqError` that names `path` if `width` × `height` exceeds `MAX_FRAME_PIXELS`."""
    if width * height > MAX_FRAME_PIXELS:
        raise build_size_error(path)
