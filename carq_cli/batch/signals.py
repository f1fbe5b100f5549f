"""Defers SIGINT and SIGTERM until the frames read from a pipe are written."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def defer_termination_signals(on_signal: Callable[[], None]) -> Iterator[None]:
    """Call `on_signal` at the first SIGINT or SIGTERM, and raise that signal again on exit.

    A second signal takes effect immediately.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {
        n: handler
        for n, handler in handlers.items()
        if is_main_thread and handler != signal.SIG_IGN
    }
    received: list[int] = []

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def handle_signal(number: int, _: object) -> None:
        """Restore the previous handlers, record the signal `number`, and call `on_signal`."""
        restore_handlers()
        received.append(number)
        on_signal()

    for number in handlers:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
        if received:
            signal.raise_signal(received[0])
