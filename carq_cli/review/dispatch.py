"""Applies each of the page's commands exactly once, however often it is sent.

An edit's request id is saved in the same transaction as the edit. Any other command's effect is
saved in the same transaction as its reply.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from carq_cli.annotations import Video
from carq_cli.editing.commands import Add, Batch, Delete, EditCommand, Fix, Merge, Split, Swap
from carq_cli.errors import CarqError
from carq_cli.prompts import Prompt
from carq_cli.review.catalog import DONE_KEY
from carq_cli.review.commands import (
    JOB_TITLES,
    CancelJob,
    CommandRequest,
    JsonObject,
    MarkDone,
    Redo,
    Reply,
    StopJob,
    Undo,
    decode_command,
    resolve_references,
)
from carq_cli.review.jobs import JOB_REQUEST_PREFIX, BackgroundJob, JobQueue, JobSpec
from carq_cli.review.messages import describe_error
from carq_cli.review.models import ModelLoader
from carq_cli.review.store import DocumentKey
from carq_cli.review.workspace import Workspace


class _RefusedError(Exception):
    """The command is invalid, so a retry would fail too."""


@contextmanager
def _refuse_on_error() -> Iterator[None]:
    """Raise any error in the `with` block as `_RefusedError`, so that the page's queue moves on."""
    try:
        yield
    except _RefusedError:
        raise
    except Exception as error:
        raise _RefusedError(describe_error(error)) from error


def find_undoable_job(workspace: Workspace, queue: JobQueue) -> BackgroundJob | None:
    """Return the newest unfinished job that edits `workspace`, unless a user's edit is newer."""
    jobs = [j for j in queue.list_jobs(workspace.entry) if not (j.is_finished or j.is_export)]
    if not jobs:
        return None
    later_steps = set()
    for move in workspace.history.list_moves(jobs[-1].spec.history_revision):
        if move.undo:
            later_steps.discard(move.step)
        elif not (move.request_id or "").startswith(JOB_REQUEST_PREFIX):
            later_steps.add(move.step)
    return None if later_steps else jobs[-1]


def _list_conflicting_ids(command: EditCommand) -> list[int]:
    """Return the ids of the tracks whose unfinished spread would revert `command`, or fail."""
    match command:
        case Batch():
            return [id for each in command.commands for id in _list_conflicting_ids(each)]
        case Delete(first=None, last=None):
            return []
        case Delete() | Split():
            return [command.id]
        case Swap():
            return [command.id, command.other_id]
        case Merge():
            return command.other_ids
    return []


