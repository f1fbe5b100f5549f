"""Finds the results that `carq review` serves, and creates empty ones for new footage."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import NamedTuple, Self

from carq_cli import editing
from carq_cli.batch.inputs import expand_inputs
from carq_cli.batch.job import Job
from carq_cli.batch.result_directory import MAIN_FILE
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats.video_collection import check_results_finished
from carq_cli.media.container import VIDEO_SUFFIXES
from carq_cli.media.images import IMAGE_SUFFIXES, list_files
from carq_cli.results.record import read_record
from carq_cli.review.store import DocumentKey, ReviewStore
from carq_cli.settings import Settings
from carq_cli.storage.digests import compute_path_digest
from carq_cli.storage.files import METADATA_DIRECTORY, RECORD_PATH, unquote_path

DONE_KEY: DocumentKey = "properties", "done"


class ResultCounts(NamedTuple):
    frames: int
    tracks: int
    doubts: int


@dataclass(eq=False)
class CatalogEntry:
    """A result that may not be open. `path` is its directory or annotation file."""

    path: Path
    name: str
    key: str
    """Identifies the result in URLs. It changes if `segment --overwrite` replaces the result."""
    store: ReviewStore
    is_done: bool = False
    counts: ResultCounts | None = None
    class_names: list[str] = field(default_factory=list)
    """The classes that have a track."""
    error: str | None = None
    """Why the result could not be read."""
    command_lock: Lock = field(default_factory=Lock)
    """Held while one of the page's commands runs."""

    @classmethod
    def from_path(cls, path: Path, root: Path) -> Self:
        """Describe the result at `path`, named relative to `root` and, for an image, after it."""
        file, name = _get_annotations_path(path), Path(os.path.relpath(path, root))
        record = None
        with suppress(CarqError):  # Opening the result reports a damaged record.
            record = read_record(file.parent / RECORD_PATH)
        if record and (input := unquote_path(record.input)).suffix.lower() in IMAGE_SUFFIXES:
            name = name.parent / input.name
        job = record.job if record else ""
        # The path is left out, so that the stored state moves with the result.
        stem = _compute_short_digest(os.fsencode(file.name) + job.encode())
        store = ReviewStore(file.parent / METADATA_DIRECTORY / "review" / f"{stem}.sqlite")
        key = _compute_short_digest(f"{compute_path_digest(file)} {job}".encode())
        entry = cls(path, name.as_posix(), key, store)
        try:
            entry.is_done = bool(store.read_document(DONE_KEY, bool))
        except CarqError as error:
            entry.error = str(error)
        return entry

    @property
    def annotations_path(self) -> Path:
        return _get_annotations_path(self.path)


@dataclass(frozen=True)
class Catalog:
    root: Path
    """The directory of the results or, unless `is_directory`, the only result."""
    is_directory: bool
    entries: dict[str, CatalogEntry]
    """By key."""


def build_catalog(path: Path, output: Path, on_warning: WarningCallback) -> Catalog:
    """Return the result at `path`, the results under it, or the results in `output` of its footage.

    Footage is grouped as by `carq segment`. An input without a result gets an empty one.
    """
    is_directory = False
    if path.suffix.lower() == ".json" or (path / MAIN_FILE).exists():
        paths = [path]
    else:
        check_results_finished(path, depth=0)
        if path.is_dir() and not _is_footage_directory(path):
            paths = list(_iter_results(path))
            is_directory = bool(paths)
        if not is_directory:
            paths = _create_results(path, output, on_warning)
            is_directory = len(paths) > 1
            path = Path(os.path.commonpath(paths))
    entries = [
        CatalogEntry.from_path(each, path if is_directory else path.parent) for each in paths
    ]
    return Catalog(path, is_directory, {entry.key: entry for entry in entries})


def _get_annotations_path(path: Path) -> Path:
    """Return the resolved annotation file of `path`, which is that file or its directory."""
    return (path / MAIN_FILE if path.is_dir() else path).resolve()


def _compute_short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_footage_directory(path: Path) -> bool:
    """Return whether `path` directly holds videos or images, and no result."""
    has_footage = bool(list_files(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES))
    return has_footage and not any(path.glob(f"*/{MAIN_FILE}"))


def _iter_results(root: Path) -> Iterator[Path]:
    """Yield the results under `root`, finished or not. A result's subdirectories are skipped."""
    for directory in sorted(root.glob("[!.]*/")):
        if (directory / MAIN_FILE).exists() or (directory / RECORD_PATH).exists():
            yield directory
        elif not directory.is_symlink():
            yield from _iter_results(directory)


def _create_results(path: Path, output: Path, on_warning: WarningCallback) -> list[Path]:
    """Return the result in `output` of each input in `path`, creating those that are missing.

    If there are several inputs, an unreadable one is skipped with a warning.
    """
    items = expand_inputs([path], Job(output, Settings(), (), False, "cpu"), on_warning)
    paths = []
    for item in items:
        try:
            paths.append(editing.start(item.input, item.output, on_warning))
        except CarqError as error:
            if item is items[-1] and not paths:
                raise
            on_warning(str(error))
    return paths
