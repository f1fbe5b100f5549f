"""Chooses and locks the result directory of each input."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from carq_cli.batch.result_directory import ResultDirectory
from carq_cli.errors import CarqError
from carq_cli.results.record import VERSION, ResultRecord
from carq_cli.storage.digests import compute_path_digest
from carq_cli.storage.files import get_relative_path, quote_path, unquote_path


class InputResultDirectory(ResultDirectory):
    """A candidate result directory at `path` for the source `input`."""

    def __init__(self, path: Path, input: Path) -> None:
        super().__init__(path)
        input = input.resolve()
        self._input_location = (
            quote_path(input),
            quote_path(get_relative_path(input, path.resolve())),
        )
        self.record = ResultRecord(VERSION, *self._input_location)
        self.is_claimed = False
        """Whether the record named this input at the last `check_available`."""

    def check_available(self) -> bool:
        """Reload the record, and return whether the directory is unclaimed or this input's."""
        if not self.load_record():
            return _is_free(self.path)
        record, (input, relative_path) = self.record, self._input_location
        was_moved = (
            bool(relative_path)
            and record.route == relative_path
            and not unquote_path(record.input).exists()
        )
        self.is_claimed = was_moved or record.input == input
        record.input, record.route = self._input_location
        return self.is_claimed


def _is_free(path: Path) -> bool:
    """Return whether `path` is a directory, or can be created as one."""
    return path.is_dir() or not os.path.lexists(path)


def list_candidate_paths(output: Path, input: Path) -> tuple[Path, Path]:
    """Return `output/NAME` and its fallback `output/NAME-HASH` for `input`."""
    name = input.resolve().name if input.is_dir() else input.stem
    name = name if name.strip(".") else "video"
    # A tag from the path, unlike a counter, does not depend on which other inputs there are.
    tag = compute_path_digest(input)[:8]
    return output / name, output / f"{name[:60]}-{tag}"


def find_result_directory(output: Path, input: Path) -> InputResultDirectory:
    """Return the directory of `input` under `output`, or else the first free one, unmodified."""
    untagged, tagged = (
        InputResultDirectory(path, input) for path in list_candidate_paths(output, input)
    )
    available = [directory for directory in (untagged, tagged) if directory.check_available()]
    if not available:
        raise CarqError(f"{input}: {untagged.path} and {tagged.path} are both taken")
    return max(available, key=lambda directory: directory.is_claimed)


def find_image_set_directory(output: Path, input: Path) -> Path:
    """Return the parent, under `output`, for the results of the separate images in `input`."""
    untagged, tagged = list_candidate_paths(output, input)
    return (
        untagged if _is_free(untagged) and not ResultDirectory(untagged).load_record() else tagged
    )


@contextmanager
def claim_result_directory(
    output: Path, input: Path, timeout: float
) -> Iterator[InputResultDirectory]:
    """Lock and yield the directory of `input` under `output`, waiting up to `timeout` seconds.

    Another input of the same name may claim a free directory first, so availability is checked
    again under the lock.
    """
    while True:
        directory = find_result_directory(output, input)
        with ExitStack() as stack:
            try:
                stack.enter_context(directory.hold_lock(timeout))
            except CarqError:
                if directory.check_available():
                    raise
                continue
            if directory.check_available():
                if not directory.is_claimed:
                    directory.save_record()
                yield directory
                return


@contextmanager
def claim_pipe_directory(output: Path, name: str, overwrite: bool) -> Iterator[ResultDirectory]:
    """Lock and yield the first unused directory of `name`, `name-2`, ... under `output`.

    A pipe cannot be resumed, so an earlier pipe's result is reused only with `overwrite`.
    """
    for number in count(1):
        result = ResultDirectory(output / (name if number == 1 else f"{name}-{number}"))
        if not _is_free(result.path):
            continue
        with ExitStack() as stack:
            try:
                stack.enter_context(result.hold_lock(0))
            except CarqError:
                continue
            result.load_record()
            if not result.record.input and (overwrite or result.is_empty()):
                yield result
                return
