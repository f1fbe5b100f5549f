"""The training objectives and their losses."""
