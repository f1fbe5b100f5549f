"""Assigns the pixels that an edit vacates, and that no other track's whole mask contains."""

from collections.abc import Collection
from functools import reduce

import cv2
import numpy as np
from msgspec.structs import replace

from carq_cli.annotations import Frame
from carq_cli.editing.mask_operations import (
    crop_with_margin,
    decode_window,
    encode_window,
    subtract_masks,
    unite_masks,
)
from carq_cli.mask import Mask, compute_mask_boxes, merge_masks, subtract_mask
from carq_cli.results.changes import get_entry, replace_entries

MIN_SHARED_OUTLINE_FRACTION = 0.55
"""A mask fills a hole if it borders more than this fraction of the hole's outline."""


def fill_with_things(frame: Frame, vacated_mask: Mask, ids: list[int]) -> Frame:
    """Assign each unowned region of `vacated_mask` to the one of `ids` that surrounds it."""
    hole = subtract_masks(vacated_mask, frame.masks.values())
    for id in _filter_nearby_ids(frame, vacated_mask, ids):
        if hole and (patch := _find_surrounded_region(hole, frame.masks[id])):
            filled = replace(get_entry(frame, id), mask=merge_masks([frame.masks[id], patch]))
            frame, hole = replace_entries(frame, {id: filled}), subtract_mask(hole, patch)
    return frame


def fill_with_stuff(
    frame: Frame, vacated_masks: Collection[Mask], stuff_ids: Collection[int]
) -> Frame:
    """Assign each unowned pixel of `vacated_masks` to the nearest of `stuff_ids` in `frame`.

    Only unconfirmed masks that are adjacent to those pixels grow.
    """
    ids = [id for id in frame.masks if id in stuff_ids and id not in frame.confirmed]
    if not ids or not (hole := subtract_masks(unite_masks(*vacated_masks), frame.masks.values())):
        return frame
    unowned, x, y = crop_with_margin(hole)
    windows = {
        id: pixels
        for id in _filter_nearby_ids(frame, hole, ids)
        if (pixels := decode_window(frame.masks[id], x, y, unowned.shape)).any()
    }
    if not windows:
        return frame
    distances = [
        cv2.distanceTransform((~pixels).view(np.uint8), cv2.DIST_L2, 3)
        for pixels in windows.values()
    ]
    min_distance, entries = reduce(np.minimum, distances), {}
    for id, distance in zip(windows, distances, strict=True):
        assigned = unowned & (distance == min_distance)
        unowned ^= assigned
        mask = unite_masks(frame.masks[id], encode_window(assigned, x, y, hole))
        entries[id] = replace(get_entry(frame, id), mask=mask)
    return replace_entries(frame, entries)


def _find_surrounded_region(hole: Mask, neighbor: Mask) -> Mask | None:
    """Return the components of `hole` that `neighbor` surrounds, or None if there are none.

    A component qualifies if `neighbor` borders more than `MIN_SHARED_OUTLINE_FRACTION` of its
    outline. It is clipped to the convex hull of that border.
    """
    hole_pixels, x, y = crop_with_margin(hole)
    neighbor_pixels = decode_window(neighbor, x, y, hole_pixels.shape)
    count, components = cv2.connectedComponents(hole_pixels.view(np.uint8))
    # The frame's edge is not part of an outline, and a one-pixel gap between masks is common.
    dilated = cv2.dilate(components.astype(np.float32), np.ones((3, 3)))
    touching = cv2.dilate(neighbor_pixels.view(np.uint8), np.ones((3, 3))).view(bool)
    outline = (dilated > 0) & ~hole_pixels
    labels = dilated[outline].astype(int)
    shared_lengths = np.bincount(labels, touching[outline], count)
    surrounded = shared_lengths > MIN_SHARED_OUTLINE_FRACTION * np.bincount(labels, minlength=count)
    if not surrounded.any():
        return None
    hulls = np.zeros(hole_pixels.shape, np.uint8)
    for component in np.flatnonzero(surrounded):
        border = outline & (dilated == component) & touching
        cv2.fillConvexPoly(hulls, cv2.convexHull(cv2.findNonZero(border.view(np.uint8))), 1)
    region = hulls.view(bool) & surrounded[np.asarray(components, np.int32)] & hole_pixels
    return encode_window(region, x, y, hole)


def _filter_nearby_ids(frame: Frame, mask: Mask, ids: list[int]) -> list[int]:
    """Return those of `ids` whose box in `frame` is within one pixel of the box of `mask`."""
    box, others = compute_mask_boxes([mask])[0], compute_mask_boxes(frame.masks[id] for id in ids)
    gaps = np.maximum(others[:, :2] - box[:2] - box[2:], box[:2] - others[:, :2] - others[:, 2:])
    return [id for id, gap in zip(ids, gaps.max(1), strict=True) if gap <= 1]
