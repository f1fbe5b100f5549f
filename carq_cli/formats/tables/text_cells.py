"""The column names and text cells of `--to csv`, which its writer and its reader share."""

import re

FIXED_COLUMNS = (
    *("video", "frame", "time", "id", "class", "score", "x", "y", "area"),
    *("left", "top", "width", "height", "angle", "major_axis", "minor_axis", "speed"),
)
_ATTRIBUTE_PREFIX = "attribute:"
_FORMULA = re.compile(r"'*(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")
"""Matches text that a spreadsheet would evaluate, after any apostrophes. A number is harmless."""


def escape_cell(text: str) -> str:
    """Return `text`, after an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_cell(cell: str) -> str:
    """Return the text that `escape_cell` turned into `cell`."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def normalize_column_name(cell: str) -> str:
    """Return the header `cell` spelled as in `FIXED_COLUMNS`: `Major Axis` is `major_axis`."""
    return cell.lower().replace(" ", "_")


def to_column_name(key: str) -> str:
    """Return the header cell of the attribute `key`, which never equals a fixed column's."""
    is_ambiguous = normalize_column_name(key) in FIXED_COLUMNS or key.startswith(_ATTRIBUTE_PREFIX)
    return _ATTRIBUTE_PREFIX + key if is_ambiguous else escape_cell(key)


def to_attribute_key(column_name: str) -> str:
    """Return the key that `to_column_name` turned into `column_name`."""
    return unescape_cell(column_name).removeprefix(_ATTRIBUTE_PREFIX)
