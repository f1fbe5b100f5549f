"""Reads YOLO: one text file per image, with a polygon or a box on each line."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import get_args

import msgspec

from carq_cli.annotations import Box, Category, Video
from carq_cli.errors import CarqError
from carq_cli.formats import yolo_rows
from carq_cli.formats.yolo_rows import YoloTask
from carq_cli.labels import filenames, image_labels
from carq_cli.labels.builders import get_entry, prefix_errors
from carq_cli.labels.image_labels import UNTRACKED, ImageLabels
from carq_cli.media.images import IMAGE_SUFFIXES, list_files, read_image_size
from carq_cli.sources.image_resolver import ImageResolver
from carq_cli.sources.video_resolver import match_video_footage
from carq_cli.storage.files import RECORD_PATH, read_text, read_yaml, wrap_read_errors

_VIDEO_OUTPUT_STEM = re.compile(r"(.+)_([1-9]\d{0,8})")
"""Ultralytics' name for its output on a video: the video's stem and a frame number from 1."""
_CONFIG_FILE_NAMES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")
_CARQ_METADATA_PATHS = (Path(".yolo.carq"), ".." / RECORD_PATH)
"""Relative to a data.yaml that carq wrote, which up to 0.2.0 did not say `task: segment`."""
_SPLITS = ("train", "val", "test")
_NON_LABEL_STEMS = {"classes", "labels", "train", "val", "valid", "test"}


class _DatasetConfig(msgspec.Struct):
    """The keys of data.yaml that carq uses."""

    names: list[str] | dict[int, str] = []
    train: list[str] | str | None = None
    val: list[str] | str | None = None
    test: list[str] | str | None = None
    kpt_shape: tuple[int, int] | None = None
    task: str | None = None

    @property
    def classes(self) -> dict[int, str]:
        """The class names by class id."""
        return dict(enumerate(self.names)) if isinstance(self.names, list) else self.names


def _read_config(path: Path) -> _DatasetConfig:
    """Read `path`: a data.yaml, or a text file with one class name per line."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        # A blank line keeps its class number, so that it is refused and does not shift the rest.
        return _DatasetConfig([line.strip() for line in read_text(path).rstrip().splitlines()])
    return read_yaml(path, _DatasetConfig)


def read_class_names(path: Path) -> list[str]:
    """Return the class names in the data.yaml or class list `path`, in order of class id."""
    return [name for _, name in sorted(_read_config(path).classes.items())]


