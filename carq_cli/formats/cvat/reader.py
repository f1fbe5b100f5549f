"""Reads CVAT for images and CVAT for video, of a job, a task or a project."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree.ElementTree import Element

import msgspec
import numpy as np

from carq_cli.annotations import Footage, Track, Video
from carq_cli.attributes import OCCLUDED_KEY, RESERVED_KEYS, is_occluded
from carq_cli.classes import parse_color
from carq_cli.formats import schema
from carq_cli.formats.cvat import id_recovery, markup
from carq_cli.formats.cvat.geometry import Geometry, parse_geometry
from carq_cli.formats.cvat.tasks import CvatTask, parse_tasks
from carq_cli.labels import filenames, image_labels, sparse_frames
from carq_cli.labels.builders import check_frame_count, get_entry, prefix_errors
from carq_cli.labels.image_labels import UNTRACKED, CategoryRegistry, ImageLabels, Label
from carq_cli.sources import orientation
from carq_cli.sources.image_resolver import ImageResolver
from carq_cli.storage.files import check_relative_path, wrap_read_errors


class _CarqMetadata(msgspec.Struct):
    """The `<carq>` element of `<meta>`, which CVAT does not preserve."""

    format_version: int = 0
    categories: list[schema.CategoryEntry] = []
    video: schema.VideoHeader | None = None
    info: Any = None


class _CvatImage(msgspec.Struct):
    id: schema.Index
    name: str
    width: int = 0
    height: int = 0
    time: float | None = None


class _ShapeAttributes(msgspec.Struct):
    """A shape's XML attributes and `<attribute>` children, and those of its track."""

    label: str
    id: schema.Index = 0
    group_id: schema.Index = 0
    track_id: schema.Index | None = None
    score: schema.Score = 1.0
    iscrowd: bool = False
    stuff: bool = False
    z_order: int = 0
    source: str = "manual"
    frame: schema.Index = 0
    keyframe: bool = True
    outside: bool = False
    occluded: bool = False
    user_values: dict[str, str] = {}
    """The attributes that are not carq's or CVAT's own, with `occluded` as text."""

    @classmethod
    def from_elements(
        cls, shape: Element, track: Element | None = None, track_attributes: Sequence[Element] = ()
    ) -> "_ShapeAttributes":
        """Merge the attributes of `shape` with those of its `track`, if it has one."""
        attributes = [*track_attributes, *shape.iterfind("attribute")]
        values = {a.get("name"): (a.text or "").strip() for a in attributes}
        fields = {name: values[name] for name in markup.DECLARED_ATTRIBUTES if values.get(name)}
        xml_attributes = shape.attrib if track is None else shape.attrib | track.attrib
        parsed = msgspec.convert(fields | xml_attributes, cls, strict=False)
        if is_occluded(values.get(OCCLUDED_KEY, "")) != parsed.occluded:
            values[OCCLUDED_KEY] = "true" if parsed.occluded else ""
        parsed.user_values = schema.to_attributes(values)
        return parsed


def read_cvat(path: Path, resolver: ImageResolver) -> list[Video]:
    """Read the videos in the CVAT XML file `path`. `resolver` finds images and their sizes."""
    with wrap_read_errors(path):
        reader = _Reader(path, resolver)
        for element in markup.iter_root_children(path):
            if element.tag == "meta":
                reader.read_meta(element)
            elif element.tag in ("image", "track"):
                with prefix_errors(f"{element.tag} {element.get('name') or element.get('id')}"):
                    (reader.read_image if element.tag == "image" else reader.read_track)(element)
        if not (videos := list(reader.build_videos())):
            raise ValueError("nothing in it is labelled")
        return [replace(video, attribute_keys=reader.attribute_keys) for video in videos]


