"""Propagates a correction to the neighboring frames, until it converges with the old masks."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile

import numpy as np

from carq_cli.annotations import Frame, Video
from carq_cli.editing.layers import (
    LayerOrder,
    find_small_ids,
    get_whole_mask,
    insert_mask,
    is_confirmed_absent,
    remove_mask,
)
from carq_cli.editing.lookup import get_frame_position, get_track
from carq_cli.editing.mask_operations import compute_coverage, compute_pair_iou, unite_masks
from carq_cli.editing.spreader import Spreader
from carq_cli.editing.track_edits import confirm, set_full_score
from carq_cli.errors import CarqError
from carq_cli.mask import Mask, compute_region_overlap
from carq_cli.media.frame_range import get_playback_time
from carq_cli.prompts import Prompt
from carq_cli.results.changes import TrackFrameEntry

CONVERGENCE_IOU_RANGE = 0.85, 0.96
"""The bounds of the IoU at which a propagated mask matches the old one. Within them, 1 - IoU must
fall to a third of the correction's own, because a fine correction asks for fine masks."""
ANCHORED_CONVERGENCE_IOU = 0.5
"""The IoU used instead where the old mask is closer to another correction, and so more reliable."""
STOP_FRAME_COUNT = 3
"""Propagation stops after this many consecutive matches, or jumps to another object."""
MIN_SAME_OBJECT_IOU = 0.3
"""Below this IoU with the propagated mask, the old mask has drifted to another object."""
MAX_NEIGHBOR_COVERAGE = 0.7
"""A propagated mask that covers more of another track's mask has taken over that object."""
LOST_TIMEOUT_SECONDS = 20
"""Propagation stops once the object has been missing for this much video time."""


@dataclass(frozen=True)
class _PropagationRange:
    frames: list[Frame]
    """The frames on one side of the correction that are tracked, nearest first."""
    near_frame_count: float
    """How many of `frames` are closer to the correction than to the next confirmed mask."""
    kept_indices: Collection[int] = ()
    """The indices of those of `frames` that must not change."""
    is_bounded: bool = False
    """Whether the user chose the last frame, so that matching the old masks does not end it."""


def spread_mask(
    video: Video,
    id: int,
    frame: int,
    spreader: Spreader,
    first: int | None = None,
    last: int | None = None,
) -> Video:
    """Return `video` with the mask of track `id` at index `frame` confirmed and propagated.

    Every unconfirmed frame back to index `first` and on to index `last` is redrawn. On a side whose
    bound is None, propagation stops as it does after `fix`.
    """
    position = get_frame_position(video, frame)
    if not get_whole_mask(video.frames[position], get_track(video, id).id):
        raise CarqError(f"{video.name}: track {id} has no mask in frame {frame} to spread")
    if (first is not None and first > frame) or (last is not None and last < frame):
        raise CarqError(f"{video.name}: the range of a spread must contain its frame, {frame}")
    video = set_full_score(confirm(video, id, frame), id)
    sides = _list_sides(video, position)
    # A mask inside a deleted range undoes that deletion, and so does a bounded spread next to one.
    undoes_deletion = (first, last) != (None, None) or not any(
        get_whole_mask(side[0], id) for side in sides if side
    )
    ranges = [
        _find_range(side, id, undoes_deletion, ())
        if bound is None
        else _find_bounded_range(side, id, range(min(bound, frame), max(bound, frame) + 1))
        for side, bound in zip(sides, (last, first), strict=True)
    ]
    return _propagate_mask(video, id, position, spreader, ranges, None)


def propagate_correction(
    video: Video,
    id: int,
    position: int,
    spreader: Spreader,
    original: Video,
    stop_indices: Collection[int] = (),
) -> Video:
    """Return `video` with the mask of track `id` in `video.frames[position]` propagated both ways.

    `original` is the video before the correction. Propagation stops before any frame whose index is
    in `stop_indices`, or in which the track is confirmed.
    """
    old_start = original.frames[position]
    # A correction inside a deleted range undoes that deletion.
    undoes_deletion = is_confirmed_absent(old_start, id)
    sides = _list_sides(video, position)
    ranges = [_find_range(side, id, undoes_deletion, stop_indices) for side in sides]
    return _propagate_mask(video, id, position, spreader, ranges, old_start)


