"""Writes CVAT for images: lossless masks, with the track id as `group_id`."""

from pathlib import Path

import msgspec
import numpy as np

from carq_cli.annotations import Video
from carq_cli.errors import WarningCallback
from carq_cli.formats.cvat import markup
from carq_cli.formats.cvat.markup import quote_attribute
from carq_cli.labels import filenames
from carq_cli.labels.constraints import iter_labelled_frames
from carq_cli.labels.shapes import iter_shapes
from carq_cli.mask import Mask, crop_mask


def write_cvat_images(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write the labelled frames of `video` to the XML file `path`."""
    labels = {c.id: quote_attribute(c.name) for c in video.categories}
    stored_video = markup.resize_to_stored_size(video)
    formatter = markup.ShapeAttributeFormatter(video)
    task_xml = f"<size>{len(video.frames)}</size><mode>annotation</mode>"
    with markup.open_document(video, stored_video, path, task_xml, on_warning) as file:
        for frame in iter_labelled_frames(stored_video):
            time = "" if frame.time is None else f' time="{frame.time}"'
            name = quote_attribute(filenames.get_image_name(video, frame, ""))
            file.write(
                f'<image id="{frame.index}" name={name} '
                f'width="{stored_video.width}" height="{stored_video.height}"{time}>\n'
            )
            for track_id, shape in iter_shapes(frame):
                tag, coordinates = (
                    _format_mask(shape)
                    if isinstance(shape, Mask)
                    else markup.format_box_or_points(shape)
                )
                attributes = formatter.format_attributes(track_id, frame.index)
                file.write(
                    f'<{tag} label={labels[video.tracks[track_id].category_id]} source="auto" '
                    f'group_id="{track_id}" {coordinates} {attributes}</{tag}>\n'
                )
            file.write("</image>\n")


def _format_mask(mask: Mask) -> tuple[str, str]:
    """Return the XML tag and attributes of `mask`, run-length encoded within its bounding box."""
    pixels, left, top = crop_mask(mask)
    flat = pixels.ravel()  # row by row, unlike COCO
    edges = np.flatnonzero(np.diff(flat, prepend=False))
    runs = msgspec.json.encode(np.diff(edges, prepend=0, append=flat.size).tolist())
    return "mask", (
        f'rle="{runs[1:-1].decode()}" left="{left}" top="{top}" '
        f'width="{pixels.shape[1]}" height="{pixels.shape[0]}"'
    )