class _Reader:
    """Accumulates the top-level elements of one file into tasks, then builds their videos."""

    def __init__(self, path: Path, resolver: ImageResolver) -> None:
        self._path, self._resolver = path, resolver
        self._metadata, self._classes = _CarqMetadata(), CategoryRegistry()
        self._is_cvat_export = False
        self.attribute_keys = frozenset({OCCLUDED_KEY})
        """The attributes that the file's labels declare, and the built-in one."""
        self._tasks: dict[str | None, CvatTask] = {None: CvatTask()}
        self._interpolation_budget = 2e7 + 2000 * path.stat().st_size
        """Remaining cost in outline pixels, so that a tiny file cannot take hours to read."""

    def read_meta(self, meta: Element) -> None:
        """Read the tasks, classes and carq's metadata from the `<meta>` element."""
        self._metadata = msgspec.json.decode(
            meta.findtext("carq") or "{}", type=_CarqMetadata, strict=False
        )
        schema.check_version(self._metadata.format_version)
        self._classes = CategoryRegistry(schema.to_categories(self._metadata.categories).values())
        for label in meta.iterfind(".//label"):
            if (name := label.findtext("name")) and label.find("parent") is None:
                self._classes.get_or_add(name, color=parse_color(label.findtext("color", "")))
                keys = (key.text for key in label.iterfind("attributes/attribute/name"))
                self.attribute_keys |= set(filter(None, keys)) - RESERVED_KEYS
        self._tasks, self._is_cvat_export = parse_tasks(meta), meta.find("dumped") is not None

    def _get_task(self, element: Element) -> CvatTask:
        """Return the file's only task, or the one with the `task_id` of `element`.

        The task's `subset` is set to that of `element`, if it has one.
        """
        task = self._tasks.get(None) or get_entry(self._tasks, element.get("task_id"), "task")
        task.subset = element.get("subset", task.subset)
        return task

    def _add_shape(
        self,
        task: CvatTask,
        frame_labels: ImageLabels,
        attributes: _ShapeAttributes,
        geometry: Geometry,
        default_id: int,
    ) -> None:
        """Add a shape to `frame_labels`, under `default_id` if it has no `track_id` or group.

        A manually drawn key frame is marked as a correction, and any shape that is not manual sets
        `task.has_uploads`.
        """
        is_stuff = attributes.stuff or attributes.z_order == markup.STUFF_Z_ORDER
        category = self._classes.get_or_add(attributes.label, is_stuff)
        id = (
            attributes.track_id
            or attributes.group_id
            or (default_id if attributes.track_id is None else 0)
        )
        is_manual = attributes.source in ("manual", "semi-auto")
        task.has_uploads |= not is_manual
        track = Track(
            id, category.id, attributes.score, attributes.iscrowd, attributes=attributes.user_values
        )
        frame_labels.add_label(
            track, geometry.to_shape(frame_labels.size), corrected=is_manual and attributes.keyframe
        )

    def _resolve_image_name(self, task: CvatTask, name: str) -> str | None:
        """Return the image's name, or None for a video frame with no image beside the labels."""
        if not self._metadata.video and not self._resolver.footage:
            subset = f"{task.subset}/" * task.subset.isalnum()
            if image_name := self._resolver.find_image_name(subset + name):
                return image_name
        return None if filenames.VIDEO_FRAME_STEM.fullmatch(name) else name

    def read_image(self, element: Element) -> None:
        """Add the shapes of an `<image>` element to its task."""
        task = self._get_task(element)
        image = msgspec.convert(element.attrib, _CvatImage, strict=False)
        if (index := task.to_frame_index(image.id)) in task.images:
            raise ValueError(f"the id {image.id} is listed twice")
        name = self._resolve_image_name(task, check_relative_path(image.name))
        size = (image.width, image.height) if image.width else task.size  # Datumaro may give none.
        size = size or self._resolver.require_size(image.name, use_stored_size=True)
        frame_labels = task.images[index] = ImageLabels(index, size, name, image.time)
        for child in element:
            if child.tag == "tag":
                task.reviewed_frames.add(index)
            elif child.get("outside") != "1" and (geometry := parse_geometry(child)):
                self._add_shape(
                    task, frame_labels, _ShapeAttributes.from_elements(child), geometry, UNTRACKED
                )

    def read_track(self, element: Element) -> None:
        """Add the shapes of a `<track>` element to the frames of its task."""
        task = self._get_task(element)
        size = task.size = task.size or self._resolver.require_size(use_stored_size=True)
        track_attributes = element.findall("attribute")
        children = (child for child in element if child.tag != "attribute")
        shape_elements = [
            (_ShapeAttributes.from_elements(child, element, track_attributes), child)
            for child in children
        ]
        shape_elements.sort(key=lambda pair: pair[0].frame)
        visible_count = 0
        for index, attributes, geometry in self._iter_track_frames(task, shape_elements):
            if index not in task.images:
                name = self._resolve_image_name(task, f"frame_{index + task.offset:06d}")
                task.images[index] = ImageLabels(index, size, name)
            if geometry:
                # CVAT renumbers tracks in each export. Negative ids cannot equal a group id.
                self._add_shape(
                    task, task.images[index], attributes, geometry, UNTRACKED - 1 - attributes.id
                )
                is_interpolated = (
                    not attributes.keyframe
                    and attributes.group_id > 0
                    and attributes.source != "manual"
                )
                task.is_interpolated[index] = (
                    task.is_interpolated.get(index, True) and is_interpolated
                )
                visible_count += 1
            elif attributes.source == "manual" and visible_count > 1:  # A user marked it outside.
                task.reviewed_frames.add(index)

    def _iter_track_frames(
        self, task: CvatTask, shape_elements: list[tuple[_ShapeAttributes, Element]]
    ) -> Iterator[tuple[int, _ShapeAttributes, Geometry | None]]:
        """Yield each frame index of a track with its attributes and geometry, None if outside.

        CVAT exports every frame of a track, so a gap in its export is a range of deleted frames.
        Other tools write only key frames, and their gaps are interpolated.
        """
        indices = [
            check_frame_count(task.to_frame_index(attributes.frame))
            for attributes, _ in shape_elements
        ]
        if len(set(indices)) < len(indices):
            raise ValueError("has two shapes in one frame")
        has_all_frames = self._is_cvat_export or not all(a.keyframe for a, _ in shape_elements)
        for position, (index, (attributes, element)) in enumerate(
            zip(indices, shape_elements, strict=True)
        ):
            geometry = None if attributes.outside else parse_geometry(element)
            if index <= (index if task.stop is None else task.stop):
                yield index, attributes, geometry
            is_last = position + 1 == len(shape_elements)
            if not geometry or (has_all_frames and is_last):
                continue
            end = (task.stop or 0) + 1 if is_last else indices[position + 1]
            if not (gap := range(index + task.step, end, task.step)):
                continue
            if has_all_frames:
                task.deleted_ranges.add(gap)
                continue
            target = (
                geometry if is_last else parse_geometry(shape_elements[position + 1][1]) or geometry
            )
            self._interpolation_budget -= len(gap) * max(
                _estimate_render_cost(endpoint, task) for endpoint in (geometry, target)
            )
            if self._interpolation_budget < 0:
                raise ValueError("has too many frames to fill in; export it from CVAT itself")
            gap_attributes = msgspec.structs.replace(attributes, keyframe=False)
            for gap_index in gap:
                fraction = (gap_index - index) / (end - index)
                yield gap_index, gap_attributes, geometry.interpolate_to(target, fraction)

    def build_videos(self) -> Iterator[Video]:
        """Yield the videos of every task that has frames."""
        for task in self._tasks.values():
            if task.images:
                name = task.name or self._path.stem
                with prefix_errors(name):
                    yield from (
                        self._apply_metadata(v, task) for v in self._build_task_videos(task, name)
                    )

    def _build_task_videos(self, task: CvatTask, name: str) -> list[Video]:
        """Return the task as one video, or as several if it holds stills or several sequences."""
        categories, on_warning = list(self._classes), self._resolver.on_warning
        images = [image for _, image in sorted(task.images.items())]
        if not task.has_uploads:  # There was nothing to correct.
            images = [replace(image, corrected_indices=()) for image in images]
        if len({image.size for image in images}) > 1:
            return image_labels.build_stills(images, categories)
        if task.is_interpolated:
            images = _select_track_frames(task, images) or images
        elif not any(image.labels for image in images) and len(self._tasks) > 1:
            on_warning(f"nothing in the task {name} is labelled")
            return []
        elif not self._metadata.video or len(images) > (task.stop or 0) + 1:
            images = image_labels.select_labelled_images(images, on_warning, task.reviewed_frames)
        labelled_count = sum(bool(image.labels) for image in images)
        if labelled_count > 1 and not any(image.has_track_ids for image in images):
            if task.is_video:
                id_recovery.assign_ids_by_overlap(images)
                on_warning(
                    "its shapes have no ids, so tracks are guessed from overlap; to keep the "
                    "tracks drawn in CVAT, export as `CVAT for video 1.1`"
                )
            else:
                on_warning("its shapes have no group or `track_id`, so each is a track by itself")
        if not self._metadata.video and all(image.name for image in images):
            groups = image_labels.group_sequences(name, images)
            sequences = (group.images for group in groups if len(group.images) > 1)
            if sum(any(image.has_track_ids for image in item) for item in sequences) > 1:
                for group in groups:  # One task holds the frames of several videos.
                    image_labels.assign_frame_indices(group.images)
                return image_labels.build_videos(groups, images, categories)
        return [image_labels.build_video(name, images, categories)]

    def _apply_metadata(self, video: Video, task: CvatTask) -> Video:
        """Add carq's metadata to `video` or, without it, the split and footage of `task`."""
        if header := self._metadata.video:
            categories = {category.id: category for category in video.categories}
            original = schema.to_video(
                header, self._metadata.info, categories, video.tracks, video.frames
            )
            video = orientation.resize_labels(
                replace(video, frames=original.frames), (original.width, original.height)
            )
            return replace(original, frames=video.frames)
        split = filenames.infer_split(task.subset)
        footage = Footage(PureWindowsPath(task.source).name) if task.source else None
        return replace(video, info={"split": split} if split else {}, footage=footage)


