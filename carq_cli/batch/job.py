"""The request for a batch (`Job`), and its reports (`Progress` and `Outcome`)."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self
from uuid import uuid4

from carq_cli.errors import UsageError
from carq_cli.formats import get_writer_spec
from carq_cli.prompts import parse_object_spec
from carq_cli.segmenters.examples.collection import ExampleSet
from carq_cli.settings import Settings
from carq_cli.storage.files import check_output_path

MAIN_FORMAT = "coco-video"
_TASK_FORMATS = {"vis": [], "vps": ["panoptic"], "mots": ["mots"]}


@dataclass(frozen=True)
class Job:
    """The options that apply to every input of a batch."""

    output: Path
    settings: Settings
    formats: tuple[str, ...]
    """Every format to write, in order."""
    overwrite: bool
    device: str
    id: str = field(default_factory=lambda: uuid4().hex)
    """Lets a retry within this job resume a result instead of overwriting it again."""
    example_set: ExampleSet | None = None
    """The examples of `settings` with their frames, so that no worker needs their files."""

    @classmethod
    def from_options(
        cls,
        output: Path,
        settings: Settings,
        formats: Iterable[str],
        preview: bool,
        overwrite: bool,
        device: str,
    ) -> Self:
        """Validate the arguments of `batch.segment`, and create a job.

        The job writes the main format, the task's formats, `formats`, and the preview if `preview`
        is set.
        """
        names = [MAIN_FORMAT, *_TASK_FORMATS[settings.task], *formats, *["preview"] * preview]
        for name in names:
            get_writer_spec(name)  # Raises for an unknown format.
        for spec in settings.objects:
            parse_object_spec("--object", spec, 1)
        if settings.has_prompts and settings.classes:
            raise UsageError("--classes is for a detector; --object and --labels name their own")
        check_output_path(output)
        if output.is_file():
            raise UsageError(f"{output}: -o takes a directory, and this is a file")
        return cls(output, settings, tuple(dict.fromkeys(names)), overwrite, device)


@dataclass(frozen=True)
class Progress:
    """The progress of one input."""

    input: Path
    done: int
    """Frames annotated so far, those of an interrupted run included."""
    total: int | None
    """An estimate, where the input states its length."""
    writing: str | None = None
    """The format being written, once every frame is annotated."""


@dataclass(frozen=True)
class Outcome:
    """The result of one input. Its fields are those of a `--json` line."""

    input: Path
    status: Literal["done", "skipped", "incomplete", "failed"]
    output: Path | None = None
    frames: int = 0
    classes: dict[str, int] = field(default_factory=dict)
    """How many objects each class has."""
    stuff: list[str] = field(default_factory=list)
    """The stuff classes that were found."""
    files: list[str] = field(default_factory=list)
    """The names of the result files and directories in `output`."""
    notes: list[str] = field(default_factory=list)
    """Warnings: data that a format dropped, files that were backed up, and restarts."""
    error: str | None = None
    """Why it is incomplete or failed."""
