"""Prints the progress and the outcomes of `carq segment`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from carq_cli.cli.terminal import escape_unprintable, print_error, print_notice, print_table

if TYPE_CHECKING:
    from tqdm import tqdm

    from carq_cli.batch import Outcome, Progress


class Reporter:
    """Prints progress and errors to stderr, and results to stdout."""

    def __init__(self, as_json: bool, quiet: bool) -> None:
        self._json, self._quiet = as_json, quiet
        self._bar: tqdm | None = None
        self._shown_warnings: set[str] = set()
        self.has_failures = False

    def show_progress(self, progress: "Progress") -> None:
        """Update the current input's progress bar to `progress`, creating the bar if needed."""
        from carq_cli.progress import create_progress_bar

        if self._bar is None:
            self._bar = create_progress_bar(
                desc=escape_unprintable(progress.input.name),
                total=progress.total,
                initial=progress.done,
                unit="frame",
                smoothing=0.05,
                leave=progress.total != 1,
            )
        self._bar.total = progress.total and max(progress.total, progress.done)
        self._bar.update(progress.done - self._bar.n)
        if progress.writing:
            self._bar.set_postfix_str(f"writing {progress.writing}")

    def close(self) -> None:
        """Close the current progress bar, if any."""
        if self._bar is not None:
            self._bar.set_postfix_str("", refresh=False)
            self._bar.close()
        self._bar = None

    def show_warning(self, text: str) -> None:
        """Print `text` to stderr, unless it was printed before."""
        if text not in self._shown_warnings:
            self._shown_warnings.add(text)
            if self._bar is not None:
                self._bar.clear()
            print_notice(text)

    def show_outcome(self, outcome: "Outcome") -> None:
        """Close the progress bar, and print the warnings, error and JSON line of `outcome`."""
        if self._bar is None and not (self._quiet or outcome.error):  # skipped, or run by Ray
            print_notice(f"{outcome.input}: {outcome.status}")
        self.close()
        for notice in [] if self._quiet else outcome.notes:
            self.show_warning(notice)
        if outcome.error:
            self.has_failures = True
            print_error(outcome.error)
        if self._json:
            print(json.dumps(asdict(outcome), default=str), flush=True)

    def show_summary(self, outcomes: "list[Outcome]") -> None:
        """Print a table of the `outcomes` that have results, and the files of a single one."""
        written = [outcome for outcome in outcomes if outcome.output]
        if self._json or self._quiet or not written:
            return
        print_table(
            ("Input", "Status", "Frames", "Found", "Results"),
            [
                (o.input.name, o.status, o.frames, _format_class_counts(o), o.output or "")
                for o in outcomes
            ],
        )
        if len(written) == 1:
            for name in written[0].files:
                print(escape_unprintable(f"  {written[0].output}/{name}"))


def _format_class_counts(outcome: "Outcome") -> str:
    """Format the objects and stuff of `outcome`, as `2 car, 1 person; stuff: sky`.

    Without objects, the counts read `nothing`, or are empty if `outcome` has no output.
    """
    counts = ", ".join(f"{count} {name}" for name, count in outcome.classes.items())
    counts = counts or ("nothing" if outcome.output else "")
    return f"{counts}; stuff: {', '.join(outcome.stuff)}" if outcome.stuff else counts
