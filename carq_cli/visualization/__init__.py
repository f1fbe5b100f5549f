"""Mask overlays and the preview video."""
