"""Reads and writes COCO panoptic: a JSON file, and PNGs whose colors encode segment ids."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np

from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats import png, schema
from carq_cli.formats.image_list import write_image_list
from carq_cli.formats.schema import Id
from carq_cli.labels import filenames
from carq_cli.labels.builders import LazyFrames, TrackTable, get_entry, index_by_id, prefix_errors
from carq_cli.labels.constraints import OverlapResolver, compact_ids
from carq_cli.storage.files import check_relative_path, encode_json, wrap_read_errors


class _Segment(msgspec.Struct, gc=False):
    id: int
    category_id: int
    iscrowd: schema.Flag = False
    score: schema.Score = 1.0


class _Entry(msgspec.Struct):
    """One entry of `annotations`: a frame or, in VIPSeg, a video with nested frames."""

    segments_info: list[_Segment] | None = None
    image_id: Id | None = None
    file_name: str | None = None
    video_id: Id | None = None
    annotations: list["_Entry"] | None = None


class _File(msgspec.Struct):
    annotations: list[_Entry]
    categories: list[schema.CategoryEntry] = []
    images: list[schema.ImageEntry] = []
    video: schema.VideoHeader | None = None
    videos: list[dict[str, Any]] | None = None
    info: Any = None


def read_panoptic(
    path: Path,
    png_directory: Path | None = None,
    get_clip_name: Callable[[str], str] | None = None,
    categories: Sequence[Category] = (),
    png_names: Sequence[str] = (),
) -> list[Video]:
    """Read the videos in the panoptic JSON file `path`. Their PNGs are loaded lazily.

    `png_directory` defaults to `path` without its suffix. Each image of a flat file is a video,
    unless carq wrote the file or `get_clip_name` maps image ids to clip names. For predictions, the
    ground truth supplies `categories`, and `png_names` for every frame in order. A frame that
    `images` does not list is named after its PNG.
    """
    file = schema.load_document(path, _File)
    png_directory = png_directory or path.with_suffix("")
    for category in file.categories:
        if category.color == _get_default_color(category.id):
            category.color = None
    with wrap_read_errors(path):
        categories_by_id = {c.id: c for c in categories} or schema.to_categories(file.categories)
        images = index_by_id(((image.id, image) for image in file.images), "image")
        entries = _flatten_entries(file.annotations, png_names)
        clips: dict[str, list[_Entry]] = {"": []} if file.video else {}
        for entry in entries:
            stem = PurePosixPath(entry.file_name or "").stem
            image = images.get(entry.image_id)
            video_id = image.video_id if image and entry.video_id is None else entry.video_id
            if file.video:
                clip = ""
            elif video_id is not None:
                clip = str(video_id)
            elif get_clip_name:
                clip = get_clip_name(stem if entry.image_id is None else str(entry.image_id))
            else:
                clip = stem if images else path.stem
            clips.setdefault(clip, []).append(entry)
        listed_headers = {
            str(v["id"]): {
                "name": str(v["name"]),
                "confirmed_tracks": v.get("confirmed_tracks", {}),
            }
            for v in file.videos or []
            if {"id", "name"} <= {*v}
        }
        fields = (listed_headers.get(key, {"name": key}) for key in clips)
        headers = (
            file.video or msgspec.convert(f, schema.VideoHeader, str_keys=True) for f in fields
        )
        return [
            _build_video(header, clip, images, png_directory, categories_by_id, file)
            for header, clip in zip(headers, clips.values(), strict=True)
        ]


def _flatten_entries(entries: list[_Entry], png_names: Sequence[str]) -> list[_Entry]:
    """Return the frame entries, each with `file_name` relative to the PNG directory.

    VIPSeg's nested videos are flattened. `png_names`, if given, replace the file names in order.
    """
    frames = [
        (frame, None if entry.annotations is None else entry.video_id)
        for entry in entries
        for frame in ([entry] if entry.annotations is None else entry.annotations)
    ]
    if png_names and len(png_names) != len(frames):
        raise ValueError(f"has {len(frames)} frames, where the ground truth has {len(png_names)}")
    for position, (frame, video_id) in enumerate(frames):
        if frame.segments_info is None or not (png_names or frame.file_name):
            raise ValueError(f"frame {position} needs `segments_info` and `file_name`")
        if video_id is not None:
            frame.video_id, frame.file_name = video_id, f"{video_id}/{frame.file_name}"
        frame.file_name = check_relative_path(
            png_names[position] if png_names else frame.file_name or ""
        )
    return [frame for frame, _ in frames]


def _build_video(
    header: schema.VideoHeader,
    entries: list[_Entry],
    images: Mapping[Id | None, schema.ImageEntry],
    directory: Path,
    categories: Mapping[int, Category],
    file: _File,
) -> Video:
    """Build one video from its frame `entries`, whose PNGs are in `directory`."""
    track_table, frames, track_keys = TrackTable(), [], []
    for position, entry in enumerate(entries):
        with prefix_errors(entry.file_name or ""):
            segments = index_by_id(((s.id, s) for s in entry.segments_info or []), "segment")
            for segment in segments.values():
                get_entry(categories, segment.category_id, "category")
            frame_tracks = (
                Track(s.id, s.category_id, s.score, bool(s.iscrowd)) for s in segments.values()
            )
            track_keys.append(
                {track.id: track_table.get_or_add_track(track) for track in frame_tracks}
            )
            image = images.get(entry.image_id)
            unlisted = Frame(position, {}, name=entry.file_name)
            frames.append(image.to_frame(position, {}) if image else unlisted)
    tracks, ids = track_table.assign_ids()
    paths = [directory / (entry.file_name or "") for entry in entries]
    if entries and not file.video:
        first_image = images.get(entries[0].image_id)
        header.width, header.height = (
            (first_image.width, first_image.height) if first_image else png.read_size(paths[0])
        )
    size = header.width or 0, header.height or 0

    def load_frame(position: int) -> Frame:
        """Decode the frame at `position`. Raise CarqError if its PNG and JSON segments differ."""
        masks = png.read_masks(paths[position], size, as_color=True)
        if unmatched_ids := masks.keys() ^ track_keys[position].keys():
            location = (
                "the PNG but not the JSON"
                if min(unmatched_ids) in masks
                else "the JSON but not the PNG"
            )
            raise CarqError(f"{paths[position]}: segment {min(unmatched_ids)} is in {location}")
        return replace(
            frames[position], masks={ids[track_keys[position][k]]: masks[k] for k in masks}
        )

    info = file.info if file.video else None
    return schema.to_video(header, info, categories, tracks, LazyFrames(len(frames), load_frame))


def write_panoptic(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write `video` to the JSON file `path`, and its PNGs to a directory named after its stem."""
    _write_file([video], path, on_warning, is_training_set=False)


