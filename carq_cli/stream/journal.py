"""A SQLite file with a run's annotated frames and the segmenter state to resume from.

Frames and state are committed in one transaction, so they are consistent after a crash.
"""

import io
import sqlite3
import time
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from carq_cli.annotations import Frame
from carq_cli.errors import CarqError
from carq_cli.storage.migrations import check_stored_version
from carq_cli.stream.journal_migration import migrate_state

if TYPE_CHECKING:
    import torch

VERSION, MIGRATED_VERSION = 4, 3
COMMIT_SECONDS = 2.5
TEMPORARY_DATABASE = ""
"""SQLite's name for a private database file, which it deletes when the connection closes."""
SCHEMA = f"""
BEGIN;
CREATE TABLE frames (source INTEGER PRIMARY KEY, name BLOB, value BLOB);
CREATE TABLE state (id INTEGER PRIMARY KEY, value BLOB);
PRAGMA user_version = {VERSION};
COMMIT;
"""


def _encode_state(value: object) -> bytes:
    """Encode `value` as MessagePack, with arrays and tensors in `.npy` format."""
    import torch

    def encode_array(x: Any) -> bytes:
        """Return the array or tensor `x` as the bytes of a `.npy` file."""
        np.save(buffer := io.BytesIO(), x.cpu().numpy() if isinstance(x, torch.Tensor) else x)
        return buffer.getvalue()

    return msgspec.msgpack.encode(value, enc_hook=encode_array)


def _decode_state[T](data: bytes, value_type: type[T], device: "torch.device") -> T:
    """Decode a state of type `value_type`, and place its tensors for a run on `device`.

    Placement is declared by the state's fields and is not stored: in a journal written on a CPU,
    the saved device would not tell the network's tensors from the tracker's.
    """
    import torch

    from carq_cli.devices import move_to_device

    def decode_array(value_type: type, stored: bytes) -> Any:
        """Load the `.npy` bytes `stored` as a tensor if `value_type` is one, else as an array."""
        x = np.load(io.BytesIO(stored))
        return torch.from_numpy(x) if value_type is torch.Tensor else x

    return move_to_device(
        msgspec.msgpack.decode(data, type=value_type, dec_hook=decode_array), device
    )


class Journal:
    """Reads and writes the frames and the state through an open `connection`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection, self._execute = connection, connection.execute
        self._commit_time, self._read_lock = time.monotonic(), Lock()

    def read_state[T](self, value_type: type[T], device: "torch.device") -> T | None:
        """Return the stored state as a `value_type` with its tensors on `device`, or None."""
        row = self._execute("SELECT value FROM state").fetchone()
        return _decode_state(row[0], value_type, device) if row else None

    def commit_state(self, state: object) -> None:
        """Store `state`, and commit it together with the frames written since the last commit."""
        self._execute("REPLACE INTO state VALUES (0, ?)", [_encode_state(state)])
        self.connection.commit()
        self._commit_time = time.monotonic()

    def commit_if_due(self, state: object) -> None:
        """Commit `state` and the frames if `COMMIT_SECONDS` have passed since the last commit."""
        if time.monotonic() - self._commit_time >= COMMIT_SECONDS:
            self.commit_state(state)

    def write_frame(self, frame: Frame) -> bool:
        """Insert or replace `frame`, and return whether its index is new."""
        existing_row = self._execute(
            "SELECT 1 FROM frames WHERE source = ?", [frame.index]
        ).fetchone()
        # A file's name need not be valid text, which is all that MessagePack's strings hold.
        name = frame.name and frame.name.encode(errors="surrogateescape")
        value = msgspec.msgpack.encode(replace(frame, name=None))
        self._execute("REPLACE INTO frames VALUES (?, ?, ?)", [frame.index, name, value])
        return not existing_row

    def read_frame(self, index: int) -> Frame | None:
        """Return the frame with source index `index`, or None if it is not stored."""
        # A preview reads on two threads, which would bind and step one cached statement.
        with self._read_lock:
            query = "SELECT name, value FROM frames WHERE source = ?"
            row = self._execute(query, [index]).fetchone()
        if row is None:
            return None
        frame = msgspec.msgpack.decode(row[1], type=Frame)
        return replace(frame, name=row[0] and row[0].decode(errors="surrogateescape"))

    def list_frame_indices(self) -> Sequence[int]:
        """Return the source indices of the stored frames, in ascending order."""
        rows = self._execute("SELECT source FROM frames ORDER BY source")
        return array("q", (index for (index,) in rows))

    def copy_to_temporary(self) -> "Journal":
        """Return a copy in a temporary file, which is deleted with the returned object."""
        connection = sqlite3.connect(TEMPORARY_DATABASE, check_same_thread=False)
        copy = Journal(connection)
        weakref.finalize(copy, connection.close)
        self.connection.backup(connection)
        return copy


@contextmanager
def _open_connection(path: Path | None) -> Iterator[tuple[sqlite3.Connection, int]]:
    """Yield a connection to `path`, and the file's version, which is 0 for a new file."""
    database = path or TEMPORARY_DATABASE
    try:
        with closing(sqlite3.connect(database, check_same_thread=False)) as connection:
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if path:
                check_stored_version(path, version, VERSION)
            yield connection, version
    except sqlite3.Error as error:
        raise CarqError(f"{path or 'temporary journal'}: {error}") from error


def can_resume(path: Path) -> bool:
    """Return whether the journal at `path` is new, current, or of a version that is migrated."""
    with _open_connection(path) as (_, version):
        return version == 0 or version >= MIGRATED_VERSION


def _migrate_journal(connection: sqlite3.Connection) -> None:
    """Migrate the stored state from version 3 to `VERSION`, in one transaction."""
    connection.execute("BEGIN")
    for (value,) in connection.execute("SELECT value FROM state").fetchall():
        state = migrate_state(msgspec.msgpack.decode(value))
        connection.execute("UPDATE state SET value = ?", [_encode_state(state)])
    connection.execute(f"PRAGMA user_version = {VERSION}")
    connection.commit()


@contextmanager
def open_journal(path: Path | None) -> Iterator[Journal]:
    """Open, create or migrate the journal at `path`, or a temporary one if `path` is None.

    Changes after the last `commit_state` are discarded on exit.
    """
    with _open_connection(path) as (connection, version):
        if version == 0:
            connection.executescript(SCHEMA)
        elif version == MIGRATED_VERSION:
            _migrate_journal(connection)
        elif version < VERSION:
            raise CarqError(f"{path}: an earlier carq began this run; delete it to start again")
        yield Journal(connection)
