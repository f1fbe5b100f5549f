"""Reads and writes an edited result's files: annotations.json, its history and derived formats."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from filelock import FileLock
from msgspec import Raw, Struct

from carq_cli.annotations import Frame, Video
from carq_cli.batch.result_directory import MAIN_FILE, MAIN_FORMAT, ResultDirectory
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats import coco_video, get_writer_spec, schema
from carq_cli.formats.coco_video.entries import CocoVideoFile, TrackEntry, VideoEntry
from carq_cli.labels.builders import LazyFrames
from carq_cli.results.history import EditHistory
from carq_cli.sources import provenance
from carq_cli.storage.files import sync_file, wrap_write_errors
from carq_cli.storage.staging import create_staging_directory

LOCK_TIMEOUT_SECONDS = 60
"""How long to wait for another process to release the result's lock."""
_DERIVED_KEYS = {"format_version", "width", "height", "length", "bboxes", "areas"}
_KNOWN_KEYS = _DERIVED_KEYS.union(
    *(
        struct.__struct_fields__
        for struct in (CocoVideoFile, VideoEntry, TrackEntry, schema.CategoryEntry)
    )
)


@dataclass(frozen=True)
class Snapshot:
    video: Video
    origin: str
    """The history's origin stamp, which changes when annotations.json is edited by hand."""
    revision: int
    """The history's revision that `video` includes."""


class _SupersededError(Exception):
    """A later edit exists, and the process that made it will write the files."""


class _RawDocument(Struct):
    videos: list[dict[str, Raw]]
    categories: list[dict[str, Raw]]
    annotations: list[dict[str, Raw]] | None = None


