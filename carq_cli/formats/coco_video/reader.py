"""Reads COCO-video files, and joins the parts of long videos."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path, PurePosixPath

from carq_cli.annotations import Video
from carq_cli.formats import schema
from carq_cli.formats.coco_video.entries import CocoVideoFile, TrackEntry, VideoEntry
from carq_cli.formats.coco_video.frame_decoding import MultipartFrames, VideoPart
from carq_cli.formats.schema import Id
from carq_cli.labels.builders import (
    TrackTable,
    check_frame_count,
    get_entry,
    index_by_id,
    prefix_errors,
)
from carq_cli.results.history import EditHistory
from carq_cli.storage.files import check_relative_path, wrap_read_errors

_MAX_UNLISTED_FRAMES = 100_000
"""The limit on frames declared only by `length`, where a few bytes could declare millions."""


def read_coco_video(path: Path) -> list[Video]:
    """Read the videos in the COCO-video file `path`, as `read_videos_by_id` does."""
    return list(read_videos_by_id(path).values())


def read_videos_by_id(path: Path) -> dict[Id, Video]:
    """Read the videos in `path` by video id, applying saved edits that the file lacks.

    A dataset's frames are named by `file_names`. The footage is not located.
    """
    history = EditHistory(path)
    written_revision = history.get_written_revision()
    return {
        key: history.replay_moves(video, written_revision)[0]
        for key, video in _read_file(path).items()
    }


def _read_file(path: Path) -> dict[Id, Video]:
    """Read the videos in `path` by video id, joining their parts. Saved edits are not applied."""
    file = schema.load_document(path, CocoVideoFile)
    with wrap_read_errors(path):
        categories = schema.to_categories(file.categories)
        entries = index_by_id(((entry.id, entry) for entry in file.videos), "video")
        _check_unlisted_frames(file.videos)
        videos: dict[Id, Video] = {}
        parts: dict[Id, dict[Id, VideoPart]] = {}
        for entry_id, entry in entries.items():
            with prefix_errors(f"video {entry_id}"):
                part = _build_part(entry)
                video_id = entry_id if entry.part_of is None else entry.part_of
                parts.setdefault(video_id, {})[entry_id] = part
                if video_id not in videos:
                    directory = PurePosixPath(part.names[0] or "").parent.name if part.names else ""
                    entry.name = entry.name or directory or str(entry_id)
                    video = schema.to_video(entry, file.info, categories, {}, [])
                    deleted_tracks = {
                        id: deleted.to_deleted_track(video.height, video.width)
                        for id, deleted in entry.deleted_tracks.items()
                    }
                    videos[video_id] = replace(video, deleted_tracks=deleted_tracks)
                elif (part.width, part.height) != (videos[video_id].width, videos[video_id].height):
                    raise ValueError(f"is not the size of video {video_id}, which it is part of")
        for video_id, video_parts in parts.items():
            with prefix_errors(f"video {video_id}"):
                _check_frame_order(
                    [index for part in video_parts.values() for index in part.indices]
                )
        return _attach_tracks(path, videos, parts, file.annotations or [])


def read_results(path: Path, videos: Mapping[Id, Video]) -> dict[Id, Video]:
    """Return `videos` with their tracks replaced by those in the YouTube-VIS results `path`."""
    entries, parts = schema.load_document(path, list[TrackEntry]), {}
    ids_by_text = {str(key): key for key in videos}
    for entry in entries:
        entry.video_id = ids_by_text.get(str(entry.video_id), entry.video_id)
    for key, video in videos.items():
        rows = [(frame.index, frame.time, frame.name, True) for frame in video.frames]
        indices, times, names, labelled = zip(*rows, strict=True) if rows else [()] * 4
        parts[key] = {key: VideoPart(video.height, video.width, indices, times, names, labelled)}
    with wrap_read_errors(path):
        return _attach_tracks(
            path, {k: replace(v, info={}) for k, v in videos.items()}, parts, entries
        )


def _check_unlisted_frames(entries: Sequence[VideoEntry]) -> None:
    """Raise ValueError if over `_MAX_UNLISTED_FRAMES` frames are declared only by `length`."""
    unlisted = (e for e in entries if not (e.file_names or e.frame_indices))
    frame_count = sum(check_frame_count(entry.length or 0) for entry in unlisted)
    if frame_count > _MAX_UNLISTED_FRAMES:
        raise ValueError(
            f"claims {frame_count:,} frames that it does not list in `file_names`; "
            f"the limit is {_MAX_UNLISTED_FRAMES:,}"
        )


def _build_part(entry: VideoEntry) -> VideoPart:
    """Return the size and frame lists of `entry`, with defaults for missing lists and no tracks."""
    length = check_frame_count(entry.count_frames())
    stored_names = entry.file_names if entry.frame_indices is None else entry.frame_names
    names = [None if name is None else check_relative_path(name) for name in stored_names or ()]
    return VideoPart(
        entry.height or 0,
        entry.width or 0,
        entry.frame_indices or range(length),
        entry.frame_times or [None] * length,
        names or [None] * length,
        entry.frame_labelled or [True] * length,
    )


def _check_frame_order(indices: Sequence[int]) -> None:
    """Raise ValueError unless `indices` increase strictly and number at most `MAX_FRAME_COUNT`."""
    check_frame_count(len(indices))
    for previous_index, index in pairwise(indices):
        if index <= previous_index:
            problem = "twice" if indices.count(index) > 1 else f"after frame {previous_index}"
            raise ValueError(f"frame {index} is listed {problem}")


def _attach_tracks(
    path: Path,
    videos: Mapping[Id, Video],
    parts: Mapping[Id, Mapping[Id, VideoPart]],
    entries: Sequence[TrackEntry],
) -> dict[Id, Video]:
    """Return `videos` with the tracks in `entries`. `parts` maps video id, then part id."""
    entries_by_part: dict[Id, list[tuple[str, TrackEntry]]] = {
        key: [] for key in chain(*parts.values())
    }
    for position, entry in enumerate(entries):
        location = (
            f"annotation {entry.id}" if entry.id else f"the annotation at position {position}"
        )
        with prefix_errors(location):
            get_entry(entries_by_part, entry.video_id, "video").append((location, entry))
    return {
        key: _attach_video_tracks(
            path, video, parts[key], [item for part in parts[key] for item in entries_by_part[part]]
        )
        for key, video in videos.items()
    }


def _attach_video_tracks(
    path: Path,
    video: Video,
    parts: Mapping[Id, VideoPart],
    entries: Sequence[tuple[str, TrackEntry]],
) -> Video:
    """Return `video` with its tracks and frames. `entries` holds (location, entry) pairs."""
    categories, track_table, keys = {c.id: c for c in video.categories}, TrackTable(), []
    seen_track_parts = set()
    for location, entry in entries:
        with prefix_errors(location):
            get_entry(categories, entry.category_id, "category")
            if entry.track_id is None:
                keys.append(track_table.add_track(entry.to_track(entry.id)))
                continue
            keys.append(track_table.get_or_add_track(entry.to_track(entry.track_id)))
            if (keys[-1], entry.video_id) in seen_track_parts:
                raise ValueError(
                    f"track {entry.track_id} is listed twice in video {entry.video_id}"
                )
            seen_track_parts.add((keys[-1], entry.video_id))
    tracks, ids = track_table.assign_ids()
    for key, (location, entry) in zip(keys, entries, strict=True):
        parts[entry.video_id].track_entries.append((ids[key], location, entry))
    first_part, *other_parts = parts.values()
    frames = (
        MultipartFrames(path, [first_part, *other_parts])
        if other_parts
        else first_part.decode_frames()
    )
    return replace(video, tracks=tracks, frames=frames)
