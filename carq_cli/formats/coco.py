"""Reads and writes COCO instances: an entry for each image, with optional track and video ids."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from carq_cli.annotations import Box, Category, Frame, Video
from carq_cli.attributes import OCCLUDED_KEY, get_attributes
from carq_cli.errors import WarningCallback
from carq_cli.formats import schema
from carq_cli.formats.coco_dialects import CocoAnnotation, CocoFile, CocoImage
from carq_cli.formats.image_list import write_image_list
from carq_cli.formats.schema import Id
from carq_cli.labels import filenames, image_labels
from carq_cli.labels.builders import get_entry, index_by_id, prefix_errors
from carq_cli.labels.image_labels import ImageLabels
from carq_cli.labels.shapes import Shape, iter_shapes
from carq_cli.mask import Mask
from carq_cli.sources.image_resolver import ImageResolver
from carq_cli.storage.files import wrap_read_errors


def read_coco(path: Path, resolver: ImageResolver) -> list[Video]:
    """Read the videos that `path` lists or that its track ids imply, and other images as stills.

    `resolver` supplies the image sizes that the file omits.
    """
    file = schema.load_document(path, CocoFile)
    keys = file.attribute_keys
    return [replace(video, attribute_keys=keys) for video in _build_videos(file, path, resolver)]


def _build_videos(file: CocoFile, path: Path, resolver: ImageResolver) -> list[Video]:
    """Return the videos and stills of `file`, which was read from `path`."""
    with wrap_read_errors(path):
        categories = file.get_categories()
        images_by_id = _read_image_labels(file, categories, resolver)
        if file.video:
            return [
                _build_listed_video(file.video, file.info, list(images_by_id.values()), categories)
            ]
        headers = index_by_id(((header.id, header) for header in file.videos or []), "video")
        groups: dict[Id | None, list[CocoImage]] = defaultdict(list)
        for image in file.images:
            is_still = image.video_id == -1 and -1 not in headers  # as mmtracking marks them
            groups[None if is_still else image.video_id].append(image)
        videos = []
        for video_id, images in groups.items():
            video_images = [images_by_id[image.id] for image in images]
            lacks_indices = any(image.index is None for image in images)
            if video_id is None:
                videos += _infer_videos(
                    path.stem, video_images, lacks_indices, file, resolver.on_warning
                )
                continue
            if lacks_indices:
                image_labels.assign_frame_indices(video_images)
            header = headers.get(video_id) or schema.ListedVideoHeader(id=video_id)
            header.name = header.name or str(video_id)
            videos.append(_build_listed_video(header, None, video_images, categories))
        return videos


def _infer_videos(
    default_name: str,
    images: Sequence[ImageLabels],
    lacks_indices: bool,
    file: CocoFile,
    on_warning: WarningCallback,
) -> list[Video]:
    """Group `images`, which have no `video_id`, into videos and stills by their file names.

    If `lacks_indices`, frame indices are derived from the names, and the unlabelled frames of a
    CVAT task or of a tracked, zero-based sequence are dropped.
    """
    groups = image_labels.group_sequences(default_name, images)
    file_names = [[item.name or "" for item in group.images] for group in groups]
    has_track_ids = any(item.has_track_ids for item in images)
    # CVAT lists every frame of a task, whether or not anyone labelled it.
    is_cvat_task = (
        has_track_ids or all(map(filenames.parse_frame_numbers, file_names))
    ) and file.is_from_cvat
    for group, group_names in zip(groups, file_names, strict=True) if lacks_indices else ():
        image_labels.assign_frame_indices(group.images)
        if is_cvat_task or (has_track_ids and filenames.parse_frame_indices(group_names)):
            if any(item.labels for item in group.images):
                group.images[:] = image_labels.select_labelled_images(group.images, on_warning)
            else:
                on_warning(f"{group.name} has no shapes, and counts as unlabelled")
                group.images.clear()
    return image_labels.build_videos(groups, images, list(file.get_categories().values()))


def read_stills(path: Path) -> dict[Id, Video]:
    """Read each image in `path` as a one-frame video, by image id, as COCO results refer to it."""
    file = schema.load_document(path, CocoFile)
    with wrap_read_errors(path):
        categories = file.get_categories()
        images_by_id = _read_image_labels(file, categories, ImageResolver(path))
        stills = image_labels.build_stills(images_by_id.values(), list(categories.values()))
        return dict(zip(images_by_id, stills, strict=True))


def _build_listed_video(
    header: schema.VideoHeader,
    info: Any,
    images: Sequence[ImageLabels],
    categories: Mapping[int, Category],
) -> Video:
    """Build the video that `header` describes from its `images`."""
    with prefix_errors(header.name or "video"):
        if not images:
            return schema.to_video(header, info, categories, {}, [])
        video = image_labels.build_video(header.name or "video", images, list(categories.values()))
        header.width, header.height = video.width, video.height
        return schema.to_video(header, info, categories, video.tracks, video.frames)


def _read_image_labels(
    file: CocoFile, categories: Mapping[int, Category], resolver: ImageResolver
) -> dict[Id, ImageLabels]:
    """Return each image's labels by image id, and drop images of unknown size from `file`."""
    annotations_by_image: dict[Id, list[CocoAnnotation]] = index_by_id(
        ((image.id, []) for image in file.images), "image"
    )
    for entry in file.annotations or []:
        with prefix_errors(f"annotation {entry.id}"):
            get_entry(annotations_by_image, entry.image_id, "image").append(entry)
    rles = (
        e.segmentation for e in file.annotations or [] if isinstance(e.segmentation, schema.Rle)
    )
    pixel_counts, has_crowds, images_by_id = schema.check_segmentations(rles), file.has_crowds, {}
    image_ids: dict[tuple[Id | None, str], Id] = {}
    has_sizes = any(image.width for image in file.images)
    for position, image in enumerate(file.images):
        with prefix_errors(f"image {image.id}"):
            name = filenames.to_relative_path(image.file_name)
            if (other_id := image_ids.setdefault((image.video_id, name), image.id)) != image.id:
                raise ValueError(
                    f"image {other_id} is also called {name}; each needs its own relative path"
                )
            if image.width and image.height:
                size = image.width, image.height
            elif annotations_by_image[image.id] or (not has_sizes and resolver.find_size(name)):
                size = resolver.require_size(name)
            else:  # Label Studio knows a size only from what was drawn.
                resolver.on_warning("images with neither a size nor a label count as unlabelled")
                continue
        labels = ImageLabels(
            position if image.index is None else image.index, size, name, image.time
        )
        for entry in annotations_by_image[image.id]:
            with prefix_errors(f"annotation {entry.id}"):
                if shape := entry.to_shape(size, pixel_counts):
                    category = get_entry(categories, entry.category_id, "category")
                    labels.add_label(entry.to_track(category, has_crowds), shape)
        images_by_id[image.id] = labels
    file.images = [image for image in file.images if image.id in images_by_id]
    return images_by_id


