"""Fusion of overlapping soft masks, so that each pixel has one owner."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from carq_cli.mask import Mask, merge_masks
from carq_cli.ops.cropped_logits import CroppedLogits, Region


@dataclass(frozen=True)
class WeightedMask:
    """A track's soft mask in one frame. The field names are stored in the journal."""

    id: int
    patch: CroppedLogits
    weight: float
    """Its priority where masks overlap."""
    score: float = 1.0
    """The detection score that is reported with the mask."""


def _encode_crop(crop: np.ndarray, region: Region, height: int, width: int) -> Mask:
    """Encode the boolean `crop`, located at `region`, as a `height` × `width` RLE mask."""
    return Mask.from_crop(crop, region[1].start, region[0].start, height, width)


def binarize_masks(
    weighted_masks: Sequence[WeightedMask], height: int, width: int
) -> dict[int, Mask]:
    """Return each non-empty mask by id, in a `height` × `width` frame. Masks may overlap."""
    resized = ((mask.id, *mask.patch.resize_to_frame(height, width)) for mask in weighted_masks)
    return {
        id: _encode_crop(x > 0, region, height, width) for id, region, x in resized if (x > 0).any()
    }


def fuse_masks(
    weighted_masks: Sequence[WeightedMask], height: int, width: int, min_kept_fraction: float
) -> dict[int, Mask]:
    """Return disjoint masks by id, in a `height` × `width` frame.

    Each pixel goes to the mask with the highest weight × probability among those that contain it. A
    mask that keeps less than `min_kept_fraction` of its area is dropped. Masks that share an id are
    united.
    """
    ids = list(dict.fromkeys(mask.id for mask in weighted_masks))
    label_map = np.zeros((height, width), np.uint16)
    best_priority = np.zeros((height, width), np.float32)
    candidates = []
    for mask in weighted_masks:
        region, logits = mask.patch.resize_to_frame(height, width)
        foreground, label = logits > 0, ids.index(mask.id) + 1
        priority = mask.weight / (1 + np.exp(-np.maximum(logits, 0)))
        is_best = foreground & (priority > best_priority[region])
        np.copyto(best_priority[region], priority, where=is_best)
        np.copyto(label_map[region], label, where=is_best)
        candidates.append((region, foreground, label))
    masks_by_id = defaultdict[int, list[Mask]](list)
    for region, foreground, label in candidates:
        kept = foreground & (label_map[region] == label)
        if np.count_nonzero(kept) >= max(min_kept_fraction * np.count_nonzero(foreground), 1):
            masks_by_id[ids[label - 1]].append(_encode_crop(kept, region, height, width))
    return {id: merge_masks(masks) for id, masks in masks_by_id.items()}
