"""SHA-256 digests of files and paths. They are stored, so each algorithm must stay as it is."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

MAX_HASHED_BYTES = 1 << 30
"""A larger file is identified by size and modification time: a run may read only part of it."""
MAX_SAMPLED_BYTES = 64 << 20
_BLOCK_BYTES = 4096
_MAX_SAMPLES_PER_FILE = 256
"""Each sample costs a seek."""


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the contents of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_path_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the resolved `path` itself, without reading the file."""
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def compute_stat_digest(files: Iterable[Path]) -> str:
    """Hash the names, sizes and timestamps of `files`, without reading them.

    The digest changes with any write, but also with a copy or a `touch`.
    """
    hasher = hashlib.sha256()
    for file in files:
        stat = file.stat()
        hasher.update(ascii((file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return hasher.hexdigest()


def compute_files_digest(files: Iterable[Path], original_name: str | None = None) -> str:
    """Hash the names and contents of `files`. `original_name` replaces a renamed file's name.

    A file above `MAX_HASHED_BYTES` contributes its size and modification time, not its contents.
    """
    hasher = hashlib.sha256()
    for file in files:
        stat = file.stat()
        is_large = stat.st_size > MAX_HASHED_BYTES
        content = (stat.st_size, int(stat.st_mtime)) if is_large else compute_file_digest(file)
        hasher.update(ascii((original_name or file.name, content)).encode())
    return hasher.hexdigest()


def compute_sampled_digest(files: Sequence[Path]) -> str:
    """Hash the contents of `files`, not their names, reading about `MAX_SAMPLED_BYTES` at most.

    It is checked whenever a result is opened. So a file larger than its share of that limit
    contributes its size and evenly spaced samples, which any re-encoding changes.
    """
    hasher = hashlib.sha256()
    blocks_per_file = max(MAX_SAMPLED_BYTES // _BLOCK_BYTES // max(len(files), 1), 3)
    for file in files:
        size = file.stat().st_size
        hasher.update(b"%d:" % size)
        with file.open("rb") as stream:
            if size <= blocks_per_file * _BLOCK_BYTES:
                hasher.update(stream.read())
                continue
            sample_count = min(blocks_per_file, _MAX_SAMPLES_PER_FILE)
            sample_bytes = blocks_per_file // sample_count * _BLOCK_BYTES
            for index in range(sample_count):
                stream.seek((size - sample_bytes) * index // (sample_count - 1))
                hasher.update(stream.read(sample_bytes))
    return hasher.hexdigest()[:32]