def _propagate_mask(
    video: Video,
    id: int,
    position: int,
    spreader: Spreader,
    ranges: list[_PropagationRange],
    old_start: Frame | None,
) -> Video:
    """Return `video` with the mask of track `id` at `position` propagated through `ranges`.

    `old_start` is that frame before the mask was corrected, if it is known.
    """
    frames, order = list(video.frames), LayerOrder.from_video(video)
    start = frames[position]
    start_mask = get_whole_mask(start, id)
    assert start_mask is not None
    prompt, reference = Prompt(id, start.index, start_mask), old_start or start
    neighbor_ids = reference.masks.keys() - {id, *order.stuff_ids}
    neighbor_ids -= _find_covered_ids(start_mask, reference, neighbor_ids)
    correction = (get_whole_mask(old_start, id), start_mask) if old_start else None
    ranges = [frame_range for frame_range in ranges if frame_range.frames]
    for number, frame_range in enumerate(ranges):
        spreader.set_remaining_frames(sum(len(each.frames) for each in ranges[number:]))
        indices = [frame.index for frame in frame_range.frames]
        with closing(spreader.propagate_prompt(video, prompt, indices)) as predictions:
            updates = _select_updates(frame_range, predictions, id, start, correction, neighbor_ids)
            for frame, entry in updates:
                if entry.mask:
                    upper_ids = _find_upper_ids(frame, id, entry.mask, neighbor_ids, order)
                    updated = insert_mask(frame, id, entry, order, upper_ids)
                else:
                    updated = remove_mask(frame, id, entry, order)
                frames[get_frame_position(video, frame.index)] = updated
    return replace(video, frames=frames)


def _find_upper_ids(
    frame: Frame, id: int, mask: Mask, neighbor_ids: set[int], order: LayerOrder
) -> set[int]:
    """Return the tracks of `frame` that stay above `mask`, a prediction for track `id`.

    Those are the confirmed ones, much smaller things, the `neighbor_ids` that it would mostly
    cover and, if the track is stuff, all things.
    """
    ids = find_small_ids(frame, mask, order) | _find_covered_ids(mask, frame, neighbor_ids)
    if id in order.stuff_ids:
        ids |= frame.masks.keys() - order.stuff_ids
    return ids | frame.confirmed


def _list_sides(video: Video, position: int) -> tuple[Sequence[Frame], Sequence[Frame]]:
    """Return the frames after `position` and those before it, each nearest first."""
    return video.frames[position + 1 :], video.frames[:position][::-1]


def _find_range(
    side: Sequence[Frame], id: int, undoes_deletion: bool, stop_indices: Collection[int]
) -> _PropagationRange:
    """Return the labelled frames of `side` before a confirmation of track `id` or a stop index.

    If `undoes_deletion`, the confirmed absences at the start of `side` are included.
    """
    deleted = list(takewhile(lambda f: undoes_deletion and is_confirmed_absent(f, id), side))
    unconfirmed = takewhile(lambda frame: id not in frame.confirmed, side[len(deleted) :])
    reached = list(takewhile(lambda f: f.index not in stop_indices, [*deleted, *unconfirmed]))
    frames = [frame for frame in reached if frame.labelled]
    ends_at_mask = len(reached) < len(side) and get_whole_mask(side[len(reached)], id)
    return _PropagationRange(frames, len(frames) / 2 if ends_at_mask else math.inf)


def _find_bounded_range(side: Sequence[Frame], id: int, indices: range) -> _PropagationRange:
    """Return the labelled frames of `side` in `indices`.

    Those in which track `id` is confirmed are kept, except for absences at the start of `side`.
    """
    frames = [frame for frame in takewhile(lambda f: f.index in indices, side) if frame.labelled]
    remaining = dropwhile(lambda frame: is_confirmed_absent(frame, id), frames)
    kept_indices = {frame.index for frame in remaining if id in frame.confirmed}
    return _PropagationRange(frames, math.inf, kept_indices, is_bounded=True)


