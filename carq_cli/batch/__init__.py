"""Annotates inputs into result directories: the implementation of `carq segment`."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from carq_cli.batch.inputs import BatchItem, expand_inputs
from carq_cli.batch.job import Job, Outcome, Progress
from carq_cli.batch.process_pool import run_in_processes, select_process_count
from carq_cli.batch.worker import Worker
from carq_cli.errors import UsageError, WarningCallback, ignore_warning
from carq_cli.formats import get_writer_spec
from carq_cli.media.frames import open_source
from carq_cli.media.pipe import is_pipe
from carq_cli.segmenters.examples.collection import collect_examples
from carq_cli.settings import AnyPath, Settings, SettingsKeywords, to_tuple
from carq_cli.stream.json_lines import JsonLine

__all__ = ["Outcome", "Progress", "segment", "stream"]

_MODEL_SETTINGS = "model", "refine", "fast", "size"
_DETECTOR_SETTINGS = *_MODEL_SETTINGS, "threshold"


def segment(
    inputs: AnyPath | Iterable[AnyPath],
    output: AnyPath = "carq-out",
    *,
    formats: str | Iterable[str] = (),
    preview: bool = True,
    overwrite: bool = False,
    device: str = "auto",
    ray: str | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_outcome: Callable[[Outcome], None] | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Unpack[SettingsKeywords],
) -> list[Outcome]:
    """Annotate each of `inputs` into its own directory under `output`, as `carq segment` does.

    The keywords are the command's options, and `settings` are the fields of `Settings`.
    `on_progress` is called as frames are annotated, `on_outcome` as each input ends, and
    `on_warning` with each warning.

    Returns one `Outcome` for each video, in input order. A bad input gives a failed outcome, and
    the other inputs still run. An error that affects every input, such as a missing model, raises
    `CarqError`.
    """
    formats, parsed_settings = to_tuple(formats), Settings.from_keywords(**settings)
    job = Job.from_options(Path(output), parsed_settings, formats, preview, overwrite, device)
    items = _collect_items(inputs, job, formats, on_warning or ignore_warning)
    job = _load_examples(job, items)
    if ray is not None:
        from carq_cli.batch.cluster import run_on_cluster

        finished = run_on_cluster(job, items, ray)
    elif (process_count := select_process_count(job, items)) > 1:
        finished = run_in_processes(job, items, process_count, on_progress, on_warning)
    else:
        worker = Worker(job, on_progress, on_warning)
        finished = (worker.process_item(item) for item in items)
    outcomes = {}
    with closing(finished):
        for outcome in finished:
            outcomes[outcome.input] = outcome
            if on_outcome:
                on_outcome(outcome)
    return [outcomes[item.input] for item in items]


def stream(
    input: AnyPath,
    output: AnyPath = "carq-out",
    *,
    formats: str | Iterable[str] = (),
    preview: bool = True,
    overwrite: bool = False,
    device: str = "auto",
    on_progress: Callable[[Progress], None] | None = None,
    on_outcome: Callable[[Outcome], None] | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Unpack[SettingsKeywords],
) -> Generator[JsonLine, None, None]:
    """Annotate the one video `input`, and yield the lines of `--stream` as dictionaries.

    The other parameters are those of `segment`. The last line follows the writing of the results. A
    failure raises `CarqError`.
    """
    formats, parsed_settings = to_tuple(formats), Settings.from_keywords(**settings)
    job = Job.from_options(Path(output), parsed_settings, formats, preview, overwrite, device)
    item, *others = _collect_items(input, job, formats, on_warning or ignore_warning)
    if others:
        raise UsageError(f"--stream takes one video, and {input} holds {1 + len(others)}")
    return Worker(_load_examples(job, [item]), on_progress, on_warning).stream_item(
        item, on_outcome or (lambda outcome: None)
    )


def _collect_items(
    inputs: AnyPath | Iterable[AnyPath],
    job: Job,
    formats: Iterable[str],
    on_warning: WarningCallback,
) -> list[BatchItem]:
    """Check that the options of `job` suit `inputs`, and return one item for each video."""
    paths = list(map(Path, to_tuple(inputs)))
    for name in formats if any(map(is_pipe, paths)) else ():
        if get_writer_spec(name).needs_footage:
            raise UsageError(
                f"--format {name} reads the frames again, which is impossible with a pipe"
            )
    for name in _DETECTOR_SETTINGS if job.settings.has_prompts else ():
        if getattr(job.settings, name) != getattr(Settings, name):
            on_warning(f"--{name} has no effect: with --object or --labels, no detector runs")
    for name in _MODEL_SETTINGS if job.settings.has_examples else ():
        if getattr(job.settings, name) != getattr(Settings, name):
            on_warning(f"--{name} has no effect with --example or --examples")
    return expand_inputs(paths, job, on_warning)


def _load_examples(job: Job, items: Sequence[BatchItem]) -> Job:
    """Return `job` with its examples, if any. Each `--example` is read in the first of `items`."""
    if not (job.settings.has_examples and items):
        return job
    example_set, first_input = collect_examples(job.settings), items[0].input
    if job.settings.example and not is_pipe(first_input):
        example_set = example_set.read_frames(open_source(first_input))
    elif job.settings.example and len(items) > 1:
        raise UsageError("--example is read in the first input, which is a pipe; put a file first")
    return replace(job, example_set=example_set)
