"""The SQLite log of a result's edits, undos and redos.

A step is one edit. A move applies or undoes a step, and a revision is a count of moves. An edit is
saved once it is in the log. Rewriting a large annotations.json takes longer, so its readers apply
the moves that the file lacks.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from carq_cli.annotations import Video
from carq_cli.labels import rle
from carq_cli.results.changes import Change
from carq_cli.storage.databases import open_database
from carq_cli.storage.files import EDITS_DIRECTORY, replace_path, wrap_read_errors

VERSION = 2
"""Version 2 adds the table `requests`, and optional fields of `Change`."""
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS steps (id INTEGER PRIMARY KEY, label TEXT, change BLOB);
CREATE TABLE IF NOT EXISTS moves (revision INTEGER PRIMARY KEY, step INTEGER, undo INTEGER);
CREATE TABLE IF NOT EXISTS files (stamp TEXT PRIMARY KEY, origin TEXT, revision INTEGER);
CREATE TABLE IF NOT EXISTS requests (id TEXT PRIMARY KEY, revision INTEGER);
PRAGMA user_version = {VERSION};
COMMIT;
"""
"""Creates a log, or migrates one of version 1."""


class EditStep(NamedTuple):
    """An edit's id in the log, and its description."""

    id: int
    label: str


class EditMove(NamedTuple):
    """The application of `step` or, if `undo`, its reversal."""

    step: EditStep
    undo: bool
    request_id: str | None


def _compute_file_stamp(path: Path) -> str:
    """Return an identifier of `path` that changes with any write, but not with a rename."""
    with wrap_read_errors(path):
        stat = path.stat()
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}"


def _insert_move(
    connection: sqlite3.Connection, step: int | None, undo: bool, request_id: str | None
) -> None:
    """Insert a move of `step`, and its `request_id` if given. A repeated id is an error."""
    cursor = connection.execute("INSERT INTO moves (step, undo) VALUES (?, ?)", (step, undo))
    if request_id is not None:
        connection.execute("INSERT INTO requests VALUES (?, ?)", (request_id, cursor.lastrowid))


