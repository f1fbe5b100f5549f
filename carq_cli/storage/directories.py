"""Locks an output directory, and removes the directories that a command leaves empty."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, Timeout

from carq_cli.errors import CarqError


def acquire_lock(
    lock: BaseFileLock, timeout_seconds: float, error_message: str
) -> AbstractContextManager[object]:
    """Acquire `lock`, and return a context manager that releases it.

    Raise `CarqError(error_message)` if it is still held elsewhere after `timeout_seconds`.
    """
    try:
        return lock.acquire(timeout_seconds)
    except Timeout as error:
        raise CarqError(error_message) from error


def remove_empty_directories(directories: Iterable[Path]) -> None:
    """Remove those of `directories` that are empty, children before their parents."""
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):
            directory.rmdir()


@contextmanager
def create_output_directory(path: Path) -> Iterator[None]:
    """Create the directory `path` and its parents. On exit, remove the new ones that are empty."""
    new_directories = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        remove_empty_directories(new_directories)
