"""Splits delimited text into lines of cells, and converts cells to numbers."""

import csv
import io
from collections.abc import Iterator
from typing import NamedTuple

_MIN_DELIMITER_COUNT = 4
_MAX_MAGNITUDE = 1e9


class Line(NamedTuple):
    """One non-blank line of a table."""

    number: int
    """In the file, from 1."""
    cells: list[str]
    """Stripped, and without trailing empty cells."""
    has_decimal_comma: bool

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")

    def parse_number(self, column: int) -> float:
        """Return the cell at index `column` as a finite number, or raise ValueError."""
        cell = self.cells[column] if column < len(self.cells) else ""
        text = cell.replace(",", ".") if self.has_decimal_comma else cell
        try:
            if abs(value := float(text)) < _MAX_MAGNITUDE:
                return value
        except ValueError:
            pass
        raise ValueError(f"column {column + 1} is {cell[:40]!r}, not a number within ±1e9")

    def parse_integer(self, column: int) -> int:
        """Return the cell at index `column` as an integer, or raise ValueError."""
        if (value := self.parse_number(column)) % 1:
            raise ValueError(f"column {column + 1} is {self.cells[column]!r}, not an integer")
        return int(value)


def is_number(cell: str) -> bool:
    """Return whether `cell` parses as a float, with a decimal point or comma."""
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def find_delimiter(text: str) -> str:
    """Return the delimiter of the first line that has enough columns for a box, or else a space."""
    for line in io.StringIO(text):
        for delimiter in ";\t,":
            if line.strip("\t ").count(delimiter) >= _MIN_DELIMITER_COUNT:
                return delimiter
    return " "


def split_lines(text: str, delimiter: str) -> Iterator[Line]:
    """Yield the non-blank lines of `text`, split into cells at `delimiter`."""
    if delimiter == " ":
        text = text.replace("\t", " ")
    # Without `strict`, an unclosed quote would swallow the remaining rows.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Line(reader.line_num, cells, has_decimal_comma=delimiter == ";")
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from error
