"""The work of each type of job."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from carq_cli import editing
from carq_cli.annotations import Video
from carq_cli.editing.commands import EditCommand
from carq_cli.review.catalog import Catalog
from carq_cli.review.commands import Detect, Export, Reply, decode_command
from carq_cli.review.exporting import export_results
from carq_cli.review.jobs import JOB_REQUEST_PREFIX, BackgroundJob, JobAbortedError, JobQueue
from carq_cli.review.models import ModelLoader
from carq_cli.review.scheduler import InferenceScheduler
from carq_cli.review.workspace import Workspace
from carq_cli.review.workspace_pool import WorkspacePool
from carq_cli.storage.files import EDIT_JOURNALS_DIRECTORY


class JobExecutor:
    """Runs jobs on the results of `catalog`. Files to download go under `download_directory`."""

    def __init__(
        self,
        catalog: Catalog,
        pool: WorkspacePool,
        models: ModelLoader,
        scheduler: InferenceScheduler,
        download_directory: Path,
    ) -> None:
        self._catalog, self._pool, self._models = catalog, pool, models
        self._scheduler, self._download_directory = scheduler, download_directory

    def run_job(self, job: BackgroundJob, queue: JobQueue) -> Reply:
        """Run `job` of `queue`. An edit is saved as one undo step."""
        command = decode_command(job.spec.command)
        with self._pool.open_workspace(job.entry) as workspace:
            if isinstance(command, Export):
                entries = self._catalog.entries.values() if command.all_results else [job.entry]
                message, job.download_path = export_results(
                    command, [entry.path for entry in entries], workspace, self._download_directory
                )
                return Reply(message)
            if move := workspace.history.find_move(JOB_REQUEST_PREFIX + job.spec.id):
                return Reply(move.step.label)
            if not isinstance(command, Detect):
                assert isinstance(command, EditCommand)
                return self._run_edit(command, job, queue, workspace)
            on_progress = partial(self._report_progress, job, queue)
            video = workspace.result.video
            with self._models.detect_objects(video, command.task, on_progress) as detected:
                edit = partial(editing.combine, automatic=detected)
                change = _apply_edit("Automatic pass", edit, job, queue, workspace)
            return _describe_new_objects(change)

    def _run_edit(
        self, command: EditCommand, job: BackgroundJob, queue: JobQueue, workspace: Workspace
    ) -> Reply:
        """Apply `command` with one spreader, whose journals let `job` resume after a restart."""

        def report_progress(done: int, total: int) -> None:
            self._report_progress(job, queue, done, total)
            if job.should_stop:
                spreader.stop()

        spreader = editing.Spreader(
            self._models.load_follower(),
            report_progress,
            journal_directory=workspace.result.directory / EDIT_JOURNALS_DIRECTORY,
        )
        spreader.remove_abandoned_journals()
        edit = partial(command.load_inputs(workspace.result).apply_to, spreader=spreader)
        try:
            change = _apply_edit(str(command), edit, job, queue, workspace)
        except JobAbortedError:
            if job.is_finished:
                spreader.remove_journals()
            raise
        spreader.remove_journals()
        if job.spec.command["type"] == "Find":
            return _describe_new_objects(change)
        return Reply(str(command) if change else "The spread changed no other frame")

    def _report_progress(self, job: BackgroundJob, queue: JobQueue, done: int, total: int) -> None:
        """Store the counts in `job`, let the page's requests go first, and abort if cancelled."""
        job.done, job.total = done, total
        self._scheduler.wait_until_idle()
        queue.check_running(job)


def _apply_edit(
    label: str,
    edit: Callable[[Video], Video],
    job: BackgroundJob,
    queue: JobQueue,
    workspace: Workspace,
) -> editing.Change:
    """Save `edit` as the undo step `label`, unless `job` is cancelled before it is computed."""

    def edit_unless_cancelled(video: Video) -> Video:
        queue.check_running(job)
        edited = edit(video)
        queue.check_running(job, is_saving=True)
        return edited

    return workspace.result.apply(label, edit_unless_cancelled, JOB_REQUEST_PREFIX + job.spec.id)


def _describe_new_objects(change: editing.Change) -> Reply:
    """Return a reply with the count and ids of the tracks that `change` adds."""
    count = len(change.created)
    return Reply(f"Found {count:,} new object{'s' * (count != 1)}", change.created)
