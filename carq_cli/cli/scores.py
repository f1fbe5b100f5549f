"""Prints evaluation scores as tables."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from carq_cli.cli.terminal import escape_unprintable, print_table

if TYPE_CHECKING:
    from carq_cli.datasets import Dataset
    from carq_cli.evaluation import Report
    from carq_cli.metrics import Scores

# The tables show what fits in 80 columns; --json has every score.
TABLE_METRICS = {
    *("AP", "AP50", "AP75", "AR1", "AR10", "AR", "APso", "APmo", "APho", "J&F", "J", "F"),
    *("VPQ", "VPQth", "VPQst", "STQ", "AQ", "mIoU", "StuffAcc"),
    *("HOTA", "DetA", "AssA", "sMOTSA", "MOTSA", "MOTA", "IDS", "IDF1"),
}


def print_scores(row_header: str, rows: Mapping[str, "Scores"], overall: "Scores") -> None:
    """Print a table of the named `rows`, then `overall`. `row_header` titles the first column."""
    keys = [*dict.fromkeys(k for row in (overall, *rows.values()) for k in row)]
    keys = [key for key in keys if key in TABLE_METRICS]
    cells = [[name, *(_format_score(row, key) for key in keys)] for name, row in rows.items()]
    print_table([row_header, *keys], [*cells, ["all", *(_format_score(overall, k) for k in keys)]])


def print_report(data: "Dataset", report: "Report") -> None:
    """Print the scores in `report` for the dataset `data`, by sequence and by class."""
    count = len(data.videos)
    print(
        escape_unprintable(
            f"{data.name} {data.split or ''}".strip() + f": {count} video{'s' * (count > 1)}"
        )
    )
    if not report.scores:
        print("The ground truth has no objects to score against.")
        return
    if len(report.per_sequence) > 1:
        sequences = {
            name: sequence_report.scores for name, sequence_report in report.per_sequence.items()
        }
        print_scores("Sequence", sequences, report.scores)
    if report.per_class or len(report.per_sequence) < 2:
        print_scores("Class", report.per_class, report.scores)


def _format_score(scores: Mapping[str, float], key: str) -> str:
    """Format `scores[key]` with two decimals, except the count IDS. Return "" if it is missing."""
    return "" if key not in scores else str(scores[key]) if key == "IDS" else f"{scores[key]:.2f}"
