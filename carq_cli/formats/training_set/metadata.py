"""Collects the metadata that a training set needs from every video before writing any."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from carq_cli.annotations import Category, Frame, Video
from carq_cli.classes import normalize_class_name
from carq_cli.formats.filters import remap_tracks
from carq_cli.labels.builders import LazyFrames
from carq_cli.media.frame_range import get_playback_time


@dataclass(frozen=True)
class VideoMetadata:
    """The footage, classes and labelled frames of one video, without its masks."""

    name: str
    digest: str | None
    has_images: bool
    split_name: str | None
    """The split that its source assigned it to."""
    categories: Sequence[Category]
    """The categories that its labelled frames use, or all those of a class map."""
    frame_keys: Mapping[int, tuple[int, float | None, str | None]]
    """Each labelled frame's index, time and name, by its position in `Video.frames`."""
    is_corrected: Sequence[bool]
    """For each labelled frame, whether a user confirmed a mask in it."""
    class_spans: Mapping[str, tuple[int, int]]
    """By normalized name, the positions of the first and last labelled frames with each class."""

    @cached_property
    def times(self) -> list[float]:
        """The time of each labelled frame, in seconds."""
        return [get_playback_time(index, time) for index, time, _ in self.frame_keys.values()]

    def get_empty_frames(self, positions: Sequence[int]) -> Sequence[Frame]:
        """Return the frames at `positions` without their masks, which are slow to decode."""

        def load_frame(item_index: int) -> Frame:
            index, time, name = self.frame_keys[positions[item_index]]
            return Frame(index, {}, time, name)

        return LazyFrames(len(positions), load_frame)


def collect_metadata(video: Video, include_crowds: bool) -> VideoMetadata:
    """Scan the frames of `video`. Crowd tracks count toward categories if `include_crowds`."""
    frame_keys, is_corrected = {}, []
    track_spans: dict[int, tuple[int, int]] = {}
    for position, frame in enumerate(video.frames):
        if frame.labelled:
            frame_keys[position] = frame.index, frame.time, frame.name
            is_corrected.append(bool(frame.confirmed))
            for id in (*frame.masks, *frame.boxes, *frame.points):
                track_spans[id] = track_spans.get(id, (position,))[0], position
    used_tracks = [
        track
        for id, track in video.tracks.items()
        if id in track_spans and (include_crowds or not track.iscrowd)
    ]
    names = {c.id: normalize_class_name(c.name) for c in video.get_used_categories(used_tracks)}
    class_spans: dict[str, tuple[int, int]] = {}
    for track in used_tracks:
        bounds = *track_spans[track.id], *class_spans.get(names[track.category_id], ())
        class_spans[names[track.category_id]] = min(bounds), max(bounds)
    return VideoMetadata(
        video.name,
        video.footage and video.footage.digest,
        video.source is not None and video.source.exists(),
        video.info.get("split"),
        video.get_exported_categories(used_tracks),
        frame_keys,
        is_corrected,
        class_spans,
    )


def merge_categories(
    metadata: Sequence[VideoMetadata], existing_class_names: Sequence[str] = ()
) -> list[Category]:
    """Return a category for each distinct class name in `metadata`, whatever its order.

    `existing_class_names` come first, with ids from 0. Other categories keep their id if it is
    free.
    """
    merged = [Category(index, name) for index, name in enumerate(existing_class_names)]
    used_categories = {category for item in metadata for category in item.categories}
    spare_id = max([len(existing_class_names), *(category.id for category in used_categories)])
    names, ids = (
        {normalize_class_name(name) for name in existing_class_names},
        set(range(len(existing_class_names))),
    )
    for category in sorted(used_categories, key=lambda c: (c.id, c.name, not c.isthing)):
        if normalize_class_name(category.name) not in names:
            if category.id in ids:
                spare_id += 1
                category = replace(category, id=spare_id)
            names.add(normalize_class_name(category.name))
            ids.add(category.id)
            merged.append(category)
    return merged


def remap_categories(video: Video, categories: Sequence[Category]) -> Video:
    """Return `video` with `categories`, matched by name. Tracks of other classes are dropped."""
    ids_by_name = {
        normalize_class_name(category.name): category.id for category in reversed(categories)
    }
    category_map = {
        c.id: ids_by_name[normalize_class_name(c.name)]
        for c in video.categories
        if normalize_class_name(c.name) in ids_by_name
    }
    track_map = {id: id for id, track in video.tracks.items() if track.category_id in category_map}
    video = video if len(track_map) == len(video.tracks) else remap_tracks(video, track_map)
    tracks = {
        id: replace(track, category_id=category_map[track.category_id], runner_up=None)
        for id, track in video.tracks.items()
    }
    return replace(video, categories=categories, tracks=tracks)
