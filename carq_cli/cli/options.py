"""Parses option values that several commands share."""


def split_list(text: str) -> list[str]:
    """Split the comma-separated `text` into its stripped, nonempty items."""
    return [item.strip() for item in text.split(",") if item.strip()]
