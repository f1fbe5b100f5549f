"""Extracts the zip files that CVAT, Roboflow and Label Studio export."""

import atexit
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from carq_cli.errors import CarqError
from carq_cli.storage.files import check_relative_path, wrap_read_errors

MAX_COMPRESSION_RATIO = 100
"""The maximum ratio of extracted to compressed size, after `BASE_SIZE_LIMIT_BYTES`."""
BASE_SIZE_LIMIT_BYTES = 16 << 20


def create_temporary_directory(name: str) -> Path:
    """Create an empty directory called `name`, which is removed when carq exits."""
    parent = Path(tempfile.mkdtemp(prefix="carq-"))
    atexit.register(shutil.rmtree, parent, ignore_errors=True)
    directory = parent / (name.strip(".") or "archive")
    directory.mkdir()
    return directory


@contextmanager
def extract_temporarily(path: Path) -> Iterator[Path]:
    """Extract the zip file `path`, and yield the directory of its contents.

    The directory remains until carq exits, because images are read later. A CarqError raised in the
    block names `path` in place of that directory.
    """
    directory = create_temporary_directory(path.stem)
    with wrap_read_errors(path):
        try:
            _extract_zip(path, directory)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(f"not a zip file, or a damaged one: {error}") from error
    try:
        yield directory
    except CarqError as error:
        raise type(error)(str(error).replace(str(directory), str(path))) from error


def _extract_zip(path: Path, directory: Path) -> None:
    """Extract `path` into `directory`, after checking its compression, size and member paths."""
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if not m.is_dir() and "__MACOSX" not in m.filename]
        for member in members:
            # The other methods unpack without bound, whatever size the archive declares.
            if member.flag_bits & 0x61 or member.compress_type not in (0, zipfile.ZIP_DEFLATED):
                raise ValueError("is encrypted or compressed in an unusual way; unzip it yourself")
        total_bytes = sum(member.file_size for member in members)
        if total_bytes > BASE_SIZE_LIMIT_BYTES + MAX_COMPRESSION_RATIO * path.stat().st_size:
            raise ValueError(
                f"would unpack to {total_bytes:,} bytes; if you trust it, unzip it yourself"
            )
        if total_bytes > shutil.disk_usage(directory).free / 2:
            raise ValueError(f"is too large to unpack in {directory.parents[1]}; unzip it yourself")
        for member in members:
            target = directory / check_relative_path(member.filename)
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, target.open("wb") as out:
                shutil.copyfileobj(source, out)
