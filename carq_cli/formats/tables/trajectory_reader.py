"""Reads the table of `--to csv`, also after it was edited and saved in a spreadsheet."""

import io
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from carq_cli.annotations import Box
from carq_cli.attributes import OCCLUDED_KEY, RESERVED_KEYS, resolve_key
from carq_cli.formats.tables.cells import Line, split_lines
from carq_cli.formats.tables.header import find_box_columns
from carq_cli.formats.tables.table import BoxRow, BoxTable
from carq_cli.formats.tables.text_cells import (
    FIXED_COLUMNS,
    normalize_column_name,
    to_attribute_key,
    unescape_cell,
)
from carq_cli.labels.builders import index_by_id, prefix_errors
from carq_cli.labels.image_labels import CategoryRegistry

_MAX_TITLE_LINES = 20
_BOX_COLUMNS = ("left", "top", "width", "height")


class TrajectoryRow(NamedTuple):
    """One object in one frame. A missing column gives empty text, no `box`, or a `score` of 1."""

    line_number: int
    video: str
    frame_index: int
    track_id: int
    class_name: str
    score: float
    box: Box | None
    attributes: Mapping[str, str]


class TrajectoryHeader(NamedTuple):
    """The header line of a table that has the columns `frame` and `id`."""

    line: Line
    delimiter: str
    known_keys: Sequence[str] = ()
    """The attribute keys that a column may spell in another case."""

    @property
    def is_from_carq(self) -> bool:
        """Whether it has columns that only `--to csv` writes, so that frames count from 0."""
        names = [normalize_column_name(cell) for cell in self.line.cells]
        return "major_axis" in names or names[:4] == list(FIXED_COLUMNS[:4])

    @property
    def has_boxes(self) -> bool:
        """Whether it names the columns of a box, in any convention."""
        return find_box_columns(self.line) is not None

    def find_attribute_columns(self) -> dict[str, int]:
        """Return the index of each attribute's column, by key. pandas' index is no attribute."""
        keys = (
            (resolve_key(to_attribute_key(cell), self.known_keys), index)
            for index, cell in enumerate(self.line.cells)
            if normalize_column_name(cell) not in FIXED_COLUMNS
            and not re.fullmatch(r"|Unnamed: \d+", cell)
        )
        columns = index_by_id(keys, "the column")
        if reserved_keys := columns.keys() & RESERVED_KEYS:
            raise ValueError(f"CVAT and COCO reserve the key {min(reserved_keys)!r}; rename it")
        return columns


def find_header(text: str) -> TrajectoryHeader | None:
    """Return the line near the start of `text` that has the cells `frame` and `id`, or None."""
    for number, line in enumerate(islice(io.StringIO(text), _MAX_TITLE_LINES), 1):
        for delimiter in ",;\t":
            if {"frame", "id"} <= {cell.strip('" \n').lower() for cell in line.split(delimiter)}:
                header = next(split_lines(line, delimiter))._replace(number=number)
                return TrajectoryHeader(header, delimiter)
    return None


def parse_rows(text: str, header: TrajectoryHeader) -> list[TrajectoryRow]:
    """Return the rows of `text` below `header`. Raise ValueError for a bad or repeated one."""
    with prefix_errors(f"line {header.line.number}"):
        names = (
            (normalize_column_name(cell), index) for index, cell in enumerate(header.line.cells)
        )
        columns = index_by_id((pair for pair in names if pair[0] in FIXED_COLUMNS), "the column")
        attribute_columns = header.find_attribute_columns()
    rows: dict[tuple[str, int, int], TrajectoryRow] = {}
    for line in split_lines(text, header.delimiter):
        if line.number <= header.line.number or line.cells == header.line.cells:
            continue
        with prefix_errors(f"line {line.number}"):
            if len(line.cells) > (column_count := len(header.line.cells)):
                raise ValueError(
                    f"has {len(line.cells)} columns, but the header has {column_count}"
                )
            row = _parse_row(line, columns, attribute_columns)
            if rows.setdefault((row.video, row.frame_index, row.track_id), row) is not row:
                raise ValueError(f"id {row.track_id} appears twice in frame {row.frame_index}")
    return list(rows.values())


def _parse_row(
    line: Line, columns: Mapping[str, int], attribute_columns: Mapping[str, int]
) -> TrajectoryRow:
    """Parse `line`. `columns` and `attribute_columns` give cell indices by name and by key."""
    cells = dict(enumerate(line.cells))
    video, class_name, score, *box_cells = (
        cells.get(columns.get(name, -1), "") for name in ("video", "class", "score", *_BOX_COLUMNS)
    )
    box = (line.parse_number(columns[name]) for name in _BOX_COLUMNS)
    attributes = {
        key: unescape_cell(cells[i]) for key, i in attribute_columns.items() if cells.get(i)
    }
    if attributes.get(OCCLUDED_KEY) == "TRUE":  # as Excel saves the flag
        attributes[OCCLUDED_KEY] = "true"
    return TrajectoryRow(
        line.number,
        unescape_cell(video),
        line.parse_integer(columns["frame"]),
        line.parse_integer(columns["id"]),
        unescape_cell(class_name),
        line.parse_number(columns["score"]) if score else 1.0,
        Box.from_xywh(*box) if all(box_cells) else None,
        attributes,
    )


def to_box_table(rows: list[TrajectoryRow]) -> BoxTable:
    """Return the `rows` that have a box. Raise ValueError if they are of several videos."""
    if len(videos := sorted({row.video for row in rows})) > 1:
        raise ValueError(f"has rows of {videos[0]!r} and {videos[1]!r}; use one file per video")
    classes, box_rows = CategoryRegistry(), []
    for row in rows:
        if row.box:
            class_id = classes.get_or_add(row.class_name or "object").id
            fields = row.line_number, row.frame_index, row.track_id, row.box, class_id, row.score
            box_rows.append(BoxRow(*fields, attributes=row.attributes))
    return BoxTable(box_rows, {c.id: c.name for c in classes}, first_frame=0, has_name_column=True)
