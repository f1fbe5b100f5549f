"""Reads and changes the attributes of tracks. Values are text, and an empty value means unset."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from math import inf
from unicodedata import normalize

from carq_cli.annotations import AttributeRange, Frame, Track, Video

OCCLUDED_KEY = "occluded"
"""The attribute that is CVAT's built-in flag."""
RESERVED_KEYS = frozenset(
    {"track_id", "score", "iscrowd", "stuff", "keyframe", "outside", "rotation", "z_order"}
)
"""Keys under which CVAT's XML and COCO store other properties of a shape."""


def get_attributes(track: Track, frame_index: int) -> dict[str, str]:
    """Return the non-empty values of `track` in the frame `frame_index`, by key."""
    values, ranges, position = dict(track.attributes), track.attribute_ranges, 0
    while position < len(ranges):
        key = ranges[position].key
        if value := _find_value(ranges, key, frame_index, values.pop(key, "")):
            values[key] = value
        position = bisect_right(ranges, (key, inf))
    return values


def list_attribute_keys(tracks: Iterable[Track]) -> list[str]:
    """Return the sorted keys that any of `tracks` has."""
    keys: set[str] = set()
    for track in tracks:
        keys.update(track.attributes, (item.key for item in track.attribute_ranges))
    return sorted(keys)


def resolve_key(key: str, known_keys: Sequence[str]) -> str:
    """Return `key`, or else its spelling in `known_keys` or as `OCCLUDED_KEY`.

    Spellings may differ in case and in Unicode normalization.
    """
    if key in known_keys:
        return key
    spellings = {normalize("NFC", known).casefold(): known for known in (*known_keys, OCCLUDED_KEY)}
    return spellings.get(normalize("NFC", key).casefold(), key)


def is_occluded(value: str) -> bool:
    """Return whether `value` of the attribute `occluded` sets CVAT's flag."""
    return value.casefold() not in ("", "0", "false", "no", "none", "off")


def assign_track_value(track: Track, key: str, value: str) -> Track:
    """Return `track` with `value` for `key` in all of its frames."""
    values = {**track.attributes, key: value}
    return replace(
        track,
        attributes={name: text for name, text in sorted(values.items()) if text},
        attribute_ranges=tuple(item for item in track.attribute_ranges if item.key != key),
    )


def overlay_ranges(track: Track, ranges: Iterable[AttributeRange]) -> Track:
    """Return `track` with `ranges`, which are disjoint for each key, over its own ranges.

    Adjacent equal ranges are joined, and those that repeat the whole-track value are dropped.
    """
    new_ranges, old_ranges = sorted(ranges), track.attribute_ranges
    edges = {(r.key, edge) for r in (*new_ranges, *old_ranges) for edge in (r.first, r.last + 1)}
    merged: list[AttributeRange] = []
    for (key, first), (_, stop) in pairwise(sorted(edges)):
        default = track.attributes.get(key, "")
        value = _find_value(new_ranges, key, first, _find_value(old_ranges, key, first, default))
        if value == default:
            continue
        if merged and merged[-1] == (key, merged[-1].first, first - 1, value):
            first = merged.pop().first
        merged.append(AttributeRange(key, first, stop - 1, value))
    return replace(track, attribute_ranges=tuple(merged))


def build_ranges(key: str, frame_values: Iterable[tuple[int, str | None]]) -> list[AttributeRange]:
    """Return a range for each run of one value in `frame_values`, except for runs of None.

    `frame_values` are (frame index, value) pairs in frame order.
    """
    runs = ((value, list(run)) for value, run in groupby(frame_values, key=lambda pair: pair[1]))
    return [
        AttributeRange(key, run[0][0], run[-1][0], value)
        for value, run in runs
        if value is not None
    ]


def assign_frame_values(track: Track, values_by_frame: Mapping[int, Mapping[str, str]]) -> Track:
    """Return `track` with the attributes in `values_by_frame`, which lists all of its frames.

    A value that every frame has becomes a whole-track value.
    """
    frames = sorted(values_by_frame.items())
    attributes, ranges = {}, []
    for key in sorted(set().union(*values_by_frame.values())):
        key_ranges = build_ranges(key, ((index, values.get(key)) for index, values in frames))
        if (key_ranges[0].first, key_ranges[0].last) == (frames[0][0], frames[-1][0]):
            attributes[key] = key_ranges[0].value
        else:
            ranges += key_ranges
    return replace(track, attributes=attributes, attribute_ranges=tuple(ranges))


def split_attributes(before: Track, after: Track, frame_index: int) -> tuple[Track, Track]:
    """Return `before` with its ranges up to `frame_index`, and `after` with its ranges from it."""
    earlier = (r._replace(last=min(r.last, frame_index - 1)) for r in before.attribute_ranges)
    later = (r._replace(first=max(r.first, frame_index)) for r in after.attribute_ranges)
    return (
        replace(before, attribute_ranges=tuple(r for r in earlier if r.first <= r.last)),
        replace(after, attribute_ranges=tuple(r for r in later if r.first <= r.last)),
    )


def swap_attribute_ranges(first: Track, second: Track, frame_index: int) -> tuple[Track, Track]:
    """Return `first` and `second` with their attribute ranges exchanged from `frame_index` on.

    Ranges describe masks, which a swap moves. Whole-track values describe an id, and stay.
    """
    first_before, second_after = split_attributes(first, second, frame_index)
    second_before, first_after = split_attributes(second, first, frame_index)
    return (
        overlay_ranges(first_before, second_after.attribute_ranges),
        overlay_ranges(second_before, first_after.attribute_ranges),
    )


def reindex_attribute_ranges(video: Video, new_frames: Sequence[Frame | None]) -> Video:
    """Return `video` with its attribute ranges moved to the indices of `new_frames`.

    These correspond to `video.frames` by position; None is a dropped frame.
    """
    if not any(track.attribute_ranges for track in video.tracks.values()):
        return video
    pairs = zip(video.frames, new_frames, strict=True)
    index_map = {old.index: new.index for old, new in pairs if new}
    if all(old == new for old, new in index_map.items()):
        return video
    old_indices, tracks = sorted(index_map), {}
    for id, track in video.tracks.items():
        ranges = (
            AttributeRange(key, index_map[index], index_map[index], value)
            for key, first, last, value in track.attribute_ranges
            for index in old_indices[
                bisect_left(old_indices, first) : bisect_right(old_indices, last)
            ]
        )
        tracks[id] = overlay_ranges(replace(track, attribute_ranges=()), ranges)
    return replace(video, tracks=tracks)


def _find_value(ranges: Sequence[AttributeRange], key: str, frame_index: int, default: str) -> str:
    """Return the value of `key` at `frame_index` in the sorted `ranges`, or else `default`."""
    position = bisect_right(ranges, (key, frame_index, inf)) - 1
    if position >= 0 and ranges[position].key == key and frame_index <= ranges[position].last:
        return ranges[position].value
    return default
