"""Track summaries and quality checks, computed from a result's masks."""
