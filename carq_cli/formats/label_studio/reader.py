"""Converts Label Studio's tasks to stills and videos."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec

from carq_cli.annotations import Track, Video
from carq_cli.formats import schema
from carq_cli.formats.label_studio.regions import Geometry, convert_region
from carq_cli.formats.label_studio.tracks import Timeline, interpolate_track
from carq_cli.labels import filenames, image_labels
from carq_cli.labels.builders import prefix_errors
from carq_cli.labels.image_labels import UNTRACKED, CategoryRegistry, ImageLabels
from carq_cli.media.container import VIDEO_SUFFIXES
from carq_cli.media.images import IMAGE_SUFFIXES
from carq_cli.sources.image_resolver import ImageResolver
from carq_cli.sources.video_resolver import VideoFootage, match_video_footage
from carq_cli.storage.files import wrap_read_errors

_NON_SPATIAL_TYPES = frozenset(
    {"labels", "choices", "taxonomy", "textarea", "number", "rating", "datetime", "relation"}
    | {"timelinelabels"}
)


class _Result(msgspec.Struct):
    type: str
    id: schema.Id | None = None
    value: dict[str, Any] = {}
    original_width: int | None = None
    original_height: int | None = None
    score: schema.Score | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    id: schema.Id | None = None


class _Region(NamedTuple):
    result: _Result
    geometry: Geometry
    track: Track


def read_tasks(path: Path, resolver: ImageResolver) -> list[Video]:
    """Read the export `path`: a still per annotated image task, a video per annotated video
    task."""
    tasks, classes = schema.load_document(path, list[_Task]), CategoryRegistry()
    with wrap_read_errors(path):
        regions: dict[str, list[_Region]] = {}
        for position, task in enumerate(tasks, 1):
            with prefix_errors(f"task {task.id or position}"):
                if annotation := _choose_annotation(task):
                    if (name := _get_media_name(task)) in regions:
                        raise ValueError(f"an earlier task also labels {name}")
                    regions[name] = list(_parse_regions(annotation.result, classes))
        if not regions:
            raise ValueError("no task has a submitted annotation")
        if skipped_count := len(tasks) - len(regions):
            resolver.on_warning(
                f"{skipped_count} tasks have no annotation, and count as unlabelled"
            )
        video_names = [n for n in regions if PurePosixPath(n).suffix.lower() in VIDEO_SUFFIXES]
        stems = [PurePosixPath(name).stem for name in video_names]
        footage = match_video_footage(stems, resolver, resolver.footage or path.parent)
        videos = []
        for name, task_regions in regions.items():
            with prefix_errors(name):
                if name not in video_names:
                    videos += image_labels.build_stills(
                        [_read_image(name, task_regions, resolver)], list(classes)
                    )
                elif match := footage.get(PurePosixPath(name).stem):
                    videos.append(
                        match.create_video(_read_frames(task_regions, match), list(classes))
                    )
        return videos


def _choose_annotation(task: _Task) -> _Annotation | None:
    """Return the submitted annotation of `task`, or None if it has none.

    Ground truth takes precedence. Raise ValueError if several candidates remain.
    """
    submitted = [annotation for annotation in task.annotations if not annotation.was_cancelled]
    candidates = [annotation for annotation in submitted if annotation.ground_truth] or submitted
    if len(candidates) > 1:
        raise ValueError(
            f"has {len(candidates)} annotations; delete all but one, or set `ground_truth` on one"
        )
    return candidates[0] if candidates else None


def _get_media_name(task: _Task) -> str:
    """Return the image or video name in `task.data`, by its suffix: the keys are user-defined."""
    texts = (value for value in task.data.values() if isinstance(value, str))
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    files = {
        filenames.to_relative_path(text)
        for text in texts
        if any(PurePosixPath(part).suffix.lower() in suffixes for part in text.split("?"))
    }
    if len(files) != 1:
        raise ValueError(f"`data` must name one image or video file, not {len(files)}")
    return files.pop()


def _parse_regions(results: Sequence[_Result], classes: CategoryRegistry) -> Iterator[_Region]:
    """Yield the spatial `results`. Each has its own class, or that of a `labels` result with its
    id."""
    labels_by_id: dict[schema.Id | None, list[str]] = defaultdict(list)
    for result in results:
        if result.type == "labels":
            labels_by_id[result.id] += msgspec.convert(result.value.get("labels", []), list[str])
    for result in (result for result in results if result.type not in _NON_SPATIAL_TYPES):
        with prefix_errors(f"region {result.id}"):
            result_labels = msgspec.convert(
                result.value.get(result.type) or result.value.get("labels") or [], list[str]
            )
            labels = list(dict.fromkeys(result_labels or labels_by_id[result.id])) or ["object"]
            if len(labels) > 1:
                raise ValueError(f"has the labels {', '.join(labels)}; an object needs one class")
            score = 1.0 if result.score is None else result.score
            track = Track(UNTRACKED, classes.get_or_add(labels[0]).id, score)
            yield _Region(result, msgspec.convert(result.value, Geometry, strict=False), track)


def _read_image(name: str, regions: Sequence[_Region], resolver: ImageResolver) -> ImageLabels:
    """Convert `regions` to the labels of the image `name`."""
    stated = ((r.result.original_width, r.result.original_height) for r in regions)
    size = next(((width, height) for width, height in stated if width and height), None)
    image = ImageLabels(0, size or resolver.require_size(name), name)
    for result, geometry, track in regions:
        with prefix_errors(f"region {result.id}"):
            region_type = result.type.removesuffix("labels")
            image.add_label(track, convert_region(region_type, geometry, image.size))
    return image


def _read_frames(regions: Sequence[_Region], footage: VideoFootage) -> list[ImageLabels]:
    """Interpolate the video tracks `regions` over the frames of `footage` that the task covers."""
    frames = [ImageLabels(index, footage.size) for index in range(len(footage.frame_times))]
    frame_count = 0 if regions else len(frames)
    for track_id, (result, geometry, track) in enumerate(regions, 1):
        with prefix_errors(f"region {result.id}"):
            if result.type != "videorectangle":
                raise ValueError(f"expected the type videorectangle, not {result.type!r}")
            timeline = Timeline(geometry, footage.frame_times)
            frame_count = max(frame_count, timeline.frame_count)
            for index, box in interpolate_track(geometry.sequence, timeline, footage.size):
                frames[index].add_label(replace(track, id=track_id), box)
                frame_count = max(frame_count, index + 1)
    return frames[: max(frame_count, 1)]
