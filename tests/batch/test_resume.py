import errno
import random
import shutil
import signal
from pathlib import Path

import pytest
from batch_helpers import read_annotations_json, read_result_files, run_in_subprocess
from footage import generate_moving_frames, write_clip
from PIL import Image

from carq_cli.batch import result_directory

OPTIONS = {"task": "vps", "preview": True}


@pytest.fixture
def reference_run(segment, toy_model, tmp_path):
    """The clip, its CLI arguments, its result directory, and an uninterrupted run's files."""
    clip = write_clip(tmp_path / "walk.mp4", generate_moving_frames(20))
    (expected,) = segment(clip, tmp_path / "whole", **OPTIONS)
    args = [clip, "-o", tmp_path / "out", "--model", toy_model, "--task", "vps"]
    return clip, args, tmp_path / "out/walk", read_result_files(expected.output)


def test_randomly_killed_run_resumes_to_the_same_files(reference_run):
    _, args, output_directory, expected = reference_run
    generator, kill_count = random.Random(0), 0
    events = "frame", "os.rename", "os.remove", "os.mkdir"
    while status := run_in_subprocess(
        args, event_count=generator.randint(1, 16) + 3 * kill_count, events=events
    ):
        assert status == -signal.SIGKILL
        assert read_result_files(output_directory).items() <= expected.items()
        kill_count += 1
    assert kill_count > 2
    assert read_result_files(output_directory) == expected
    assert sorted(path.name for path in (output_directory / ".carq").iterdir()) == [
        "lock",
        "record.json",
    ]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_completed_frames_are_kept_after_a_signal(segment, reference_run, signal_number):
    clip, args, output_directory, expected = reference_run
    assert run_in_subprocess(args, signal_number=signal_number, event_count=10) in (
        128 + signal_number,
        -signal.SIGKILL,
    )
    assert (
        "another --stride" in segment(clip, output_directory.parent, stride=2, **OPTIONS)[0].error
    )
    progress_updates = []
    segment(clip, output_directory.parent, on_progress=progress_updates.append, **OPTIONS)
    assert progress_updates[0].done == 9
    assert read_result_files(output_directory) == expected


def test_run_resumes_after_the_journal_reaches_the_file_size_limit(segment, reference_run):
    clip, args, output_directory, expected = reference_run
    assert run_in_subprocess(args, max_file_bytes=50_000) == 1
    assert read_result_files(output_directory) == {}
    segment(clip, output_directory.parent, **OPTIONS)
    assert read_result_files(output_directory) == expected


def test_full_disk_during_writing_loses_no_frame(segment, reference_run, monkeypatch):
    clip, _, output_directory, expected = reference_run
    write = result_directory.write_unstaged

    def write_until_full(name, *args):
        write(name, *args)
        if name == "panoptic":
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(result_directory, "write_unstaged", write_until_full)
        assert "No space left" in segment(clip, output_directory.parent, **OPTIONS)[0].error
    assert list(read_result_files(output_directory)) == ["annotations.json"]
    progress_updates = []
    segment(clip, output_directory.parent, on_progress=progress_updates.append, **OPTIONS)
    assert progress_updates[0].done == 20
    assert read_result_files(output_directory) == expected


def test_resumed_run_reports_an_earlier_corrupt_frame(segment, toy_model, tmp_path):
    (frames := tmp_path / "frames").mkdir()
    for index, pixels in enumerate(generate_moving_frames(25)):
        Image.fromarray(pixels).save(frames / f"{index}.png")
    shutil.copy(Path(__file__), frames / "1.png")
    assert run_in_subprocess([frames, "-o", tmp_path / "out", "--model", toy_model], event_count=10)
    progress_updates = []
    (outcome,) = segment(frames, tmp_path / "out", on_progress=progress_updates.append)
    assert progress_updates[0].done > 2 and outcome.status == "incomplete"
    assert "1.png" in read_annotations_json(outcome.output)["videos"][0]["incomplete"]
