"""Decoding of videos, images and pipes to RGB frames."""