class ResultStore:
    """The files of the result at `path`. `footage` overrides the location of its video."""

    def __init__(self, path: Path, footage: Path | None, on_warning: WarningCallback) -> None:
        if not path.exists():
            raise CarqError(f"{path}: no such file or directory")
        file = path / MAIN_FILE if path.is_dir() else path
        if file.suffix.lower() != ".json" or not file.is_file():
            raise CarqError(
                f"{path}: is not one video's result, which is a directory with an {MAIN_FILE}; "
                "`carq export --to coco-video` makes one from other formats"
            )
        self.history = EditHistory(file)
        self.path, self._footage, self._on_warning = (
            self.history.annotations_path,
            footage,
            on_warning,
        )
        self._directory = ResultDirectory(self.path.parent)

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Return a context manager that holds the result's inter-process lock."""
        return self._directory.hold_lock(LOCK_TIMEOUT_SECONDS)

    def load_snapshot(self, lazy: bool = False) -> Snapshot:
        """Read annotations.json, and replay the edits that only the history has.

        With `lazy`, the frames of a long video may be left undecoded.
        """
        origin, revision = self.history.get_origin_stamp(), self.history.get_revision()
        videos = coco_video.read_coco_video(self.path)
        if len(videos) != 1:
            raise CarqError(f"{self.path}: holds {len(videos)} videos, and an edit is for one")
        video = videos[0] if lazy else replace(videos[0], frames=list(videos[0].frames))
        video = provenance.attach_source(video, self.path)
        if self._footage:
            video = provenance.override_source(video, self._footage)
            provenance.save_footage_location(video, self.path.parent)
        return self.refresh_snapshot(Snapshot(video, origin, revision))

    def refresh_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` updated with later edits, or the same object if there are none."""
        if (
            self.history.get_origin_stamp() != snapshot.origin
            or self.history.get_revision() < snapshot.revision
        ):
            return self.load_snapshot()
        video, revision = self.history.replay_moves(snapshot.video, snapshot.revision)
        return (
            snapshot
            if revision == snapshot.revision
            else Snapshot(video, snapshot.origin, revision)
        )

    def has_stale_files(self) -> bool:
        """Return whether annotations.json or a derived file lacks an edit."""
        return self.history.has_unwritten_edits() or self._has_stale_derived_files()

    def save_snapshot(self, snapshot: Snapshot, write_history: Callable[[], None]) -> None:
        """Write `snapshot` to annotations.json. The caller must hold the lock.

        `write_history` is called after the new file is staged, so that a full disk changes nothing.
        """
        with create_staging_directory(self.path) as staging_directory:
            self._write_staged_file(snapshot.video, staging_directory / MAIN_FILE)
            if self.history.get_origin_stamp() != snapshot.origin:
                raise CarqError(f"{self.path}: was changed by hand just now; make the edit again")
            write_history()
            self._publish_staged_file(staging_directory / MAIN_FILE, snapshot)

    def update_stale_files(self, snapshot: Snapshot) -> None:
        """Rewrite the stale files from `snapshot`. The lock is held only to rename them."""
        if not self.has_stale_files():
            return
        with FileLock(self.history.path.with_suffix(".lock")):
            if self.history.get_written_revision() < snapshot.revision:
                with create_staging_directory(self.history.path) as staging_directory:
                    self._write_staged_file(snapshot.video, staging_directory / MAIN_FILE)
                    with self.acquire_lock():
                        is_same_origin = self.history.get_origin_stamp() == snapshot.origin
                        if (
                            is_same_origin
                            and self.history.get_written_revision() < snapshot.revision
                        ):
                            self._publish_staged_file(staging_directory / MAIN_FILE, snapshot)
        if self._has_stale_derived_files():
            with suppress(_SupersededError):
                self._directory.update_derived_formats(
                    self._make_abortable_video(snapshot), snapshot.revision, self._on_warning
                )

    def has_other_formats(self) -> bool:
        """Return whether `carq segment --format` wrote another label format beside the result."""
        has_record = self.path.name == MAIN_FILE and self._directory.load_record()
        names = self._directory.record.files.keys() - {MAIN_FORMAT} if has_record else ()
        return any(not get_writer_spec(name).is_rendering for name in names)

    def _has_stale_derived_files(self) -> bool:
        """Return whether the result has a record, and its revision is not the history's."""
        has_record = self.path.name == MAIN_FILE and self._directory.load_record()
        return has_record and self._directory.record.revision != self.history.get_revision()

    def _make_abortable_video(self, snapshot: Snapshot) -> Video:
        """Return `snapshot.video` with frames that raise `_SupersededError` after a later edit."""

        def load_frame(position: int) -> Frame:
            if position % 50 == 0 and self.history.get_revision() != snapshot.revision:
                raise _SupersededError
            return snapshot.video.frames[position]

        return replace(snapshot.video, frames=LazyFrames(len(snapshot.video.frames), load_frame))

    def _write_staged_file(self, video: Video, path: Path) -> None:
        """Write `video` to `path` and sync it, with the permissions of annotations.json."""
        with wrap_write_errors(self.path):
            coco_video.write_coco_video(video, path, self._on_warning)
            sync_file(path)
        shutil.copymode(self.path, path)

    def _publish_staged_file(self, staged_path: Path, snapshot: Snapshot) -> None:
        """Replace annotations.json with `staged_path`, after a backup if it has foreign content."""
        if not self.history.is_written_by_edit() and (cause := self._describe_foreign_content()):
            backup_paths = (
                self.path.with_suffix(f".before-edit-{number}.json") for number in count(1)
            )
            backup_path = shutil.copy(
                self.path, next(name for name in backup_paths if not name.exists())
            )
            self._on_warning(f"{self.path.name} {cause}, so it is kept as {backup_path}")
        self.history.publish_annotations(staged_path, snapshot.origin, snapshot.revision)

    def _describe_foreign_content(self) -> str | None:
        """Return why a rewrite of annotations.json might lose a user's or tool's data, or None."""
        if "format_version" not in (
            top_level_keys := set(schema.load_document(self.path, dict[str, Raw]))
        ):
            return "was written by another tool"
        document = schema.load_document(self.path, _RawDocument)
        entries = [*document.videos, *document.categories, *(document.annotations or [])]
        keys = sorted(top_level_keys.union(*entries) - _KNOWN_KEYS)
        return f"has keys that carq does not write ({', '.join(keys)})" if keys else None
