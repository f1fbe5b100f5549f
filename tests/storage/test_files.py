"""Failed writes: a full disk, and Windows' refusal to replace an open file."""

import errno
import os
import resource
import sqlite3
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from editing_helpers import make_two_track_video, read_video, render_footage, save_result

from carq_cli import formats
from carq_cli.batch import segment
from carq_cli.checkpoints.store import write_tensors
from carq_cli.editing import Result, background_writer, delete
from carq_cli.errors import CarqError
from carq_cli.formats.export import export
from carq_cli.storage import files
from carq_cli.stream.journal import open_journal
from carq_cli.visualization.preview import write_preview


@contextmanager
def limit_file_size(byte_count):
    """Fail each write past `byte_count` as a full disk does: with an errno and no file name."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.fixture
def video(tmp_path):
    return render_footage(make_two_track_video(4), tmp_path / "frames")


@pytest.fixture
def result_directory(video, tmp_path):
    return save_result(video, tmp_path / "result")


@pytest.mark.parametrize("format_name", formats.WRITERS)
def test_a_failed_export_names_its_file(result_directory, tmp_path, format_name):
    with pytest.raises(files.WriteError) as raised, limit_file_size(20):
        export(result_directory, format_name, tmp_path / "out")
    expected_path = tmp_path / "out" / formats.get_writer_spec(format_name).output_name
    if format_name in formats.FOOTAGE_COPY_FORMATS:  # The footage is a directory of frames.
        expected_path = expected_path.with_suffix("")
    assert str(raised.value) == f"{expected_path}: {os.strerror(errno.EFBIG)}"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["preview.mp4", "model.safetensors"])
def test_a_full_disk_names_the_preview_or_checkpoint(video, tmp_path, name):
    files.get_partial_path(path := tmp_path / name).symlink_to("/dev/full")
    with pytest.raises(files.WriteError) as raised:
        if name == "preview.mp4":
            write_preview(video, path)
        else:
            write_tensors(path, {"weight": torch.zeros(3)})
    assert str(raised.value) == f"{path}: No space left on device"


def test_a_failed_segment_names_its_file(video, toy_model, tmp_path, monkeypatch):
    def write_to_full_disk(*arguments):
        Path("/dev/full").write_text("row")

    monkeypatch.setattr("carq_cli.formats.coco_video.write_coco_video", write_to_full_disk)
    (outcome,) = segment(video.source, tmp_path / "out", model=str(toy_model))
    assert outcome.error == f"{tmp_path}/out/frames/annotations.json: No space left on device"


@pytest.mark.parametrize(
    ("byte_count", "name"), [(20, "annotations.json"), (4000, "annotations.json.sqlite")]
)
def test_a_failed_edit_names_its_file_and_changes_nothing(result_directory, byte_count, name):
    before, result = read_video(result_directory), Result(result_directory)
    with pytest.raises((OSError, CarqError), match=f"/{name}: "), limit_file_size(byte_count):
        result.apply("delete", partial(delete, id=1))
    assert read_video(result_directory) == before


def test_a_full_journal_names_its_file(video, tmp_path):
    path = tmp_path / "journal.sqlite"
    with pytest.raises(CarqError) as raised, open_journal(path) as journal:
        journal._execute("PRAGMA max_page_count = 1")
        journal.commit_state(bytes(100_000))
    assert str(raised.value) == f"{path}: database or disk is full"
    assert raised.value.__cause__.sqlite_errorcode == sqlite3.SQLITE_FULL


def refuse_replacements(monkeypatch, target, refusal_count):
    """Simulate Windows with `target` open in another process for `refusal_count` attempts."""
    refusals, replace = (
        [PermissionError(errno.EACCES, "Access is denied")] * refusal_count,
        os.replace,
    )

    def replace_unless_open(source, destination):
        if Path(destination) == target and refusals:
            raise refusals.pop()
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    return refusals


def test_an_edit_waits_for_a_reader_on_windows(result_directory, monkeypatch):
    refusals = refuse_replacements(monkeypatch, result_directory / "annotations.json", 2)
    Result(result_directory).apply("delete", partial(delete, id=1))
    assert not refusals and list(read_video(result_directory).tracks) == [2]


def test_an_export_waits_for_a_reader_on_windows(result_directory, tmp_path, monkeypatch):
    refusals = refuse_replacements(monkeypatch, tmp_path / "mots.txt", 2)
    export(result_directory, "mots", tmp_path / "mots.txt")
    assert not refusals and len(read_video(tmp_path / "mots.txt").tracks) == 2


def test_a_file_that_stays_open_on_windows_is_named_and_kept(tmp_path, monkeypatch):
    (path := tmp_path / "record.json").write_text("old")
    refuse_replacements(monkeypatch, path, 1)
    monkeypatch.setattr(files, "REPLACE_TIMEOUT_SECONDS", 0)
    expected_message = r"record\.json: cannot be replaced.*open in another program"
    with (
        pytest.raises(OSError, match=expected_message),
        files.write_atomically(path) as partial_file,
    ):
        partial_file.write_text("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("allows_breakaway", "expected_flags"), [(True, 7), (False, 3)])
def test_the_background_writer_is_detached_on_windows(
    tmp_path, monkeypatch, allows_breakaway, expected_flags
):
    start_process = Mock(side_effect=[PermissionError()] * (not allows_breakaway) + [Mock()])
    windows_subprocess = SimpleNamespace(
        Popen=start_process,
        PIPE=subprocess.PIPE,
        DEVNULL=subprocess.DEVNULL,
        CREATE_NEW_PROCESS_GROUP=1,
        CREATE_NO_WINDOW=2,
        CREATE_BREAKAWAY_FROM_JOB=4,
    )
    monkeypatch.setattr(background_writer, "subprocess", windows_subprocess)
    monkeypatch.setattr(
        background_writer, "sys", SimpleNamespace(platform="win32", executable=sys.executable)
    )
    background_writer.BackgroundWriter(tmp_path / "annotations.json").request_write()
    assert start_process.call_args.kwargs["creationflags"] == expected_flags
