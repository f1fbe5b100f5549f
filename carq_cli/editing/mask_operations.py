"""Operations on masks that may be None, and on the dense pixels in a window of a mask."""

from collections.abc import Collection, Mapping
from itertools import compress

import numpy as np

from carq_cli.annotations import Point
from carq_cli.mask import (
    Mask,
    compute_mask_iou,
    compute_region_overlap,
    crop_mask,
    encode_run_lengths,
    intersect_masks,
    merge_masks,
    subtract_mask,
)


def subtract_masks(mask: Mask | None, others: Collection[Mask]) -> Mask | None:
    """Return the pixels of `mask` that are in none of `others`, or None if there are none."""
    if mask is None:
        return None
    # A union is quadratic in its mask count, and few masks of a crowd overlap any one mask.
    overlapping = list(compress(others, compute_mask_iou([mask], others)[0]))
    return subtract_mask(mask, merge_masks(overlapping)) if overlapping else mask


def unite_masks(*optional_masks: Mask | None) -> Mask | None:
    """Return the union of `optional_masks`, or None if all of them are None."""
    masks = [mask for mask in optional_masks if mask]
    return merge_masks(masks) if masks else None


def compute_pair_iou(first: Mask | None, second: Mask | None) -> float:
    """Return the IoU of `first` and `second`, or 0 if either is None."""
    return float(compute_mask_iou([first], [second])[0, 0]) if first and second else 0.0


def compute_coverage(mask: Mask, other: Mask | None) -> float:
    """Return the fraction of `mask` that lies in `other`, or 0 if `other` is None."""
    return compute_region_overlap([mask], [other])[0] if other else 0.0


def contains_point(mask: Mask, point: Point) -> bool:
    """Return whether the pixel at `point`, which must be inside the frame, is in `mask`."""
    return bool(decode_window(mask, int(point.x), int(point.y), (1, 1)).item())


def find_overlapping_ids(mask: Mask | None, masks: Mapping[int, Mask]) -> list[int]:
    """Return the keys of those of `masks` that share a pixel with `mask`."""
    return list(compress(masks, compute_mask_iou([mask], masks.values())[0])) if mask else []


def crop_with_margin(mask: Mask) -> tuple[np.ndarray, int, int]:
    """Return the pixels [h, w] in the box of `mask` plus a two-pixel margin, and their x, y."""
    left, top, width, height = mask.box
    x, y = max(left - 2, 0), max(top - 2, 0)
    shape = min(top + height + 2, mask.height) - y, min(left + width + 2, mask.width) - x
    return decode_window(mask, x, y, shape), x, y


def decode_window(mask: Mask, x: int, y: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return the pixels of `mask` in the window of `shape` [h, w] whose top left is (`x`, `y`)."""
    window = np.zeros(shape, bool)
    edges = (x + np.arange(shape[1]))[:, None] * mask.height + (y, y + shape[0])
    runs = np.diff(edges.ravel(), prepend=0, append=mask.height * mask.width)
    rectangle = encode_run_lengths(runs, mask.height, mask.width)
    if part := rectangle and intersect_masks(mask, rectangle):
        pixels, left, top = crop_mask(part)
        window[top - y :, left - x :][: pixels.shape[0], : pixels.shape[1]] = pixels
    return window


def encode_window(pixels: np.ndarray, x: int, y: int, like: Mask) -> Mask | None:
    """Return `pixels` [h, w] at (`x`, `y`) as a mask of the size of `like`, or None if empty."""
    return Mask.from_crop(pixels, x, y, like.height, like.width) if pixels.any() else None
