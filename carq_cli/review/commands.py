"""The commands that the page sends: the edits of `editing`, and those that only the page has."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from carq_cli.annotations import Task
from carq_cli.editing.commands import JsonCommand

type JsonObject = dict[str, Any]
JOB_TITLES = {
    "Spread": "Spreading object {id}",
    "Find": "Finding objects like {id}",
    "Detect": "Finding objects",
    "Export": "Exporting",
}
"""For each command type that runs as a job, a title to format with the command's fields."""


class _PageCommand(Struct, tag=True, forbid_unknown_fields=True):
    pass


class Undo(_PageCommand):
    revision: int | None = None
    """The last revision that the page has shown."""
    cancels_job: bool = True
    """Whether to cancel an unfinished job instead, if queuing it was the latest action."""


class Redo(_PageCommand):
    revision: int | None = None
    cancels_job: bool = False
    """Has no effect. It lets the page send the same fields as for `Undo`."""


class Detect(_PageCommand):
    task: Task


class Export(_PageCommand):
    format: str
    stride: Annotated[int, Meta(ge=1)] = 1
    val: Annotated[float, Meta(gt=0, lt=1)] | None = None
    classes: tuple[str, ...] = ()
    directory: str | None = None
    overwrite: bool = False
    download: bool = False
    """Whether to write a temporary file for the page to download, instead of `directory`."""
    all_results: bool = False


class CancelJob(_PageCommand):
    job: str


class StopJob(_PageCommand):
    job: str


class MarkDone(_PageCommand):
    done: bool


Command = JsonCommand | Undo | Redo | Detect | Export | CancelJob | StopJob | MarkDone


class CommandRequest(Struct):
    id: Annotated[str, Meta(pattern=r"^[\w.:-]{1,100}$")]
    """Chosen by the page. A request with the same `id` is a retry."""
    command: JsonObject


class Reply(Struct):
    """The outcome of a command. It is stored, to answer a retry."""

    message: str
    created: list[int] = []
    """The ids of new tracks."""
    job: str | None = None
    ok: bool = True


def decode_command(fields: JsonObject) -> Command:
    """Return the command with the JSON `fields`, or raise `msgspec.ValidationError`."""
    return msgspec.convert(fields, Command, str_keys=True)


def resolve_references(value: Any, get_created_id: Callable[[str], int]) -> Any:
    """Return the JSON `value` with `get_created_id(id)` in place of each `{"created_by": id}`."""
    match value:
        case {"created_by": str(request_id)}:
            return get_created_id(request_id)
        case dict():
            return {key: resolve_references(item, get_created_id) for key, item in value.items()}
        case list():
            return [resolve_references(item, get_created_id) for item in value]
    return value
