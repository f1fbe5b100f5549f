"""Gives the page's requests to SAM priority over jobs, and drops the stale ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

MAX_JOB_PAUSE_SECONDS = 1
"""The longest pause between two frames of a job, so that a moving pointer cannot starve it."""


class StaleRequestError(Exception):
    """A newer request arrived before this one started."""


class InferenceScheduler:
    def __init__(self) -> None:
        self._condition = Condition()
        self._latest_number = self._pending_count = 0
        self._is_busy = False

    @contextmanager
    def acquire_model(self, is_droppable: bool) -> Iterator[None]:
        """Wait until no other request uses the model, and hold it within a `with` block.

        If `is_droppable`, raise `StaleRequestError` as soon as a newer request arrives meanwhile.
        """
        with self._condition:
            number = self._latest_number = self._latest_number + 1
            self._condition.notify_all()

            def is_stale() -> bool:
                return is_droppable and number != self._latest_number

            self._pending_count += 1
            self._condition.wait_for(lambda: is_stale() or not self._is_busy)
            if is_stale():
                self._pending_count -= 1
                self._condition.notify_all()
                raise StaleRequestError
            self._is_busy = True
        try:
            yield
        finally:
            with self._condition:
                self._is_busy, self._pending_count = False, self._pending_count - 1
                self._condition.notify_all()

    def wait_until_idle(self) -> None:
        """Block a job while a request is pending, for at most `MAX_JOB_PAUSE_SECONDS`."""
        with self._condition:
            self._condition.wait_for(lambda: not self._pending_count, MAX_JOB_PAUSE_SECONDS)
