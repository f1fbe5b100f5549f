"""The rows of a table of boxes, in carq's conventions whatever the file's layout."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from carq_cli.annotations import Box
from carq_cli.labels.builders import MAX_FRAME_COUNT
from carq_cli.labels.image_labels import UNTRACKED


class BoxRow(NamedTuple):
    """One box of a table, with its line number for error messages."""

    line_number: int
    frame_index: int
    track_id: int
    box: Box
    class_id: int | None = None
    score: float = 1.0
    is_ignored: bool = False
    attributes: Mapping[str, str] = {}


@dataclass(frozen=True)
class BoxTable:
    """The rows of a table, with frames and pixels counted from 0."""

    rows: Sequence[BoxRow]
    class_names: Mapping[int, str] = field(default_factory=dict)
    """By class id, where the file or its layout defines them."""
    first_frame: int = 1
    """The file's number for frame index 0."""
    has_name_column: bool = False
    """Whether the rows state `class_names`, rather than the layout implying them."""

    def validate_rows(self, frame_count: int | None) -> None:
        """Raise ValueError for a frame outside `frame_count`, or a track id repeated in a frame."""
        limit = MAX_FRAME_COUNT if frame_count is None else frame_count
        seen: set[tuple[int, int]] = set()
        for row in self.rows:
            frame, key = row.frame_index + self.first_frame, (row.frame_index, row.track_id)
            if not 0 <= row.frame_index < limit:
                raise ValueError(
                    f"line {row.line_number}: frame {frame} is outside the sequence, which runs "
                    f"from {self.first_frame} to {limit - 1 + self.first_frame:,}"
                    + "; for frames that count from 0, add a header"
                    * (frame == 0)
                )
            if key in seen and row.track_id != UNTRACKED:
                raise ValueError(
                    f"line {row.line_number}: id {row.track_id} appears twice in frame {frame}"
                )
            seen.add(key)


def are_flags(confidences: Collection[float]) -> bool:
    """Return whether a confidence column is ground truth's: 1 to consider a box, 0 to ignore it."""
    return set(confidences) in ({1}, {0, 1})


def convert_confidence(confidence: float, is_flag: bool) -> tuple[float, bool]:
    """Return a row's score and whether it is ignored.

    If `is_flag`, the score is 1 and a `confidence` of 0 means ignored. A negative `confidence`
    means that the row has none, and also gives the score 1.
    """
    return (1.0, confidence == 0) if is_flag or confidence < 0 else (confidence, False)
