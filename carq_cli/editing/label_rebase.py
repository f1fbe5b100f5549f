"""Three-way merge for labels that were exported before some edits of a result.

The base is the result without those edits. Only what differs from the base is a user's correction.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from carq_cli.annotations import Frame, Video
from carq_cli.attributes import get_attributes
from carq_cli.editing.class_edits import ensure_category
from carq_cli.editing.label_attributes import (
    apply_label_colors,
    build_attribute_labels,
    find_attribute_changes,
    get_label_keys,
)
from carq_cli.editing.label_matching import (
    MIN_MATCH_IOU,
    FramesByPosition,
    apply_label_tracks,
    compute_label_iou,
    find_removed_ids,
    is_same_class,
    is_unchanged,
    match_ids,
    select_labelled_frames,
)
from carq_cli.editing.lookup import get_next_track_id
from carq_cli.editing.round_trip import FormatLosses, restore_labels
from carq_cli.inspection.lookup import get_object_ids, get_track_categories
from carq_cli.media.bit_depth import select_evenly
from carq_cli.results.changes import (
    Change,
    TrackFrameEntry,
    find_frame_position,
    get_entry,
    replace_entries,
)


def find_merge_base(
    video: Video, labels: Video, losses: FormatLosses, changes: Iterable[Change]
) -> Video:
    """Return `video` without those of `changes`, newest first, that `labels` predates.

    `labels` predates a change if it is closer to the state before it than to the state after it.
    It then also predates every later change that it does not contain.
    """
    label_frames = {
        frame.index: frame
        for frame in labels.frames
        if frame.labelled and find_frame_position(video, frame.index) is not None
    }
    labels = replace(labels, attribute_keys=get_label_keys(labels))  # A sample may lack some.
    base = candidate = after = video
    for change in changes:
        inverse = change.to_inverse()
        before = inverse.apply_to_video(after)
        sample = _select_sample(before, change, label_frames)
        before_count, after_count = (
            _count_differences(state, labels, sample, losses, change.created)
            for state in (before, after)
        )
        if before_count <= after_count:
            candidate = inverse.apply_to_video(candidate)
        if before_count < after_count:
            base = candidate
        after = before
    return base


def _select_sample(video: Video, change: Change, label_frames: Mapping[int, Frame]) -> list[Frame]:
    """Return a sample of `label_frames`, which is by frame index, on which to detect `change`.

    It has evenly spaced frames that `change` edits and, if it changes tracks, frames in which
    `video` has masks of its tracks. Only those reveal a rename, or a split in a format that
    renumbers ids.
    """
    edited_indices = sorted(change.frames.keys() & label_frames.keys())
    track_ids = change.track_ids
    track_indices = [
        frame.index
        for frame in (video.frames if change.tracks else ())
        if frame.index in label_frames and not track_ids.isdisjoint(frame.masks)
    ]
    indices = {*select_evenly(edited_indices), *select_evenly(track_indices)}
    indices.update(select_evenly(_find_attribute_edits(change, track_indices)))
    return [label_frames[index] for index in sorted(indices)]


def _find_attribute_edits(change: Change, indices: Sequence[int]) -> list[int]:
    """Return those of the frame `indices` in which `change` edits an attribute range."""
    pairs = [
        (old, new)
        for old, new in change.tracks.values()
        if old and new and old.attribute_ranges != new.attribute_ranges
    ]
    return [
        index
        for index in indices
        if any(get_attributes(old, index) != get_attributes(new, index) for old, new in pairs)
    ]


def _count_differences(
    video: Video,
    labels: Video,
    sample: Sequence[Frame],
    losses: FormatLosses,
    created_ids: Sequence[int],
) -> int:
    """Count the shapes, classes and attributes that differ in the `sample` of `labels` and `video`.

    A filter may have dropped a track that `labels` omits, so it counts only if in `created_ids`.
    """
    if not sample:
        return 0
    frames = [video.frames[find_frame_position(video, label.index) or 0] for label in sample]
    video = replace(video, frames=frames)
    tracks = {id: labels.tracks[id] for label in sample for id in get_object_ids(label)}
    labels = restore_labels(video, replace(labels, tracks=tracks, frames=sample), losses)
    ids = match_ids(video, labels, dict(enumerate(labels.frames)))
    classes, label_classes = get_track_categories(video), get_track_categories(labels)
    count = sum(1 for _ in find_attribute_changes(video, labels, ids))
    expected_ids = {*ids.values(), *created_ids}
    for frame, label in zip(frames, labels.frames, strict=True):
        label_ids = get_object_ids(label)
        count += len(expected_ids.intersection(frame.masks) - {ids[id] for id in label_ids})
        for id in label_ids:
            if is_unchanged(get_entry(label, id), get_entry(frame, ids[id])):
                count += not is_same_class(label_classes[id].name, classes[ids[id]].name)
            else:
                count += 1
    return count


def rebase_labels(base: Video, labels: Video, video: Video) -> Video:
    """Return labels that equal `video`, except where `labels` differs from `base`."""
    labelled = select_labelled_frames(base, labels)
    ids = _match_rebased_ids(base, labels, labelled, video)
    frames, listed_ids, moved_ids_by_index = [], set(ids.values()), {}
    for position, label in labelled.items():
        old_frame, frame = base.frames[position], video.frames[position]
        entries = dict.fromkeys(
            find_removed_ids(old_frame, label, ids, listed_ids), TrackFrameEntry(confirmed=True)
        )
        for id in get_object_ids(label):
            entry, old = get_entry(label, id), get_entry(old_frame, ids[id])
            if not is_unchanged(entry, old):
                entries[ids[id]] = entry
            elif entry.confirmed and not old.confirmed and old.mask == frame.masks.get(ids[id]):
                entries[ids[id]] = structs.replace(old, confirmed=True)
        moved_ids = moved_ids_by_index[frame.index] = _find_moved_ids(old_frame, frame)
        entries = {moved_ids.get(id, id): entry for id, entry in entries.items()}
        frames.append(replace_entries(replace(frame, labelled=True), entries))

    anonymous_ids = {ids[id] for id in ids if labels.tracks[id].anonymous}
    anonymous_ids -= {*base.tracks, *video.tracks}
    relabelled = apply_label_tracks(base, labels, ids)
    old_classes, tracks = get_track_categories(base), dict(video.tracks)
    for id, category in get_track_categories(relabelled).items():
        if id not in tracks or category != old_classes.get(id):
            video, category_id = ensure_category(video, category.name, category.isthing)
            tracks[id] = replace(
                relabelled.tracks[id], category_id=category_id, anonymous=id in anonymous_ids
            )
    attribute_changes = (
        c._replace(track_id=moved_ids_by_index[c.frame_index].get(c.track_id, c.track_id))
        for c in find_attribute_changes(base, replace(labels, frames=[*labelled.values()]), ids)
    )
    rebased = replace(apply_label_colors(video, labels), tracks=tracks, frames=frames)
    return build_attribute_labels(rebased, video, attribute_changes)


def _match_rebased_ids(
    base: Video, labels: Video, labelled: FramesByPosition, video: Video
) -> dict[int, int]:
    """Return `match_ids` for `base`, with each new object as a track of `video` or an unused id.

    Both `labels` and `video` may have added one object, or given one id to different objects.
    """
    ids = match_ids(base, labels, labelled)
    new_ids = {id for id in ids if ids[id] not in base.tracks}
    for position, label in labelled.items():
        for id in get_object_ids(label) & new_ids:
            frame = video.frames[position]
            track_id = _find_best_match(label, id, frame, frame.masks.keys() - base.tracks.keys())
            if track_id is not None:
                ids[id] = track_id
                new_ids.remove(id)
    first_unused_id = max([get_next_track_id(video) - 1, *base.tracks, *ids.values()]) + 1
    colliding_ids = sorted(
        id
        for id in new_ids
        if ids[id] in video.tracks
        or base.max_removed_track_id < ids[id] <= video.max_removed_track_id
    )
    return ids | {id: new_id for new_id, id in enumerate(colliding_ids, first_unused_id)}


def _find_best_match(label: Frame, id: int, frame: Frame, track_ids: set[int]) -> int | None:
    """Return which of `track_ids` in `frame` has the highest IoU with object `id` of `label`.

    Return None if no IoU reaches `MIN_MATCH_IOU`.
    """
    candidates = ((compute_label_iou(label, id, frame.masks[each]), each) for each in track_ids)
    iou, track_id = max(candidates, default=(0.0, None))
    return track_id if iou >= MIN_MATCH_IOU else None


def _find_moved_ids(old_frame: Frame, frame: Frame) -> dict[int, int]:
    """Map ids in `old_frame` to the ids in `frame` that a split or a merge gave their masks."""
    added_ids = frame.masks.keys() - old_frame.masks.keys()
    return {
        id: track_id
        for id in old_frame.masks.keys() - frame.masks.keys()
        if (track_id := _find_best_match(old_frame, id, frame, added_ids)) is not None
    }
