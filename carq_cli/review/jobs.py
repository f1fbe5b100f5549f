"""The queue of work that is too long for a request. It runs whether or not a page is open.

A job that edits is stored with its result until it ends, so that it resumes after the server is
stopped. An export does not resume: by then its output paths may hold other files, or the result may
have been copied to another user.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Condition, Thread
from typing import Literal

from filelock import FileLock, Timeout
from msgspec import Struct

from carq_cli.errors import CarqError, FileConflictError
from carq_cli.review.catalog import CatalogEntry
from carq_cli.review.commands import JOB_TITLES, JsonObject, Reply
from carq_cli.review.messages import describe_error
from carq_cli.review.store import DocumentKey

MAX_FINISHED_JOBS = 20
JOB_REQUEST_PREFIX = "job/"
"""Starts the request id of an edit that a job saves. No id from the page has a slash."""
JobStatus = Literal["queued", "running", "done", "cancelled", "failed"]


class JobSpec(Struct):
    """What is stored of a job."""

    id: str
    """The id of the request that queued it."""
    command: JsonObject
    history_revision: int
    """The revision of the edit history when it was queued."""


class JobAbortedError(Exception):
    """The job was cancelled, or the server is stopping."""


class BackgroundJob:
    """The state of the job `spec` on the result `entry`. `done` and `total` count frames."""

    def __init__(self, entry: CatalogEntry, spec: JobSpec) -> None:
        self.entry, self.spec = entry, spec
        self.title = JOB_TITLES[spec.command["type"]].format_map(spec.command)
        self.document_key: DocumentKey = "jobs", spec.id
        self.status: JobStatus = "queued"
        self.done = 0
        self.total: int | None = None
        self.reply = Reply("")
        self.download_path: Path | None = None
        self.has_file_conflict = False
        self.should_stop = False
        """Whether the user asked to stop and keep the frames done."""
        self.is_saving = False
        name = hashlib.sha256(spec.id.encode()).hexdigest()
        self.lock = FileLock(entry.store.path.with_name(f"{name}.lock"), 0, thread_local=False)
        """Held until the job ends, so that another server does not resume it."""

    @property
    def is_finished(self) -> bool:
        return self.status not in ("queued", "running")

    @property
    def is_export(self) -> bool:
        return self.spec.command["type"] == "Export"

    def release_lock(self) -> None:
        """Release and delete `lock`."""
        self.lock.release()
        with suppress(OSError):
            Path(self.lock.lock_file).unlink()


class JobQueue:
    """Runs jobs in order in one thread, because each uses every core. `run_job` does the work."""

    def __init__(self, run_job: Callable[[BackgroundJob, "JobQueue"], Reply]) -> None:
        self._run_job, self._condition = run_job, Condition()
        self._jobs: list[BackgroundJob] = []
        self._is_closing = False
        self._thread = Thread(target=self._run_jobs, daemon=True)
        self._thread.start()

    def list_jobs(self, entry: CatalogEntry | None = None) -> list[BackgroundJob]:
        """Return the unfinished and recent jobs, of `entry` if it is given, oldest first."""
        with self._condition:
            return [job for job in self._jobs if entry in (None, job.entry)]

    def add_job(self, job: BackgroundJob) -> None:
        """Queue `job`, whose lock the caller has acquired."""
        with self._condition:
            self._jobs.append(job)
            self._condition.notify_all()

    def resume_jobs(self, entry: CatalogEntry) -> None:
        """Queue the stored jobs of `entry` that no other server is running."""
        for spec in entry.store.read_collection("jobs", JobSpec):
            job = BackgroundJob(entry, spec)
            if not job.is_export:
                with suppress(Timeout):
                    job.lock.acquire()
                    self.add_job(job)

    def cancel_job(self, job: BackgroundJob, save_cancellation: Callable[[], object]) -> bool:
        """Cancel `job` once `save_cancellation` has deleted it from the store, and return True.

        Return False if it has finished. A job that is being saved is waited for.
        """
        with self._condition:
            self._condition.wait_for(lambda: not job.is_saving)
            if job.is_finished:
                return False
            save_cancellation()
            self._finish_job(job, "cancelled", Reply(f"Cancelled: {job.title}"))
            return True

    def check_running(self, job: BackgroundJob, is_saving: bool = False) -> None:
        """Raise `JobAbortedError` if `job` must end. While `is_saving`, it cannot be cancelled."""
        with self._condition:
            if job.is_finished or (self._is_closing and not is_saving):
                raise JobAbortedError
            job.is_saving = is_saving
            self._condition.notify_all()

    def close(self) -> None:
        """Interrupt the running job and wait for it. Unfinished jobs stay stored."""
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        self._thread.join()
        for job in self._jobs:
            if not job.is_finished:
                job.release_lock()

    def _run_jobs(self) -> None:
        """Run each queued job, and record its outcome, until `close`."""
        while job := self._wait_for_job():
            status: JobStatus = "done"
            try:
                reply = self._run_job(job, self)
            except JobAbortedError:
                continue
            except Exception as error:
                status, reply = "failed", Reply(describe_error(error), ok=False)
                job.has_file_conflict = isinstance(error, FileConflictError)
            with self._condition:
                if not job.is_finished:
                    # If this fails, the job runs again at the next start, and finds its edit saved.
                    with suppress(CarqError):
                        job.entry.store.write_documents({job.document_key: None})
                    self._finish_job(job, status, reply)

    def _wait_for_job(self) -> BackgroundJob | None:
        """Return the first queued job, marked as running, or None after `close`."""
        with self._condition:
            while not self._is_closing:
                for job in self._jobs:
                    if job.status == "queued":
                        job.status = "running"
                        return job
                self._condition.wait()
            return None

    def _finish_job(self, job: BackgroundJob, status: JobStatus, reply: Reply) -> None:
        """Record the outcome of `job`, and forget old jobs. The caller holds the condition."""
        job.reply, job.status, job.is_saving = reply, status, False
        job.release_lock()
        for old_job in [each for each in self._jobs if each.is_finished][:-MAX_FINISHED_JOBS]:
            if old_job is not job:
                self._jobs.remove(old_job)
        self._condition.notify_all()
