"""Records which footage annotations were made from, and finds it again.

An annotation file stores the footage's base name and a digest, and the `.carq` directory beside it
stores the path. Both are untrusted, and the footage may have changed, so a path is used only if its
content matches the digest.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from carq_cli.annotations import Footage, Video
from carq_cli.errors import CarqError
from carq_cli.media.images import list_input_files
from carq_cli.storage.digests import (
    MAX_HASHED_BYTES,
    compute_files_digest,
    compute_path_digest,
    compute_sampled_digest,
)
from carq_cli.storage.files import (
    METADATA_DIRECTORY,
    RECORD_PATH,
    get_relative_path,
    quote_path,
    read_json,
    unquote_path,
    wrap_read_errors,
    write_bytes_atomically,
)

# A digest starts with its type. Version 1 files have no digest, so that of record.json is used.
_FILE_PREFIX, _FRAMES_PREFIX, _RECORD_PREFIX = "file:", "frames:", "record:"
_MAX_PARENT_DEPTH = 3


class _FootageLocation(msgspec.Struct):
    """The keys of a result's record.json that say where its footage is."""

    input: str = ""
    """The absolute path, percent-encoded so that it can hold any file name."""
    route: str = ""
    """The path relative to the result directory, which stays valid if both are moved together."""
    input_digest: str = ""


def describe_footage(video: Video) -> Footage | None:
    """Return the name and digest of the footage of `video`, to store in an annotation file.

    Without a readable source, return the stored `video.footage`. The result is None only if `video`
    has neither.
    """
    source, stored_footage = video.source, video.footage
    if source is None:
        return stored_footage
    if (
        stored_footage
        and (stored_footage.digest or "").startswith(_FILE_PREFIX)
        and not source.is_dir()
    ):
        return stored_footage  # even if the file has changed since it was read
    name = source.resolve().name if source.is_dir() else source.name
    try:
        return Footage(name, _compute_footage_digest(video, source))
    except OSError:
        return stored_footage or Footage(name)


def save_footage_location(video: Video, directory: Path) -> None:
    """Store the source path of `video` under `directory`, so that `attach_source` can find it."""
    if video.source is None or not video.source.exists():
        return
    source = video.source.resolve()
    if any(unquote_path(location.input) == source for location in _read_locations(directory)):
        return
    location = _FootageLocation(
        input=quote_path(source), route=quote_path(get_relative_path(source, directory.resolve()))
    )
    tag = compute_path_digest(source)[:12]
    write_bytes_atomically(
        directory / METADATA_DIRECTORY / f"footage-{tag}.json", msgspec.json.encode(location)
    )


def attach_source(video: Video, file: Path) -> Video:
    """Return `video`, read from `file`, with a `source` if its footage is found unchanged."""
    if video.footage is None:
        return video
    directory = file.resolve().parent
    locations = list(_read_locations(directory))
    footage = _migrate_footage(video.footage, locations, file)
    if footage.digest is None:
        return video
    video = replace(video, footage=footage)
    paths = [
        directory / unquote_path(text) for p in locations for text in (p.input, p.route) if text
    ]
    paths.sort(key=lambda path: path.name != footage.name)
    paths += [
        parent / footage.name for parent in (directory, *directory.parents[:_MAX_PARENT_DEPTH])
    ]
    found = (path for path in dict.fromkeys(paths) if _is_readable_match(video, path))
    return replace(video, source=(path := next(found, None)) and Path(os.path.normpath(path)))


def override_source(video: Video, path: Path) -> Video:
    """Return `video` with the user's `path` as its source: the footage or its parent directory.

    Raise CarqError if the digest shows that it is different footage.
    """
    footage = video.footage
    if footage and (path / footage.name).exists() and not _is_readable_match(video, path):
        path /= footage.name
    elif footage and footage.digest and path.is_dir() and not _has_frames(video, path):
        if video.source:  # Of several videos, only some may have moved.
            return video
        raise CarqError(f"{path}: holds neither {footage.name} nor its frames")
    if footage is None or not _is_comparable(footage, path):
        return replace(video, source=path, footage=None)
    if not _is_readable_match(video, path):
        raise CarqError(
            f"{path}: is not the footage that {video.name} was annotated from, or has changed since"
        )
    return replace(video, source=path)


def require_source(video: Video) -> Path:
    """Return the path of the footage of `video`, or raise a CarqError that says why it is
    missing."""
    if video.source and video.source.exists():
        return video.source
    reason = explain_missing_source(video)
    raise CarqError(f"{video.name}: the footage is needed, and {reason}; pass --footage PATH")


def explain_missing_source(video: Video) -> str:
    """Return the reason why the footage of `video` is unavailable, for an error message."""
    if video.footage and video.footage.digest:
        return f"{video.footage.name} has moved or changed since it was annotated"
    if video.source:
        return f"{video.source} is not there"
    return f"nothing says where {video.footage.name if video.footage else 'the footage'} is"


