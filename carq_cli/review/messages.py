"""Words errors and warnings for the page, whose user has no command line."""

import logging
import re

import msgspec

from carq_cli.errors import CarqError

_COMMAND_LINE_ADVICE = re.compile(r"; [^;]*(?:(?<![\w-])(?:--[a-z]|-o\b)|`carq )[^;]*")


def remove_command_line_advice(message: str) -> str:
    """Return `message` without the clauses, each after a semicolon, that name flags or commands."""
    return _COMMAND_LINE_ADVICE.sub("", message)


def describe_error(error: Exception) -> str:
    """Return the message of `error` for the page. An unexpected one is logged too."""
    if not isinstance(error, CarqError | OSError | msgspec.MsgspecError):
        logging.error("unexpected error", exc_info=error)
    return remove_command_line_advice(str(error) or repr(error))
