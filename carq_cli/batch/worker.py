"""Holds the model for a batch, and isolates the failure of each input."""

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from carq_cli.batch.fingerprint import RunInputs
from carq_cli.batch.inputs import BatchItem
from carq_cli.batch.job import Job, Outcome, Progress
from carq_cli.batch.run import InputRun
from carq_cli.errors import CarqError, WarningCallback, ignore_warning
from carq_cli.storage.files import WriteError
from carq_cli.stream.json_lines import JsonLine

if TYPE_CHECKING:
    from carq_cli.stream.annotator import Annotator


class _ModelLoadError(Exception):
    """Wraps an error that affects every input, so that per-input handling does not catch it."""


class Worker:
    """Processes the items of `job` one at a time. `lock_timeout` is in seconds."""

    def __init__(
        self,
        job: Job,
        on_progress: Callable[[Progress], None] | None = None,
        on_warning: WarningCallback | None = None,
        threads: int | None = None,
        lock_timeout: float = 1,
    ) -> None:
        self.job, self._threads, self._lock_timeout = job, threads, lock_timeout
        self._on_progress = on_progress or (lambda progress: None)
        self._on_warning = on_warning or ignore_warning

    @cached_property
    def annotator(self) -> "Annotator":
        """The job's `Annotator`, loaded on first use. A failure raises `_ModelLoadError`."""
        from carq_cli.stream.annotator import Annotator

        try:
            job = self.job
            return Annotator(
                job.settings, job.device, threads=self._threads, example_set=job.example_set
            )
        except Exception as error:
            raise _ModelLoadError from error

    def process_item(self, item: BatchItem) -> Outcome:
        """Annotate `item`, and return its outcome, which holds any error specific to it."""
        run = self._create_run(item, is_streamed=False)
        for _ in self._run_catching_errors(run):
            pass
        return run.outcome

    def stream_item(
        self, item: BatchItem, on_outcome: Callable[[Outcome], None]
    ) -> Generator[JsonLine, None, None]:
        """Annotate `item`, and yield its `--stream` lines. A failure raises `CarqError`.

        `on_outcome` is called before the last line.
        """
        run = self._create_run(item, is_streamed=True)
        lines = self._run_catching_errors(run)
        try:
            # Not `yield from`, which would close `lines` before a pipe's results are written.
            for line in lines:  # noqa: UP028
                yield line
        except BaseException:
            if run.stop_pipe():
                for _ in lines:
                    pass
            raise
        finally:
            lines.close()
        outcome = run.outcome
        if outcome.status == "failed":
            raise CarqError(outcome.error)
        on_outcome(outcome)
        yield run.last_line | {"output": str(outcome.output), "error": outcome.error}

    def _create_run(self, item: BatchItem, is_streamed: bool) -> InputRun:
        """Return an unstarted run of `item` into `item.output`, with the shared annotator."""
        job = replace(self.job, output=item.output)
        inputs = RunInputs(item.input, job.settings, lambda: self.annotator, job.example_set)
        return InputRun(job, inputs, self._on_progress, self._on_warning, is_streamed)

    def _run_catching_errors(self, run: InputRun) -> Generator[JsonLine, None, None]:
        """Yield the lines of `run`, and store an error specific to its input in `run.outcome`."""
        try:
            yield from run.generate_lines(self._lock_timeout)
        except _ModelLoadError as failure:
            raise failure.__cause__ or failure from None
        except (CarqError, WriteError) as error:
            run.outcome = replace(run.outcome, error=str(error))
        except Exception as error:  # out of memory, for example: the next input may fit
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            message = f"{run.path}: {cause} (output: {self.job.output})"
            run.outcome = replace(run.outcome, error=message)