def _select_updates(
    frame_range: _PropagationRange,
    predictions: Iterator[TrackFrameEntry],
    id: int,
    start: Frame,
    correction: tuple[Mask | None, Mask | None] | None,
    neighbor_ids: set[int],
) -> Iterator[tuple[Frame, TrackFrameEntry]]:
    """Yield each frame of `frame_range` to change and its new entry for track `id`, until a stop.

    `correction` is the track's mask in `start` before and after the edit. If it is None, the old
    and predicted masks of the next frame stand in. `neighbor_ids` are other objects in `start`, so
    a prediction that lies on one of them has jumped. It stops after `STOP_FRAME_COUNT` consecutive
    jumps or matches with the old masks, or once the object is lost for `LOST_TIMEOUT_SECONDS`. An
    empty entry removes an old mask that had drifted.
    """
    jump_count, last_seen_seconds = 0, _get_seconds(start)
    pending: list[tuple[Frame, TrackFrameEntry]] = []
    has_drifted = correction is not None and _has_drifted(*correction)
    # `predictions` ends early if the spreader is stopped.
    for offset, (frame, prediction) in enumerate(
        zip(frame_range.frames, predictions, strict=False)
    ):
        if frame.index in frame_range.kept_indices:
            last_seen_seconds = _get_seconds(frame)
            continue
        mask, old_mask = prediction.mask, get_whole_mask(frame, id)
        is_near = offset < frame_range.near_frame_count
        if mask and _has_jumped(mask, frame, id, neighbor_ids):
            has_drifted, jump_count = False, jump_count + 1
            if jump_count == STOP_FRAME_COUNT:
                return
            continue
        if mask:
            jump_count, last_seen_seconds = 0, _get_seconds(frame)
            has_drifted, correction = _has_drifted(old_mask, mask), correction or (old_mask, mask)
            pending.append((frame, prediction))
            min_iou = _compute_convergence_iou(*correction) if is_near else ANCHORED_CONVERGENCE_IOU
            if frame_range.is_bounded or compute_pair_iou(mask, old_mask) < min_iou:
                yield from pending
                pending = []
            elif len(pending) == STOP_FRAME_COUNT:
                return
        elif old_mask and has_drifted and is_near:
            yield frame, TrackFrameEntry()
        else:
            # A correct old mask is better than none, so losing the object deletes nothing.
            has_drifted = False
        if abs(_get_seconds(frame) - last_seen_seconds) > LOST_TIMEOUT_SECONDS:
            return


def _compute_convergence_iou(old_mask: Mask | None, new_mask: Mask | None) -> float:
    """Return the IoU in `CONVERGENCE_IOU_RANGE` for a correction from `old_mask` to `new_mask`."""
    return float(
        np.clip(1 - (1 - compute_pair_iou(old_mask, new_mask)) / 3, *CONVERGENCE_IOU_RANGE)
    )


def _has_jumped(mask: Mask, frame: Frame, id: int, neighbor_ids: set[int]) -> bool:
    """Return whether `mask`, predicted for track `id`, is mostly on objects that it would replace.

    Those are the `neighbor_ids` and confirmed tracks of `frame` that it mostly covers.
    """
    covered_ids = _find_covered_ids(mask, frame, neighbor_ids | frame.confirmed - {id})
    return compute_coverage(mask, unite_masks(*(frame.masks[each] for each in covered_ids))) > 0.5


def _find_covered_ids(mask: Mask, frame: Frame, ids: Collection[int]) -> set[int]:
    """Return those of `ids` whose mask in `frame` lies mostly under `mask`."""
    masks = {id: other for id, other in frame.masks.items() if id in ids}
    coverages = zip(masks, compute_region_overlap(masks.values(), [mask]), strict=True)
    return {id for id, coverage in coverages if coverage > MAX_NEIGHBOR_COVERAGE}


def _has_drifted(old_mask: Mask | None, new_mask: Mask | None) -> bool:
    """Return whether `old_mask` exists and is on another object than `new_mask`, if any."""
    return old_mask is not None and compute_pair_iou(old_mask, new_mask) < MIN_SAME_OBJECT_IOU


def _get_seconds(frame: Frame) -> float:
    """Return the playback time of `frame`."""
    return get_playback_time(frame.index, frame.time)
