"""The hidden file that lists the files that exports wrote, with their digests and sources."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from carq_cli.storage.digests import compute_file_digest, compute_path_digest
from carq_cli.storage.files import (
    check_relative_path,
    encode_json,
    wrap_read_errors,
    write_bytes_atomically,
)
from carq_cli.storage.migrations import migrate_manifest, read_versioned_json

VERSION = 2
_DIGEST_LENGTH = 32


class ManifestEntry(NamedTuple):
    """One exported file: its digest as written, and the keys of the sources that it came from."""

    digest: str
    sources: frozenset[str]
    has_all_sources: bool = True
    """If False, the file may have come from other sources too, so it is never deleted as stale."""


class _FileGroup(msgspec.Struct, omit_defaults=True):
    sources: list[str]
    """Empty if unknown."""
    files: dict[str, str]
    """Each file's digest, by its path relative to the manifest's directory."""
    first_source: str = ""
    """Set only by `migrate_manifest`."""


class _Manifest(msgspec.Struct):
    format_version: int = VERSION
    groups: list[_FileGroup] = []


def compute_entry_digest(path: Path) -> str:
    """Return the `ManifestEntry.digest` of the file `path`."""
    return compute_file_digest(path)[:_DIGEST_LENGTH]


def compute_source_key(path: Path) -> str:
    """Return the key that identifies the source `path` in a manifest without revealing it."""
    return compute_path_digest(path)[:_DIGEST_LENGTH]


def read_manifest(path: Path) -> dict[Path, ManifestEntry]:
    """Return the entries of the manifest `path` whose files still exist, or none without one."""
    if not path.exists():
        return {}
    manifest = read_versioned_json(path, _Manifest, VERSION, migrate_manifest, "format_version")
    entries = {}
    with wrap_read_errors(path):
        for group in manifest.groups:
            sources = frozenset(group.sources or [group.first_source])
            for name, digest in group.files.items():
                file = path.parent / check_relative_path(name)
                entries[file] = ManifestEntry(digest, sources, bool(group.sources))
    return {file: entry for file, entry in entries.items() if file.is_file()}


def write_manifest(entries: dict[Path, ManifestEntry], path: Path) -> None:
    """Write `entries`, whose files are under the parent of `path`, to the manifest `path`."""
    groups: dict[frozenset[str], _FileGroup] = {}
    for file, entry in entries.items():
        sources = entry.sources if entry.has_all_sources else frozenset()
        if sources not in groups:
            groups[sources] = _FileGroup(sorted(sources), {})
        groups[sources].files[file.relative_to(path.parent).as_posix()] = entry.digest
    document = msgspec.to_builtins(_Manifest(groups=[*groups.values()]))
    write_bytes_atomically(path, encode_json(document))