def _estimate_render_cost(geometry: Geometry, task: CvatTask) -> float:
    """Estimate the cost of rasterizing and exporting `geometry`, in outline pixels."""
    mask_cost = 0 if geometry.pixels is None else geometry.pixels.size / 20
    outline_cost = 10 * len(geometry.points) + np.abs(np.diff(geometry.points, axis=0)).sum()
    return 500 + outline_cost + mask_cost + math.prod(task.size or ()) / 1000


def _select_track_frames(task: CvatTask, images: list[ImageLabels]) -> list[ImageLabels]:
    """Return the labelled frames of `task`, with empty labels for those that `images` lacks.

    These are the frames that were drawn or reviewed, and the gaps in their stride that were not
    deleted. Tracks without an id get CVAT's track number, in place.
    """
    used_ids = {label.track.id for image in images for label in image.labels}
    has_groups = any(id > 0 for id in used_ids)  # If so, CVAT's numbers are not result ids.
    for image in images:
        for position, (track, shape) in enumerate(image.labels):
            if (cvat_id := UNTRACKED - 1 - track.id) >= 0 and cvat_id not in used_ids:
                image.labels[position] = Label(
                    replace(track, id=cvat_id, anonymous=has_groups), shape
                )
    drawn_indices = {
        index for index, is_interpolated in task.is_interpolated.items() if not is_interpolated
    }
    indices = sorted({*sparse_frames.fill_stride_gaps(drawn_indices), *task.reviewed_frames})
    by_index = {image.index: image for image in images}
    unlisted = [index for index in indices if index not in by_index]
    for gap in task.deleted_ranges:
        del unlisted[bisect_left(unlisted, gap.start) : bisect_left(unlisted, gap.stop)]
    by_index |= {index: ImageLabels(index, images[0].size) for index in unlisted}
    return [by_index[index] for index in indices if index in by_index]
