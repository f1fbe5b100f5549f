"""Network definitions. Nothing in this package reads a file or prints."""
