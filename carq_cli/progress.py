"""The progress bar that every command shows."""

import sys
from threading import RLock
from typing import Any

from tqdm import tqdm

# tqdm's default lock includes a named semaphore, which leaks if the process is killed.
tqdm.set_lock(RLock())


def create_progress_bar(**options: Any) -> tqdm:
    """Create a tqdm bar on stderr with `options`. It updates rarely unless stderr is a terminal."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(mininterval=interval, maxinterval=60, dynamic_ncols=True, **options)
