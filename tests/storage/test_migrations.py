"""Version 1 records and manifests, which are migrated when they are loaded."""

import hashlib

import pytest
from formats_helpers import write_file

from carq_cli.errors import CarqError
from carq_cli.results.record import read_record, write_record
from carq_cli.storage.destination import ExportDestination


def hash_bytes(content):
    return hashlib.sha256(content).hexdigest()[:32]


def export_text(path, source, text):
    with ExportDestination(path, source, overwrite=False).stage_files() as staging_directory:
        (staging_directory / path.name).write_text(text)


def test_a_version_1_record_loses_only_its_fingerprint(tmp_path):
    stored = {"version": 1, "input": "/a", "route": "../a", "model_fingerprint": "1f", "frames": 3}
    record = read_record(path := write_file(tmp_path / "record.json", stored))
    assert (record.version, record.model_fingerprint, record.frames) == (2, "", 3)
    write_record(record, path)
    assert read_record(path) == record


def test_a_version_1_manifest_lets_its_source_replace_files_but_delete_none(tmp_path):
    source = tmp_path / "source.json"
    path, other_path = (write_file(tmp_path / "out" / name, "old") for name in ("a.txt", "b.txt"))
    manifest = {
        "format_version": 1,
        "source": hash_bytes(bytes(source.resolve())),
        "files": dict.fromkeys(["a.txt", "b.txt"], hash_bytes(b"old")),
    }
    write_file(tmp_path / "out/.a.txt.carq", manifest)
    with pytest.raises(CarqError, match="came from another source"):
        export_text(path, tmp_path / "other.json", "other")
    for text in "new", "newer":
        export_text(path, source, text)
        assert (path.read_text(), other_path.read_text()) == (text, "old")


def test_a_newer_manifest_is_rejected(tmp_path):
    write_file(tmp_path / ".a.txt.carq", {"format_version": 3, "groups": "of another type"})
    with pytest.raises(CarqError, match=r"\.a\.txt\.carq: written by a newer carq"):
        export_text(tmp_path / "a.txt", tmp_path / "source.json", "new")
