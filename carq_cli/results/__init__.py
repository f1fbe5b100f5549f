"""The metadata of a result directory: its record and its edit history."""