def find_config_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that may name the classes, in order of precedence."""
    found = [file for file in directory.glob("*") if file.name.lower() in _CONFIG_FILE_NAMES]
    return sorted(
        filter(Path.is_file, found), key=lambda file: _CONFIG_FILE_NAMES.index(file.name.lower())
    )


def find_label_directories(root: Path) -> list[Path]:
    """Return the directories under `root` that may hold label files.

    The paths in data.yaml refer to its author's machine, and are not followed.
    """
    parents = [root / "labels", *root.glob("[!.]*/labels"), *root.glob("obj_*_data")]
    parents = [parent for parent in parents if parent.is_dir()]
    if not parents and "labels" in root.resolve().parts[-2:]:
        parents = [root]
    return sorted(directory for parent in parents for directory in parent.glob("**/")) or [root]


def list_label_files(directory: Path) -> list[Path]:
    """Return the text files in `directory`, except class lists and image lists."""
    return [
        f
        for f in list_files(directory, frozenset({".txt"}))
        if f.stem.lower() not in _NON_LABEL_STEMS
    ]


@dataclass
class _Entry:
    """One image with its label file, which is None for a negative."""

    file: Path | None
    labels: ImageLabels
    directory: Path | None = None
    """The directory of the label files."""
    source: Path | None = None
    split: str | None = None


def read_yolo(path: Path, resolver: ImageResolver, with_negatives: bool = True) -> list[Video]:
    """Read the dataset at `path`: its directory, a subdirectory or its YAML file.

    With `with_negatives`, an image without a label file has no objects, as in YOLO's training.
    """
    root = path if path.is_dir() else path.parent
    ancestor_configs = [
        file for parent in root.resolve().parents[:2] for file in find_config_files(parent)
    ]
    candidates = [path, *find_config_files(root), *sorted(root.glob("*.yaml")), *ancestor_configs]
    config_path = next((file for file in candidates if file.is_file()), None)
    config = _read_config(config_path) if config_path else _DatasetConfig()
    if config_path and any((config_path.parent / each).is_file() for each in _CARQ_METADATA_PATHS):
        config.task = config.task or "segment"
    if unnamed := [number for number, name in config.classes.items() if not name.strip()]:
        raise CarqError(f"{config_path}: the name of class {unnamed[0]} is empty")
    files = {
        label_directory: label_files
        for label_directory in find_label_directories(root)
        if (label_files := list_label_files(label_directory))
    }
    if not files:
        raise CarqError(f"{root}: holds no YOLO labels, which are labels/<split>/<image>.txt")
    if video_files := _group_video_output(files, resolver):
        return _read_video_output(root, video_files, config, resolver, with_negatives)
    entries = _list_images(root, files, config, resolver, with_negatives)
    categories = _read_labels(entries, config, is_video_output=False)
    groups: dict[tuple[Path | None, str | None, Path | None], list[ImageLabels]] = defaultdict(list)
    for entry in entries:
        groups[entry.source, entry.split, entry.directory].append(entry.labels)
    videos = []
    for (source, split, directory), images in groups.items():
        name = root.resolve().name
        if directory and len(files) > 1 and not split and directory.name != "labels":
            name = directory.name
        with wrap_read_errors(root):
            sequences = image_labels.group_sequences(name, images)
            for sequence in sequences:
                image_labels.assign_frame_indices(sequence.images)
            for video in image_labels.build_videos(sequences, images, categories):
                videos.append(replace(video, source=source, info={"split": split} if split else {}))
    return videos


def _list_images(
    root: Path,
    files: Mapping[Path, Sequence[Path]],
    config: _DatasetConfig,
    resolver: ImageResolver,
    with_negatives: bool,
) -> list[_Entry]:
    """Return an entry without shapes for each of the label `files`, and for each negative image."""
    splits = dict(reversed(list(_iter_split_entries(config, root))))
    entries, negatives, labelled_paths = [], {}, set()
    for directory, label_files in files.items():
        relative = "/".join(p for p in directory.relative_to(root).parts if p != "labels")
        directory_split = filenames.infer_split(relative)
        adjacent_images = resolver.open_yolo_images(directory)
        candidates = [adjacent_images, *resolver.iter_footage_directories(directory.name)]
        images = next(
            (f for f in candidates if any(f.find_image(file.name) for file in label_files)),
            adjacent_images,
        )
        for file in label_files:
            with wrap_read_errors(file):
                name = images.find_image(file.name)
                size = (
                    read_image_size(images.path / name)
                    if name
                    else resolver.require_size(file.name)
                )
            split = directory_split or splits.get(file.stem) or splits.get(relative)
            source = images.path if name and images is adjacent_images else None
            labels = ImageLabels(0, size, name or f"{file.stem}.jpg")
            entries.append(_Entry(file, labels, directory, source, split))
            labelled_paths.add(images.path / (name or ""))
        has_image_list = any(file.stem in splits for file in label_files)
        is_paired = any(images.find_image(file.name) for file in label_files)
        # Below a split's image directory, every subdirectory belongs to that split.
        is_recursive = (
            bool(directory_split) and images is adjacent_images and images.path != directory
        )
        for parent in sorted(images.path.glob("**/")) if is_recursive else [images.path]:
            for image in list_files(parent, IMAGE_SUFFIXES) if with_negatives and is_paired else ():
                split = directory_split or splits.get(image.stem) or splits.get(relative)
                if split or not has_image_list:
                    negatives[image] = (
                        directory,
                        parent if images is adjacent_images else None,
                        split,
                    )
    for image, (directory, source, split) in negatives.items():
        if image not in labelled_paths:
            labels = ImageLabels(0, read_image_size(image), image.name)
            entries.append(_Entry(None, labels, directory, source, split))
    return entries


def _group_video_output(
    files: Mapping[Path, Sequence[Path]], resolver: ImageResolver
) -> dict[str, dict[int, Path]]:
    """Return the files by video stem and frame index, if they are Ultralytics' video output.

    That requires footage, one directory of `<stem>_<number>.txt` files without images, and a row
    with a score or id. Otherwise the result is empty.
    """
    if len(files) > 1 or not resolver.footage:
        return {}
    ((directory, label_files),) = files.items()
    image_directories = [resolver.open_yolo_images(directory), *resolver.iter_footage_directories()]
    videos: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in label_files:
        match = _VIDEO_OUTPUT_STEM.fullmatch(file.stem)
        if not match or any(images.find_image(file.name) for images in image_directories):
            return {}
        videos[match[1]][int(match[2]) - 1] = file
    # Labels drawn on extracted frames may have such names too, but have no score or id.
    for file in label_files:
        with wrap_read_errors(file):
            if any(map(yolo_rows.has_score_or_id, yolo_rows.parse_rows(read_text(file), (1, 1)))):
                return videos
    return {}


def _read_video_output(
    root: Path,
    files: Mapping[str, Mapping[int, Path]],
    config: _DatasetConfig,
    resolver: ImageResolver,
    with_negatives: bool,
) -> list[Video]:
    """Build a video for each stem in `files`. A frame without detections has no file."""
    with wrap_read_errors(root):
        footage = match_video_footage(list(files), resolver, resolver.footage or root)
    entries: dict[str, list[_Entry]] = {}
    for stem, match in footage.items():
        if (last_index := max(files[stem])) >= len(match.frame_times):
            raise CarqError(
                f"{files[stem][last_index]}: the footage has only {len(match.frame_times)} frames"
            )
        entries[stem] = [
            _Entry(files[stem].get(frame_index), ImageLabels(frame_index, match.size))
            for frame_index in range(len(match.frame_times))
            if with_negatives or frame_index in files[stem]
        ]
    all_entries = [entry for video_entries in entries.values() for entry in video_entries]
    categories = _read_labels(all_entries, config, is_video_output=True)
    return [
        footage[stem].create_video([entry.labels for entry in video_entries], categories)
        for stem, video_entries in entries.items()
    ]


def _read_labels(
    entries: Sequence[_Entry], config: _DatasetConfig, is_video_output: bool
) -> list[Category]:
    """Add the rows of each entry's file to its labels, and return the categories."""
    files = [(entry.file, entry.labels) for entry in entries if entry.file]
    rows = []
    for file, image in files:
        with wrap_read_errors(file):
            rows.append(yolo_rows.parse_rows(read_text(file), image.size))
    task = next((known for known in get_args(YoloTask) if known == config.task), None)
    with wrap_read_errors(files[0][0].parent):
        layout = yolo_rows.choose_layout(rows, task, config.kpt_shape, is_video_output)
    classes = config.classes
    for (file, image), file_rows in zip(files, rows, strict=True):
        box_ids = set()
        for row in file_rows:
            with wrap_read_errors(file), prefix_errors(f"line {row.line_number}"):
                if classes:
                    get_entry(classes, row.class_id, "class")
                track, shape = yolo_rows.convert_row(row, layout)
                if isinstance(shape, Box) and track.id != UNTRACKED:
                    if (track.id, track.category_id) in box_ids:
                        raise ValueError(f"a second box has the track id {track.id}")
                    box_ids.add((track.id, track.category_id))
                image.add_label(track, shape)
    classes = classes or {
        row.class_id: f"class {row.class_id}" for file_rows in rows for row in file_rows
    }
    return [Category(number, name) for number, name in sorted(classes.items())]


def _iter_split_entries(config: _DatasetConfig, root: Path) -> Iterator[tuple[str, str]]:
    """Yield (directory or image stem, split) for everything that `config` assigns to a split."""
    for split in _SPLITS:
        entries = getattr(config, split) or []
        for entry in map(PureWindowsPath, set([entries] if isinstance(entries, str) else entries)):
            if entry.suffix == ".txt" and (root / entry.name).is_file():
                lines = read_text(root / entry.name).splitlines()
                yield from ((PureWindowsPath(line.strip()).stem, split) for line in lines)
            else:
                yield "/".join(p for p in entry.parts if p not in ("..", "images")), split