class EditHistory:
    """The log of `annotations_path`. Readers need no lock; writers hold the result's lock."""

    def __init__(self, annotations_path: Path) -> None:
        self.annotations_path = annotations_path = annotations_path.resolve()
        self.path = annotations_path.parent / EDITS_DIRECTORY / f"{annotations_path.name}.sqlite"

    def get_revision(self) -> int:
        """Return the number of moves in the log."""
        return self._fetch_value("SELECT max(revision) FROM moves") or 0

    def get_written_revision(self) -> int:
        """Return the latest revision that annotations.json is known to include."""
        return self._fetch_value("SELECT max(revision) FROM files") or 0

    def has_unwritten_edits(self) -> bool:
        """Return whether the log has moves that annotations.json may lack."""
        return self.get_revision() > self.get_written_revision()

    def get_origin_stamp(self) -> str:
        """Return the stamp of the file that the edits apply to. Only external edits change it."""
        stamp = _compute_file_stamp(self.annotations_path)
        return self._fetch_value("SELECT origin FROM files WHERE stamp = ?", stamp) or stamp

    def is_written_by_edit(self) -> bool:
        """Return whether annotations.json is unchanged since an edit wrote it."""
        return self.get_origin_stamp() != _compute_file_stamp(self.annotations_path)

    def get_stacks(self) -> tuple[list[EditStep], list[EditStep]]:
        """Return the undo stack and the redo stack, each with its next step last."""
        undo_stack, redo_stack = list[EditStep](), list[EditStep]()
        query = "SELECT id, label, undo FROM moves JOIN steps ON id = step ORDER BY revision"
        for id, label, undo in self._fetch_rows(query):
            step = EditStep(id, label)
            if undo:
                undo_stack, redo_stack = undo_stack[:-1], [*redo_stack, step]
            else:
                undo_stack.append(step)
                redo_stack = redo_stack[:-1] if redo_stack[-1:] == [step] else []
        return undo_stack, redo_stack

    def load_change(self, step: int, undo: bool, video: Video) -> Change:
        """Load the change with id `step`, inverted if `undo`. Its masks must fit `video`."""
        ((encoded,),) = self._fetch_rows("SELECT change FROM steps WHERE id = ?", step)
        with wrap_read_errors(self.path):
            change = msgspec.json.decode(encoded, type=Change)
            pixel_counts = rle.check_counts_batch(mask.counts for mask in change.iter_masks())
            for mask in change.iter_masks():
                if rle.from_counts(mask.counts, video.height, video.width, pixel_counts) != mask:
                    raise ValueError(f"holds a mask that does not fit {self.annotations_path.name}")
        return change.to_inverse() if undo else change

    def replay_moves(self, video: Video, since: int) -> tuple[Video, int]:
        """Apply the moves after revision `since` to `video`; return it and its new revision."""
        query = "SELECT revision, step, undo FROM moves WHERE revision > ? ORDER BY revision"
        moves = self._fetch_rows(query, since)
        for _, step, undo in moves:
            video = self.load_change(step, undo, video).apply_to_video(video)
        return video, moves[-1][0] if moves else since

    def find_move(self, request_id: str) -> EditMove | None:
        """Return the move that was saved with `request_id`, or None."""
        moves = self._fetch_moves("request.id = ?", request_id)
        return moves[0] if moves else None

    def list_moves(self, since: int) -> list[EditMove]:
        """Return the moves after revision `since`, oldest first."""
        return self._fetch_moves("revision > ?", since)

    def add_step(self, label: str, change: Change, request_id: str | None = None) -> None:
        """Append `change` as a new step described by `label`, and a move that applies it."""
        with self._open_transaction() as connection:
            row = label.encode(errors="replace").decode(), msgspec.json.encode(change)
            step = connection.execute(
                "INSERT INTO steps (label, change) VALUES (?, ?)", row
            ).lastrowid
            _insert_move(connection, step, False, request_id)

    def add_move(self, step: int, undo: bool, request_id: str | None = None) -> None:
        """Append a move that undoes `step` if `undo`, and otherwise redoes it."""
        with self._open_transaction() as connection:
            _insert_move(connection, step, undo, request_id)

    def publish_annotations(self, staged_path: Path, origin: str, revision: int) -> None:
        """Replace annotations.json with `staged_path`, which is `origin` at `revision`.

        The stamp is logged before the rename and the revision after it, so a kill loses no edit.
        """
        stamp = _compute_file_stamp(staged_path)
        with self._open_transaction() as connection:
            connection.execute("REPLACE INTO files VALUES (?, ?, NULL)", (stamp, origin))
        replace_path(staged_path, self.annotations_path)
        with self._open_transaction() as connection:
            connection.execute("UPDATE files SET revision = ? WHERE stamp = ?", (revision, stamp))

    def _fetch_moves(self, condition: str, value: object) -> list[EditMove]:
        """Return the moves that meet the SQL `condition` with its `value`, oldest first."""
        # A log of version 1 is migrated only when it is written, since it may be read-only.
        has_requests = self._fetch_rows("SELECT 1 FROM sqlite_master WHERE name = 'requests'")
        requests = "requests" if has_requests else "(SELECT NULL AS id, NULL AS revision)"
        rows = self._fetch_rows(
            "SELECT step, label, undo, request.id FROM moves JOIN steps ON steps.id = step "
            f"LEFT JOIN {requests} AS request USING (revision) WHERE {condition} ORDER BY revision",
            value,
        )
        return [EditMove(EditStep(*row[:2]), bool(row[2]), row[3]) for row in rows]

    def _fetch_rows(self, query: str, *values: object) -> list[tuple]:
        """Return the rows of `query` with the parameters `values`, or none if there is no log."""
        if not self.path.exists():
            return []
        with open_database(self.path, VERSION) as (connection, version):
            return connection.execute(query, values).fetchall() if version else []

    def _fetch_value(self, query: str, *values: object) -> Any:
        """Return the first column of the first row of `query`, or None if it has no rows."""
        rows = self._fetch_rows(query, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that commits on success, creating or migrating the log if needed."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open_database(self.path, VERSION) as (connection, version):
            if version < VERSION:
                connection.executescript(_SCHEMA)
            with connection:
                yield connection
