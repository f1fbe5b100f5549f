"""Sets the attributes of a result's tracks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from carq_cli.annotations import AttributeRange, Track, Video
from carq_cli.attributes import (
    RESERVED_KEYS,
    assign_track_value,
    build_ranges,
    get_attributes,
    list_attribute_keys,
    overlay_ranges,
    resolve_key,
)
from carq_cli.editing.lookup import check_storable_text, find_track_positions, get_track
from carq_cli.errors import CarqError
from carq_cli.inspection.lookup import get_object_ids


def set_attribute(
    video: Video, id: int, key: str, value: str, first: int | None = None, last: int | None = None
) -> Video:
    """Return `video` with the attribute `key` of track `id` set to `value`, or unset if empty.

    It applies from frame index `first` to `last`, both inclusive. If both are None, it applies to
    the whole track.
    """
    track, value = get_track(video, id), value.strip()
    key = resolve_key(key.strip(), list_attribute_keys(video.tracks.values()))
    if not key:
        raise CarqError(f"{video.name}: an attribute needs a key")
    if key in RESERVED_KEYS:
        raise CarqError(f"{video.name}: CVAT and COCO reserve the key {key!r}; choose another")
    check_storable_text(video, key + value, "an attribute")
    if first is None and last is None:
        track = assign_track_value(track, key, value)
    else:
        end = video.frames[-1].index if video.frames else 0
        first, last = max(first or 0, 0), end if last is None else last
        indices = (video.frames[position].index for position in find_track_positions(video, id))
        if not any(first <= index <= last for index in indices):
            raise CarqError(f"{video.name}: track {id} is not in frames {first}-{last}")
        track = overlay_ranges(track, [AttributeRange(key, first, min(last, end), value)])
    return replace(video, tracks={**video.tracks, id: track})


def merge_attributes(video: Video, tracks: Sequence[Track]) -> Track:
    """Return the first of `tracks` with the values that the others have in their frames of `video`.

    In a frame that several of `tracks` share, an earlier one's value takes precedence.
    """
    if not (keys := list_attribute_keys(tracks[1:])):
        return tracks[0]
    frame_values: dict[int, dict[str, str]] = {}
    for frame in video.frames:
        track_ids = get_object_ids(frame) | frame.covered.keys()
        for track in tracks:
            if track.id in track_ids:
                values = frame_values.get(frame.index, {})
                frame_values[frame.index] = get_attributes(track, frame.index) | values
    ranges = (
        build_ranges(key, ((index, values.get(key)) for index, values in frame_values.items()))
        for key in keys
    )
    return overlay_ranges(tracks[0], chain.from_iterable(ranges))
