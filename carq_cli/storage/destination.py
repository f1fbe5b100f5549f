"""An export's output directory, and which of its existing files the export may replace.

Without `overwrite`, an export replaces only unchanged files that an export of the same sources
wrote. With it, it also replaces other files at its output paths. No other file is modified.
"""

import glob
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from carq_cli.errors import CarqError, FileConflictError
from carq_cli.storage.directories import acquire_lock, create_output_directory
from carq_cli.storage.files import EDITS_DIRECTORY
from carq_cli.storage.manifest import (
    ManifestEntry,
    compute_entry_digest,
    compute_source_key,
    read_manifest,
    write_manifest,
)
from carq_cli.storage.staging import create_staging_directory, publish_files, walk_files

DEFAULT_EXPORT_DIRECTORY = Path("carq-export")


class ExportDestination:
    """The output of one export of `sources`.

    `path` is the export's main file or directory. The manifest beside it is named after it.
    """

    def __init__(self, path: Path, sources: Path | Iterable[Path], overwrite: bool) -> None:
        self.path, self.directory, self._overwrite = path, path.parent, overwrite
        source_paths = [sources] if isinstance(sources, Path) else sources
        self._source_keys = frozenset(map(compute_source_key, source_paths))
        self._manifest_path = path.with_name(f".{path.name}.carq")
        self._protected_paths: set[Path] = set()
        self._sources_by_file: dict[Path, frozenset[str]] = {}
        self._previous_entries: dict[Path, ManifestEntry] = {}
        self._replaceable_files: set[Path] = set()
        self._retained_files: set[Path] = set()
        self.owned_files: set[Path] = set()
        """Unchanged files from earlier exports of `sources`. Those not rewritten are deleted."""

    def protect_paths(self, paths: Iterable[Path]) -> None:
        """Forbid replacing the export's inputs, `paths`, even with `overwrite`."""
        self._protected_paths.update(path.resolve() for path in paths)

    def assign_source(self, source: Path, files: Iterable[Path]) -> None:
        """Record that the staged `files` come from `source` alone, instead of from all sources."""
        self._sources_by_file.update(dict.fromkeys(files, frozenset([compute_source_key(source)])))

    def limit_cleanup_to(self, names: Collection[str]) -> None:
        """Delete stale files only under the top-level entries of `directory` called `names`."""
        self._retained_files = {
            file
            for file in self.owned_files
            if file.relative_to(self.directory).parts[0] not in names
        }

    def allow_replacement(self, file: Path) -> None:
        """Allow replacing `file` if an export of any source wrote it and it is unchanged."""
        entry = self._previous_entries.get(file)
        if entry and compute_entry_digest(file) == entry.digest:
            self._replaceable_files.add(file)

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield a staging directory. On success, move its contents to `directory`."""
        if self.directory.exists() and not self.directory.is_dir():
            raise CarqError(f"{self.directory}: is a file, but the output needs a directory there")
        with (
            create_output_directory(self.directory),
            self._lock_output(),
            create_staging_directory(self.path) as staging_directory,
        ):
            self._load_manifests()
            self._check_replaceable(self.path)  # Fail early on the one path known in advance.
            yield staging_directory
            self._publish_files(staging_directory)

    @contextmanager
    def _lock_output(self) -> Iterator[None]:
        """Hold the export's lock file, and delete it on exit. Raise `CarqError` if it is held."""
        path = self._manifest_path.with_suffix(".lock")
        with acquire_lock(FileLock(path), 0, f"{self.directory}: another export is writing here"):
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot delete an open file.
                    path.unlink()

    def _find_pending_manifests(self) -> list[Path]:
        """List the manifests of exports that started to publish files and did not finish."""
        return sorted(self.directory.glob(f"{glob.escape(self._manifest_path.name)}.*.pending"))

    def _load_manifests(self) -> None:
        """Read what earlier exports wrote, and find the files that this one may replace."""
        self._previous_entries = read_manifest(self._manifest_path)
        for path in self._find_pending_manifests():
            for file, entry in read_manifest(path).items():
                if compute_entry_digest(file) == entry.digest:
                    self._previous_entries[file] = entry
        for file, entry in self._previous_entries.items():
            if entry.sources <= self._source_keys and compute_entry_digest(file) == entry.digest:
                self._replaceable_files.add(file)
                if entry.has_all_sources:
                    self.owned_files.add(file)

    def _publish_files(self, staging_directory: Path) -> None:
        """Move the staged files to `directory`, delete stale ones, and update the manifest."""
        # Formats in one directory share their images.
        shared_files = {
            file
            for path in self.directory.glob(".*.carq")
            if path != self._manifest_path and path.is_file()
            for file in read_manifest(path)
        }
        new_entries, targets = {}, set()
        for file in list(walk_files(staging_directory)):
            target = self.directory / file.relative_to(staging_directory)
            digest = compute_entry_digest(file)
            targets.add(target)
            if (
                target in self._replaceable_files
                or not target.is_file()
                or compute_entry_digest(target) != digest
            ):
                self._check_replaceable(target)
            elif target not in shared_files and target not in self._previous_entries:
                file.unlink()  # The user has an identical file, which stays out of the manifest.
                continue
            sources = self._sources_by_file.get(file, self._source_keys)
            new_entries[target] = ManifestEntry(digest, sources)
        unused_files = self.owned_files - targets - shared_files - self._retained_files
        stale_files = {file for file in unused_files if not self._is_protected(file)}
        # Write-ahead: after a kill, each file matches either the old manifest or a pending one.
        write_manifest(new_entries, Path(f"{self._manifest_path}.{uuid4().hex[:8]}.pending"))
        publish_files(staging_directory, self.directory, stale_files)
        kept_entries = {
            file: entry for file, entry in self._previous_entries.items() if file not in stale_files
        }
        write_manifest(kept_entries | new_entries, self._manifest_path)
        for path in self._find_pending_manifests():
            path.unlink()

    def _is_protected(self, file: Path) -> bool:
        """Return whether `file` is, or is inside, a path given to `protect_paths`."""
        resolved = file.resolve()
        return not self._protected_paths.isdisjoint([resolved, *resolved.parents])

    def _check_replaceable(self, file: Path) -> None:
        """Raise `CarqError` if `file` exists and this export may not replace it."""
        if not file.is_file():
            return
        if self._is_protected(file):
            raise CarqError(f"{file}: the export is made from it; choose another -o")
        if file.name == "annotations.json" and (file.parent / EDITS_DIRECTORY).exists():
            raise CarqError(f"{file}: is a result with corrections; choose another -o")
        if file not in self._replaceable_files and not self._overwrite:
            is_listed = file in self._previous_entries
            cause = "was edited, or came from another source" if is_listed else "already exists"
            raise FileConflictError(f"{file}: {cause}; choose another -o, or pass --overwrite")
