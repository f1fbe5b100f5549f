"""Binary masks in COCO's compressed run-length encoding (RLE), and operations on them.

The time of an operation on run lengths grows with the object, not with the frame.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pycocotools import mask as coco


@dataclass(frozen=True, slots=True)
class Mask:
    """A binary mask of `height` × `width` pixels, as the compressed RLE string `counts`.

    Neither this class nor pycocotools validates `counts`, so file readers must.
    """

    height: int
    width: int
    counts: str

    @classmethod
    def from_rle(cls, rle: Any) -> Self:
        """Create a mask from a pycocotools `rle` dictionary, whose `counts` are bytes."""
        return cls(int(rle["size"][0]), int(rle["size"][1]), rle["counts"].decode())

    @classmethod
    def from_array(cls, pixels: np.ndarray) -> Self:
        """Encode the boolean array `pixels` [H, W]."""
        return cls.from_rle(coco.encode(np.asfortranarray(pixels, dtype=np.uint8)))

    @classmethod
    def from_crop(cls, crop: np.ndarray, left: int, top: int, height: int, width: int) -> Self:
        """Encode the boolean array `crop` [h, w] at (`left`, `top`) in a `height` × `width` frame.

        The time depends only on the size of `crop`.
        """
        columns = np.zeros((crop.shape[1], crop.shape[0] + 2), bool)
        columns[:, 1:-1] = crop.T
        x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), crop.shape[0] + 1)
        edges = (x + left) * height + y + top
        # A run that leaves the bottom of one column and enters the top of the next is one run.
        joined = np.flatnonzero(edges[1:] == edges[:-1])
        if len(joined):
            edges = np.delete(edges, np.concatenate([joined, joined + 1]))
        edges = np.concatenate([[0], edges, [height * width]])
        runs = (edges[1:] - edges[:-1]).tolist()
        rle: Any = {"size": [height, width], "counts": runs if runs[-1] else runs[:-1]}
        return cls.from_rle(coco.frPyObjects(rle, height, width))

    @property
    def rle(self) -> Any:
        """The RLE dictionary for pycocotools and JSON."""
        return {"size": [self.height, self.width], "counts": self.counts}

    @property
    def area(self) -> int:
        """The number of foreground pixels."""
        return int(coco.area(self.rle))

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The bounding box as (left, top, width, height), in pixels."""
        left, top, width, height = map(int, coco.toBbox(self.rle))
        return left, top, width, height

    def to_array(self) -> np.ndarray:
        """Decode the mask to a boolean array [H, W]."""
        return coco.decode(self.rle).view(bool)


def decode_run_differences(counts: str) -> tuple[np.ndarray, np.ndarray]:
    """Decode valid compressed RLE `counts`, which may be several strings concatenated.

    Returns the delta-coded run lengths, and the index in `counts` of each one's last character.
    """
    groups = np.frombuffer(counts.encode(), np.uint8) - 48
    ends = np.flatnonzero(groups < 32)
    numbers = (groups[ends] ^ 16).astype(np.int64) - 16  # the last group carries the sign
    unfinished = np.arange(len(ends))
    for offset in range(1, 6):
        # Index −1 wraps to a final group, so the first number needs no special case.
        unfinished = unfinished[groups[ends[unfinished] - offset] >= 32]
        if not len(unfinished):
            break
        numbers[unfinished] = numbers[unfinished] * 32 + groups[ends[unfinished] - offset] - 32
    return numbers, ends


