"""Delimited text with one box per row: CSV with a header, or a known layout without one."""

from itertools import chain
from pathlib import Path

from carq_cli.errors import WarningCallback, ignore_warning
from carq_cli.formats.tables import header, layouts, trajectory_reader
from carq_cli.formats.tables.cells import Line, find_delimiter, is_number, split_lines
from carq_cli.formats.tables.table import BoxTable
from carq_cli.storage.files import read_text, wrap_read_errors

__all__ = ["BoxTable", "read_table"]

_MIN_HEADER_CELLS = 5


def read_table(
    path: Path, frame_count: int | None = None, on_warning: WarningCallback = ignore_warning
) -> BoxTable:
    """Read every row of `path`. Frames at or past `frame_count` are refused."""
    with wrap_read_errors(path):
        table = _parse_text(read_text(path), on_warning)
        table.validate_rows(frame_count)
    return table


def _parse_text(text: str, on_warning: WarningCallback) -> BoxTable:
    """Parse `text` by its header row or, if it has none, as a MOT or KITTI layout.

    Leading titles and comments are skipped. Text with only comments gives an empty table.
    """
    own_header = trajectory_reader.find_header(text)
    if own_header and own_header.is_from_carq:
        return trajectory_reader.to_box_table(trajectory_reader.parse_rows(text, own_header))
    delimiter = find_delimiter(text)
    lines = split_lines(text, delimiter)
    preamble: list[Line] = []
    for line in lines:
        if header.find_box_columns(line):
            # A row may start with a text column, such as a color, that looks like a comment.
            rows = (row for row in lines if not row.is_comment or any(map(is_number, row.cells)))
            return header.parse_rows(line, rows, on_warning)
        if is_number(line.cells[0]):
            _reject_unknown_header(preamble, len(line.cells))
            rows = (row for row in lines if not row.is_comment)
            return layouts.parse_rows(line, chain([line], rows))
        preamble.append(line)
    if content := [line for line in preamble if not line.is_comment]:
        _reject_unknown_header(content, None)
        raise ValueError(
            f"line {content[0].number}: is no row of boxes; {layouts.EXPECTED_LAYOUTS}"
        )
    return BoxTable([])


def _reject_unknown_header(preamble: list[Line], column_count: int | None) -> None:
    """Raise ValueError if a line of `preamble` may be a header with unrecognized column names.

    That is a line of `column_count` cells, or a non-comment of at least `_MIN_HEADER_CELLS`.
    """
    for line in preamble:
        is_wide = sum(map(bool, line.cells)) >= _MIN_HEADER_CELLS
        if len(line.cells) == column_count or (is_wide and not line.is_comment):
            raise ValueError(
                f"line {line.number}: names no box columns; {layouts.EXPECTED_LAYOUTS}"
            )
