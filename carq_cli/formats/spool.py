"""Collects many byte sequences, such as tracks, in a temporary file during one pass over frames."""

import tempfile
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

MAX_BUFFER_BYTES = 2 << 20


class Spool:
    """Byte sequences by key, which move from memory to `file` above `MAX_BUFFER_BYTES`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._buffers: dict[Hashable, bytearray] = defaultdict(bytearray)
        self._buffered_bytes = 0
        self._extents: dict[Hashable, array[int]] = defaultdict(lambda: array("q"))

    def append_bytes(self, key: Hashable, data: bytes) -> None:
        """Append `data` to the sequence `key`."""
        self._buffers[key] += data
        self._buffered_bytes += len(data)
        if self._buffered_bytes > MAX_BUFFER_BYTES:
            for buffer_key, buffer in self._buffers.items():
                self._extents[buffer_key].extend((self._file.tell(), self._file.write(buffer)))
            self._buffers.clear()
            self._buffered_bytes = 0

    def iter_chunks(self, key: Hashable) -> Iterator[bytes]:
        """Yield the sequence `key` in chunks. Nothing may be appended to the spool afterwards."""
        extents = self._extents[key]
        for offset, size in zip(extents[::2], extents[1::2], strict=True):
            self._file.seek(offset)
            yield self._file.read(size)
        yield bytes(self._buffers[key])


class SpooledJsonLists:
    """JSON lists by key, stored in a `Spool`. Skipped positions are null."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._first_positions: dict[Hashable, int] = {}
        self._last_positions: dict[Hashable, int] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._last_positions

    def append_values(self, key: Hashable, position: int, values: bytes, count: int) -> None:
        """Append `values`, which is `count` comma-separated JSON values, at `position` of `key`."""
        if key in self._last_positions:
            values = b",null" * (position - self._last_positions[key] - 1) + b"," + values
        else:
            self._first_positions[key] = position
        self._last_positions[key] = position + count - 1
        self._spool.append_bytes(key, values)

    def iter_chunks(self, key: Hashable, length: int) -> Iterator[bytes]:
        """Yield the list `key` as JSON in chunks, padded with nulls to `length` values."""
        if key not in self._last_positions:
            yield b"[%b]" % (b",null" * length)[1:]
            return
        yield b"[" + b"null," * self._first_positions[key]
        yield from self._spool.iter_chunks(key)
        yield b",null" * (length - self._last_positions[key] - 1) + b"]"


@contextmanager
def open_spool(directory: Path) -> Iterator[Spool]:
    """Yield a spool backed by a temporary file in `directory`, since /tmp may be in memory."""
    with tempfile.TemporaryFile(dir=directory) as file:
        yield Spool(file)