def decode_run_lengths(counts: str) -> np.ndarray:
    """Return the run lengths in the valid compressed RLE string `counts`, background first."""
    runs, _ = decode_run_differences(counts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def decode_run_lengths_batch(strings: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated run lengths of one or more compressed RLE `strings`.

    The second array is the index of each string's first run, which is background.
    """
    runs, ends = decode_run_differences("".join(strings))
    first_indices = np.searchsorted(ends, np.cumsum([0, *map(len, strings[:-1])]))
    first_runs, runs[first_indices] = runs[first_indices], 0
    for parity in 0, 1:
        # Undo the delta coding: a cumulative sum of alternate values, restarted per string.
        sums = np.concatenate([[0], runs[parity::2].cumsum()])
        starts = (first_indices + 1 - parity) // 2
        runs[parity::2] = sums[1:] - sums[starts].repeat(np.diff(starts, append=len(sums) - 1))
    runs[first_indices] = first_runs
    return runs, first_indices


def encode_run_lengths(runs: np.ndarray, height: int, width: int) -> Mask | None:
    """Encode column-major `runs`, background first, as a `height` × `width` mask; None if empty.

    Runs of length 0 are removed, because pycocotools would include them in the bounding box.
    """
    nonzero_indices = np.flatnonzero(runs)
    inside = nonzero_indices % 2
    if not inside.any():
        return None
    joined = np.add.reduceat(runs[nonzero_indices], np.flatnonzero(np.diff(inside, prepend=-1)))
    rle: Any = {"size": [height, width], "counts": [0] * inside[0] + joined.tolist()}
    return Mask.from_rle(coco.frPyObjects(rle, height, width))


def merge_masks(masks: Sequence[Mask]) -> Mask:
    """Return the union of one or more `masks` of equal size."""
    return masks[0] if len(masks) == 1 else Mask.from_rle(coco.merge([m.rle for m in masks]))


def intersect_masks(first: Mask, second: Mask) -> Mask | None:
    """Return the intersection of `first` and `second`, or None if it is empty."""
    overlap = Mask.from_rle(coco.merge([first.rle, second.rle], intersect=True))
    return overlap if overlap.area else None


def subtract_mask(mask: Mask, other: Mask) -> Mask | None:
    """Return `mask` without the pixels of `other`, or None if no pixel remains."""
    complement = encode_run_lengths(
        np.append(0, decode_run_lengths(other.counts)), other.height, other.width
    )
    return complement and intersect_masks(mask, complement)


def compute_mask_areas(masks: Iterable[Mask]) -> list[int]:
    """Return the area of each of `masks` in pixels, several times faster than `Mask.area`."""
    rles = [mask.rle for mask in masks]
    batches = (
        rles[start : start + 255] for start in range(0, len(rles), 255)
    )  # pycocotools' limit
    return [area for batch in batches for area in np.ravel(coco.area(batch)).tolist()]


def compute_mask_boxes(masks: Iterable[Mask]) -> np.ndarray:
    """Return the bounding boxes of `masks` as integers [N, 4]: left, top, width, height."""
    rles = [mask.rle for mask in masks]
    return np.asarray(coco.toBbox(rles) if rles else [], np.int64).reshape(-1, 4)


def compute_mask_iou(rows: Collection[Mask], columns: Collection[Mask]) -> np.ndarray:
    """Return the IoU [R, C] of each of the R masks in `rows` with each of the C in `columns`."""
    if not rows or not columns:
        return np.zeros((len(rows), len(columns)))
    return np.asarray(coco.iou([m.rle for m in rows], [m.rle for m in columns], [0] * len(columns)))


def compute_region_overlap(masks: Collection[Mask], region: Sequence[Mask]) -> list[float]:
    """Return the fraction of each of `masks` that lies in the union of the `region` masks."""
    if not masks:
        return []
    return np.ravel(coco.iou([mask.rle for mask in masks], [merge_masks(region).rle], [1])).tolist()


def are_disjoint(masks: Collection[Mask]) -> bool:
    """Return whether no two of `masks` share a pixel."""
    if len(masks) < 2:
        return True
    *mask_areas, merged_area = compute_mask_areas([*masks, merge_masks(list(masks))])
    return sum(mask_areas) == merged_area


def crop_mask(mask: Mask) -> tuple[np.ndarray, int, int]:
    """Return the boolean pixels [h, w] in the bounding box of `mask`, and its left and top."""
    left, top, width, height = mask.box
    edges = decode_run_lengths(mask.counts).cumsum()
    x, y = np.divmod(edges[: len(edges) // 2 * 2], mask.height)
    # A run that ends at the bottom of a column decodes as row 0 of the next.
    edges = (x - left) * height + np.maximum(y - top, 0)
    edges = np.concatenate(([0], edges, [height * width]))  # faster than diff's `prepend`
    runs = edges[1:] - edges[:-1]
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T, left, top


def paint_masks(labels: np.ndarray, masks: Iterable[tuple[int, Mask]]) -> np.ndarray:
    """Write the (value, mask) pairs `masks` into `labels` [H, W] in order, and return it."""
    for value, mask in masks:
        pixels, left, top = crop_mask(mask)
        region = labels[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        np.copyto(region, value, where=pixels)
    return labels


def split_label_map(labels: np.ndarray) -> Mapping[int, Mask]:
    """Return a mask for each nonzero value in the label map `labels` [H, W]."""
    height, width = labels.shape
    changes = np.ones(labels.shape, bool)
    np.not_equal(labels[1:], labels[:-1], out=changes[1:])
    y, x = np.divmod(np.flatnonzero(changes), width)
    values, starts = labels[y, x], x * height + y
    order = np.argsort(starts)
    values, edges = values[order], np.append(starts[order], labels.size)
    masks = {}
    for value in np.unique(values[values != 0]).tolist():
        run_indices = np.flatnonzero(values == value)
        runs = np.diff(edges[run_indices[:, None] + (0, 1)].ravel(), prepend=0, append=labels.size)
        if mask := encode_run_lengths(runs, height, width):
            masks[value] = mask
    return masks