def is_annotated_from(video: Video, path: Path) -> bool | None:
    """Return whether `video` was annotated from the footage at `path`, or None if unknown."""
    with suppress(OSError, CarqError):
        if video.footage and _is_comparable(video.footage, path):
            return _has_digest(video, path)
    return None


def has_same_footage(first: Video, second: Video) -> bool | None:
    """Return whether `first` and `second` have the same footage digest, or None if unknown.

    Unequal digests of image directories prove nothing: one video may only have fewer frames.
    """
    first_digest, second_digest = (
        (video.footage and video.footage.digest) or "" for video in (first, second)
    )
    if first_digest and first_digest == second_digest:
        return True
    return (
        False
        if first_digest.startswith(_FILE_PREFIX) and second_digest.startswith(_FILE_PREFIX)
        else None
    )


def _read_locations(directory: Path) -> Iterator[_FootageLocation]:
    """Yield the footage locations stored under `directory`, skipping unreadable files."""
    for file in (
        directory / RECORD_PATH,
        *sorted((directory / METADATA_DIRECTORY).glob("footage-*.json")),
    ):
        if file.is_file():
            with suppress(CarqError):  # The annotations are still good without it.
                yield read_json(file, _FootageLocation)


def _migrate_footage(footage: Footage, locations: list[_FootageLocation], file: Path) -> Footage:
    """Return `footage`, read from `file`, with the digest of its entry in `locations` if it has
    none of its own, as in version 1."""
    if footage.digest is None:
        for location in locations:
            if location.input_digest and _is_location_of(location, footage, file):
                name = unquote_path(location.input).name
                return Footage(name, _RECORD_PREFIX + location.input_digest)
    return footage


def _has_frames(video: Video, directory: Path) -> bool:
    """Return whether `directory` holds images, or the first frame of `video`."""
    first = video.frames[0].name if video.frames else None
    return bool(list_input_files(directory)) or (directory / (first or video.name)).exists()


def _is_location_of(location: _FootageLocation, footage: Footage, file: Path) -> bool:
    """Return whether `location` describes the `footage` of the annotation file `file`.

    A record stores the name after symlinks are resolved, so its own annotations.json may differ.
    """
    return file.name == "annotations.json" or unquote_path(location.input).name == footage.name


def _compute_footage_digest(video: Video, path: Path) -> str:
    """Return the digest of the file `path`, or of the images in it that the frames of `video`
    use."""
    if not path.is_dir():
        return _FILE_PREFIX + compute_sampled_digest([_require_regular_file(path)])
    names = {frame.name for frame in video.frames}
    files = [_require_regular_file(path / name) for name in sorted(name for name in names if name)]
    return _FRAMES_PREFIX + compute_sampled_digest(
        files + (list_input_files(path) if None in names else [])
    )


def _require_regular_file(path: Path) -> Path:
    """Return `path`, or raise FileNotFoundError unless it is a regular file."""
    if not path.is_file():  # Reading a pipe would block.
        raise FileNotFoundError(path)
    return path


def _is_comparable(footage: Footage, path: Path) -> bool:
    """Return whether the digest of `footage` can verify `path`.

    A video cannot be compared with its extracted frames, so there the user's path is trusted.
    """
    stored_digest = footage.digest or ""
    if stored_digest.startswith(_RECORD_PREFIX):
        with wrap_read_errors(path):  # A large file's digest uses its mtime, which copying changes.
            is_small = path.stat().st_size <= MAX_HASHED_BYTES
        return is_small and path.is_dir() != bool(Path(footage.name).suffix)
    return stored_digest.startswith(_FRAMES_PREFIX if path.is_dir() else _FILE_PREFIX)


def _is_readable_match(video: Video, path: Path) -> bool:
    """Return `_has_digest(video, path)`, or False if `path` cannot be read."""
    with suppress(OSError, CarqError):
        return _has_digest(video, path)
    return False


def _has_digest(video: Video, path: Path) -> bool:
    """Return whether the content at `path` has the footage digest of `video`."""
    footage = video.footage or Footage("")
    if (footage.digest or "").startswith(_RECORD_PREFIX):
        return _has_record_digest(video, footage, path)
    return _is_comparable(footage, path) and footage.digest == _compute_footage_digest(video, path)


def _has_record_digest(video: Video, footage: Footage, path: Path) -> bool:
    """Return whether `path` has the digest that `_migrate_footage` gave `footage`, and holds every
    named frame of `video`."""
    if not path.is_dir():
        digest = compute_files_digest([_require_regular_file(path)], footage.name)
        return footage.digest == _RECORD_PREFIX + digest
    files = sorted(list_input_files(path), key=_get_version_1_sort_key)
    valid_names = {None, *(file.name for file in files)}
    return footage.digest == _RECORD_PREFIX + compute_files_digest(files) and all(
        frame.name in valid_names for frame in video.frames
    )


def _get_version_1_sort_key(file: Path) -> tuple[list[str | int], str]:
    """Return the key by which version 1 ordered and hashed frames: each digit run is an integer."""
    parts = re.split(r"(\d+)", file.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
