"""Writes the outer JSON that COCO instances and COCO panoptic share, in one pass."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from carq_cli.annotations import Frame, Video
from carq_cli.formats import schema
from carq_cli.formats.spool import open_spool
from carq_cli.labels import filenames
from carq_cli.storage.files import encode_json

AnnotationEncoder = Callable[[Video, int], Iterable[tuple[Frame, list[bytes]]]]
"""Takes a video and its first image id; yields each labelled frame and its JSON annotations."""


def write_image_list(
    videos: Iterable[Video],
    path: Path,
    encode_annotations: AnnotationEncoder,
    is_training_set: bool,
    build_header: Callable[[Video], dict[str, Any]] = schema.build_file_header,
) -> None:
    """Write the `images`, `annotations` and headers of `videos` to the JSON file `path`.

    If `is_training_set`, the videos are listed as mmtracking lists them, with no reference to their
    footage, which the exported images replace. `build_header` returns the other top-level keys.
    """
    header, video_headers = {"format_version": schema.VERSION, "categories": []}, []
    image_count, separator = 0, b"\n"
    with open_spool(path.parent) as spool, path.open("wb") as file:
        file.write(b'{"licenses":[],"annotations":[')
        for video_id, video in enumerate(videos, 1):
            if is_training_set:
                video = replace(video, source=None, footage=None, info={})
            header, first_image_index = build_header(video), image_count
            confirmed_tracks = {}
            for frame, entries in encode_annotations(video, image_count + 1):
                if frame.confirmed:
                    confirmed_tracks[frame.index] = sorted(frame.confirmed)
                for entry in entries:
                    file.write(separator + entry)
                    separator = b",\n"
                image = {
                    "id": image_count + 1,
                    "file_name": filenames.get_image_name(video, frame),
                    "width": video.width,
                    "height": video.height,
                    "frame_index": frame.index,
                    "time": frame.time,
                }
                if is_training_set:
                    image |= {"video_id": video_id, "frame_id": image_count - first_image_index}
                spool.append_bytes("images", b"," * (image_count > 0) + encode_json(image))
                image_count += 1
            video_headers.append(
                {**schema.build_video_header(video), "length": image_count - first_image_index}
            )
            video_headers[-1] |= {"confirmed_tracks": confirmed_tracks} if confirmed_tracks else {}
        file.write(b'],\n"images":[')
        file.writelines(spool.iter_chunks("images"))
        video_entries = [
            {"id": video_id, **origin} for video_id, origin in enumerate(video_headers, 1)
        ]
        header |= {"videos": video_entries} if is_training_set else {"video": video_headers[0]}
        file.write(b"],\n" + encode_json(header)[1:] + b"\n")
