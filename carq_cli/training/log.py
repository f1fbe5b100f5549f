"""A run's logs: a JSON line for each step, a plot of the losses, and the progress messages."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from carq_cli.storage.files import read_text, wrap_read_errors, wrap_write_errors, write_atomically
from carq_cli.visualization.plots import write_loss_plot


class TrainingLog(logging.Handler):
    """The log files in a run's `directory`, and a logging handler that writes `progress.log`.

    An entry is {"step": n, "losses": {...}}. It also has "held_back" if that loss was evaluated,
    and "scores" and "per_class" if the network was validated. The last one has the "kept" step.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.paths = directory / "log.jsonl", directory / "loss.png", directory / "progress.log"
        self.entries_path, self.plot_path, self.messages_path = self.paths
        self.quiet = False
        # Messages are buffered until `truncate_after_step` opens the log for writing.
        self.buffered_lines: list[str] | None = []

    @contextmanager
    def capture_messages(self, quiet: bool) -> Iterator[None]:
        """Send the training package's messages to `progress.log` and to stderr.

        With `quiet`, only warnings go to stderr.
        """
        logger, self.quiet = logging.getLogger(__package__), quiet
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        logger.propagate = False
        try:
            yield
        finally:
            logger.removeHandler(self)
            logger.propagate = True

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`, and write or buffer it with a timestamp."""
        message = record.getMessage()
        if not self.quiet or record.levelno >= logging.WARNING:
            tqdm.write(message, sys.stderr)
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n"
        if self.buffered_lines is None:
            _append_text(self.messages_path, line)
        else:
            self.buffered_lines.append(line)

    def read_entries(self) -> list[dict[str, Any]]:
        """Return the entries of `log.jsonl`, or none if it does not exist."""
        # Text after the last newline is an incomplete line from a killed process.
        lines = read_text(self.entries_path).split("\n")[:-1] if self.entries_path.exists() else []
        with wrap_read_errors(self.entries_path):
            return [json.loads(line) for line in lines if line.strip()]

    def append_entry(self, entry: dict[str, Any]) -> None:
        """Append `entry` to `log.jsonl`."""
        _append_text(self.entries_path, json.dumps(entry) + "\n")

    def update_last_entry(self, fields: dict[str, Any]) -> None:
        """Add `fields` to the last entry of `log.jsonl`."""
        entries = self.read_entries()
        self._write_entries([*entries[:-1], *(entry | fields for entry in entries[-1:])])

    def truncate_after_step(self, step: int) -> None:
        """Delete the entries after `step`, which a resumed run repeats, and flush the messages."""
        self._write_entries(
            [entry for entry in self.read_entries() if entry["step"] <= step] if step else []
        )
        if not step:
            self.messages_path.unlink(missing_ok=True)
        _append_text(self.messages_path, "".join(self.buffered_lines or ()))
        self.buffered_lines = None

    def _write_entries(self, entries: list[dict[str, Any]]) -> None:
        """Replace `log.jsonl` atomically with one JSON line for each of `entries`."""
        with write_atomically(self.entries_path) as temporary_path:
            temporary_path.write_text(
                "".join(json.dumps(entry) + "\n" for entry in entries), "utf-8"
            )

    def write_plot(self) -> None:
        """Plot the entries to `loss.png`, if there are any."""
        if entries := self.read_entries():
            write_loss_plot(entries, self.plot_path)


def _append_text(path: Path, text: str) -> None:
    with wrap_write_errors(path), path.open("a", encoding="utf-8") as file:
        file.write(text)
