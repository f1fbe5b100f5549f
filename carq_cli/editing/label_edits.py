"""Applies frames that were corrected in another tool."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs

from carq_cli.annotations import Box, Frame, Video
from carq_cli.editing.hole_filling import fill_with_stuff
from carq_cli.editing.label_attributes import apply_label_attributes
from carq_cli.editing.label_matching import (
    apply_label_tracks,
    find_removed_ids,
    is_unchanged,
    match_ids,
    select_labelled_frames,
)
from carq_cli.editing.layers import LayerOrder, insert_mask, reveal_pixels
from carq_cli.editing.lookup import check_same_size, get_frame_position
from carq_cli.editing.mask_operations import subtract_masks, unite_masks
from carq_cli.editing.prompt_edits import fix
from carq_cli.editing.spreader import Spreader
from carq_cli.editing.spreading import propagate_correction
from carq_cli.editing.track_edits import delete, set_full_score
from carq_cli.errors import CarqError
from carq_cli.inspection.lookup import get_object_ids
from carq_cli.prompts import Prompt
from carq_cli.results.changes import TrackFrameEntry, get_entry, replace_entries


def apply_labels(video: Video, labels: Video, spreader: Spreader | None) -> Video:
    """Return `video` with the labelled frames of `labels`, and the changes propagated.

    Masks are copied exactly. `spreader` draws boxes and clicks, and propagates. A track with no
    shape in `labels` loses a mask only in a frame where `labels` confirms its absence.
    """
    check_same_size(video, labels)
    if not (labelled := select_labelled_frames(video, labels)):
        raise CarqError(f"{video.name}: the labels mark nothing in it")
    original, ids = video, match_ids(video, labels, labelled)
    listed_ids, deleted_ids = set(ids.values()), set[int]()
    video = apply_label_tracks(video, labels, ids)
    frames, order = list(video.frames), LayerOrder.from_video(video)
    prompts: list[Prompt] = []
    for position, label in labelled.items():
        frame = frames[position]
        entries = {ids[id]: get_entry(label, id) for id in get_object_ids(label)}
        removed_ids = find_removed_ids(frame, label, ids, listed_ids)
        deleted_ids |= removed_ids
        frames[position], frame_prompts = _relabel_frame(frame, entries, removed_ids, order)
        prompts += frame_prompts
    video = replace(video, frames=frames)
    for prompt in prompts:
        if not prompt.mask:
            video = fix(video, _clip_prompt_box(prompt, video), spreader, propagate=False)
    confirmed_ids = {prompt.id for prompt in prompts if prompt.mask}
    for position in labelled:
        frame, old_frame = video.frames[position], original.frames[position]
        confirmed_ids |= (frame.confirmed - old_frame.confirmed) & frame.masks.keys()
    for id in confirmed_ids:
        video = set_full_score(video, id)
    static_ids = {id for id, t in video.tracks.items() if t.iscrowd or id in order.stuff_ids}
    if len(labelled) > 1:
        # Without ids, a new object that is labelled in several frames would propagate from each.
        anonymous_ids = {ids[id] for id in ids if labels.tracks[id].anonymous}
        static_ids |= anonymous_ids - original.tracks.keys()
    indices = {label.index for label in labelled.values()}
    for prompt in prompts:
        position = get_frame_position(video, prompt.frame)
        if spreader and prompt.id in video.frames[position].masks.keys() - static_ids:
            video = propagate_correction(video, prompt.id, position, spreader, original, indices)
    remaining_ids = {id for f in video.frames for id in (*get_object_ids(f), *f.covered)}
    for id in (listed_ids | deleted_ids) - remaining_ids:
        video = delete(video, id)
    return apply_label_attributes(video, replace(labels, frames=list(labelled.values())), ids)


def _relabel_frame(
    frame: Frame,
    label_entries: Mapping[int, TrackFrameEntry],
    removed_ids: Collection[int],
    order: LayerOrder,
) -> tuple[Frame, list[Prompt]]:
    """Return `frame` with the masks of `label_entries`, and a prompt for each changed entry.

    The tracks `removed_ids` are confirmed absent. A changed box or click only gives a prompt, for
    the caller to draw.
    """
    entries, prompts = dict.fromkeys(removed_ids, TrackFrameEntry(confirmed=True)), []
    for id, label in label_entries.items():
        old = get_entry(frame, id)
        if is_unchanged(label, old):
            entries[id] = structs.replace(old, confirmed=old.confirmed or label.confirmed)
        elif label.mask:
            entries[id] = TrackFrameEntry(label.mask, 1.0, confirmed=True)
            prompts.append(Prompt(id, frame.index, label.mask))
        else:
            prompts.append(Prompt(id, frame.index, box=label.box, points=label.points or ()))
    if frame.labelled and all(entry == get_entry(frame, id) for id, entry in entries.items()):
        return frame, prompts
    return _copy_entries(replace(frame, labelled=True), entries, order), prompts


def _copy_entries(frame: Frame, entries: Mapping[int, TrackFrameEntry], order: LayerOrder) -> Frame:
    """Return `frame` with the masks of `entries`, by track id, flattened with its other tracks.

    No track in `entries` grows into the pixels that another vacates.
    """
    changed = {id: entry for id, entry in entries.items() if entry.mask != frame.masks.get(id)}
    vacated_masks = [frame.masks[id] for id in changed if id in frame.masks]
    unchanged = {id: entry for id, entry in entries.items() if id not in changed}
    # The hidden pixels of the unchanged tracks are set aside, so that none is revealed.
    cleared = {id: structs.replace(entry, covered=None) for id, entry in unchanged.items()}
    frame = replace_entries(frame, cleared | dict.fromkeys(changed, TrackFrameEntry()))
    frame = reveal_pixels(frame, vacated_masks, order)
    for id, entry in changed.items():
        frame = (
            insert_mask(frame, id, entry, order)
            if entry.mask
            else replace_entries(frame, {id: entry})
        )
    for id, entry in unchanged.items():
        if entry.covered:
            unowned = subtract_masks(entry.covered, frame.masks.values())
            hidden = subtract_masks(entry.covered, [unowned] if unowned else [])
            covered = unite_masks(hidden, frame.covered.get(id))
            frame = replace_entries(
                frame, {id: structs.replace(get_entry(frame, id), covered=covered)}
            )
    return fill_with_stuff(frame, vacated_masks, {*order.stuff_ids} - entries.keys())


def _clip_prompt_box(prompt: Prompt, video: Video) -> Prompt:
    """Return `prompt` with its box clipped to the frame, or without it if no area is left."""
    if not prompt.box:
        return prompt
    box = Box(*np.clip(prompt.box, 0, (video.width, video.height) * 2).tolist())
    return replace(prompt, box=box if box.left < box.right and box.top < box.bottom else None)
