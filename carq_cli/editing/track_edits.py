"""The edits that need no model. Each returns a new video that shares its unchanged frames."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from msgspec import structs

from carq_cli.annotations import DeletedTrack, Video
from carq_cli.attributes import split_attributes, swap_attribute_ranges
from carq_cli.editing.attribute_edits import merge_attributes
from carq_cli.editing.class_edits import ensure_category, rename_class
from carq_cli.editing.layers import LayerOrder, get_whole_mask, remove_mask
from carq_cli.editing.lookup import (
    find_track_positions,
    get_frame_position,
    get_next_track_id,
    get_track,
)
from carq_cli.editing.mask_operations import subtract_masks, unite_masks
from carq_cli.errors import CarqError
from carq_cli.inspection.lookup import SPLIT_CONFIDENCE, get_track_categories
from carq_cli.media.bit_depth import select_evenly
from carq_cli.results.changes import TrackFrameEntry, get_entry, replace_entries


def rename(video: Video, id_or_class: int | str, name: str) -> Video:
    """Return `video` with the class `name`, which may be new, given to some tracks.

    `id_or_class` is a track id, or a class name that selects all of its tracks.
    """
    if isinstance(id_or_class, str):
        return rename_class(video, id_or_class, name)
    track = get_track(video, id_or_class)
    video, category_id = ensure_category(video, name, get_track_categories(video)[track.id].isthing)
    renamed = replace(track, category_id=category_id, runner_up=None)
    return replace(video, tracks={**video.tracks, track.id: renamed})


def merge(video: Video, keep: int, *others: int) -> Video:
    """Return `video` with the tracks `others` merged into track `keep`, whose id and class stay."""
    ids = [keep, *others]
    parts = [get_track(video, id) for id in ids]
    if not others or len(set(ids)) < len(ids):
        raise CarqError(f"{video.name}: a merge takes two or more different tracks")
    frames = list(video.frames)
    for position in {position for id in others for position in find_track_positions(video, id)}:
        merged = _merge_entries([get_entry(frames[position], id) for id in ids])
        entries = dict.fromkeys(others, TrackFrameEntry()) | {keep: merged}
        frames[position] = replace_entries(frames[position], entries)
    # Two parts share a link only at a split, which the merge reverts.
    link_counts = Counter(link for part in parts for link in part.links)
    merged_track = replace(
        merge_attributes(video, parts),
        score=max(part.score for part in parts),
        links=tuple(sorted(link for link, count in link_counts.items() if count == 1)),
    )
    video = replace(video, tracks={**video.tracks, keep: merged_track}, frames=frames)
    return _remove_tracks(video, others)


def split(video: Video, id: int, frame: int) -> Video:
    """Return `video` with track `id` continued, from index `frame` on, by a new track."""
    track, new_id, frames = get_track(video, id), get_next_track_id(video), list(video.frames)
    positions = find_track_positions(video, id)
    indices = [frames[p].index for p in positions if get_entry(frames[p], id).is_present]
    if not indices or not indices[0] < frame <= indices[-1]:
        raise CarqError(
            f"{video.name}: a split at frame {frame} would leave one part empty: "
            + _describe_frame_range(id, indices)
        )
    for position in positions:
        if frames[position].index >= frame:
            entries = {id: TrackFrameEntry(), new_id: get_entry(frames[position], id)}
            frames[position] = replace_entries(frames[position], entries)
    start = next(index for index in indices if index >= frame)
    boundary = start, SPLIT_CONFIDENCE
    before = replace(track, links=(*(link for link in track.links if link[0] < frame), boundary))
    after = replace(track, id=new_id, links=(boundary, *(x for x in track.links if x[0] > start)))
    before, after = split_attributes(before, after, frame)
    return replace(video, tracks={**video.tracks, id: before, new_id: after}, frames=frames)


def swap_tracks(video: Video, id: int, other_id: int, frame: int) -> Video:
    """Return `video` with the masks of tracks `id` and `other_id` exchanged from index `frame` on.

    Each id keeps its class. A track that is left without a mask is removed.
    """
    first, second = get_track(video, id), get_track(video, other_id)
    if id == other_id:
        raise CarqError(f"{video.name}: a swap takes two different tracks")
    frames, present_ids, confirmed_ids, has_swapped = list(video.frames), set(), set(), False
    for position in {*find_track_positions(video, id), *find_track_positions(video, other_id)}:
        entries = {each: get_entry(frames[position], each) for each in (id, other_id)}
        if frames[position].index >= frame:
            entries, has_swapped = {id: entries[other_id], other_id: entries[id]}, True
            frames[position] = replace_entries(frames[position], entries)
        present_ids |= {each for each, entry in entries.items() if entry.is_present}
        confirmed_ids |= {each for each, entry in entries.items() if entry.mask and entry.confirmed}
    if not has_swapped:
        raise CarqError(f"{video.name}: tracks {id} and {other_id} both end before frame {frame}")
    tracks, (first, second) = dict(video.tracks), swap_attribute_ranges(first, second, frame)
    for track, other in (first, second), (second, first):
        links = [link for link in track.links if link[0] < frame]
        links += [link for link in other.links if link[0] > frame]
        tracks[track.id] = replace(track, links=tuple(links))
    video = replace(video, tracks=tracks, frames=frames)
    for confirmed_id in confirmed_ids:
        video = set_full_score(video, confirmed_id)
    for empty_id in {id, other_id} - present_ids:
        video = delete(video, empty_id)
    return video


def delete(video: Video, id: int, first: int | None = None, last: int | None = None) -> Video:
    """Return `video` without track `id`, or without its masks from index `first` to `last`.

    Both bounds are inclusive. The track's absence in that range is confirmed, so that propagation
    does not restore it.
    """
    track, frames, order = get_track(video, id), list(video.frames), LayerOrder.from_video(video)
    positions = find_track_positions(video, id)
    present = [position for position in positions if get_entry(frames[position], id).is_present]
    low, high = first or 0, frames[-1].index if last is None else last
    deleted = [position for position in present if low <= frames[position].index <= high]
    if not deleted and (first, last) != (None, None):
        frame_range = _describe_frame_range(id, [frames[position].index for position in present])
        raise CarqError(f"{video.name}: nothing to delete in frames {low}-{high}: {frame_range}")
    if is_whole_track := len(deleted) == len(present):
        video = _remove_tracks(_record_deleted_track(video, id, positions), [id])
    else:
        links = tuple(link for link in track.links if not low <= link[0] <= high)
        video = replace(video, tracks={**video.tracks, id: replace(track, links=links)})
    entry = TrackFrameEntry(confirmed=not is_whole_track)
    for position in positions if is_whole_track else range(deleted[0], deleted[-1] + 1):
        frames[position] = remove_mask(frames[position], id, entry, order)
    return replace(video, frames=frames)


def confirm(video: Video, id: int, frame: int) -> Video:
    """Return `video` with the mask of track `id` at index `frame`, or its absence, confirmed."""
    get_track(video, id)
    frames, position = list(video.frames), get_frame_position(video, frame)
    frames[position] = replace(frames[position], confirmed=frames[position].confirmed | {id})
    video = replace(video, frames=frames)
    return set_full_score(video, id) if id in frames[position].masks else video


def set_full_score(video: Video, id: int) -> Video:
    """Return `video` with the score of track `id` set to 1, so that no `--min-score` drops it."""
    return replace(video, tracks={**video.tracks, id: replace(get_track(video, id), score=1.0)})


def _remove_tracks(video: Video, ids: Collection[int]) -> Video:
    """Return `video` without `ids` in its `tracks`, and with those ids reserved."""
    tracks = {id: track for id, track in video.tracks.items() if id not in ids}
    max_id = max(video.max_removed_track_id, *ids)
    return replace(video, tracks=tracks, max_removed_track_id=max_id)


def _record_deleted_track(video: Video, id: int, positions: list[int]) -> Video:
    """Return `video` with a sample of track `id`, which is at `positions`, in `deleted_tracks`."""
    frames = [video.frames[position] for position in positions]
    sample = select_evenly([frame for frame in frames if id in frame.masks or id in frame.covered])
    if not (masks := {f.index: mask for f in sample if (mask := get_whole_mask(f, id))}):
        return video
    deleted = DeletedTrack(video.tracks[id].category_id, frames[0].index, frames[-1].index, masks)
    return replace(video, deleted_tracks={**video.deleted_tracks, id: deleted})


def _merge_entries(entries: list[TrackFrameEntry]) -> TrackFrameEntry:
    """Combine several tracks' `entries` for one frame: the union of masks, and the top score.

    It is confirmed if any entry with a shape is. If none has a shape, the absence is confirmed only
    if all of `entries` confirm it.
    """
    if not (present := [entry for entry in entries if entry.is_present]):
        return TrackFrameEntry(confirmed=all(entry.confirmed for entry in entries))
    if len(present) == 1:
        return present[0]
    mask = unite_masks(*(entry.mask for entry in present))
    covered = unite_masks(*(entry.covered for entry in present))
    return structs.replace(
        present[0],
        mask=mask,
        score=max((entry.score for entry in present if entry.score is not None), default=None),
        confirmed=any(entry.confirmed for entry in present),
        covered=subtract_masks(covered, [mask] if mask else []),
    )


def _describe_frame_range(id: int, indices: list[int]) -> str:
    """Describe, for an error message, the range of the frame `indices` of track `id`."""
    if not indices:
        return f"track {id} has no masks"
    return f"track {id} runs from frame {indices[0]} to {indices[-1]}"
