"""What the loaders that use the optional `transformers` library share."""

MAX_ERROR_LENGTH = 200


def silence_transformers() -> None:
    """Turn off the warnings and progress bars of `transformers`. Raises ImportError without it."""
    from transformers import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def summarize_error(error: Exception) -> str:
    """Return the message of `error` on one line, truncated to `MAX_ERROR_LENGTH` characters."""
    return " ".join(str(error).split())[:MAX_ERROR_LENGTH]
