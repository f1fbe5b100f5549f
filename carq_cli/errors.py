"""Errors that a user can act on, and the warning callback. The CLI prints each as one line."""

from collections.abc import Callable

WarningCallback = Callable[[str], None]
"""Receives a one-line message."""


def ignore_warning(text: str) -> None:
    """Discard `text`. This is the default `WarningCallback`."""


class CarqError(Exception):
    """Bad input or environment. The message names the file and the cause. Exit status 1."""


class FileConflictError(CarqError):
    """An output file exists, and only `overwrite` allows replacing it."""


class UsageError(CarqError):
    """Options that cannot work, whatever the input. Exit status 2."""
