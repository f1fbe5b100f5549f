"""Serves the page of a result, a directory of results or footage, on the loopback interface."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

from waitress import create_server, wasyncore

from carq_cli.errors import CarqError, WarningCallback, ignore_warning
from carq_cli.review.access_control import AccessControl
from carq_cli.review.catalog import build_catalog
from carq_cli.review.models import ModelLoader
from carq_cli.review.routes import create_app
from carq_cli.review.session import ReviewSession, open_session
from carq_cli.storage.digests import compute_path_digest

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 32 << 20
DEFAULT_PORTS = range(20_000, 32_000)
"""Below the ports that operating systems assign to clients."""


@dataclass(frozen=True)
class ReviewServer:
    url: str
    """The page's URL, including the token."""
    single_use_url: str
    """A URL that redirects to `url` once."""
    session: ReviewSession


@contextmanager
def serve_review(
    path: Path,
    models: ModelLoader,
    port: int = 0,
    output: Path = Path("carq-out"),
    footage: Path | None = None,
    on_warning: WarningCallback = ignore_warning,
) -> Iterator[ReviewServer]:
    """Serve the results or footage at `path` on `port` (0 picks one) within a `with` block.

    `output` is as in `build_catalog`, and `footage` as in `Result`. On exit, wait until all of the
    results' files have the edits.
    """
    with (
        _open_listener(port, path, on_warning) as listener,
        open_session(
            build_catalog(path, output, on_warning), models, footage, on_warning
        ) as session,
    ):
        access = AccessControl(app := create_app(session))
        origin = f"http://{HOST}:{listener.getsockname()[1]}"
        single_use_url = origin + access.create_single_use_path()
        with _run_wsgi_server(app, listener):
            yield ReviewServer(origin + access.page_path, single_use_url, session)


def _open_listener(port: int, path: Path, on_warning: WarningCallback) -> socket.socket:
    """Return a socket listening on `port` of `HOST`. Raise `CarqError` if it cannot be bound.

    Port 0 gives the same port for `path` on every run, if that is free, because the browser stores
    the page's unsent edits by port. Otherwise it gives any free port, and calls `on_warning`.
    """
    if port == 0:
        number = int(compute_path_digest(path)[:8], 16) % len(DEFAULT_PORTS)
        with suppress(OSError):
            return socket.create_server((HOST, DEFAULT_PORTS[number]))
        on_warning(
            f"Port {DEFAULT_PORTS[number]} is in use, so the page has another port, and lacks any "
            "unsent edits and unsaved masks that the browser stored for that one."
        )
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise CarqError(f"port {port} cannot be used; omit --port to get a free one") from error


@contextmanager
def _run_wsgi_server(app: Any, listener: socket.socket) -> Iterator[None]:
    """Serve `app` on `listener` in a background thread, within a `with` block."""
    logging.getLogger("waitress").setLevel(logging.ERROR)  # It warns whenever a request is queued.
    channels: dict[int, Any] = {}
    server = create_server(
        app, channels, sockets=[listener], threads=12, max_request_body_size=MAX_REQUEST_BYTES
    )
    thread = Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))
        thread.join()
