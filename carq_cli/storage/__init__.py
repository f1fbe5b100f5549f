"""Atomic writes, typed reads, digests, locks, migrations, and the manifest of exported files."""
