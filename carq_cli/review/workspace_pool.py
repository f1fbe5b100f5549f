"""Opens results on demand, and closes the least recently used ones to bound memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from carq_cli.errors import WarningCallback
from carq_cli.formats.video_collection import check_results_finished
from carq_cli.review.catalog import CatalogEntry
from carq_cli.review.workspace import Workspace

MAX_OPEN_RESULTS = 3
"""More are open only while requests or a job are using them."""


class WorkspacePool:
    """`footage` and `on_warning` are as in `Result`."""

    def __init__(self, footage: Path | None, on_warning: WarningCallback) -> None:
        self.footage, self._on_warning = footage, on_warning
        self._workspaces: dict[CatalogEntry, Workspace] = {}
        """The least recently used first."""
        self._use_counts = Counter[CatalogEntry]()
        self._lock, self._opening_locks = Lock(), defaultdict[CatalogEntry, Lock](Lock)
        # Closing waits for a result's other files, such as its preview, to be rewritten.
        self._closer = ThreadPoolExecutor()

    @contextmanager
    def open_workspace(self, entry: CatalogEntry) -> Iterator[Workspace]:
        """Yield the workspace of `entry`, which stays open within the `with` block."""
        with self._lock:
            self._use_counts[entry] += 1
            opening_lock = self._opening_locks[entry]
        try:
            with opening_lock:
                if (workspace := self._workspaces.get(entry)) is None:
                    check_results_finished(entry.path, depth=0)
                    workspace = Workspace(entry, self.footage, self._on_warning)
                with self._lock:
                    self._workspaces.pop(entry, None)
                    self._workspaces[entry] = workspace
            yield workspace
        finally:
            with self._lock:
                self._use_counts[entry] -= 1
                self._close_excess()

    def close(self) -> None:
        """Close every result, and wait until its files have the edits."""
        with self._lock:
            workspaces, self._workspaces = self._workspaces, {}
        for workspace in workspaces.values():
            workspace.close()
        self._closer.shutdown()

    def _close_excess(self) -> None:
        """Start closing the unused workspaces that are not among the most recently used."""
        for entry in list(self._workspaces)[:-MAX_OPEN_RESULTS]:
            if not self._use_counts[entry]:
                self._closer.submit(self._workspaces.pop(entry).close)
