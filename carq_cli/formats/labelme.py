"""Reads LabelMe: one JSON file per image. Shapes with the same `group_id` are one object."""

import base64
import io
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

import msgspec
import numpy as np
from PIL import Image

from carq_cli.annotations import Box, Track, Video
from carq_cli.errors import CarqError
from carq_cli.formats import schema
from carq_cli.labels import filenames, image_labels, rle, shapes
from carq_cli.labels.builders import prefix_errors
from carq_cli.labels.image_labels import UNTRACKED, CategoryRegistry, ImageLabels, Label
from carq_cli.labels.shapes import Shape, Size
from carq_cli.mask import Mask, subtract_mask
from carq_cli.media.images import IMAGE_SUFFIXES, read_image_size
from carq_cli.sources import archive
from carq_cli.sources.image_resolver import ImageResolver
from carq_cli.storage.files import wrap_read_errors

_IGNORE_LABEL, _BACKGROUND_LABEL = "__ignore__", "_background_"


class _LabelMeShape(msgspec.Struct):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: schema.Index | None = None
    score: schema.Score | None = None
    mask: str | None = None


class _LabelMeFile(msgspec.Struct, rename="camel"):
    shapes: list[_LabelMeShape]
    image_path: str | None = None
    image_data: str | None = None
    image_width: int | None = None
    image_height: int | None = None


class _EmbeddedImages:
    """Writes the `imageData` of files whose image is missing to a temporary directory."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.directory: Path | None = None

    def extract_image(self, data: str, name: str) -> Size:
        """Write the base64 image `data` to the file `name`, and return its (width, height)."""
        self.directory = self.directory or archive.create_temporary_directory(self._name)
        try:
            (self.directory / name).write_bytes(base64.b64decode(data))
            return read_image_size(self.directory / name)
        except (ValueError, CarqError) as error:
            raise ValueError("its `imageData` is not an image in base64") from error

    def attach_source(self, video: Video, resolver: ImageResolver) -> Video:
        """Return `video` with the temporary directory as its source, if it holds any of its frames.

        The other frames' images are copied there. Otherwise `video` is returned unchanged.
        """
        directory, file_names = self.directory, [frame.name or "" for frame in video.frames]
        if directory is None or not any((directory / name).exists() for name in file_names):
            return video
        for name in file_names:
            if not (directory / name).exists() and (file := resolver.find_image_path(name)):
                shutil.copyfile(file, directory / name)
        return replace(video, source=directory)


def read_labelme(files: Sequence[Path], resolver: ImageResolver) -> list[Video]:
    """Read `files`. Numbered images with group ids form a video, and the others are stills."""
    name = files[0].resolve().parent.name
    classes, embedded, images = CategoryRegistry(), _EmbeddedImages(name), []
    for path in files:
        file = schema.load_document(path, _LabelMeFile)
        with wrap_read_errors(path):
            images.append(_create_image_labels(file, path, embedded, resolver))
            _add_shapes(images[-1], file.shapes, classes)
    groups = []
    for group in image_labels.group_sequences(name, images):
        image_labels.assign_frame_indices(group.images)
        # Between unnumbered images, an equal `group_id` does not mean the same object.
        singles = [group._replace(images=[single_image]) for single_image in group.images]
        groups += [group] if group.is_numbered else singles
    with wrap_read_errors(resolver.labels_path):
        videos = image_labels.build_videos(groups, images, list(classes))
        return [embedded.attach_source(video, resolver) for video in videos]


def _create_image_labels(
    file: _LabelMeFile, path: Path, embedded: _EmbeddedImages, resolver: ImageResolver
) -> ImageLabels:
    """Return empty labels with the image name and size for `file`, which was read from `path`.

    If the image is missing and no footage is given, its `imageData` is extracted to `embedded`.
    """
    # LabelMe itself goes by the file's own name, and `imagePath` goes stale when both are renamed.
    stated_path = PurePosixPath(
        filenames.to_relative_path(PureWindowsPath(file.image_path or f"{path.stem}.jpg").name)
    )
    image_path, size = resolver.find_image_path(path.name), None
    name = (image_path or stated_path).name
    if file.image_data and not image_path and not resolver.footage:
        name = path.stem + (
            stated_path.suffix if stated_path.suffix.lower() in IMAGE_SUFFIXES else ".png"
        )
        size = embedded.extract_image(file.image_data, name)
    if file.image_width and file.image_height:
        size = file.image_width, file.image_height
    return ImageLabels(0, size or resolver.require_size(name), name)


def _add_shapes(
    image: ImageLabels, source_shapes: Sequence[_LabelMeShape], classes: CategoryRegistry
) -> None:
    """Add `source_shapes` to `image` in drawing order, registering their labels in `classes`.

    A `_background_` shape erases earlier masks, and an `__ignore__` shape is a crowd.
    """
    for number, source_shape in enumerate(source_shapes, 1):
        with prefix_errors(f"shape {number}"):
            shape = _convert_shape(source_shape, image.size)
            if source_shape.label == _BACKGROUND_LABEL:
                _erase_region(image, shape)
                continue
            id = UNTRACKED if source_shape.group_id is None else source_shape.group_id
            score = 1.0 if source_shape.score is None else source_shape.score
            image.add_label(
                Track(
                    id,
                    classes.get_or_add(source_shape.label).id,
                    score,
                    source_shape.label == _IGNORE_LABEL,
                ),
                shape,
            )


def _erase_region(image: ImageLabels, region: Shape | None) -> None:
    """Subtract `region` from the masks of `image`, as LabelMe paints background over earlier
    shapes."""
    if isinstance(region, Box):
        region = shapes.polygon_to_mask(
            shapes.get_corners(*shapes.to_points(region.xywh)), image.size
        )
    if isinstance(region, Mask):
        image.labels = [
            Label(track, remainder)
            for track, shape in image.labels
            if (remainder := subtract_mask(shape, region) if isinstance(shape, Mask) else shape)
        ]


def _convert_shape(source_shape: _LabelMeShape, size: Size) -> Shape | None:
    """Convert `source_shape` to a mask, box or clicks in an image of `size`. Return None if
    empty."""
    points = shapes.to_points(np.array(source_shape.points))
    match source_shape.shape_type or "polygon":
        case "polygon":
            return shapes.polygon_to_mask(points, size)
        case "circle":
            (x, y), radius = points[0], math.dist(points[0], points[-1])
            return shapes.polygon_to_mask(shapes.sample_ellipse(x, y, radius, radius), size)
        case "rectangle" | "rotation" | "oriented_rectangle":
            return shapes.compute_bounding_box(points)
        case "point" | "points" | "line" | "linestrip":
            return shapes.to_clicks(points)
        case "mask":
            left, top = points.min(0).astype(int).tolist()
            return shapes.paste_mask(_decode_mask(source_shape.mask or ""), left, top, size)
    raise ValueError(f"{source_shape.shape_type!r} is not one of LabelMe's shapes")


def _decode_mask(text: str) -> np.ndarray:
    """Decode `text`, a PNG in base64, to booleans [h, w]."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
            rle.check_image_size(image.height, image.width)
            return np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("its `mask` is not a PNG that can be read") from error
