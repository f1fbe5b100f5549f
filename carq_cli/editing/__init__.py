"""Corrections to a result. An edit is a function from `Video` to `Video`, and `Result` saves it."""

from carq_cli.batch.empty_result import create_empty_result as start
from carq_cli.editing.attribute_edits import set_attribute
from carq_cli.editing.class_edits import add_class, remove_class, set_class_color
from carq_cli.editing.finding import find_similar
from carq_cli.editing.label_edits import apply_labels
from carq_cli.editing.label_import import read_labels
from carq_cli.editing.layer_edits import lower_track, raise_track
from carq_cli.editing.prediction_merging import combine
from carq_cli.editing.prompt_edits import add, fix
from carq_cli.editing.refining import refine
from carq_cli.editing.result import Result
from carq_cli.editing.spreader import Spreader
from carq_cli.editing.spreading import spread_mask
from carq_cli.editing.track_edits import confirm, delete, merge, rename, split, swap_tracks
from carq_cli.inspection.findings import doubts
from carq_cli.inspection.quality_checks import Doubt
from carq_cli.inspection.track_summaries import TrackSummary, summarise
from carq_cli.results.changes import Change

__all__ = [
    "Change",
    "Doubt",
    "Result",
    "Spreader",
    "TrackSummary",
    "add",
    "add_class",
    "apply_labels",
    "combine",
    "confirm",
    "delete",
    "doubts",
    "find_similar",
    "fix",
    "lower_track",
    "merge",
    "raise_track",
    "read_labels",
    "refine",
    "remove_class",
    "rename",
    "set_attribute",
    "set_class_color",
    "split",
    "spread_mask",
    "start",
    "summarise",
    "swap_tracks",
]
