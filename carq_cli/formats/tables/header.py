"""Parses tables whose header names the columns, in any order."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from carq_cli.annotations import Box
from carq_cli.errors import WarningCallback
from carq_cli.formats.tables.cells import Line, is_number
from carq_cli.formats.tables.layouts import MOT17_CLASSES
from carq_cli.formats.tables.table import BoxRow, BoxTable, are_flags, convert_confidence
from carq_cli.labels.builders import prefix_errors
from carq_cli.labels.image_labels import UNTRACKED, CategoryRegistry

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]

# Column names are as `_normalize_names` returns them. In each list, the first match is used.
_BOX_NAMES: list[tuple[BoxFormat, str]] = [
    ("xyxy", "xmin ymin xmax ymax"),
    ("xyxy", "x0 y0 x1 y1"),
    ("xyxy", "x1 y1 x2 y2"),
    ("xyxy", "xtl ytl xbr ybr"),
    ("xyxy", "left top right bottom"),
    ("xywh", "left top width height"),
    ("xywh", "xmin ymin width height"),
    ("xywh", "x1 y1 width height"),
    ("cxcywh", "cx cy width height"),
    ("cxcywh", "xc yc width height"),
    ("cxcywh", "xcenter ycenter width height"),
    ("cxcywh", "centerx centery width height"),
    ("xywh", "x y width height"),
]
_FRAME_INDEX_NAMES = ("frameindex", "frameidx")
_FRAME_NAMES = (*_FRAME_INDEX_NAMES, "frame", "frameid", "framenumber", "framenum", "frameno")
_TRACK_NAMES = ("trackid", "trackerid", "track", "objectid", "targetid", "instanceid", "id")
_SCORE_NAMES = ("confidence", "conf", "score", "consider")
_CLASS_ID_NAMES = ("classid", "categoryid")
_CLASS_NAMES = ("classname", "categoryname", "class", "cls", "category", "label")
_VIDEO_NAMES = ("video", "videoid", "videoname", "sequence", "clip")


class BoxColumns(NamedTuple):
    """The coordinate convention of a table's boxes, and the indices of their four columns."""

    format: BoxFormat
    indices: list[int]


class _Columns(NamedTuple):
    """The index of each column, or None if the header does not have it."""

    frame: int | None
    track: int | None
    score: int | None
    class_id: int | None
    class_name: int | None
    video: int | None


def find_box_columns(line: Line) -> BoxColumns | None:
    """Return the box columns that `line` names, or None if it names no complete set."""
    names = _normalize_names(line)
    for box_format, required in _BOX_NAMES:
        if set(required.split()) <= set(names):
            return BoxColumns(box_format, [names.index(name) for name in required.split()])
    return None


def parse_rows(header: Line, lines: Iterable[Line], on_warning: WarningCallback) -> BoxTable:
    """Parse `lines` with the columns that `header` names.

    Frames count from 1, unless their column is named as an index or contains 0.
    """
    names, box_columns = _normalize_names(header), find_box_columns(header)
    assert box_columns is not None
    data = list(lines)
    with prefix_errors(f"line {header.number}"):
        columns = _find_columns(header, data, box_columns, on_warning)
    assert columns.frame is not None
    if len(videos := sorted({_get_cell(line, columns.video) for line in data})) > 1:
        raise ValueError(f"has rows of {videos[0]!r} and {videos[1]!r}; use one file per video")
    rows = []
    for line in data:
        with prefix_errors(f"line {line.number}"):
            if len(line.cells) > len(names):
                raise ValueError(f"has {len(line.cells)} columns, but the header has {len(names)}")
            frame, box = line.parse_integer(columns.frame), _parse_box(line, box_columns)
            track_id, confidence = UNTRACKED, -1.0
            if columns.track is not None and _get_cell(line, columns.track):
                track_id = line.parse_integer(columns.track)
            if columns.score is not None and _get_cell(line, columns.score):
                confidence = line.parse_number(columns.score)
        rows.append(BoxRow(line.number, frame, track_id, box, score=confidence))
    class_ids, class_names = _parse_classes(data, columns)
    if rows and all(max(row.box.xywh) <= 1 for row in rows):
        raise ValueError("its coordinates are all at most 1; expected pixels, not fractions")
    is_index = names[columns.frame] in _FRAME_INDEX_NAMES or any(not r.frame_index for r in rows)
    first_frame = 0 if is_index else 1
    # MOT's columns with MOT's frame numbers have MOT's pixel origin, (1, 1).
    origin = first_frame if box_columns.format == "xywh" else 0
    is_ground_truth = are_flags([row.score for row in rows])
    rows = [
        _convert_row(row._replace(class_id=class_id), first_frame, origin, is_ground_truth)
        for row, class_id in zip(rows, class_ids, strict=True)
    ]
    is_mot17 = is_ground_truth and "visibility" in names and set(class_ids) <= MOT17_CLASSES.keys()
    if is_mot17 and not class_names:
        return BoxTable(rows, MOT17_CLASSES, first_frame)
    return BoxTable(rows, class_names, first_frame, has_name_column=bool(class_names))