class CommandHandler:
    """Handles one `request` for `workspace`."""

    def __init__(
        self, request: CommandRequest, workspace: Workspace, queue: JobQueue, models: ModelLoader
    ) -> None:
        self._request, self._workspace = request, workspace
        self._queue, self._models = queue, models

    def handle_request(self) -> Reply:
        """Run the command, unless it has run before, and return its reply.

        Raise `CarqError` or `OSError` if the result cannot be written. A retry may then succeed.
        """
        with self._workspace.entry.command_lock:
            if reply := self._find_reply(self._request.id):
                return reply
            try:
                return self._run_command()
            except _RefusedError as error:
                return self._save_reply(Reply(str(error), ok=False))

    def _run_command(self) -> Reply:
        """Decode and run the command, and return its saved reply."""
        fields = resolve_references(self._request.command, self._get_created_id)
        with _refuse_on_error():
            command = decode_command(fields)
        if fields["type"] in JOB_TITLES:
            return self._queue_job(fields)
        match command:
            case Undo() | Redo():
                return self._step_history(command)
            case CancelJob() | StopJob():
                return self._end_job(command)
            case MarkDone(done=is_done):
                reply = Reply("Marked as done" if is_done else "Marked as not done")
                self._save_reply(reply, {DONE_KEY: is_done})
                self._workspace.entry.is_done = is_done
                return reply
        assert isinstance(command, EditCommand)
        return self._apply_edit(command)

    def _find_reply(self, request_id: str) -> Reply | None:
        """Return the reply to the earlier request `request_id`, or None if there was none."""
        workspace = self._workspace
        reply = workspace.entry.store.read_document(("replies", request_id), Reply)
        if reply is None and (move := workspace.history.find_move(request_id)):
            # The server stopped between the edit and its reply.
            change = workspace.history.load_change(move.step.id, move.undo, workspace.result.video)
            return Reply("Undone: " * move.undo + move.step.label, change.created)
        return reply

    def _save_reply(self, reply: Reply, documents: dict[DocumentKey, Any] | None = None) -> Reply:
        """Store `reply` and `documents` in one transaction, and return `reply`."""
        documents = {("replies", self._request.id): reply, **(documents or {})}
        self._workspace.entry.store.write_documents(documents)
        return reply

    def _get_created_id(self, request_id: str) -> int:
        """Return the id of the first track that the request `request_id` created."""
        reply = self._find_reply(request_id)
        if not (reply and reply.created):
            raise _RefusedError("The edit was skipped, because its object was not created")
        return reply.created[0]

    def _apply_edit(self, command: EditCommand) -> Reply:
        """Save `command` as one undo step. It changes no frame by propagation."""
        self._check_spreads(command)
        result = self._workspace.result
        result.refresh()
        with _refuse_on_error():
            command = self._draw_prompts(command.load_inputs(result))

        def edit_video(video: Video) -> Video:
            with _refuse_on_error():
                return command.apply_to(video, None)

        change = result.apply(str(command), edit_video, self._request.id)
        return self._save_reply(
            Reply(str(command) if change else "Nothing changed", change.created)
        )

    def _check_spreads(self, command: EditCommand) -> None:
        """Refuse `command` if it conflicts with an unfinished spread, which is applied after it."""
        ids = _list_conflicting_ids(command)
        for job in self._queue.list_jobs(self._workspace.entry):
            fields = job.spec.command
            if not job.is_finished and fields["type"] == "Spread" and fields["id"] in ids:
                raise _RefusedError(
                    f"Nothing was changed, because object {fields['id']} is being spread. "
                    "Wait for the spread or stop it, and then repeat the edit."
                )

    def _draw_prompts(self, command: EditCommand) -> EditCommand:
        """Return `command` with a mask in each of its prompts that has only a box or clicks."""

        def draw_mask(prompt: Prompt) -> Prompt:
            if prompt.mask or prompt.is_absent:
                return prompt
            return replace(prompt, mask=self._workspace.draw_mask(prompt, self._models))

        if isinstance(command, Add):
            prompts = [draw_mask(replace(prompt, id=0)) for prompt in command.prompts]
            return structs.replace(command, prompts=prompts)
        return Fix(draw_mask(command.prompt)) if isinstance(command, Fix) else command

    def _step_history(self, command: Undo | Redo) -> Reply:
        """Undo or redo one step, or cancel the job that was the user's latest action."""
        workspace, is_undo = self._workspace, isinstance(command, Undo)
        result, history = workspace.result, workspace.history
        if is_undo and command.cancels_job and (job := find_undoable_job(workspace, self._queue)):
            if reply := self._cancel_job(job):
                return reply
            # The job has just ended. If it saved an edit, that is the step to undo.
            if not history.find_move(JOB_REQUEST_PREFIX + job.spec.id):
                return self._save_reply(job.reply)
        result.refresh()
        if not (result.undoable if is_undo else result.redoable):
            raise _RefusedError(f"There is nothing to {'undo' if is_undo else 'redo'}")
        (last_move,) = history.list_moves(history.get_revision() - 1)[-1:]
        if last_move.request_id is None and command.revision not in (None, workspace.revision):
            raise _RefusedError("The result was just edited elsewhere. Check it, and try again.")
        id = self._request.id
        message = f"Undone: {result.undo(id)}" if is_undo else f"Redone: {result.redo(id)}"
        return self._save_reply(Reply(message))

    def _queue_job(self, fields: JsonObject) -> Reply:
        """Queue a job for the command with the JSON `fields`, and store it unless it exports."""
        spec = JobSpec(self._request.id, fields, self._workspace.history.get_revision())
        job = BackgroundJob(self._workspace.entry, spec)
        documents = {} if job.is_export else {job.document_key: spec}
        job.lock.acquire()
        try:
            reply = self._save_reply(Reply(job.title, job=spec.id), documents)
        except CarqError:
            job.release_lock()
            raise
        self._queue.add_job(job)
        return reply

    def _end_job(self, command: CancelJob | StopJob) -> Reply:
        """Cancel the job that `command` names, or stop it and keep its frames."""
        jobs = self._queue.list_jobs(self._workspace.entry)
        job = next((each for each in jobs if each.spec.id == command.job), None)
        if job and job.status == "running":
            if job.is_export:
                raise _RefusedError("An export cannot be stopped once it has started")
            if isinstance(command, StopJob):
                if job.spec.command["type"] == "Detect":
                    raise _RefusedError("This job can be cancelled, but not stopped and kept")
                job.should_stop = True
                return self._save_reply(Reply(f"Stopped: {job.title}"))
        if job and (reply := self._cancel_job(job)):
            return reply
        raise _RefusedError("The job has already ended")

    def _cancel_job(self, job: BackgroundJob) -> Reply | None:
        """Cancel `job` and return the saved reply, or None if it has finished."""
        reply = Reply(f"Cancelled: {job.title}")
        save_reply = partial(self._save_reply, reply, {job.document_key: None})
        return reply if self._queue.cancel_job(job, save_reply) else None
