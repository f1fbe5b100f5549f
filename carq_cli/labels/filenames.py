"""Validates and parses the file names in label files, and generates names for output files."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import unquote

from carq_cli.annotations import Frame, Video
from carq_cli.errors import CarqError
from carq_cli.labels.constraints import iter_labelled_frames
from carq_cli.media.images import IMAGE_SUFFIXES
from carq_cli.storage.files import check_relative_path, read_text

VIDEO_FRAME_STEM = re.compile(r"frame_\d{6,9}")
_NUMBERED_STEM = re.compile(r"(.*_(?=frame_))?(?:(?:frame|mask)[_-]?)?(\d{1,9})(?:_mask)?", re.I)
# CVAT's and carq's names for a video's frames, and DAVIS's for its masks.
_ZERO_BASED_NAME = re.compile(r"(.*[/_])?frame_\d{6,9}(\.\w+)?|\d{5}\.png")
_SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test"}
_SPLIT_ALIASES |= dict.fromkeys(["val", "valid", "validation"], "val")


def to_relative_path(name: str) -> str:
    """Return `name` if it is a safe relative path. Of any other path or URL, return the file
    name."""
    try:
        return check_relative_path(name.replace("://", "/../").replace("?d=", "/../"))
    except ValueError:
        return check_relative_path(
            PureWindowsPath(unquote(name).rpartition("?d=")[2].partition("?")[0]).name
        )


def parse_last_number(name: str) -> int:
    """Return the last integer in the stem of `name`, or -1 if there is none."""
    return int((re.findall(r"\d{1,18}", PurePosixPath(name).stem) or [-1])[-1])


def parse_frame_numbers(names: Sequence[str]) -> list[int] | None:
    """Return the number in each of `names`, or None unless they are one series of distinct numbers.

    Names such as `7.jpg`, `mask_7.png` and `clip_frame_7.jpg` qualify; `cat7.jpg` does not.
    """
    matches = [_NUMBERED_STEM.fullmatch(PurePosixPath(name).stem) for name in names]
    values = [int(match[2]) for match in matches if match]
    is_one_series = len({match[1] for match in matches if match}) == 1
    return values if is_one_series and len(set(values)) == len(names) else None


def parse_frame_indices(names: Sequence[str]) -> list[int] | None:
    """Return the frame numbers in `names` if they are known to count from 0, and otherwise None.

    FFmpeg, for example, counts from 1.
    """
    values = parse_frame_numbers(names)
    return (
        values if values and (0 in values or all(map(_ZERO_BASED_NAME.fullmatch, names))) else None
    )


def infer_split(*names: str) -> str | None:
    """Return train, val or test from the first of `names` with such a word, as
    `instances_val2017`."""
    words = (word for name in names for word in re.findall("[a-z]+", name.lower()))
    return next((_SPLIT_ALIASES[word] for word in words if word in _SPLIT_ALIASES), None)


def get_sequence_directory(path: Path) -> Path | None:
    """Return the MOTChallenge sequence directory if `path` is in gt/ or det/, and otherwise
    None."""
    directory = path.resolve().parent
    return directory.parent if directory.name in ("gt", "det") else None


def read_nonblank_lines(path: Path) -> list[str]:
    """Return the stripped, non-blank lines of `path`, or an empty list if it does not exist."""
    lines = read_text(path).splitlines() if path.is_file() else []
    return list(filter(None, map(str.strip, lines)))


def read_class_names(path: Path) -> list[str]:
    """Return the class names in the labels.txt at `path`, or an empty list if it does not exist.

    An empty file raises `CarqError`, because the format's default names would hide the mistake.
    """
    names = read_nonblank_lines(path)
    if not names and path.is_file():
        raise CarqError(
            f"{path}: is empty; list one class name per line, or remove the file to use the "
            "format's default classes"
        )
    return names


def get_directory_name(video: Video) -> str:
    """Return the name of `video` as a safe path component."""
    return sanitize_path_component(video.name)


def sanitize_path_component(name: str) -> str:
    """Replace separators, NUL and a leading dot in `name` with `_`. An empty name becomes
    `video`."""
    return re.sub(r"[/\\:\0]|^\.", "_", name) or "video"


def reserve_unique_name(name: str, taken: set[str], key: Callable[[str], str] = str) -> str:
    """Return the first of `name`, `name-2`, ... whose `key` is not in `taken`, and add that key."""
    numbered = (f"{name}-{number}" for number in count(2))
    unique_name = next(
        candidate for candidate in chain([name], numbered) if key(candidate) not in taken
    )
    taken.add(key(unique_name))
    return unique_name


def get_image_name(video: Video, frame: Frame, suffix: str = ".jpg") -> str:
    """Return the image file name of `frame`, or of the source if that is a single image.

    A frame with neither gets CVAT's `frame_000000` plus `suffix`.
    """
    if frame.name is not None:
        return frame.name
    if video.source and video.source.suffix.lower() in IMAGE_SUFFIXES and len(video.frames) == 1:
        return video.source.name
    return f"frame_{frame.index:06d}{suffix}"


def iter_frames_with_stems(
    video: Video, pattern: str = "frame_{:06d}"
) -> Iterator[tuple[Frame, str]]:
    """Yield each labelled frame of `video` with a file stem that is unique regardless of case.

    A frame without a name gets `pattern` formatted with its index.
    """
    taken: set[str] = set()
    for frame in iter_labelled_frames(video):
        if frame.name is None:
            yield frame, pattern.format(frame.index)
            continue
        stem = PurePosixPath(frame.name).stem
        while stem.casefold() in taken:
            stem += f"_{frame.index}"
        taken.add(stem.casefold())
        yield frame, stem
