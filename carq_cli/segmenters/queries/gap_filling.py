"""Filling the short gaps of finished tracks, by interpolating the masks at their two ends."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np

from carq_cli.annotations import Frame
from carq_cli.mask import Mask, crop_mask, merge_masks, subtract_mask
from carq_cli.media.frame_range import get_playback_time
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.mask_fusion import WeightedMask, binarize_masks
from carq_cli.segmenters import FrameReader
from carq_cli.segmenters.queries.interpolation import MAX_ABS_LOGIT

MAX_GAP_SECONDS = 0.51
"""Between the detections at the two ends. In a longer gap, the object is usually occluded."""
MIN_UNOCCLUDED_FRACTION = 0.5
"""A mask is not inserted where other objects leave less of it."""
LOGITS_SIDE = 96
WINDOW_MARGIN_FRACTION = 0.15


def fill_gaps(
    read_frame: FrameReader, last_index: int, stride: int, id_mapping: Mapping[int, Sequence[int]]
) -> Iterator[list[Frame]]:
    """Yield the revised frames of each gap, from `last_index` backwards in steps of `stride`.

    `read_frame` must return them from then on. `id_mapping` holds the final id of each provisional
    id that is kept. An inserted mask has a score of 0 and is never the end of a gap, so a second
    call changes nothing.
    """
    thing_ids = {id: final_id for id, (final_id,) in id_mapping.items() if id > 0}
    # By final id: the index, time and mask of the next detection.
    gap_ends: dict[int, tuple[int, float, Mask]] = {}
    index = last_index
    while frame := read_frame(index):
        time = get_playback_time(index, frame.time)
        for id in sorted(id for id in frame.masks if id in thing_ids and frame.scores[id]):
            end_index, end_time, end_mask = gap_ends.get(thing_ids[id], (index, 0, frame.masks[id]))
            gap_ends[thing_ids[id]] = index, time, frame.masks[id]
            if end_index - index <= stride or not 0 < end_time - time <= MAX_GAP_SECONDS:
                continue
            indices, revised = range(index + stride, end_index, stride), []
            masks = _interpolate_linearly(frame.masks[id], end_mask, len(indices))
            for other, mask in zip(map(read_frame, indices), masks, strict=True):
                if other and mask and thing_ids[id] not in map(thing_ids.get, other.masks):
                    revised.append(insert_mask(other, [id], mask, other.masks.keys() - thing_ids))
            if frames := list(filter(None, revised)):
                yield frames
        index -= stride


def _interpolate_linearly(first: Mask, last: Mask, count: int) -> Iterator[Mask | None]:
    """Yield `count` evenly spaced masks between `first` and `last`, or None for an empty one."""
    start, end = mask_to_logits(first), mask_to_logits(last)
    for fraction in np.linspace(0, 1, count + 2)[1:-1].tolist():
        patch = CroppedLogits(
            (1 - fraction) * start.window + fraction * end.window,
            (1 - fraction) * start.logits + fraction * end.logits,
        )
        yield binarize_masks([WeightedMask(0, patch, 1)], first.height, first.width).get(0)


def mask_to_logits(mask: Mask) -> CroppedLogits:
    """Return `mask` as `LOGITS_SIDE` × `LOGITS_SIDE` logits, in its box with a margin."""
    pixels, left, top = crop_mask(mask)
    height, width = pixels.shape
    y, x = (int(WINDOW_MARGIN_FRACTION * side) + 1 for side in (height, width))
    padded = np.pad(pixels, [(y, y), (x, x)]).astype(np.float32)
    coverage = cv2.resize(padded, (LOGITS_SIDE, LOGITS_SIDE), interpolation=cv2.INTER_AREA)
    window = np.array([left - x, top - y, left + width + x, top + height + y])
    return CroppedLogits(
        window / ((mask.width, mask.height) * 2), MAX_ABS_LOGIT * (2 * coverage - 1)
    )


def insert_mask(
    frame: Frame, ids: Sequence[int], mask: Mask, replaceable_ids: Collection[int]
) -> Frame | None:
    """Return `frame` with `mask` as the track with `ids`, or None if other objects hide most of it.

    Stuff and `replaceable_ids` lose pixels to it. Other masks do not.
    """
    others = {k: x for k, x in frame.masks.items() if k not in ids}
    occluders = [x for k, x in others.items() if k > 0 and k not in replaceable_ids]
    visible = subtract_mask(mask, merge_masks(occluders)) if occluders else mask
    if not visible or visible.area < MIN_UNOCCLUDED_FRACTION * mask.area:
        return None
    masks = {k: rest for k, x in others.items() if (rest := subtract_mask(x, visible))}
    scores = {k: score for k, score in frame.scores.items() if k in masks}
    return replace(frame, masks=masks | {ids[0]: visible}, scores=scores | {ids[0]: 0.0})
