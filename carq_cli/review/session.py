"""The state of one run of `carq review`: its results, models and jobs."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

from carq_cli import editing
from carq_cli.annotations import Video
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats.coco_video import read_coco_video
from carq_cli.formats.video_collection import check_results_finished
from carq_cli.review.catalog import Catalog, CatalogEntry
from carq_cli.review.doubt_cache import load_doubts
from carq_cli.review.job_execution import JobExecutor
from carq_cli.review.jobs import JobQueue
from carq_cli.review.messages import describe_error
from carq_cli.review.models import ModelLoader
from carq_cli.review.scheduler import InferenceScheduler
from carq_cli.review.workspace_pool import WorkspacePool


@dataclass(frozen=True)
class ReviewSession:
    catalog: Catalog
    pool: WorkspacePool
    models: ModelLoader
    scheduler: InferenceScheduler
    queue: JobQueue


@contextmanager
def open_session(
    catalog: Catalog, models: ModelLoader, footage: Path | None, on_warning: WarningCallback
) -> Iterator[ReviewSession]:
    """Yield a session for `catalog`, with its stored jobs resumed. `footage` is as in `Result`.

    A single result is opened at once, to report its errors. A directory's results are inspected in
    the background.
    """
    with ExitStack() as stack:
        pool = stack.enter_context(closing(WorkspacePool(footage, on_warning)))
        entries = list(catalog.entries.values())
        if not catalog.is_directory:
            with pool.open_workspace(entries[0]):
                if entries[0].error:
                    raise CarqError(entries[0].error)
        scheduler, downloads = InferenceScheduler(), Path(stack.enter_context(TemporaryDirectory()))
        executor = JobExecutor(catalog, pool, models, scheduler, downloads)
        queue = stack.enter_context(closing(JobQueue(executor.run_job)))
        for entry in entries:
            if not entry.error:
                queue.resume_jobs(entry)
        if catalog.is_directory:
            stop_event = Event()
            thread = Thread(target=_count_doubts, args=(entries, stop_event), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(stop_event.set)
        yield ReviewSession(catalog, pool, models, scheduler, queue)


def _count_doubts(entries: list[CatalogEntry], stop_event: Event) -> None:
    """Set the `counts` or the `error` of each of `entries`, one at a time, until `stop_event`."""
    for entry in entries:
        if stop_event.is_set():
            return
        try:
            check_results_finished(entry.path, depth=0)
            if entry.counts is None:
                load_doubts(entry, partial(_inspect_file, entry.annotations_path))
        except Exception as error:
            entry.error = describe_error(error)


def _inspect_file(path: Path) -> tuple[Video, list[editing.Doubt]]:
    """Return the only video in the COCO-video file `path`, and its doubts."""
    if len(videos := read_coco_video(path)) != 1:
        raise CarqError(f"{path}: holds {len(videos)} videos, and a result has one")
    video = replace(videos[0], frames=list(videos[0].frames))
    return video, editing.doubts(video)
