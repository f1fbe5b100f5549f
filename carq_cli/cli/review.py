"""`carq review`: view and correct a result in a local web page."""

import gc
import signal
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from carq_cli.cli.terminal import print_notice

if TYPE_CHECKING:
    from carq_cli.review.server import ReviewServer

EXAMPLES = """
carq review carq-out/walk
carq review carq-out
carq review walk.mp4
carq review carq-out/walk --port 8800 --no-browser
"""
GC_THRESHOLD = 200_000


def run_review(
    path: Annotated[
        Path,
        Argument(
            metavar="RESULT|DIRECTORY|VIDEO",
            help="A result, a directory of results, or videos and images to label.",
        ),
    ],
    port: Annotated[
        int,
        Option(metavar="N", min=0, max=65535, help="Port on 127.0.0.1.", show_default="a free one"),
    ] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the URL.")] = False,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Parent directory of a new result.")
    ] = Path("carq-out"),
    footage: Annotated[
        Path | None, Option(metavar="PATH", help="A result's video or frames, if they have moved.")
    ] = None,
    model: Annotated[str, Option(help="The detector, as in carq segment.")] = "coco",
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
) -> None:
    """View and correct a result in your browser, or label a video from scratch."""
    import webbrowser

    from carq_cli.review.models import ModelLoader
    from carq_cli.review.server import serve_review

    # A long result has a million objects, which frequent garbage collections would traverse.
    gc.set_threshold(GC_THRESHOLD)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with (
        ExitStack() as exit_messages,
        serve_review(
            path, ModelLoader(model, device), port, output, footage, cache(print_notice)
        ) as server,
    ):
        exit_messages.callback(_print_exit_message, server)
        sys.setswitchinterval(0.001)  # Keep serving frames while other threads compute.
        try:
            print(server.url, flush=True)
            root = server.session.catalog.root
            print_notice(f"Each edit is saved in {root} as you make it. Ctrl-C stops.")
            if not no_browser:  # Some browsers do not return until they are closed.
                Thread(target=webbrowser.open, args=[server.single_use_url], daemon=True).start()
            while True:
                time.sleep(60)
        finally:
            print_notice("Stopping once the files are updated.")


def _print_exit_message(server: "ReviewServer") -> None:
    """Print what the stopped `server` has saved, and which of its jobs are unfinished."""
    print_notice("Every edit that the page has sent is saved.")
    for job in server.session.queue.list_jobs():
        if not job.is_finished:
            outcome = "was cancelled" if job.is_export else "goes on at the next start"
            print_notice(f"{job.entry.name}: {outcome}: {job.title}")
