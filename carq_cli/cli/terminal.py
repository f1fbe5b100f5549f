"""Prints to the terminal with users' text escaped."""

import sys
from collections.abc import Iterable, Sequence


def escape_unprintable(text: object) -> str:
    """Return `text` as a string with control characters escaped, so a terminal ignores them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_notice(text: object) -> None:
    """Print `text`, escaped, to stderr."""
    print(escape_unprintable(text), file=sys.stderr)


def print_error(error: object) -> None:
    """Print `error` to stderr, after the program's name, and then each of its notes on a line."""
    print_notice(f"carq: {error}")
    for note in getattr(error, "__notes__", ()):
        print_notice(note)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print `rows` under the column names `header` and an optional `title`, without markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(escape_unprintable(name), overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(escape_unprintable, row))
    if title:
        print(escape_unprintable(title))
    Console(markup=False, emoji=False, highlight=False).print(table)
