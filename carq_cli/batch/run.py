"""Processes one input: skips it, resumes it, rejects it or annotates it."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from carq_cli import formats
from carq_cli.annotations import Video
from carq_cli.batch.fingerprint import RunInputs
from carq_cli.batch.job import MAIN_FORMAT, Job, Outcome, Progress
from carq_cli.batch.model_fingerprint import compute_model_stamp
from carq_cli.batch.monitored_source import MonitoredSource
from carq_cli.batch.output_directory import (
    claim_pipe_directory,
    claim_result_directory,
    find_result_directory,
)
from carq_cli.batch.result_directory import MAIN_FILE, ResultDirectory
from carq_cli.batch.signals import defer_termination_signals
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.media.images import list_input_files
from carq_cli.media.pipe import PipeReader, is_pipe
from carq_cli.results.history import EditHistory
from carq_cli.sources import provenance
from carq_cli.storage.digests import compute_stat_digest
from carq_cli.stream.journal import can_resume
from carq_cli.stream.json_lines import JsonLine, JsonLineEncoder


class InputRun:
    """One input's run. `outcome` and `last_line` are set once `generate_lines` is exhausted."""

    def __init__(
        self,
        job: Job,
        inputs: RunInputs,
        on_progress: Callable[[Progress], None],
        on_warning: WarningCallback,
        is_streamed: bool,
    ) -> None:
        self.job, self.path, self._inputs = job, inputs.path, inputs
        self._on_progress, self._on_warning, self._is_streamed = (
            on_progress,
            on_warning,
            is_streamed,
        )
        self.outcome = Outcome(self.path, "failed")
        self.last_line: JsonLine = {}

    def stop_pipe(self) -> bool:
        """Stop reading the input if it is a pipe, and return whether it is one."""
        if pipe_reader := self._inputs.pipe_reader:
            pipe_reader.stop_reading()
        return pipe_reader is not None

    def generate_lines(self, lock_timeout: float) -> Generator[JsonLine, None, None]:
        """Annotate the input, write its results and set `outcome`; yield lines only if streamed.

        `lock_timeout` is the longest wait for the result directory's lock, in seconds.
        """
        job, path = self.job, self.path
        with self._claim_directory(lock_timeout) as directory:
            if self._inputs.pipe_reader or self._should_restart(directory):
                self._initialize_result(directory)
            missing_formats = [name for name in job.formats if not directory.has_format(name)]
            if not job.overwrite:
                directory.reject_untracked_files(
                    formats.get_writer_spec(name).output_name for name in missing_formats
                )
            # An existing annotations.json may be edited, so it takes precedence over the journal.
            yield from (
                self._annotate_source if MAIN_FORMAT in missing_formats else self._complete_result
            )(directory, missing_formats)
            directory.delete_journal()
        record = directory.record
        self.outcome = replace(
            self.outcome,
            status="incomplete" if record.incomplete else "done" if missing_formats else "skipped",
            output=directory.path,
            frames=record.frames,
            classes=record.classes,
            stuff=record.stuff or [],
            files=directory.list_entries(),
            error=record.incomplete
            and f"{path}: incomplete, with {record.frames} frames kept: {record.incomplete}",
        )

    @contextmanager
    def _claim_directory(self, timeout: float) -> Iterator[ResultDirectory]:
        """Lock and yield the result directory, waiting up to `timeout` seconds.

        The inputs are validated before a directory is created or an old result is removed.
        """
        job, path, inputs = self.job, self.path, self._inputs
        if is_pipe(path):
            with (
                PipeReader(path) as inputs.pipe_reader,
                defer_termination_signals(inputs.pipe_reader.stop_reading),
            ):
                inputs.validate_inputs()
                with claim_pipe_directory(
                    job.output, inputs.source.name, job.overwrite
                ) as directory:
                    yield directory
            return
        if (
            job.overwrite
            or not path.exists()
            or not find_result_directory(job.output, path).is_claimed
        ):
            inputs.validate_inputs()
        with claim_result_directory(job.output, path, timeout) as directory:
            yield directory

    def _report_warning(self, text: str) -> None:
        """Add `text` to the outcome's notes, and pass it to `on_warning`."""
        self.outcome.notes.append(text)
        self._on_warning(text)

    def _should_restart(self, directory: ResultDirectory) -> bool:
        """Return whether to annotate from the first frame instead of reusing `directory`.

        Raise `CarqError` if it holds results from other inputs or settings, without
        `job.overwrite`.
        """
        job, record = self.job, directory.record
        if directory.is_empty() or (job.overwrite and record.job != job.id):
            return True
        if record.by_hand and not directory.is_edited():
            return True
        self._reject_changed_inputs(directory)
        if directory.has_format(MAIN_FORMAT):
            return False
        if directory.has_history():  # Its annotations were deleted.
            return True
        if not record.model_fingerprint or (
            directory.journal_path.exists() and not can_resume(directory.journal_path)
        ):
            cause = "an earlier carq began it"
        elif self._inputs.get_model_fingerprint() != record.model_fingerprint:
            cause = "the model has changed since it began"
        else:
            return False
        self._report_warning(
            f"{self.path}: the unfinished run cannot be resumed, and starts again: {cause}"
        )
        return True

    def _reject_changed_inputs(self, directory: ResultDirectory) -> None:
        """Raise `CarqError` if `directory` was made from other inputs; else refresh its stamps."""
        settings, record = self.job.settings, directory.record
        if difference := self._inputs.describe_difference(record):
            edited = {True: "was edited", None: "may have been edited"}.get(directory.is_edited())
            backup_path = directory.get_next_backup_path()
            suffix = f". Its {MAIN_FILE} {edited}, and would be kept in {backup_path}"
            raise CarqError(
                f"{self.path}: {directory.path} holds results made {difference}; "
                f"pass --overwrite to replace them, or choose another -o{suffix if edited else ''}"
            )
        stamps = (
            compute_stat_digest(list_input_files(self.path)),
            compute_model_stamp(settings.model),
        )
        if stamps != (record.input_stamp, record.model_stamp):
            record.input_stamp, record.model_stamp = stamps
            directory.save_record()

    def _initialize_result(self, directory: ResultDirectory) -> None:
        """Clear `directory`, and write a record of this run's inputs."""
        self._inputs.validate_inputs()
        labels = self.job.settings.labels or self.job.settings.examples
        if labels and _is_among_results(Path(labels), directory):
            raise CarqError(
                f"{labels}: these labels are among the results that would be replaced; "
                "choose another -o"
            )
        if not self.job.overwrite:
            directory.reject_untracked_files([MAIN_FILE])
        directory.clear_results(self._report_warning)
        directory.record.job = self.job.id
        self._inputs.store_in_record(directory.record)
        directory.save_record()

    def _annotate_source(
        self, directory: ResultDirectory, missing_formats: list[str]
    ) -> Generator[JsonLine, None, None]:
        """Run or resume the segmenter, then write `missing_formats` to `directory`."""
        settings, source = self.job.settings, self._inputs.source
        total = source.count_frames(settings.start, settings.end, settings.stride)
        with self._inputs.get_annotator().open_driver(
            MonitoredSource(source, directory), directory.journal_path
        ) as driver:
            encoder = JsonLineEncoder(driver.segmenter.categories)
            self._on_progress(Progress(self.path, driver.progress, total))
            if self._is_streamed:
                yield from encoder.encode_journal(driver)
            with closing(driver.run_steps()) as steps:
                for step, new_indices in steps:
                    self._on_progress(Progress(self.path, driver.progress, total))
                    if self._is_streamed:
                        yield from encoder.encode_step(step, new_indices)
            video, id_mapping = driver.build_video()
            if video.frames:
                if source.seekable and directory.record.has_input_changed(self.path):
                    video = replace(video, source=None, incomplete="it changed while it was read")
                directory.record.incomplete = video.incomplete
                self.last_line = encoder.encode_summary(video, id_mapping)
                self._write_formats(video, directory, missing_formats)
                return
        directory.delete_journal()
        raise self._inputs.make_no_frames_error(video.incomplete)

    def _complete_result(
        self, directory: ResultDirectory, missing_formats: list[str]
    ) -> Generator[JsonLine, None, None]:
        """Write `missing_formats` and pending edits from annotations.json, without the model."""
        revision = EditHistory(directory.path / MAIN_FILE).get_revision()
        if revision != directory.record.revision:  # An edit was interrupted, or is in progress.
            with suppress(CarqError):
                directory.update_derived_formats(
                    self._read_result(directory), revision, self.outcome.notes.append, timeout=0
                )
        if missing_formats or self._is_streamed:
            video = self._read_result(directory)
            if self._is_streamed:
                encoder = JsonLineEncoder(video.categories)
                yield from encoder.encode_video(video)
                self.last_line = encoder.encode_summary(video, {id: [id] for id in video.tracks})
            self._write_formats(video, directory, missing_formats)
        elif directory.record.is_summary_outdated:
            with suppress(CarqError):
                self._write_formats(self._read_result(directory), directory, [])

    def _read_result(self, directory: ResultDirectory) -> Video:
        """Read annotations.json in `directory`, with this run's input as the fallback source."""
        video, *_ = formats.read(directory.path / MAIN_FILE)
        return video if video.source else provenance.override_source(video, self.path)

    def _write_formats(
        self, video: Video, directory: ResultDirectory, missing_formats: list[str]
    ) -> None:
        """Update the record's summary, and write `video` in each of `missing_formats`."""
        directory.record.update_summary(video)
        directory.save_record()
        for name in missing_formats:
            if video.source is None and formats.get_writer_spec(name).needs_footage:
                self.outcome.notes.append(f"there is no {name}: the frames cannot be read again")
                continue
            self._on_progress(Progress(self.path, len(video.frames), len(video.frames), name))
            directory.write_format(
                name, video, self.job.overwrite, self.outcome.notes.append, self._report_warning
            )


def _is_among_results(labels: Path, directory: ResultDirectory) -> bool:
    """Return whether the path `labels` is `directory`, or is among its result files."""
    labels, root = labels.resolve(), directory.path.resolve()
    return any(
        labels == root or labels.is_relative_to(root / name) for name in directory.list_entries()
    )
