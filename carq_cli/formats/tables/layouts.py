"""Parses tables without a header: MOTChallenge, VisDrone and KITTI tracking."""

from collections.abc import Iterable

import numpy as np

from carq_cli.annotations import Box
from carq_cli.formats.tables.cells import Line, is_number
from carq_cli.formats.tables.table import BoxRow, BoxTable, are_flags, convert_confidence
from carq_cli.labels.builders import prefix_errors
from carq_cli.labels.image_labels import CategoryRegistry

EXPECTED_LAYOUTS = (
    "expected MOT's `frame,id,left,top,width,height` with up to 4 more numbers, KITTI tracking's "
    "17 or 18 columns, or a header such as `frame,id,left,top,width,height` or "
    "`frame,id,x1,y1,x2,y2`"
)
MOT17_CLASSES = {
    1: "pedestrian",
    2: "person on vehicle",
    3: "car",
    4: "bicycle",
    5: "motorbike",
    6: "non motorized vehicle",
    7: "static person",
    8: "distractor",
    9: "occluder",
    10: "occluder on the ground",
    11: "occluder full",
    12: "reflection",
    13: "crowd",
}
VISDRONE_CLASSES = {
    0: "ignored region",
    1: "pedestrian",
    2: "people",
    3: "bicycle",
    4: "car",
    5: "van",
    6: "truck",
    7: "tricycle",
    8: "awning-tricycle",
    9: "bus",
    10: "motor",
    11: "others",
}
KITTI_IGNORE_CLASS = "DontCare"


def parse_rows(first_line: Line, lines: Iterable[Line]) -> BoxTable:
    """Parse `lines`, which must all have the layout of `first_line`."""
    column_count = len(first_line.cells)
    if column_count in (17, 18) and not is_number(first_line.cells[2]):
        return _parse_kitti(lines, column_count)
    text_cells = [cell for cell in first_line.cells if not is_number(cell)]
    if 6 <= column_count <= 10 and not text_cells:
        return _parse_mot(lines, column_count)
    cause = f"the text {text_cells[0][:40]!r}" if text_cells else f"{column_count} columns"
    raise ValueError(
        f"line {first_line.number}: has an unknown layout, with {cause}; {EXPECTED_LAYOUTS}"
    )


def _check_column_count(line: Line, column_count: int) -> None:
    if len(line.cells) != column_count:
        raise ValueError(f"has {len(line.cells)} columns, but the first row has {column_count}")


def _parse_kitti(lines: Iterable[Line], column_count: int) -> BoxTable:
    """Parse `frame id type truncated occluded alpha left top right bottom`, 7 3D values,
    `[score]`."""
    classes, rows = CategoryRegistry(), []
    for line in lines:
        with prefix_errors(f"line {line.number}"):
            _check_column_count(line, column_count)
            frame_index, track_id = line.parse_integer(0), line.parse_integer(1)
            box = Box(*map(line.parse_number, range(6, 10)))
            score = line.parse_number(17) if column_count == 18 else 1.0
        class_id, is_ignored = (
            classes.get_or_add(line.cells[2]).id,
            line.cells[2] == KITTI_IGNORE_CLASS,
        )
        rows.append(BoxRow(line.number, frame_index, track_id, box, class_id, score, is_ignored))
    class_names = {category.id: category.name for category in classes}
    return BoxTable(rows, class_names, first_frame=0, has_name_column=True)


def _parse_mot(lines: Iterable[Line], column_count: int) -> BoxTable:
    """Parse 1-based `frame,id,left,top,width,height`, then a confidence and up to 3 more
    columns."""
    line_numbers, records = [], []
    for line in lines:
        with prefix_errors(f"line {line.number}"):
            _check_column_count(line, column_count)
            keys = line.parse_integer(0), line.parse_integer(1)
            records.append((*keys, *map(line.parse_number, range(2, column_count))))
        line_numbers.append(line.number)
    values = np.array(records)
    confidences = values[:, 6].tolist() if column_count > 6 else [1.0] * len(records)
    is_ground_truth = are_flags(confidences)
    class_names = _find_class_names(values[:, 7:], is_ground_truth)
    rows = []
    for number, record, confidence in zip(line_numbers, records, confidences, strict=True):
        frame, track_id, left, top, width, height = record[:6]
        box = Box.from_xywh(left - 1, top - 1, width, height)
        class_id = None if class_names is None else int(record[7])
        score, is_ignored = convert_confidence(confidence, is_ground_truth)
        rows.append(BoxRow(number, int(frame) - 1, int(track_id), box, class_id, score, is_ignored))
    return BoxTable(rows, class_names or {})


def _find_class_names(extra: np.ndarray, is_ground_truth: bool) -> dict[int, str] | None:
    """Identify the columns after the confidence, `extra` [rows, 0 to 3].

    Return the layout's class names, which may be none, or None if column 8 is not a class.
    """
    if not extra.size or (extra[:, 0] == -1).all():
        return None
    class_ids, rest = extra[:, 0], extra[:, 1:]
    has_three_columns, are_integers = extra.shape[1] == 3, not (class_ids % 1).any()
    if has_three_columns and not (are_integers and extra.any()):  # MOT15's world x, y and z
        return None
    if not are_integers or (class_ids < -1).any():
        raise ValueError(f"column 8 is not a class id in every row; {EXPECTED_LAYOUTS}")
    if is_ground_truth and has_three_columns:
        is_visdrone = (
            np.isin(rest, (0, 1, 2)).all() and np.isin(class_ids, [*VISDRONE_CLASSES]).all()
        )
        return VISDRONE_CLASSES if is_visdrone else {}
    if is_ground_truth and (rest <= 1).all() and np.isin(class_ids, [*MOT17_CLASSES]).all():
        return MOT17_CLASSES
    return {}
