"""Format-independent label handling, shared by the readers and writers."""