def write_coco(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write the labelled frames of `video` to the COCO instances file `path`."""
    _write_file([video], path, is_training_set=False)


def write_coco_set(videos: Iterable[Video], path: Path, on_warning: WarningCallback) -> None:
    """Write `videos` to one COCO instances file, `path`.

    They must have the same categories, and distinct image names and track ids.
    """
    _write_file(videos, path, is_training_set=True)


def _write_file(videos: Iterable[Video], path: Path, is_training_set: bool) -> None:
    """Write the labelled frames of `videos` to the COCO instances file `path`.

    Without `is_training_set`, `videos` must hold one video, whose footage the file refers to.
    """
    annotation_count = 0

    def encode_annotations(
        video: Video, first_image_id: int
    ) -> Iterator[tuple[Frame, list[bytes]]]:
        """Yield each labelled frame with the JSON annotation of each of its shapes."""
        nonlocal annotation_count
        has_masks = cache(lambda: any(frame.masks for frame in video.frames))
        for image_id, frame in enumerate((f for f in video.frames if f.labelled), first_image_id):
            entries = []
            for track_id, shape in iter_shapes(frame):
                track, annotation_count = video.tracks[track_id], annotation_count + 1
                # CVAT makes a track of shapes with `keyframe`, but has no tracks of masks. It
                # keeps their `track_id` as an attribute, which its own track numbers could equal.
                attributes: dict[str, Any] = {"track_id": track_id}
                attributes |= get_attributes(track, frame.index)
                if attributes.get(OCCLUDED_KEY) == "true":  # CVAT's flag must be a boolean.
                    attributes[OCCLUDED_KEY] = True
                if isinstance(shape, Box) and not has_masks():
                    attributes["keyframe"] = True
                entry = {
                    "id": annotation_count,
                    "image_id": image_id,
                    "category_id": track.category_id,
                    "track_id": track_id,
                    "score": float(track.score),
                    "iscrowd": int(track.iscrowd),
                    **_encode_geometry(shape),
                    "attributes": attributes,
                }
                entries.append(msgspec.json.encode(entry))
            yield frame, entries

    write_image_list(videos, path, encode_annotations, is_training_set)


def _encode_geometry(shape: Shape) -> dict[str, Any]:
    """Return the `area`, `bbox`, `segmentation` and any `keypoints` of a COCO annotation."""
    if isinstance(shape, Mask):
        return {"area": shape.area, "bbox": shape.box, "segmentation": shape.rle}
    if isinstance(shape, Box):
        *_, width, height = shape.xywh
        return {"area": width * height, "bbox": shape.xywh, "segmentation": []}
    keypoints = [number for x, y, inside in shape if inside for number in (x, y, 2)]
    return {"area": 0, "bbox": [*shape[0][:2], 0, 0], "segmentation": [], "keypoints": keypoints}
