"""Several videos at once on one GPU. The processes are tested on the CPU."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from batch_helpers import read_annotations_json
from footage import generate_moving_frames, write_clip

from carq_cli import batch
from carq_cli.batch.inputs import BatchItem
from carq_cli.batch.job import Job
from carq_cli.batch.process_pool import run_in_processes, select_process_count
from carq_cli.errors import CarqError
from carq_cli.settings import Settings


@pytest.fixture
def two_processes(monkeypatch):
    monkeypatch.setattr(batch, "select_process_count", lambda job, items: 2)


def list_worker_processes():
    children = [x for x in psutil.Process().children() if x.status() != psutil.STATUS_ZOMBIE]
    return [x for x in children if "serve_parent" in " ".join(x.cmdline())]


def test_processes_give_the_results_names_and_event_order_of_a_sequential_run(
    clip, segment, request
):
    Path("other").mkdir()
    Path("bad.mp4").write_text("not a video")
    inputs = [clip, write_clip(Path("other/walk.mp4"), generate_moving_frames(3)), Path("bad.mp4")]
    expected = segment(inputs, "sequential", device="cpu")
    request.getfixturevalue("two_processes")
    events, process_counts = [], []

    def record_event(event):
        events.append(inputs.index(event.input))
        process_counts.append(len(list_worker_processes()))

    actual = segment(inputs, "parallel", on_progress=record_event, on_outcome=record_event)
    assert [x.status for x in actual] == ["done", "done", "failed"]
    assert events == sorted(events) and len(events) > len(inputs)
    assert max(process_counts) == 2 and not list_worker_processes()
    for first, second in zip(expected[:2], actual, strict=False):
        assert first.output.name == second.output.name
        annotations = (read_annotations_json(x.output)["annotations"] for x in (first, second))
        assert next(annotations) == next(annotations) != []


def test_killed_process_fails_one_input_and_is_replaced(clip, segment, monkeypatch):
    monkeypatch.setattr(
        batch, "run_in_processes", lambda job, items, _, *x: run_in_processes(job, items, 1, *x)
    )
    monkeypatch.setattr(batch, "select_process_count", lambda job, items: 2)
    long_clip = write_clip(Path("long.mp4"), generate_moving_frames(200))

    def kill_first_process(progress):
        if progress.input == long_clip and progress.done == 0:
            list_worker_processes()[0].kill()

    killed, other = segment([long_clip, clip], on_progress=kill_first_process)
    assert (killed.status, other.status) == ("failed", "done")
    assert killed.error == "long.mp4: its process ended with status -9"


def test_model_error_is_raised_and_leaves_no_process(clip, segment, two_processes):
    with pytest.raises(CarqError, match="no such model"):
        segment([clip], model="missing.safetensors")
    assert not list_worker_processes()


@pytest.mark.parametrize(
    ("video_count", "core_count", "free_gibibytes", "options", "expected_count"),
    [
        (20, 16, 70, {}, 8),
        (3, 16, 70, {}, 3),
        (20, 4, 70, {}, 2),
        (20, 16, 13, {}, 3),
        (20, 16, 3, {}, 1),
        (20, 16, 70, {"refine": True}, 1),
        (20, 16, 70, {"device": "cpu"}, 1),
    ],
)
def test_process_count_on_cuda_follows_the_videos_cores_and_memory(
    tmp_path, monkeypatch, video_count, core_count, free_gibibytes, options, expected_count
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free_gibibytes << 30, 80 << 30))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=128 << 30))
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(core_count), raising=False)
    settings = Settings(refine=options.get("refine", False))
    job = Job(tmp_path, settings, (), False, options.get("device", "auto"))
    items = [BatchItem(tmp_path / f"{k}.mp4", tmp_path) for k in range(video_count)]
    assert select_process_count(job, items) == expected_count


def test_finished_batch_does_not_select_a_device(clip, segment, monkeypatch):
    inputs = [clip, write_clip(Path("other.mp4"), generate_moving_frames(1))]
    segment(inputs)
    monkeypatch.delattr("carq_cli.devices.select_device")
    assert [x.status for x in segment(inputs)] == ["skipped"] * 2
