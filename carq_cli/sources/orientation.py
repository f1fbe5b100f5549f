"""Maps labels from stored pixels to displayed pixels: EXIF rotation and pixel aspect ratio."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags

from carq_cli.annotations import Box, Frame, Point, Video
from carq_cli.errors import CarqError
from carq_cli.labels import shapes
from carq_cli.labels.builders import map_frames
from carq_cli.labels.shapes import Size
from carq_cli.mask import Mask, crop_mask
from carq_cli.media.images import IMAGE_SUFFIXES, open_image, read_image_size
from carq_cli.media.video import VideoSource


def probe_sizes(file: Path) -> tuple[Size, Size]:
    """Return the (width, height) of the image or video `file` as displayed, and with stored pixels.

    They differ only for a video with non-square pixels.
    """
    if file.suffix.lower() in IMAGE_SUFFIXES:
        return (size := read_image_size(file)), size
    video = VideoSource(file)
    return (video.width, video.height), video.stored_size


def to_display_coordinates(video: Video, file: Path) -> Video:
    """Return `video` in the displayed pixels of `file`, its footage or first image.

    Raise CarqError if the labels have neither the displayed nor the stored size.
    """
    size, (displayed, stored) = (video.width, video.height), probe_sizes(file)
    if size in (displayed, stored):
        return resize_labels(video, displayed)
    if size[::-1] == displayed and file.suffix.lower() in IMAGE_SUFFIXES:
        with open_image(file) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in (5, 6, 7, 8):
            return _transpose_labels(
                video, flip_x=orientation in (6, 7), flip_y=orientation in (7, 8)
            )
    raise CarqError(
        f"{file}: is {displayed[0]}×{displayed[1]}, "
        f"but the labels of {video.name} are for {size[0]}×{size[1]}"
    )


def resize_labels(video: Video, size: Size) -> Video:
    """Scale all labels of `video` to `size` (width, height). Masks use the nearest neighbor."""
    if size == (video.width, video.height):
        return video
    scale_x, scale_y = size[0] / video.width, size[1] / video.height
    # The old column and row under the center of each new one.
    columns = ((np.arange(size[0]) + 0.5) / scale_x).astype(int)
    rows = ((np.arange(size[1]) + 0.5) / scale_y).astype(int)

    def transform_mask(mask: Mask) -> Mask | None:
        pixels, left, top = crop_mask(mask)
        x0, x1 = columns.searchsorted([left, left + pixels.shape[1]]).tolist()
        y0, y1 = rows.searchsorted([top, top + pixels.shape[0]]).tolist()
        return shapes.paste_mask(pixels[rows[y0:y1] - top][:, columns[x0:x1] - left], x0, y0, size)

    return _transform_labels(video, size, transform_mask, lambda x, y: (x * scale_x, y * scale_y))


def _transpose_labels(video: Video, flip_x: bool, flip_y: bool) -> Video:
    """Transpose all labels of `video`, then flip them horizontally and vertically as requested."""
    width, height = video.height, video.width

    def transform_mask(mask: Mask) -> Mask:
        return Mask.from_array(mask.to_array().T[:: -1 if flip_y else 1, :: -1 if flip_x else 1])

    def transform_point(x: float, y: float) -> tuple[float, float]:
        return width - y if flip_x else y, height - x if flip_y else x

    return _transform_labels(video, (width, height), transform_mask, transform_point)


def _transform_labels(
    video: Video,
    size: Size,
    transform_mask: Callable[[Mask], Mask | None],
    transform_point: Callable[[float, float], tuple[float, float]],
) -> Video:
    """Return `video` with the frame `size`, and with both transforms applied lazily to its
    labels."""

    def transform_masks(old: Mapping[int, Mask]) -> dict[int, Mask]:
        return {key: new for key, mask in old.items() if (new := transform_mask(mask))}

    def transform_box(old: Box) -> Box:
        xs, ys = zip(
            transform_point(old.left, old.top), transform_point(old.right, old.bottom), strict=True
        )
        return Box(min(xs), min(ys), max(xs), max(ys))

    def transform_frame(frame: Frame) -> Frame:
        return replace(
            frame,
            masks=transform_masks(frame.masks),
            covered=transform_masks(frame.covered),
            boxes={key: transform_box(old) for key, old in frame.boxes.items()},
            points={
                key: tuple(Point(*transform_point(p.x, p.y), p.inside) for p in points)
                for key, points in frame.points.items()
            },
        )

    deleted_tracks = {
        id: replace(track, masks=transform_masks(track.masks))
        for id, track in video.deleted_tracks.items()
    }
    frames = map_frames(video.frames, transform_frame)
    return replace(
        video, width=size[0], height=size[1], frames=frames, deleted_tracks=deleted_tracks
    )
