"""Reads and writes MOTChallenge sequences and other tables of boxes. `tables` parses the rows."""

import configparser
from dataclasses import replace
from pathlib import Path

from carq_cli.annotations import Category, Track, Video
from carq_cli.errors import WarningCallback
from carq_cli.formats.tables import BoxTable, read_table
from carq_cli.labels import filenames, image_labels, rle, shapes, sparse_frames
from carq_cli.labels.builders import check_frame_count
from carq_cli.labels.constraints import format_mask_hint, iter_labelled_frames, select_thing_tracks
from carq_cli.labels.image_labels import ImageLabels
from carq_cli.sources.image_resolver import ImageResolver
from carq_cli.storage.files import read_text, wrap_read_errors

PEDESTRIAN = Category(1, "pedestrian")


def read_mot(path: Path, resolver: ImageResolver) -> Video:
    """Read the ground truth, results or detections in `path`. An ignored box becomes a crowd."""
    table = read_table(path, on_warning=resolver.on_warning)
    sequence = filenames.get_sequence_directory(path)
    seqinfo_path = sequence / "seqinfo.ini" if sequence else None
    size = (
        read_seqinfo(seqinfo_path)[1:]
        if seqinfo_path and seqinfo_path.is_file()
        else resolver.find_size()
    )
    with wrap_read_errors(path):
        if not table.rows:
            raise ValueError("is empty: it has no rows of boxes or masks")
        if size is None:
            raise ValueError(
                f"holds boxes and no frame size; pass --footage PATH or, {format_mask_hint(path)}"
            )
        images_by_index: dict[int, ImageLabels] = {}
        for row in table.rows:
            class_id = PEDESTRIAN.id if row.class_id is None else row.class_id
            image = images_by_index.setdefault(row.frame_index, ImageLabels(row.frame_index, size))
            if min(row.box.xywh[2:]) > 0:
                track = Track(
                    row.track_id, class_id, row.score, row.is_ignored, attributes=row.attributes
                )
                image.add_label(track, row.box)
        used_class_ids = {
            track.category_id for image in images_by_index.values() for track, _ in image.labels
        }
        class_names = _get_class_names(table, path.with_name("labels.txt"))
        categories = [
            Category(id, class_names.get(id, f"class {id}")) for id in sorted(used_class_ids)
        ]
        indices, is_dense = sparse_frames.find_labelled_frames(
            images_by_index, is_in_sequence(path), resolver.on_warning
        )
        images = [images_by_index.get(index) or ImageLabels(index, size) for index in indices]
        video = image_labels.build_video(
            sequence.name if sequence else path.stem, images, categories
        )
    return replace(video, open_ended=is_dense)


def _get_class_names(table: BoxTable, labels_path: Path) -> dict[int, str]:
    """Return the class names by id: from `table`, else from `labels_path`, else the layout's."""
    class_ids = {row.class_id for row in table.rows}
    labels = [] if table.has_name_column else filenames.read_class_names(labels_path)
    if labels:
        return dict(enumerate(labels, 0 if 0 in class_ids else 1))
    return {PEDESTRIAN.id: PEDESTRIAN.name} if None in class_ids else dict(table.class_names)


def is_in_sequence(path: Path) -> bool:
    """Return whether `path` is the gt/ or det/ file of a whole MOTChallenge sequence."""
    sequence = filenames.get_sequence_directory(path)
    return sequence is not None and any((sequence / n).exists() for n in ("seqinfo.ini", "img1"))


def read_seqinfo(path: Path) -> tuple[int, int, int]:
    """Return the frame count, width and height in the seqinfo.ini at `path`."""
    parser = configparser.ConfigParser(interpolation=None)
    with wrap_read_errors(path):
        try:
            parser.read_string(read_text(path), path.name)
            keys = "seqLength", "imWidth", "imHeight"
            length, width, height = (parser.getint("Sequence", key) for key in keys)
        except configparser.Error as error:
            raise ValueError(" ".join(error.message.split())) from error
        rle.check_image_size(height, width)
        return check_frame_count(length), width, height


def write_mot(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write `video` in the results layout at `path`, and as gt/gt.txt for CVAT in a directory
    beside it."""
    tracks = select_thing_tracks(video, on_warning)
    categories = video.get_exported_categories(tracks.values())
    classes = {category.id: number for number, category in enumerate(categories, 1)}
    directory = path.with_suffix("") / "gt"
    directory.mkdir(parents=True)
    labels = "".join(" ".join(c.name.split()) + "\n" for c in categories)
    (directory / "labels.txt").write_text(labels, encoding="utf-8")
    with (
        path.open("w", newline="\n") as results,
        (directory / "gt.txt").open("w", newline="\n") as gt,
    ):
        for frame in iter_labelled_frames(video):
            boxes = shapes.get_xywh_boxes(frame)
            if frame.points.keys() - boxes.keys():
                on_warning("drops objects that have only points")
            for key in sorted(key for key in boxes if key in tracks):
                track, (left, top, width, height) = tracks[key], boxes[key]
                numbers = frame.index + 1, key, left + 1, top + 1, width, height
                box = ",".join(f"{number:.10g}" for number in numbers)
                gt.write(f"{box},{int(not track.iscrowd)},{classes[track.category_id]},1\n")
                if not track.iscrowd:
                    results.write(f"{box},{track.score:.6g},-1,-1,-1\n")
