"""Checks the version of stored metadata, and migrates version 1 documents when they are loaded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from carq_cli.errors import CarqError
from carq_cli.storage.files import read_json, wrap_read_errors

type JsonObject = dict[str, Any]


def check_stored_version(path: Path, version: int, max_version: int) -> None:
    """Raise `CarqError` if `version`, read from `path`, is above `max_version`."""
    if version > max_version:
        raise CarqError(
            f"{path}: written by a newer carq (format version {version}, and this carq reads up "
            f"to {max_version}); upgrade carq"
        )


def read_versioned_json[T](
    path: Path,
    schema: type[T],
    current_version: int,
    migrate_version_1: Callable[[JsonObject], JsonObject] | None = None,
    version_key: str = "version",
) -> T:
    """Decode the JSON object in `path` as `schema`, which describes `current_version`.

    If its `version_key` is 1, it is passed through `migrate_version_1` first. A version above
    `current_version` raises `CarqError`.
    """
    document = read_json(path, dict[str, Any])
    with wrap_read_errors(path):
        version = msgspec.convert(document.get(version_key, current_version), int, strict=False)
        check_stored_version(path, version, current_version)
        if version == 1 and migrate_version_1:
            document = migrate_version_1(document)
        return msgspec.convert(document, schema, strict=False)


def migrate_record(record: JsonObject) -> JsonObject:
    """Convert a result's `record` from version 1 to version 2.

    Its model fingerprint used an algorithm that is gone, so it becomes empty, meaning unknown.
    The missing `digests` and `stuff` take their defaults, which also mean unknown.
    """
    return record | {"version": 2, "model_fingerprint": ""}


def migrate_manifest(manifest: JsonObject) -> JsonObject:
    """Convert an export's `manifest` from version 1 to version 2.

    Version 1 names only the export's first source, so its files form one group whose full list of
    sources is unknown.
    """
    files, first_source = manifest.get("files", {}), manifest.get("source", "")
    group = {"sources": [], "files": files, "first_source": first_source}
    return {"format_version": 2, "groups": [group]}
