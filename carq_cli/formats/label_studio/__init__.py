"""Reads Label Studio's JSON export: a list of tasks, each of one image or video."""
