"""Runs a segmenter over a frame source, with a journal to resume from."""
