"""Detection of truncated files, for containers whose FFmpeg demuxer ends without an error."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from carq_cli.storage.files import wrap_read_errors

_UNKNOWN_RIFF_SIZES = 0, 2**32 - 1
_OGG_END_OF_STREAM = 4


def is_truncated(path: Path, format_name: str) -> bool:
    """Return whether the file at `path` ends before the end that its structure declares.

    `format_name` is the name of its FFmpeg demuxer. Formats without a check give False.
    """
    if (check := _CHECKS.get(format_name.partition(",")[0])) is None:
        return False
    with wrap_read_errors(path), path.open("rb") as file:
        try:
            return check(file, file.seek(0, os.SEEK_END))
        except struct.error:  # the file ends within a header
            return True


def _read_fields(file: BinaryIO, offset: int, layout: str) -> tuple:
    """Unpack the `struct` format `layout` at byte `offset`. Raise `struct.error` if too short."""
    file.seek(offset)
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _is_avi_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return whether a chunk of the AVI `file` extends past `file_size` bytes.

    An AVI written to a pipe has sizes only on its innermost chunks.
    """
    offset = riff_end = 0
    while offset < file_size:
        file.seek(offset)
        if offset >= riff_end and file.read(4) != b"RIFF":  # trailing data is not part of the AVI
            return False
        tag, size = _read_fields(file, offset, "<4sI")
        if tag == b"idx1" or not tag.replace(b" ", b"").isalnum():  # the index, or padding
            return False
        if tag == b"RIFF":
            riff_end = file_size if size in _UNKNOWN_RIFF_SIZES else offset + 8 + size
        if tag == b"RIFF" or (tag == b"LIST" and size in _UNKNOWN_RIFF_SIZES):
            offset += 12
        elif offset + 8 + size > file_size:
            return True
        else:
            offset += 8 + size + size % 2
    return False


def _is_asf_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return whether the data object of the ASF `file` extends past `file_size` bytes."""
    (header_size,) = _read_fields(file, 16, "<Q")
    (data_size,) = _read_fields(file, min(header_size, file_size) + 16, "<Q")
    return bool(header_size + data_size > file_size)


def _is_ogg_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return whether a logical stream of the Ogg `file` lacks a complete end-of-stream page."""
    offset, open_streams = 0, set()
    while offset + 27 <= file_size:
        magic, flags, serial, segment_count = _read_fields(file, offset, "<4sxB8xI8xB")
        if magic != b"OggS":
            break
        offset += 27 + segment_count + sum(file.read(segment_count))
        open_streams.add(serial)
        if flags & _OGG_END_OF_STREAM and offset <= file_size:
            open_streams.remove(serial)
    return bool(open_streams)


def _is_flv_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return whether the FLV metadata's `filesize` exceeds `file_size`. A live stream has none."""
    file.seek(0)
    _, key, value = file.read(4096).partition(b"\x00\x08filesize\x00")
    return bool(key) and struct.unpack(">d", value[:8].ljust(8, b"\0"))[0] > file_size


def _is_mp4_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return whether an `mdat` or `moof` box of the MP4 `file` extends past `file_size` bytes.

    Other boxes may be a camera's trailing data.
    """
    offset = 0
    while offset + 8 <= file_size:
        size, tag = _read_fields(file, offset, ">I4s")
        if size == 1:
            (size,) = _read_fields(file, offset + 8, ">Q")
        if size < 8:  # the box extends to the end of the file
            break
        offset += size
        if offset > file_size:
            return tag in (b"mdat", b"moof")
    return False


def _is_apng_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return False if the chunks of the PNG `file` reach `IEND`, or else raise `struct.error`."""
    offset, tag = 8, b""
    while tag != b"IEND":
        size, tag = _read_fields(file, offset, ">I4s")
        offset += 12 + size
    return False


def _is_gif_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return whether the GIF `file` ends at a frame's terminator, with no trailer after it.

    The decoder detects truncation elsewhere.
    """
    file.seek(max(file_size - 4096, 0))
    tail = file.read()
    return tail.endswith(b"\0") and not tail.rstrip(b"\0").endswith(b"\0;")


_CHECKS: dict[str, Callable[[BinaryIO, int], bool]] = {
    "apng": _is_apng_truncated,
    "asf": _is_asf_truncated,
    "avi": _is_avi_truncated,
    "flv": _is_flv_truncated,
    "gif": _is_gif_truncated,
    "mov": _is_mp4_truncated,
    "ogg": _is_ogg_truncated,
}
