"""Moves completed files and directories from a staging directory to their final paths."""

import os
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from carq_cli.errors import CarqError
from carq_cli.storage.directories import remove_empty_directories
from carq_cli.storage.files import get_partial_path, replace_path, sync_file, wrap_write_errors


def walk_files(path: Path) -> Iterator[Path]:
    """Yield the files under `path` in sorted order, or `path` itself if it is a file.

    Symbolic links count as files, and are not followed.
    """
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            yield from walk_files(child)
    elif os.path.lexists(path):
        yield path


@contextmanager
def create_staging_directory(path: Path) -> Iterator[Path]:
    """Yield an empty hidden directory beside `path`, and delete it on exit.

    One left by a killed process is deleted first.
    """
    directory = get_partial_path(path.with_name(f"{path.name}.d"))
    shutil.rmtree(directory, ignore_errors=True)
    try:
        with wrap_write_errors(path):
            directory.mkdir(parents=True)
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def publish_files(
    staging_directory: Path, output_directory: Path, stale_files: Collection[Path] = ()
) -> list[Path]:
    """Move the contents of `staging_directory` to `output_directory`; return the final paths.

    Files of the same name are replaced, `stale_files` are deleted, and others remain. Each
    subdirectory is renamed as a whole, before the file that indexes it, unless it must be merged
    with remaining files.
    """
    moves = {
        file: output_directory / file.relative_to(staging_directory)
        for file in walk_files(staging_directory)
    }
    if target := next((target for target in moves.values() if target.is_dir()), None):
        raise CarqError(f"{target}: is a directory, but the output needs a file there")
    with ThreadPoolExecutor(16) as pool:  # fsync is I/O-bound.
        list(pool.map(sync_file, moves))
    subdirectories = (
        Path(name).relative_to(staging_directory) for name, _, _ in os.walk(staging_directory)
    )
    kept_directories = {
        *output_directory.parents,
        *(output_directory / subdirectory for subdirectory in subdirectories),
    }
    replaced = {*moves.values(), *stale_files}
    for entry in sorted(staging_directory.iterdir(), key=Path.is_file):
        target = output_directory / entry.name
        if entry.is_dir() and not replaced.issuperset(walk_files(target)):
            for file in list(walk_files(entry)):
                moves[file].parent.mkdir(parents=True, exist_ok=True)
                replace_path(file, moves[file])
        else:
            if entry.is_dir() and target.exists():
                replace_path(target, get_partial_path(entry))  # Deleted with the staging area.
            replace_path(entry, target)
    for file in set(stale_files).difference(moves.values()):
        file.unlink(missing_ok=True)
    stale_directories = {parent for file in stale_files for parent in file.parents}
    remove_empty_directories(stale_directories - kept_directories)
    for empty in kept_directories:
        empty.mkdir(parents=True, exist_ok=True)
    return list(moves.values())
