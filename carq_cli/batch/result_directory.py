"""A result directory. carq's metadata is in `.carq/`; other files are results or the user's."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock

from carq_cli.annotations import Video
from carq_cli.batch.job import MAIN_FORMAT
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats import get_writer_spec, write_unstaged
from carq_cli.results.record import VERSION, ResultRecord, read_record, write_record
from carq_cli.storage.digests import compute_files_digest
from carq_cli.storage.directories import acquire_lock, remove_empty_directories
from carq_cli.storage.files import (
    EDIT_JOURNALS_DIRECTORY,
    EDITS_DIRECTORY,
    METADATA_DIRECTORY,
    RECORD_PATH,
    replace_path,
    wrap_write_errors,
)
from carq_cli.storage.staging import create_staging_directory, publish_files, walk_files

MAIN_FILE = get_writer_spec(MAIN_FORMAT).output_name


class ResultDirectory:
    """Writes, replaces and backs up the files of the result at `path`, and holds its record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._hidden_path = path / METADATA_DIRECTORY
        self.journal_path = self._hidden_path / "journal.sqlite"
        self._edits_path, self._pending_backup_path = (
            path / EDITS_DIRECTORY,
            self._hidden_path / "aside",
        )
        self._lock = FileLock(self._hidden_path / "lock")
        self.record = ResultRecord(VERSION, "", "")

    def load_record(self) -> bool:
        """Read the record into `self.record`, and return whether it exists."""
        record = read_record(self.path / RECORD_PATH)
        self.record = record or self.record
        return record is not None

    def save_record(self) -> None:
        """Write `self.record` to disk atomically."""
        write_record(self.record, self.path / RECORD_PATH)

    @contextmanager
    def hold_lock(self, timeout: float) -> Iterator[None]:
        """Hold the directory's reentrant lock, waiting up to `timeout` seconds for it.

        The operating system releases the lock if the process dies.
        """
        self._hidden_path.mkdir(parents=True, exist_ok=True)
        with self._acquire_lock(self._lock, timeout):
            yield

    def has_format(self, format: str) -> bool:
        """Return whether every recorded file of `format` exists, edited or not."""
        names = self.record.files.get(format)
        return names is not None and all((self.path / name).exists() for name in names)

    def is_empty(self) -> bool:
        """Return whether the directory has neither a journal nor result files to preserve."""
        kept = self.journal_path.exists() or any(
            (self.path / name).exists() for name in self.list_entries()
        )
        return not (self.record.job and kept)

    def list_entries(self) -> list[str]:
        """Return the names of the top-level files and directories that the record lists."""
        names = (name for names in self.record.files.values() for name in names)
        return list(dict.fromkeys(name.split("/")[0] for name in names))

    def has_history(self) -> bool:
        """Return whether there is an edit history, or an interrupted backup that may hold one."""
        return self._edits_path.exists() or self._pending_backup_path.exists()

    def is_edited(self, format: str = MAIN_FORMAT) -> bool | None:
        """Return whether the files of `format` changed since they were written; None if unknown."""
        if format == MAIN_FORMAT and self.has_history():
            return True
        if not (files := self._list_existing_files(self.record.files.get(format, []))):
            return False
        if format not in self.record.digests:
            return None if format != "preview" else False
        return compute_files_digest(files) != self.record.digests[format]

    def reject_untracked_files(self, names: Iterable[str]) -> None:
        """Raise `CarqError` if a file in `names` exists and the record does not list it."""
        for file in self._list_untracked_files(names):
            raise CarqError(
                f"{file}: is in the way, and carq segment did not write it; "
                "move it, or pass --overwrite"
            )

    def write_format(
        self,
        format: str,
        video: Video,
        overwrite: bool,
        on_notice: WarningCallback,
        on_warning: WarningCallback,
    ) -> None:
        """Write the missing files of `video` in `format`. Existing ones may hold corrections.

        An untracked file with a conflicting name is backed up if `overwrite` is set, and is an
        error otherwise. `on_notice` receives what the format drops, and `on_warning` the location
        of a backup.
        """
        with create_staging_directory(self._hidden_path / "stage") as stage:
            names, checksum = _stage_format(format, video, stage, self.path, on_notice)
            if not overwrite:
                self.reject_untracked_files(names)
            self._move_to_backup(self._list_untracked_files(names), on_warning)
            for name in names:
                if (self.path / name).is_file():
                    (stage / name).unlink()
            self._publish_format(format, stage, names, checksum)

    def update_derived_formats(
        self, video: Video, revision: int, on_warning: WarningCallback, timeout: float = 60
    ) -> None:
        """Rewrite the summary, and every format except the main one, from the edited `video`.

        `revision` is the edit history's revision of `video`; the update stops if the record has a
        newer one. The lock is held only to publish files, so edits continue while a preview is
        encoded. `timeout` is the longest wait for a lock, in seconds.
        """
        if not self.load_record():
            return
        job = self.record.job

        def is_current() -> bool:
            """Reload the record; return whether it has the same job and no later `revision`."""
            return (
                self.load_record() and self.record.job == job and self.record.revision <= revision
            )

        for format in [name for name in self.record.files if name != MAIN_FORMAT]:
            if get_writer_spec(format).needs_footage and not (
                video.source and video.source.exists()
            ):
                on_warning(
                    f"{get_writer_spec(format).output_name} is not updated: its source is missing"
                )
                continue
            with (
                self._acquire_lock(FileLock(self._hidden_path / "follow.lock"), timeout),
                create_staging_directory(self._hidden_path / "follow") as stage,
            ):
                names, checksum = _stage_format(format, video, stage, self.path, on_warning)
                with self.hold_lock(timeout):
                    if not is_current():
                        return
                    self._remove_formats([format], self._list_untracked_files(names), on_warning)
                    self._publish_format(format, stage, names, checksum)
        with self.hold_lock(timeout):
            if is_current():
                self.record.update_summary(video)
                self.record.revision = revision
                self.save_record()

    def delete_journal(self) -> None:
        """Delete the journal and SQLite's auxiliary files."""
        for path in sorted(self._hidden_path.glob(f"{self.journal_path.name}*"), reverse=True):
            path.unlink()

    def clear_results(self, on_warning: WarningCallback) -> None:
        """Delete the unedited results, back up the edited ones, and reset the record."""
        self.record.job = ""  # Marks the remaining files as invalid.
        self.save_record()
        self.delete_journal()
        shutil.rmtree(self.path / EDIT_JOURNALS_DIRECTORY, ignore_errors=True)
        history = self._list_untracked_files([MAIN_FILE]) + list(walk_files(self._edits_path))
        self._remove_formats(self.record.files, history if self.has_history() else [], on_warning)
        _remove_empty_parents(self._hidden_path, [self._edits_path / "*"])
        self.record = ResultRecord(VERSION, self.record.input, self.record.route)

    def get_next_backup_path(self) -> Path:
        """Return the first `edited-N` path that does not exist."""
        return next(p for n in count(1) if not (p := self.path / f"edited-{n}").exists())

    def _acquire_lock(self, lock: BaseFileLock, timeout: float) -> AbstractContextManager[object]:
        """Acquire `lock` within `timeout` seconds or raise `CarqError`; the result releases it."""
        return acquire_lock(lock, timeout, f"{self.path}: another carq is writing here")

    def _publish_format(self, format: str, stage: Path, names: list[str], checksum: str) -> None:
        """Record the file `names` and `checksum` of `format`, then move them out of `stage`."""
        self.record.files[format], self.record.digests[format] = names, checksum
        self.save_record()
        publish_files(stage, self.path)

    def _list_existing_files(self, names: Iterable[str]) -> list[Path]:
        """Return the files in `names` that exist, except those in linked outside directories."""
        files, root = (self.path / name for name in names), self.path.resolve()
        return [f for f in files if f.is_file() and f.parent.resolve().is_relative_to(root)]

    def _list_untracked_files(self, names: Iterable[str]) -> list[Path]:
        """Return the files at the relative paths `names` that exist and are not in the record."""
        tracked = {name for names in self.record.files.values() for name in names}
        return self._list_existing_files(name for name in names if name not in tracked)

    def _remove_formats(
        self, formats: Iterable[str], extra_files: list[Path], on_warning: WarningCallback
    ) -> None:
        """Delete the unedited `formats`, and back up the edited ones and `extra_files`."""
        files = {format: self._list_existing_files(self.record.files[format]) for format in formats}
        kept = [file for name in files if self.is_edited(name) is not False for file in files[name]]
        self._move_to_backup(kept + extra_files, on_warning)
        for file in (
            all_files := [file for format_files in files.values() for file in format_files]
        ):
            file.unlink(missing_ok=True)
        _remove_empty_parents(self.path, all_files)

    def _move_to_backup(self, files: list[Path], on_warning: WarningCallback) -> None:
        """Move `files` to a new `edited-N` directory, and report it to `on_warning`.

        They are collected in a hidden directory first, so that a killed process cannot separate the
        annotations from their history.
        """
        if not files and not self._pending_backup_path.exists():
            return
        for file in files:
            target = self._pending_backup_path / file.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            replace_path(file, target)
        names = ", ".join(
            sorted(
                p.name
                for p in self._pending_backup_path.iterdir()
                if p.name != METADATA_DIRECTORY.name
            )
        )
        if (self._pending_backup_path / MAIN_FILE).exists():  # The record locates its source.
            write_record(
                self.record.copy_for_subdirectory(), self._pending_backup_path / RECORD_PATH
            )
        backup_path = self._pending_backup_path.rename(self.get_next_backup_path())
        has_digests = self.record.files.keys() <= self.record.digests.keys()
        is_certain = has_digests or (backup_path / EDITS_DIRECTORY).exists()
        verb = "was" if is_certain else "may have been"
        on_warning(
            f"{self.path}: what {verb} edited is kept in {backup_path}: {names or 'the history'}"
        )


def _stage_format(
    format: str, video: Video, stage: Path, output_directory: Path, on_warning: WarningCallback
) -> tuple[list[str], str]:
    """Write `video` in `format` under `stage`. Return the relative file names and their digest."""
    with wrap_write_errors(output_directory / get_writer_spec(format).output_name):
        write_unstaged(format, video, stage / get_writer_spec(format).output_name, on_warning)
    files = list(walk_files(stage))
    return [file.relative_to(stage).as_posix() for file in files], compute_files_digest(files)


def _remove_empty_parents(root: Path, files: Iterable[Path]) -> None:
    """Remove the parent directories of `files` below `root` that are empty."""
    parents = {parent for file in files for parent in file.relative_to(root).parents[:-1]}
    remove_empty_directories(root / parent for parent in parents)