def _normalize_names(line: Line) -> list[str]:
    """Drop case, punctuation, the unit `px` and a box prefix: `BB_Left (px)` becomes `left`."""
    names = (re.sub(r"\(px\)|[\W_]", "", cell.lower()) for cell in line.cells)
    names = (re.sub(r"^(bbox|box|bb)", "", name) for name in names)
    return [{"w": "width", "h": "height"}.get(name, name) for name in names]


def _find_columns(
    header: Line, lines: Sequence[Line], box_columns: BoxColumns, on_warning: WarningCallback
) -> _Columns:
    """Find the columns other than the box in `header`, and warn about the unused ones.

    Raise ValueError if there is no frame column, a used name is repeated, or an unrecognized column
    may be the track id.
    """
    names = _normalize_names(header)
    roles = _FRAME_NAMES, _TRACK_NAMES, _SCORE_NAMES, _CLASS_ID_NAMES, _CLASS_NAMES, _VIDEO_NAMES
    columns = _Columns(
        *(next((names.index(name) for name in role if name in names), None) for role in roles)
    )
    has_numeric_class = all(is_number(_get_cell(line, columns.class_name)) for line in lines)
    if "name" in names and columns.class_id is None and has_numeric_class:
        # Ultralytics' tables have the id in `class` and the name in `name`.
        columns = columns._replace(class_id=columns.class_name, class_name=names.index("name"))
    if columns.frame is None:
        raise ValueError("the header has no column `frame` (from 1) or `frame_index` (from 0)")
    used = {*box_columns.indices, *(index for index in columns if index is not None)}
    if repeated := [index for index in sorted(used) if names.count(names[index]) > 1]:
        raise ValueError(f"the header has two columns {header.cells[repeated[0]]!r}")
    unused = [cell for index, cell in enumerate(header.cells) if cell and index not in used]
    id_names = [cell for cell in unused if re.search(r"([\W_][iI]|I)[dD]$", cell)]
    if columns.track is None and id_names:
        raise ValueError(
            f"name the column {id_names[0]!r} `id` if it is the track id, or remove it"
        )
    if unused:
        on_warning(f"these columns are not read: {', '.join(unused)}")
    return columns


def _get_cell(line: Line, column: int | None) -> str:
    """Return the cell at index `column`, or "" if `column` is None or past the end of `line`."""
    return line.cells[column] if column is not None and column < len(line.cells) else ""


def _parse_box(line: Line, columns: BoxColumns) -> Box:
    """Return the box in the `columns` of `line`. Raise ValueError if xyxy corners are reversed."""
    x, y, third, fourth = map(line.parse_number, columns.indices)
    if columns.format == "xywh":
        return Box.from_xywh(x, y, third, fourth)
    if columns.format == "cxcywh":
        return Box.from_xywh(x - third / 2, y - fourth / 2, third, fourth)
    if third < x or fourth < y:
        raise ValueError(f"the corner ({third:g}, {fourth:g}) lies before ({x:g}, {y:g})")
    return Box(x, y, third, fourth)


def _parse_classes(
    lines: Sequence[Line], columns: _Columns
) -> tuple[list[int | None], dict[int, str]]:
    """Return each line's class id, and the names by id. A column of numbers holds ids.

    Every id is None if the table has no classes, or only empty cells and -1.
    """
    id_column, name_column = columns.class_id, columns.class_name
    cells = {_get_cell(line, name_column) for line in lines}
    if id_column is None and all(map(is_number, cells)):
        id_column, name_column = name_column, None
    has_names = name_column is not None and any(cells)
    if not has_names and {_get_cell(line, id_column) for line in lines} <= {"", "-1"}:
        return [None] * len(lines), {}
    classes = CategoryRegistry()
    class_ids: list[int | None] = []
    names: dict[int, str] = {}
    for line in lines:
        with prefix_errors(f"line {line.number}"):
            if has_names:
                category = classes.get_or_add(_get_cell(line, name_column))
                class_id = category.id
            if id_column is not None:
                class_id = line.parse_integer(id_column)
            if has_names and names.setdefault(class_id, category.name) != category.name:
                raise ValueError(f"class {class_id} is {names[class_id]!r} and {category.name!r}")
        class_ids.append(class_id)
    return class_ids, names


def _convert_row(row: BoxRow, first_frame: int, origin: int, is_ground_truth: bool) -> BoxRow:
    """Return `row` with `first_frame` and the pixel `origin` subtracted, so both count from 0.

    If `is_ground_truth`, its confidence is a flag: the score becomes 1, and 0 marks it as ignored.
    """
    score, is_ignored = convert_confidence(row.score, is_ground_truth)
    box = Box(*(edge - origin for edge in row.box))
    return row._replace(
        frame_index=row.frame_index - first_frame, box=box, score=score, is_ignored=is_ignored
    )
