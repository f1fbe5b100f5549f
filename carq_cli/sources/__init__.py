"""Pairing of labels with their images and videos."""
