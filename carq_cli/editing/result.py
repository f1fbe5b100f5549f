"""A result that is open for editing, which threads and processes can share."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from threading import Lock, RLock
from typing import NamedTuple, Self

import numpy as np

from carq_cli.annotations import Video
from carq_cli.editing.background_writer import BackgroundWriter
from carq_cli.editing.store import ResultStore, Snapshot
from carq_cli.errors import CarqError, WarningCallback, ignore_warning
from carq_cli.inspection.findings import doubts
from carq_cli.inspection.mask_statistics import measure_masks, update_measurements
from carq_cli.inspection.quality_checks import Doubt
from carq_cli.inspection.track_summaries import TrackSummary, summarise
from carq_cli.results.changes import Change
from carq_cli.results.export_log import ExportRecord, read_export_records

MAX_SYNCHRONOUS_WRITE_BYTES = 8 << 20
"""An annotations.json up to this size is rewritten in a fraction of a second."""
MAX_UNLOCKED_ATTEMPTS = 3
"""After this many conflicts, other threads wait for an edit, so that they cannot starve it."""


class HistoryEntry(NamedTuple):
    """One step in the history of edits."""

    id: int
    label: str
    is_undone: bool


class Result:
    """The result at `path`, open for editing. Leaving its `with` block updates the derived files.

    With `background`, another process updates them continuously, and a large annotations.json too,
    so that no edit waits, and a long video's frames are decoded only when they are needed.
    `footage` overrides the location of the video. `on_warning` receives a message for each file
    that cannot be updated.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        background: bool = False,
        footage: Path | None = None,
        on_warning: WarningCallback = ignore_warning,
    ) -> None:
        self._store = ResultStore(Path(path), footage, on_warning)
        self.path, self.directory = self._store.path, self._store.path.parent
        self.revision = 0
        """Increases whenever `video` changes."""
        self._snapshot = self._store.load_snapshot(lazy=background)
        self._edit_lock, self._summary_lock, self._decode_lock = RLock(), Lock(), Lock()
        self._summaries: tuple[Snapshot, dict[int, TrackSummary]] | None = None
        self._doubts: tuple[Snapshot, np.ndarray, list[Doubt]] | None = None
        self._writer = BackgroundWriter(self.path) if background else None
        if self._writer and self._store.has_stale_files():
            self._writer.request_write()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        if self._writer or error_type is None or issubclass(error_type, Exception):  # not on Ctrl-C
            self.close()

    @property
    def video(self) -> Video:
        """The annotations as of the last edit or `refresh`. They are immutable, so need no lock."""
        return self._snapshot.video

    @property
    def undoable(self) -> list[str]:
        """The labels of the steps that can be undone, the next one last."""
        return [step.label for step in self._store.history.get_stacks()[0]]

    @property
    def redoable(self) -> list[str]:
        """The labels of the steps that can be redone, the next one last."""
        return [step.label for step in self._store.history.get_stacks()[1]]

    def list_history(self) -> list[HistoryEntry]:
        """Return the steps that can be undone and then those that can be redone, oldest first."""
        undo_stack, redo_stack = self._store.history.get_stacks()
        return [HistoryEntry(step.id, step.label, False) for step in undo_stack] + [
            HistoryEntry(step.id, step.label, True) for step in reversed(redo_stack)
        ]

    @property
    def exports(self) -> list[ExportRecord]:
        """The tracks and frames that each export of the result held, for `read_labels`."""
        records = read_export_records(self.path)
        if self._store.has_other_formats():
            # A user may have copied such a file before any edit created a track.
            history = self._store.history
            changes = (
                history.load_change(step.id, False, self.video) for step in history.get_stacks()[0]
            )
            track_ids = frozenset(self.video.tracks).difference(*(c.created for c in changes))
            records.append(ExportRecord(track_ids))
        return records

    def iter_changes_since_export(self) -> Iterator[Change]:
        """Yield the edits since the first export, newest first, for `read_labels`.

        If no export is recorded, a copy of any age may exist, so every edit is yielded.
        """
        first_step_id = min((record.step_id for record in self.exports), default=0)
        history = self._store.history
        for step in reversed(history.get_stacks()[0]):
            if step.id > first_step_id:
                yield history.load_change(step.id, False, self.video)

    @property
    def summaries(self) -> dict[int, TrackSummary]:
        """`summarise(video)`, recomputed only for the tracks that have changed."""
        with self._summary_lock:
            snapshot, cached = self._snapshot, self._summaries
            if cached and cached[0] is snapshot:
                return cached[1]
            if cached and _can_compare(cached[0], snapshot):
                ids = Change.from_videos(cached[0].video, snapshot.video).track_ids
                merged = cached[1] | summarise(snapshot.video, ids)
                summaries = {id: merged[id] for id in snapshot.video.tracks}
            else:
                summaries = summarise(snapshot.video)
            self._summaries = snapshot, summaries
            return summaries

    def doubts(self) -> list[Doubt]:
        """Return `doubts(video)`, measuring only the tracks that changed since the last call."""
        self.decode_frames()
        snapshot, cached = self._snapshot, self._doubts
        if cached and cached[0] is snapshot:
            return cached[2]
        if cached and cached[0].origin == snapshot.origin:
            ids = Change.from_videos(cached[0].video, snapshot.video).track_ids
            table = update_measurements(cached[1], snapshot.video, ids)
        else:
            table = measure_masks(snapshot.video)
        self._doubts = cache_entry = snapshot, table, doubts(snapshot.video, table)
        return cache_entry[2]

    def decode_frames(self) -> None:
        """Decode every frame of `video`, if that is not yet done. It is readable meanwhile."""
        with self._decode_lock:
            snapshot = self._snapshot
            if not isinstance(snapshot.video.frames, list):
                video = replace(snapshot.video, frames=list(snapshot.video.frames))
                with self._edit_lock, self._summary_lock:
                    if self._snapshot is snapshot:
                        self._snapshot = replace(snapshot, video=video)
                        if self._summaries and self._summaries[0] is snapshot:
                            self._summaries = self._snapshot, self._summaries[1]

    def refresh(self) -> int:
        """Load the changes made by other processes or by hand, and return `revision`."""
        with self._edit_lock:
            origin = self._snapshot.origin
            self._set_snapshot(self._store.refresh_snapshot(self._snapshot))
            if self._writer and self._snapshot.origin != origin and self._store.has_stale_files():
                # The writer may have skipped a write because of the hand edit.
                self._writer.request_write()
            return self.revision

    def apply(
        self, label: str, edit: Callable[[Video], Video], request_id: str | None = None
    ) -> Change:
        """Save `edit(video)` atomically as one undo step named `label`, and return the change.

        `edit` may be slow, so it runs without the lock. If another editor meanwhile changes the
        same tracks or frames, it runs again on the new video. `request_id` is saved in the same
        transaction, for `EditHistory.find_move`.
        """
        self.decode_frames()
        for _ in range(MAX_UNLOCKED_ATTEMPTS):
            if (change := self._try_apply(label, edit, request_id)) is not None:
                return change
        with self._edit_lock:
            while (change := self._try_apply(label, edit, request_id)) is None:
                pass
        return change

    def undo(self, request_id: str | None = None) -> str:
        """Undo the last step, and return its label. `request_id` is as in `apply`."""
        return self._step_history(True, request_id)

    def redo(self, request_id: str | None = None) -> str:
        """Redo the last undone step, and return its label. `request_id` is as in `apply`."""
        return self._step_history(False, request_id)

    def close(self) -> None:
        """Wait until every file of the result has the edits."""
        if self._writer:
            self._writer.wait_until_written()
        else:
            self.refresh()
            self._store.update_stale_files(self._snapshot)

    def _try_apply(
        self, label: str, edit: Callable[[Video], Video], request_id: str | None
    ) -> Change | None:
        """Run `edit` once and save it as in `apply`. Return None if another edit conflicts."""
        self.refresh()
        base = self._snapshot
        if not (change := Change.from_videos(base.video, edit(base.video))):
            return change
        with self._edit_lock, self._store.acquire_lock():
            self.refresh()
            current = self._snapshot
            if current.origin != base.origin or (
                current is not base
                and change.conflicts_with(Change.from_videos(base.video, current.video))
            ):
                return None
            add_step = partial(self._store.history.add_step, label, change, request_id)
            self._save_change(change, add_step)
        return change

    def _step_history(self, undo: bool, request_id: str | None) -> str:
        """Undo, or else redo, one step, and return its label.

        Raise `CarqError` if there is no such step.
        """
        self.decode_frames()
        history = self._store.history
        with self._edit_lock, self._store.acquire_lock():
            self.refresh()
            if not (steps := history.get_stacks()[0 if undo else 1]):
                raise CarqError(
                    f"{self.directory}: there is nothing to {'undo' if undo else 'redo'}"
                )
            id, label = steps[-1]
            add_move = partial(history.add_move, id, undo, request_id)
            self._save_change(history.load_change(id, undo, self.video), add_move)
        return label

    def _save_change(self, change: Change, write_history: Callable[[], None]) -> None:
        """Apply and save `change`, which `write_history` records. The caller holds the locks."""
        snapshot = Snapshot(
            change.apply_to_video(self.video), self._snapshot.origin, self._snapshot.revision + 1
        )
        if self._writer and self.path.stat().st_size > MAX_SYNCHRONOUS_WRITE_BYTES:
            write_history()
        else:
            self._store.save_snapshot(snapshot, write_history)
        self._set_snapshot(snapshot)
        if self._writer:
            self._writer.request_write()

    def _set_snapshot(self, snapshot: Snapshot) -> None:
        """Make `snapshot` current and increment `revision`, unless it is already current."""
        if snapshot is not self._snapshot:
            self._snapshot, self.revision = snapshot, self.revision + 1


def _can_compare(old: Snapshot, new: Snapshot) -> bool:
    """Return whether `new` shares its unchanged frames with `old`, so that comparing is quick."""
    return old.origin == new.origin and isinstance(old.video.frames, list)
