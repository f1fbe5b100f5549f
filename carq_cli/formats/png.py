"""Decodes and encodes label maps as PNG files. A color is packed as R + 256·G + 65536·B."""

import io
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from carq_cli.annotations import Frame, Video
from carq_cli.errors import CarqError
from carq_cli.mask import Mask, merge_masks, paint_masks, split_label_map
from carq_cli.media.images import list_files, open_image

_WHITE = 0xFFFFFF
PALETTE = bytes(
    sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
    for index in range(256)
    for channel in range(3)
)
"""PASCAL VOC's palette: an index's bits are interleaved over R, G and B, from their top bit."""


def get_palette_color(index: int) -> int:
    """Return entry `index` of `PALETTE` as a packed color."""
    return int.from_bytes(PALETTE[3 * index : 3 * index + 3], "little")


def read_size(path: Path) -> tuple[int, int]:
    """Return the stored (width, height) of the image `path`."""
    with open_image(path) as image:
        return image.size


def read_values(path: Path, size: tuple[int, int], as_color: bool) -> tuple[np.ndarray, bool]:
    """Return the pixel values [H, W] of `path`, and whether it is a cutout.

    Values are gray levels or palette indices; with `as_color` or several channels, packed colors as
    uint32. A cutout is a photograph whose alpha channel is the mask. Raise CarqError unless the
    image has `size` (width, height).
    """
    with open_image(path) as image:
        if image.size != size:
            raise CarqError(f"{path}: is {image.width}×{image.height}, not {size[0]}×{size[1]}")
        if not as_color and len(image.getbands()) == 1:
            return np.asarray(image.convert("L") if image.mode == "1" else image), False
        pixels = np.frombuffer(image.convert("RGBA").tobytes(), "<u4").reshape(size[::-1])
    values = pixels & _WHITE
    if as_color or (alpha := pixels >> 24).min() > 0:
        return values, False
    values[values == 0] = _WHITE
    values[alpha <= alpha.max() // 2] = 0
    if _has_flat_regions(values):
        return values, False
    return np.where(values > 0, np.uint32(_WHITE), np.uint32(0)), True


def read_masks(path: Path, size: tuple[int, int], as_color: bool = False) -> Mapping[int, Mask]:
    """Return a mask for each non-zero value that `read_values` finds in `path`."""
    return split_label_map(read_values(path, size, as_color)[0])


def read_directory(
    directory: Path, size: tuple[int, int] | None = None
) -> tuple[tuple[int, int], list[Frame]]:
    """Read all PNGs in `directory` with `read_files`. Raise CarqError if there is none."""
    files = list_files(directory, frozenset({".png"}))
    if not files:
        raise CarqError(f"{directory}: holds no PNG files")
    return read_files(files, size)


def read_files(
    files: Sequence[Path], size: tuple[int, int] | None = None
) -> tuple[tuple[int, int], list[Frame]]:
    """Return the (width, height), and a frame named after each of `files`.

    All must have `size`, by default the first one's. Colors are mapped to small ids. If any file is
    a cutout, each file holds one object.
    """
    size = size or read_size(files[0])
    frames, color_frame_indices, is_checked, has_cutouts = [], set(), False, False
    for index, file in enumerate(files):
        values, is_cutout = read_values(file, size, as_color=False)
        has_cutouts |= is_cutout
        if not is_checked and (is_checked := bool(values.any())):
            _check_label_map(values, file)
        frames.append(Frame(index, split_label_map(values), name=file.name))
        color_frame_indices |= {index} if values.dtype == np.uint32 else set()
    if has_cutouts:
        return size, [
            replace(frame, masks={255: merge_masks([*frame.masks.values()])})
            if frame.masks
            else frame
            for frame in frames
        ]
    ids = _map_colors_to_ids(collect_ids(frames[index] for index in color_frame_indices))
    for index in color_frame_indices:
        masks = {ids[color]: mask for color, mask in frames[index].masks.items()}
        frames[index] = replace(frames[index], masks=masks)
    return size, frames


def collect_ids(frames: Iterable[Frame]) -> list[int]:
    """Return the sorted ids of all masks in `frames`."""
    return sorted({key for frame in frames for key in frame.masks})


def _has_flat_regions(values: np.ndarray) -> bool:
    """Return whether `values` [H, W] is piecewise constant.

    Photographs and antialiased masks have many values, most of which fill no 2×2 block.
    """
    corner = values[1:, 1:]
    flat = (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[:-1, :-1])
    if (value_count := len(np.unique(values))) <= 2:
        return True
    return bool(len(np.unique(corner[flat])) >= value_count / 2 and flat.mean() >= 0.3)


def _check_label_map(values: np.ndarray, file: Path) -> None:
    """Raise CarqError if `values` [H, W] of `file` are a photograph, or colors with no black."""
    if len(np.unique(values)) > 16 and not _has_flat_regions(values):
        raise CarqError(
            f"{file}: holds a photograph or soft edges; give each object one flat value"
        )
    if values.dtype == np.uint32 and values.all():
        raise CarqError(f"{file}: holds colors, not ids on a black or transparent background")


def _map_colors_to_ids(colors: Sequence[int]) -> dict[int, int]:
    """Map `colors` to VOC indices or gray levels if all are such, and otherwise to their ranks."""
    voc = {get_palette_color(i): i for i in range(256)}
    for color_ids in voc, {0x010101 * gray: gray for gray in range(256)}:
        if all(color in color_ids for color in colors):
            return color_ids
    return {color: rank + (rank >= 255) for rank, color in enumerate(colors, 1)}  # 255 is void


def save_label_map(
    path: Path, video: Video, dtype: type, masks: Iterable[tuple[int, Mask]]
) -> None:
    """Write the (value, mask) pairs `masks` to `path`, as a PNG of the size of `video`.

    `dtype` selects the encoding: uint8 with a palette, uint16 as gray, or uint32 as packed colors.
    """
    shape, pairs = (video.height, video.width), list(masks)
    encoded = (
        _encode_png(paint_masks(np.zeros(shape, dtype), pairs))
        if pairs
        else _encode_blank_png(shape, dtype)
    )
    path.write_bytes(encoded)


@lru_cache(1)
def _encode_blank_png(shape: tuple[int, int], dtype: type) -> bytes:
    return _encode_png(np.zeros(shape, dtype))


def _encode_png(labels: np.ndarray) -> bytes:
    """Encode `labels` [H, W] as PNG: uint8 with `PALETTE`, uint16 as gray, uint32 as packed RGB."""
    if labels.dtype == np.uint8:
        image, out = Image.fromarray(labels), io.BytesIO()
        image.putpalette(PALETTE)
        image.save(out, "PNG", compress_type=zlib.Z_RLE)
        return out.getvalue()
    # OpenCV is twice as fast here as Pillow, which tries every filter on every row.
    if labels.dtype == np.uint32:
        labels = cv2.cvtColor(labels[..., None].view(np.uint8), cv2.COLOR_RGBA2BGR)
    return cv2.imencode(".png", labels)[1].tobytes()
