"""A child process that updates a result's files after each edit.

A thread would slow the edits, and would end with their process. The child reads a pipe, in which a
byte signals a new edit. It finishes pending writes after the pipe closes, even if its parent was
killed.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from carq_cli.editing.store import ResultStore
from carq_cli.errors import CarqError

DEBOUNCE_SECONDS = 0.5
"""The delay before a write, so that a burst of edits is written once."""


class BackgroundWriter:
    """The parent's handle to the process that writes the result at `annotations_path`."""

    def __init__(self, annotations_path: Path) -> None:
        self._annotations_path = annotations_path
        self._process: subprocess.Popen[bytes] | None = None

    def request_write(self) -> None:
        """Signal a new edit to the process, starting the process if it is not running."""
        if self._process is None or self._process.poll() is not None:
            self._process = _start_writer(self._annotations_path)
        assert self._process.stdin
        with suppress(OSError):  # A closed pipe is EPIPE on POSIX and EINVAL on Windows.
            self._process.stdin.write(b".")

    def wait_until_written(self) -> None:
        """Close the pipe, and wait for the process to finish its writes and exit."""
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()
            process.wait()


def _start_writer(annotations_path: Path) -> subprocess.Popen[bytes]:
    """Start `main` in a process that outlives its parent and the parent's terminal."""
    start_process: Callable[..., Any] = partial(
        subprocess.Popen,
        [sys.executable, "-c", f"from {__name__} import main; main()", annotations_path],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
    )
    if sys.platform == "win32":
        # Windows ends every process of a console, or of a launcher's job object, when that closes.
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        try:
            return start_process(creationflags=flags | subprocess.CREATE_BREAKAWAY_FROM_JOB)
        except PermissionError:  # The job object forbids breakaway.
            return start_process(creationflags=flags)
    return start_process(start_new_session=True)


def main() -> None:
    """Update the files of the result at `sys.argv[1]` after each read from stdin, until EOF."""

    def print_warning(text: str) -> None:
        with suppress(OSError):  # The parent's terminal may be closed.
            print(f"carq: {text!r}", file=sys.stderr)

    if hasattr(os, "nice"):
        os.nice(5)
    snapshot = None
    while os.read(sys.stdin.fileno(), 1 << 16):
        time.sleep(DEBOUNCE_SECONDS)
        try:
            store = ResultStore(Path(sys.argv[1]), None, print_warning)
            snapshot = store.refresh_snapshot(snapshot) if snapshot else store.load_snapshot()
            store.update_stale_files(snapshot)
        except (CarqError, OSError) as error:
            print_warning(str(error))
