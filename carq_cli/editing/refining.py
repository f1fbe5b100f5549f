"""Redraws every object's masks with the propagation engine, under the same ids and names."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from carq_cli.annotations import Frame, Video
from carq_cli.editing.hole_filling import fill_with_stuff
from carq_cli.editing.layers import LayerOrder, find_covering_ids, get_whole_mask, reveal_pixels
from carq_cli.editing.lookup import get_frame_position
from carq_cli.editing.mask_operations import compute_pair_iou, subtract_masks, unite_masks
from carq_cli.editing.spreader import Spreader
from carq_cli.mask import Mask, intersect_masks
from carq_cli.results.changes import get_entry, replace_entries

MIN_UPPER_MASK_IOU = 0.5
"""An object that lies on another has been absorbed by it if its redrawn mask has a lower IoU."""


def refine(video: Video, spreader: Spreader) -> Video:
    """Return `video` with its things' masks redrawn as `segment --refine` redraws them.

    A track stays in exactly the frames it was in. Confirmed masks, stuff and crowds do not change.
    """
    order = LayerOrder.from_video(video)
    thing_ids = {id for id, t in video.tracks.items() if not (t.iscrowd or id in order.stuff_ids)}
    draft = {f.index: _create_draft(video, f, thing_ids) for f in video.frames if f.labelled}
    if all(frame.masks.keys() <= frame.confirmed for frame in draft.values()):
        return video
    frames = list(video.frames)
    for refined in spreader.refine_masks(video, draft):
        index = get_frame_position(video, refined.index)
        frames[index] = _replace_masks(frames[index], refined.masks, order)
    return replace(video, frames=frames)


def _create_draft(video: Video, frame: Frame, thing_ids: set[int]) -> Frame:
    """Return a frame with only the masks, scores and confirmations of `thing_ids` in `frame`.

    A mask that has no score of its own gets that of its track in `video`.
    """
    masks = {id: mask for id, mask in frame.masks.items() if id in thing_ids}
    scores = {id: frame.scores.get(id, video.tracks[id].score) for id in masks}
    return Frame(frame.index, masks, scores=scores, confirmed=frame.confirmed & thing_ids)


def _replace_masks(frame: Frame, masks: Mapping[int, Mask], order: LayerOrder) -> Frame:
    """Return `frame` with its visible masks replaced by `masks`, by track id.

    A track that is confirmed or has no visible mask is unchanged. So is one that lies on another
    track, if its new mask has a low IoU. A new mask takes pixels only from stuff and from replaced
    masks, and is discarded if none is left. Vacated pixels go to the tracks that they hid, or else
    to the nearest stuff.
    """
    old = frame.masks
    covering_ids = {id: find_covering_ids(frame, id) for id in frame.covered}
    absorbed_ids = {
        id
        for id in set().union(*covering_ids.values())
        if compute_pair_iou(masks.get(id), old[id]) < MIN_UPPER_MASK_IOU
    }
    fixed_ids = frame.confirmed | absorbed_ids
    free_stuff_ids = [id for id in old if id in order.stuff_ids and id not in fixed_ids]
    new = {id: mask for id, mask in masks.items() if id in old and id not in fixed_ids}
    while True:
        kept = [mask for id, mask in old.items() if id not in new and id not in free_stuff_ids]
        clipped = {id: subtract_masks(mask, kept) for id, mask in new.items()}
        if all(clipped.values()):
            break
        new = {id: mask for id, mask in new.items() if clipped[id]}
    occupied = [mask for mask in clipped.values() if mask]
    clipped |= {id: subtract_masks(old[id], occupied) for id in free_stuff_ids}
    entries = {}
    for id, mask in clipped.items():
        # A track's whole mask keeps the pixels on which the tracks above it are now visible.
        upper_mask = unite_masks(*(clipped.get(i, old[i]) for i in covering_ids.get(id, ())))
        whole_mask = get_whole_mask(frame, id)
        covered = upper_mask and whole_mask and intersect_masks(whole_mask, upper_mask)
        covered = subtract_masks(covered, [mask] if mask else [])
        entries[id] = structs.replace(get_entry(frame, id), mask=mask, covered=covered)
    vacated_masks = [old[id] for id in new]
    frame = reveal_pixels(replace_entries(frame, entries), vacated_masks, order)
    return fill_with_stuff(frame, vacated_masks, order.stuff_ids)
