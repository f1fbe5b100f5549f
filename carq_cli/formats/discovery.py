"""Finds the label files in a directory, in the layouts of carq and other tools."""

from collections.abc import Callable, Iterator
from pathlib import Path

from carq_cli.errors import CarqError
from carq_cli.formats import png_layouts, roboflow, yolo_reader
from carq_cli.labels import filenames
from carq_cli.media.images import list_files
from carq_cli.storage.files import RECORD_PATH, wrap_read_errors

_KNOWN_FILE_NAMES = (
    *("annotations.json", "panoptic.json", "coco.json", "cvat.xml", "mots.txt", "cvat-video.xml"),
    *("annotations.xml", "_annotations.coco.json", "gt/gt.txt", "gt.txt", "mot.txt"),
)
_IMAGE_DIRECTORY_NAMES = {"images", "frames", "img1", "jpegimages"}
_MAX_SEARCH_DEPTH = 2


def find_label_paths(path: Path) -> list[Path]:
    """Return the label files, and the YOLO, LabelMe or label PNG directories, at or under `path`.

    Known file names take precedence over file content, and that over label PNGs. A file `path` is
    returned as it is. Raise CarqError if nothing is found.
    """
    if not path.is_dir():
        if not path.is_file():
            raise CarqError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
        return [path]
    for find_labels in _find_by_name, _find_by_content, _find_label_maps:
        if found := _search_tree(path, find_labels, _MAX_SEARCH_DEPTH):
            if find_labels is _find_label_maps:
                png_layouts.check_video_directories([each for each in found if each.is_dir()])
            return found
    raise CarqError(f"{path}: holds no annotations.json, nor other annotations that carq reads")


def _search_tree(
    directory: Path, find_labels: Callable[[Path], list[Path]], depth: int
) -> list[Path]:
    """Return `find_labels(directory)` or, if that is empty, the results for its subdirectories.

    The search descends `depth` levels, and never below a result directory. It skips hidden
    directories and, except when searching by name, image directories.
    """
    if (found := find_labels(directory)) or not depth or (directory / RECORD_PATH).exists():
        return found
    with wrap_read_errors(directory):
        subdirectories = sorted(p for p in directory.iterdir() if p.is_dir() and p.name[0] != ".")
    subdirectories = [p for p in subdirectories if not roboflow.is_copy_directory(p)]
    # A DAVIS export names each directory after its video, which may be called `frames`.
    if find_labels is not _find_by_name and not (directory / ".davis.carq").is_file():
        subdirectories = [p for p in subdirectories if p.name.lower() not in _IMAGE_DIRECTORY_NAMES]
    return [
        found for child in subdirectories for found in _search_tree(child, find_labels, depth - 1)
    ]


def _find_by_name(directory: Path) -> list[Path]:
    """Return the labels in `directory` that have a conventional file or directory name."""
    if file := next(
        (directory / name for name in _KNOWN_FILE_NAMES if (directory / name).is_file()), None
    ):
        return [file]
    if (
        directory / "instances"
    ).is_dir():  # MOTS, with a directory for each sequence if it has several
        return _search_tree(directory / "instances", _find_label_maps, 1)
    if yolo_reader.find_config_files(directory) and is_yolo(directory):
        return [directory]
    return []


def _find_by_content(directory: Path) -> list[Path]:
    """Return the labels in `directory` that are recognized by their keys, or by YOLO's layout.

    Raise CarqError if several files match and they are not distinct splits.
    """
    if is_labelme(directory):
        return [directory]
    files = [f for f in list_files(directory, frozenset({".json", ".xml"})) if _is_label_file(f)]
    files = [f for f in files if f.name.startswith("instances_")] or files
    # Datumaro writes a file for each subset. Others may be two versions of the same labels.
    splits = {filenames.infer_split(f.stem) for f in files if not f.name.startswith("instances_")}
    if len(files) > 1 and splits and (None in splits or len(splits) < len(files)):
        raise CarqError(f"{directory}: holds both {files[0].name} and {files[1].name}; name one")
    return files or [directory] * is_yolo(directory)


def _find_label_maps(directory: Path) -> list[Path]:
    """Return a list of the label PNG directory for `directory`, or an empty one if it has none.

    If `<directory>.json` exists, that panoptic file is listed instead.
    """
    if not (label_directory := png_layouts.find_label_directory(directory)):
        return []
    panoptic_file = directory.resolve().with_name(f"{directory.resolve().name}.json")
    return [panoptic_file if panoptic_file.is_file() else label_directory]


def _has_keywords(file: Path, *keywords: bytes) -> bool:
    """Return whether the bytes of `file` contain all of `keywords`."""
    with wrap_read_errors(file):
        text = file.read_bytes() if file.is_file() else b""
    # Without its NUL bytes a UTF-16 file matches too, and its reader then names the encoding.
    text = text.replace(b"\0", b"")
    return all(keyword in text for keyword in keywords)


def _is_label_file(file: Path) -> bool:
    """Return whether `file` has the keys of CVAT XML, COCO or Label Studio JSON."""
    if file.suffix.lower() == ".xml":
        return _has_keywords(file, b"<annotations")
    is_coco = _has_keywords(file, b'"categories"', b'"annotations"', b'"file_name')
    return is_coco or _has_keywords(file, b'"annotations"', b'"data"', b'"result"', b'"from_name"')


def iter_labelme_files(directory: Path) -> Iterator[Path]:
    """Yield the JSON files in `directory` that have LabelMe's keys."""
    files = list_files(directory, frozenset({".json"}))
    # `imagePath` follows the shapes, so a truncated file lacks it. Its reader must report that.
    keys = b'"imagePath"', b'"shape_type"'
    return (file for file in files if any(_has_keywords(file, b'"shapes"', key) for key in keys))


def is_labelme(directory: Path) -> bool:
    """Return whether `directory` holds a LabelMe file."""
    return any(iter_labelme_files(directory))


def is_yolo(directory: Path) -> bool:
    """Return whether `directory` has text labels, and a YOLO label directory or class list."""
    directories = yolo_reader.find_label_directories(directory)
    has_label_directory = directories != [directory] or "labels" in directory.resolve().parts[-2:]
    has_config = bool(yolo_reader.find_config_files(directory))
    return (has_label_directory or has_config) and any(
        map(yolo_reader.list_label_files, directories)
    )
