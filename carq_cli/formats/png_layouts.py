"""Decides from their paths whether label PNGs are one per frame or one per object and frame."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from carq_cli.errors import CarqError
from carq_cli.formats import png, voc
from carq_cli.media.images import list_files

EXPECTED_LAYOUTS = (
    "one PNG per frame (00000.png) in a directory per video, or one PNG per object and frame "
    "(00000_object1.png, object1/00000.png or 00000/object1.png)"
)
_PNG = frozenset({".png"})
_OBJECT_TAG = re.compile(r"(?<![a-z])(?:obj|object|inst|instance)(?:[_-]?id)?[_ -]?(\d{1,9})", re.I)


class ObjectFile(NamedTuple):
    """A PNG that holds one object in one frame."""

    path: Path
    frame_name: str
    object_id: int


def find_label_directory(directory: Path) -> Path | None:
    """Return the directory to read as label PNGs for `directory`, or None if it holds none."""
    if directory.name in (voc.CLASS_DIRECTORY, voc.INSTANCE_DIRECTORY):
        directory = directory.parent if voc.is_dataset(directory.parent) else directory
    has_labels = voc.is_dataset(directory) or list_files(directory, _PNG)
    return directory if has_labels or find_object_files(directory) else None


def find_object_files(directory: Path) -> list[ObjectFile]:
    """List the PNGs in `directory`, or else in its subdirectories, if each path has an object tag
    and a frame number. The frame's name is the path without the tag."""
    if not (paths := list_files(directory, _PNG)):
        children = sorted(child for child in directory.glob("[!.]*") if child.is_dir())
        paths = [path for child in children for path in list_files(child, _PNG)]
    object_files = []
    for path in paths:
        stem = path.relative_to(directory).with_suffix("").as_posix()
        if not (tag := _OBJECT_TAG.search(stem)):
            return []
        parts = stem[: tag.start()].rstrip("_-./ "), stem[tag.end() :].lstrip("_-./ ")
        frame_stem = "_".join(filter(None, parts))
        # With a slash left, the subdirectory is a video, not an object or a frame.
        if "/" in frame_stem or not re.search(r"\d", frame_stem):
            return []
        if path.parent != directory and all(parts):
            return []
        object_files.append(ObjectFile(path, f"{frame_stem}.png", int(tag[1])))
    return object_files


def check_frame_names(directory: Path, file_names: Sequence[str]) -> None:
    """Raise CarqError if `file_names` in `directory` have two independently repeating parts.

    In `00000_1` or `00001_cat`, either part could be a frame, an object or a video.
    """
    tokens = [tuple(re.findall(r"\d+|[^\W\d_]+", Path(name).stem)) for name in file_names]
    max_length = max(map(len, tokens), default=0)
    for index in range(1 - max_length, max_length):
        prefixes, suffixes = {name[:index] for name in tokens}, {name[index:] for name in tokens}
        if all(1 < len(parts) < len(tokens) for parts in (prefixes, suffixes)):
            raise CarqError(
                f"{directory}: the names from {file_names[0]} to {file_names[-1]} vary in two "
                f"parts, so several may label one frame; expected {EXPECTED_LAYOUTS}. If each has "
                "an image of the same name, pass their directory as --footage"
            )


def check_video_directories(directories: Sequence[Path]) -> None:
    """Raise CarqError if sibling `directories` could be the objects of one video.

    That is so if each ends with a single-object mask of the same name and size, and no footage is
    named after them.
    """
    siblings: dict[Path, list[Path]] = defaultdict(list)
    for directory in directories:
        siblings[directory.parent].append(directory)
    for parent, children in siblings.items():
        last_files = [path for child in children for path in list_files(child, _PNG)[-1:]]
        if len(last_files) < 2 or _has_footage(children[0]):
            continue
        is_aligned = len({(path.name, png.read_size(path)) for path in last_files}) == 1
        if is_aligned and all(map(_is_object_mask, last_files)):
            raise CarqError(
                f"{parent}: {children[0].name}/ and {children[1].name}/ could be two videos or "
                f"parts of one; expected {EXPECTED_LAYOUTS}. If they are videos, give each "
                "directory as a separate source"
            )


def _has_footage(directory: Path) -> bool:
    """Return whether a sibling of the parent of `directory` has its name, as `images/<video>`."""
    directory = directory.resolve()
    matches = directory.parent.parent.glob(f"*/{glob.escape(directory.name)}*")
    return any(p.parent != directory.parent and directory.name in (p.name, p.stem) for p in matches)


def _is_object_mask(path: Path) -> bool:
    """Return whether the only non-zero value in `path` is 255, or its directory's number."""
    values = png.collect_ids(png.read_files([path])[1])
    name = path.parent.name
    return values in ([], [255]) or (name.isdecimal() and values == [int(name)])
