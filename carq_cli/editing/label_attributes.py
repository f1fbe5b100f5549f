"""Applies the attributes and class colors of a label file to a result.

Most formats drop attributes, so a file changes only the keys that it has, and only in the frames
where it has the object.
"""

import operator
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from carq_cli.annotations import AttributeRange, Track, Video
from carq_cli.attributes import (
    OCCLUDED_KEY,
    assign_track_value,
    build_ranges,
    get_attributes,
    is_occluded,
    list_attribute_keys,
    overlay_ranges,
)
from carq_cli.editing.class_edits import find_category, set_class_color
from carq_cli.inspection.lookup import get_object_ids
from carq_cli.labels.sparse_frames import compute_stride

ValuePredicate = Callable[[str, str], bool]
"""Takes a file's value and the result's, and returns whether the first is an unedited copy."""


class AttributeChange(NamedTuple):
    """A file's new `value` for one attribute of one track in one frame."""

    track_id: int
    key: str
    frame_index: int
    value: str


def get_label_keys(labels: Video) -> frozenset[str]:
    """Return the attribute keys that the file of `labels` stores."""
    return labels.attribute_keys.union(list_attribute_keys(labels.tracks.values()))


def find_attribute_changes(
    video: Video,
    labels: Video,
    ids: Mapping[int, int],
    is_copy: ValuePredicate = operator.eq,
) -> Iterator[AttributeChange]:
    """Yield the values of `labels` that differ from those of `video`, unless `is_copy` holds.

    `ids` maps the track ids of `labels` to those of `video`, or to new ones.
    """
    keys = get_label_keys(labels)
    for label in labels.frames if keys else ():
        for id in get_object_ids(label) & ids.keys():
            values, track = (
                get_attributes(labels.tracks[id], label.index),
                video.tracks.get(ids[id]),
            )
            own_values = get_attributes(track, label.index) if track else {}
            for key in keys if values != own_values else ():
                value, own_value = values.get(key, ""), own_values.get(key, "")
                if value != own_value and not is_copy(value, own_value):
                    yield AttributeChange(ids[id], key, label.index, value)


def restore_flag_values(video: Video, labels: Video) -> Video:
    """Return `labels` with the text of `video` for `occluded`, where CVAT reduced it to a flag.

    Both have the same track ids.
    """
    if OCCLUDED_KEY not in list_attribute_keys(video.tracks.values()):
        return labels
    ranges = defaultdict(list)
    for id, key, index, value in find_attribute_changes(
        video, labels, {i: i for i in labels.tracks}
    ):
        if key == OCCLUDED_KEY and id in video.tracks:
            own_value = get_attributes(video.tracks[id], index).get(key, "")
            if value == ("true" if is_occluded(own_value) else ""):
                ranges[id].append(AttributeRange(key, index, index, own_value))
    tracks = {id: overlay_ranges(labels.tracks[id], ranges[id]) for id in ranges}
    return replace(
        labels, tracks={**labels.tracks, **tracks}, attribute_keys=get_label_keys(labels)
    )


def build_attribute_labels(
    labels: Video, video: Video, changes: Iterable[AttributeChange]
) -> Video:
    """Return `labels` with the attributes of `video` and `changes`. All have the same track ids."""
    ranges = defaultdict(list)
    for id, key, index, value in changes:
        ranges[id].append(AttributeRange(key, index, index, value))
    tracks = {}
    for id, track in labels.tracks.items():
        own = video.tracks.get(id) or Track(id, track.category_id)
        track = replace(track, attributes=own.attributes, attribute_ranges=own.attribute_ranges)
        tracks[id] = overlay_ranges(track, ranges[id]) if id in ranges else track
    keys = frozenset(list_attribute_keys(video.tracks.values()))
    return replace(labels, tracks=tracks, attribute_keys=keys)


def apply_label_attributes(video: Video, labels: Video, ids: Mapping[int, int]) -> Video:
    """Return `video` with the attributes of `labels`, whose track ids `ids` maps to its own."""
    video = apply_label_colors(video, labels)
    changes: dict[tuple[int, str], dict[int, str]] = defaultdict(dict)
    for id, key, index, value in find_attribute_changes(video, labels, ids):
        changes[id, key][index] = value
    if not changes:
        return video
    tracks, track_indices = dict(video.tracks), _list_frame_indices(video, None)
    label_indices = _list_frame_indices(labels, ids)
    for (id, key), values in changes.items():
        if id in tracks and track_indices[id]:
            tracks[id] = _apply_values(
                tracks[id], key, values, track_indices[id], label_indices[id]
            )
    return replace(video, tracks=tracks)


def apply_label_colors(video: Video, labels: Video) -> Video:
    """Return `video` with the colors of `labels` for those of its classes that have none.

    CVAT invents a color for every class, which must not replace a user's.
    """
    for category in labels.categories:
        if category.color and (own := find_category(video, category.name)) and not own.color:
            video = set_class_color(video, own.name, category.color)
    return video


def _apply_values(
    track: Track,
    key: str,
    values: Mapping[int, str],
    track_indices: Sequence[int],
    label_indices: Sequence[int],
) -> Track:
    """Return `track` with the changed `values` of `key`, by frame index.

    The track is in the frames `track_indices`, and in `label_indices` in the file. If the file
    samples it from end to end and changes every sample to one value, that is the whole track's.
    """
    stride = compute_stride(label_indices)
    is_whole_track = (
        values.keys() == set(label_indices)
        and len(set(values.values())) == 1
        and label_indices[0] - stride < track_indices[0]
        and track_indices[-1] < label_indices[-1] + stride
        and (len(label_indices) > 2 or len(track_indices) <= len(label_indices))
    )
    if not is_whole_track:
        frame_values = ((index, values.get(index)) for index in track_indices)
        return overlay_ranges(track, build_ranges(key, frame_values))
    # A range that the file has no frame of was not visible to its editor.
    unseen_ranges = [
        item
        for item in track.attribute_ranges
        if item.key == key
        and bisect_left(label_indices, item.first) == bisect_right(label_indices, item.last)
    ]
    return overlay_ranges(assign_track_value(track, key, values[label_indices[0]]), unseen_ranges)


def _list_frame_indices(video: Video, ids: Mapping[int, int] | None) -> dict[int, list[int]]:
    """Return the frame indices of each track of `video` by id, mapped through `ids` if given."""
    indices = defaultdict(list)
    for frame in video.frames:
        for id in get_object_ids(frame) | frame.covered.keys():
            indices[id if ids is None else ids.get(id, 0)].append(frame.index)
    return indices