def write_panoptic_set(videos: Iterable[Video], path: Path, on_warning: WarningCallback) -> None:
    """Write `videos` as `write_panoptic` does, to one file.

    They must have the same categories, and distinct image stems and track ids.
    """
    _write_file(videos, path, on_warning, is_training_set=True)


def _write_file(
    videos: Iterable[Video], path: Path, on_warning: WarningCallback, is_training_set: bool
) -> None:
    """Write `videos` to the panoptic JSON file `path`, and their PNGs to `path` without its suffix.

    Without `is_training_set`, `videos` must hold one video, whose footage the file refers to.
    """
    directory = path.with_suffix("")
    directory.mkdir()

    def encode_annotations(
        video: Video, first_image_id: int
    ) -> Iterator[tuple[Frame, list[bytes]]]:
        """Write each labelled frame's PNG, and yield the frame with its one JSON annotation."""
        resolve_overlaps = OverlapResolver(video.tracks, on_warning)
        segment_ids = compact_ids(video.tracks, 0xFFFFFF)
        for image_id, (frame, stem) in enumerate(
            filenames.iter_frames_with_stems(video), first_image_id
        ):
            masks = resolve_overlaps(frame)
            pairs = ((segment_ids[track_id], mask) for track_id, mask in masks.items())
            png.save_label_map(directory / f"{stem}.png", video, np.uint32, pairs)
            segments = [
                {
                    "id": segment_ids[track_id],
                    "category_id": video.tracks[track_id].category_id,
                    "iscrowd": int(video.tracks[track_id].iscrowd),
                    "area": mask.area,
                    "bbox": mask.box,
                    "score": float(video.tracks[track_id].score),
                }
                for track_id, mask in masks.items()
            ]
            entry = {"image_id": image_id, "file_name": f"{stem}.png", "segments_info": segments}
            yield frame, [encode_json(entry)]

    write_image_list(videos, path, encode_annotations, is_training_set, _build_header)


def _build_header(video: Video) -> dict[str, Any]:
    """Return the file header of `video`, with the category `color` that panopticapi reads."""
    header = schema.build_file_header(video)
    for category in header["categories"]:
        category.setdefault("color", _get_default_color(category["id"]))
    return header


def _get_default_color(category_id: int) -> list[int]:
    """Return the red, green and blue that are written for a category that has no color."""
    return [*png.get_palette_color(category_id % 255 + 1).to_bytes(3, "little")]
