"""Opens a versioned SQLite file."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from carq_cli.errors import CarqError
from carq_cli.storage.migrations import check_stored_version


@contextmanager
def open_database(path: Path, max_version: int) -> Iterator[tuple[sqlite3.Connection, int]]:
    """Yield a new connection to `path`, and its schema version, which is 0 for a new file.

    Connections are not reused: threads share the file, and `--overwrite` can move it. An SQLite
    error or a version above `max_version` raises `CarqError`.
    """
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            check_stored_version(path, version, max_version)
            yield connection, version
    except sqlite3.Error as error:
        raise CarqError(f"{path}: {error}") from error
