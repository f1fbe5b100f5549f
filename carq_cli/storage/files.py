"""Atomic writes, typed reads that name the file in errors, and the encoding of stored paths."""

import errno
import json
import os
import sys
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from urllib.parse import quote, unquote

import msgspec

from carq_cli.errors import CarqError, UsageError

METADATA_DIRECTORY = Path(".carq")
"""carq's metadata, relative to a result directory."""
RECORD_PATH, EDITS_DIRECTORY = METADATA_DIRECTORY / "record.json", METADATA_DIRECTORY / "edits"
EDIT_JOURNALS_DIRECTORY = METADATA_DIRECTORY / "edit-journals"
_PARTIAL_PREFIX = ".partial-"
_NO_SPACE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
REPLACE_TIMEOUT_SECONDS = 10.0
_REPLACE_RETRY_SECONDS = 0.05


class WriteError(OSError):
    """A failed write of `filename`, formatted as `filename: strerror`."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}"


def check_output_path(output: Path | None) -> None:
    """Raise `UsageError` if `output` is `-`, which conventionally means standard output."""
    if output is not None and str(output) == "-":
        raise UsageError("-o takes a path: carq does not write files to standard output")


def get_partial_path(path: Path) -> Path:
    """Return the temporary name of `path`. It keeps the suffix, which selects some encoders."""
    return path.with_name(_PARTIAL_PREFIX + path.name)


def sync_file(path: Path) -> None:
    """Flush the contents of `path` to disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Raise an out-of-space error as a `WriteError` for `path`, since `write` names no file.

    A nested context's error passes through, unless it names a temporary path.
    """
    try:
        yield
    except OSError as error:
        is_named = isinstance(error, WriteError) and _PARTIAL_PREFIX not in error.filename
        if is_named or error.errno not in _NO_SPACE_ERRNOS:
            raise
        raise WriteError(error.errno, error.strerror, str(path)) from error


def replace_path(source: Path, target: Path) -> None:
    """Rename `source` to `target`, replacing a file of that name.

    Windows refuses while another process has either open, so there the rename is retried for up
    to `REPLACE_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + REPLACE_TIMEOUT_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if sys.platform != "win32":
                raise
            if time.monotonic() >= deadline:
                cause = "cannot be replaced: it is read-only, or open in another program"
                raise WriteError(error.errno, cause, str(target)) from error
        time.sleep(_REPLACE_RETRY_SECONDS)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write; on success the file is flushed to disk and renamed to `path`."""
    partial = get_partial_path(path)
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            sync_file(partial)
            replace_path(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, as `write_atomically` does."""
    with write_atomically(path) as partial:
        partial.write_bytes(content)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Raise I/O and parsing errors as a `CarqError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise CarqError(f"{path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise CarqError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise CarqError(f"{path}: {error}") from error


def read_text(path: Path) -> str:
    """Read `path` as UTF-8 with an optional byte order mark."""
    with wrap_read_errors(path):
        return path.read_text(encoding="utf-8-sig")


def read_json[T](path: Path, schema: type[T]) -> T:
    """Decode the JSON file `path` as `schema`."""
    with wrap_read_errors(path):
        return msgspec.json.decode(read_text(path), type=schema, strict=False)


def read_yaml[T](path: Path, schema: type[T]) -> T:
    """Decode the YAML file `path` as `schema`. Scalars stay text, so `no` and `007` are names."""
    import yaml

    with wrap_read_errors(path):
        try:
            document = yaml.load(read_text(path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from error
        return msgspec.convert(document, schema, strict=False)


def read_toml[T](path: Path, schema: type[T]) -> T:
    """Decode the TOML file `path` as `schema`."""
    with wrap_read_errors(path):
        return msgspec.convert(tomllib.loads(read_text(path)), schema)


def encode_json(value: object) -> bytes:
    """Encode `value` as compact UTF-8 JSON. Surrogates from a file name become `?`."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    return text.encode(errors="replace")


def check_relative_path(name: str) -> str:
    """Return the untrusted path `name` with forward slashes.

    Raise `ValueError` unless it stays inside the directory that it is joined to.
    """
    path = PureWindowsPath(name)  # It parses both separators.
    if path.anchor or ".." in path.parts or not path.parts or "\0" in name:
        raise ValueError(f"the file name {name!r} must be a path inside the dataset's directory")
    return path.as_posix()


def quote_path(path: str | Path) -> str:
    """Percent-encode `path`, so that JSON can store a name that is not valid Unicode."""
    return quote(os.fsencode(path))


def unquote_path(text: str) -> Path:
    """Decode `text` from `quote_path`, dropping null characters."""
    return Path(unquote(text, errors="surrogateescape").replace("\0", ""))


def get_relative_path(path: str | Path, directory: str | Path) -> str:
    """Return `path` relative to `directory`, or "" if it is on another Windows drive."""
    try:
        return os.path.relpath(path, directory)
    except ValueError:
        return ""
