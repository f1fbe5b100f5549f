"""Validates and decodes the run-length encodings (RLE) and polygons in label files.

pycocotools crashes or hangs on invalid counts, so all external masks pass through this module.
Invalid input raises ValueError.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from pycocotools import mask as coco

from carq_cli.mask import (
    Mask,
    decode_run_lengths,
    decode_run_lengths_batch,
    encode_run_lengths,
)
from carq_cli.media.limits import MAX_FRAME_PIXELS

# The type of each byte in compressed RLE: `?` invalid, `.` a number's last group, `-` any other.
_BYTE_TYPES = b"?" * 48 + b"." * 32 + b"-" * 32 + b"?" * 144
_BATCH_SIZE = 128
# pycocotools allocates about 80 bytes for each pixel of a polygon's outline.
MAX_PERIMETER_PIXELS = 2_000_000


def check_image_size(height: int, width: int) -> None:
    """Raise ValueError unless `height` × `width` is between 1 and `MAX_PIXELS` pixels."""
    if min(height, width) < 1 or height * width > MAX_FRAME_PIXELS:
        raise ValueError(
            f"the size {width}×{height} is not between 1 and {MAX_FRAME_PIXELS:,} pixels"
        )


def _is_compressed(text: str) -> bool:
    """Return whether `text` is numbers of up to six 5-bit groups. A regex is much slower."""
    byte_types = text.encode(errors="surrogatepass").translate(_BYTE_TYPES)
    return (
        byte_types.endswith(b".") and byte_types.find(b"?") < 0 and byte_types.find(b"------") < 0
    )


def check_counts_batch(strings: Iterable[object]) -> dict[str, int]:
    """Return the total pixel count of each of `strings` that is valid, canonical compressed RLE.

    This is several times faster than validating each in `from_counts`. Other values are left out.
    """
    well_formed = [text for text in strings if isinstance(text, str) and _is_compressed(text)]
    totals: dict[str, int] = {}
    for start in range(0, len(well_formed), _BATCH_SIZE):
        batch = well_formed[start : start + _BATCH_SIZE]
        runs, first_indices = decode_run_lengths_batch(batch)
        lengths, leading = np.diff(first_indices, append=len(runs)), runs[first_indices]
        runs[first_indices] = 1
        is_canonical = np.logical_and.reduceat(
            (runs > 0) & (runs <= MAX_FRAME_PIXELS), first_indices
        )
        pixel_counts = np.add.reduceat(runs, first_indices) - 1 + leading
        is_valid = is_canonical & (leading >= 0) & (lengths > 1)
        totals.update(compress(zip(batch, pixel_counts.tolist(), strict=True), is_valid))
    return totals


def check_run_lengths(runs: Sequence[int] | np.ndarray, height: int, width: int) -> np.ndarray:
    """Return `runs` as an array. Raise ValueError unless they sum to `height` × `width`."""
    runs = np.asarray(runs)
    total = height * width
    if not len(runs) or runs.min() < 0 or runs.max() > total or runs.sum() != total:
        raise ValueError(f"the run lengths do not add up to {width}×{height} pixels")
    return runs


def from_counts(
    counts: str | Sequence[int], height: int, width: int, checked: Mapping[str, int] | None = None
) -> Mask | None:
    """Decode COCO `counts`, a compressed string or run lengths. Return None for an empty mask.

    `checked` is a result of `check_counts_batch`; its strings are not validated again.
    """
    check_image_size(height, width)
    if not isinstance(counts, str):
        return encode_run_lengths(check_run_lengths(counts, height, width), height, width)
    if checked and checked.get(counts) == height * width:
        return Mask(height, width, counts)
    if not _is_compressed(counts):
        raise ValueError("the mask is not a compressed RLE string")
    runs = check_run_lengths(decode_run_lengths(counts), height, width)
    if len(runs) > 1 and runs[1:].all():
        return Mask(height, width, counts)
    return encode_run_lengths(runs, height, width)


def from_polygons(polygons: Iterable[Sequence[float]], height: int, width: int) -> Mask | None:
    """Rasterize the union of `polygons`, each [x1, y1, x2, ...] in pixels. Return None if empty."""
    check_image_size(height, width)
    parts: Any = []
    for polygon in polygons:
        if len(polygon) % 2:
            raise ValueError("a polygon has an odd number of coordinates")
        points = np.array([0, 0, *polygon, *polygon[:2]], float).reshape(-1, 2)
        with np.errstate(all="ignore"):
            is_near_frame = np.abs(points).max() < 10 * max(height, width) + 1000
            if not (is_near_frame and np.abs(np.diff(points, axis=0)).sum() < MAX_PERIMETER_PIXELS):
                raise ValueError("a polygon reaches far outside the frame")
        if len(polygon) >= 6:
            parts.append(list(polygon))
    if not parts:
        return None
    mask = Mask.from_rle(coco.merge(coco.frPyObjects(parts, height, width)))
    return mask if mask.area else None
