"""Stateless operations on boxes, masks and frames."""
