"""Segmentation with any detector: it prompts on keyframes, and SAM 2 propagates between them."""
