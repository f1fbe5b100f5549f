"""Spreads, searches and exports. The fake engine pauses before frame 12 while it is told to."""

import io
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from zipfile import ZipFile

import pytest
from editing_helpers import get_masks, read_video
from fake_examples import FakeDinov2, FakeSearchEngine, write_frames
from review_client import Client, wait_until

from carq_cli.review import scheduler
from carq_cli.review.catalog import CatalogEntry
from carq_cli.review.jobs import JobSpec
from carq_cli.review.models import ModelLoader
from carq_cli.review.server import serve_review
from carq_cli.segmenters.examples import features
from carq_cli.segmenters.examples.detector import ExampleDetector

# Runs `carq review` with spreads that run until they are interrupted.
SERVER_SCRIPT = """
import signal, sys, time
from carq_cli.cli import main
from carq_cli.review.job_execution import JobExecutor

def run_until_aborted(self, command, job, queue, workspace):
    while True:
        queue.check_running(job)
        time.sleep(0.02)

JobExecutor._run_edit = run_until_aborted
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.argv = ["carq", "review", sys.argv[1], "--no-browser"]
main()
"""


def add_person(client, frame=8):
    """Add the missing person, as track 5, from a click in `frame`."""
    prompt = {"id": 0, "frame": frame, "points": [[85, 15 + frame, True]]}
    assert client.send_command("Add", name="person", prompts=[prompt])["created"] == [5]


def start_paused_spread(client, follower):
    add_person(client)
    follower.resume_event.clear()
    job = client.send_command("Spread", id=5, frame=8)["job"]
    assert follower.paused_event.wait(60)
    return job


def list_visible_frames(directory, id=5):
    return [t for t, mask in enumerate(get_masks(read_video(directory), id)) if mask]


def test_spreads_run_in_order_one_way_or_over_a_range(client, result_directory, ground_truth):
    add_person(client)
    client.send_command("Spread", id=5, frame=8, first=8, last=11)
    assert client.run_job("Spread", id=5, frame=8, last=8)["status"] == "done"
    assert list_visible_frames(result_directory) == list(range(12))
    client.run_job("Spread", id=5, frame=11, first=11)
    assert get_masks(read_video(result_directory), 5) == get_masks(ground_truth, 3)


def test_unrelated_edit_does_not_restart_a_spread(client, follower, result_directory):
    job = start_paused_spread(client, follower)
    client.send_command("Delete", id=2)
    client.send_command("Rename", id=1, name="dog")
    assert client.send_command("Undo")["message"] == "Undone: Renamed object 1 to dog"
    follower.resume_event.set()
    assert client.wait_for_job(job)["status"] == "done"
    assert sorted(follower.frame_indices) == sorted([8, *range(20)])
    assert list_visible_frames(result_directory) == list(range(20))
    assert 2 not in read_video(result_directory).tracks


def test_undo_cancels_the_newest_spread_and_nothing_else(client, follower, result_directory):
    first = start_paused_spread(client, follower)
    before = read_video(result_directory)
    second = client.send_command("Spread", id=2, frame=4)["job"]
    assert client.get_json("status")["undo"] == "Cancel: Spreading object 2"
    for _ in range(2):  # The second is a retry.
        client.send_command("Undo", "a")
    assert [client.get_job(id)["status"] for id in (first, second)] == ["running", "cancelled"]
    client.send_command("Undo")
    follower.resume_event.set()
    client.run_job("Export", format="mot")
    assert client.get_job(first)["status"] == "cancelled"
    assert read_video(result_directory) == before
    assert not list(result_directory.glob(".carq/edit-journals/*"))
    client.send_command("Undo")
    assert 5 not in read_video(result_directory).tracks


def test_stopped_spread_keeps_its_frames(client, follower, result_directory):
    job = start_paused_spread(client, follower)
    assert client.send_command("StopJob", job=job)["ok"]
    follower.resume_event.set()
    assert client.wait_for_job(job)["status"] == "done"
    assert list_visible_frames(result_directory) == list(range(8, 13))


def test_spread_pauses_for_a_preview(client, follower, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_JOB_PAUSE_SECONDS", 60)
    job = start_paused_spread(client, follower)
    draw = follower.draw

    def draw_while_the_spread_resumes(*arguments):
        follower.resume_event.set()
        wait_until(lambda: client.get_job(job)["done"] >= 4)
        assert client.get_job(job)["status"] == "running" and follower.frame_indices[-1] == 12
        return draw(*arguments)

    follower.draw = draw_while_the_spread_resumes
    assert client.get_json("frames/0/predict", {"points": [[45, 35, True]], "hover": True})["mask"]
    assert client.wait_for_job(job)["status"] == "done"


def test_second_server_does_not_resume_a_running_job(client, follower, result_directory):
    start_paused_spread(client, follower)
    with serve_review(result_directory, ModelLoader(follower=follower)) as server:
        assert Client(server.url).get_json("status")["jobs"] == []


@pytest.mark.parametrize("is_killed", [False, True])
def test_interrupted_spread_goes_on_at_the_next_start(
    is_killed, result_directory, ground_truth, start_server
):
    command = [sys.executable, "-c", SERVER_SCRIPT, result_directory]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            client = Client(process.stdout.readline().strip())
            counts = ground_truth.frames[8].masks[3].counts
            client.send_command("SetMask", "a", id=None, frame=8, counts=counts, name="person")
            job = client.send_command("Spread", id={"created_by": "a"}, frame=8)["job"]
            client.send_command("Export", format="mots", directory=str(result_directory / "out"))
            wait_until(lambda: client.get_job(job)["status"] == "running")
        finally:
            os.kill(process.pid, signal.SIGKILL if is_killed else signal.SIGINT)
        messages = process.communicate()[1]
    assert is_killed or "goes on at the next start: Spreading object 5" in messages
    assert is_killed or "was cancelled: Exporting" in messages
    assert list_visible_frames(result_directory) == [8]
    client = Client(start_server(result_directory).url)
    assert client.wait_for_job(job)["status"] == "done"
    assert len(client.get_json("status")["jobs"]) == 1
    assert get_masks(read_video(result_directory), 5) == get_masks(ground_truth, 3)


def test_export_waits_for_earlier_jobs_and_selects_classes(client, follower, tmp_path):
    start_paused_spread(client, follower)
    options = {"format": "coco-video", "directory": "out", "classes": ["person"]}
    job = client.send_command("Export", **options)["job"]
    follower.resume_event.set()
    assert str(tmp_path / "out") in client.wait_for_job(job)["message"]
    assert sorted(read_video(tmp_path / "out").tracks) == [1, 4, 5]
    assert list_visible_frames(tmp_path / "out") == list(range(20))


def test_export_overwrites_a_foreign_file_only_on_request(client, result_directory, tmp_path):
    (file := tmp_path / "mots.txt").write_text("mine")
    job = client.run_job("Export", format="mots", directory=str(tmp_path))
    assert (job["conflict"], job["message"]) == (True, f"{file}: already exists")
    assert file.read_text() == "mine"
    client.run_job("Export", format="mots", directory=str(tmp_path), overwrite=True)
    assert len(file.read_text().splitlines()) == 40
    job = client.run_job("Export", format="coco-video", directory="result", overwrite=True)
    assert (job["status"], job["conflict"]) == ("failed", False)
    assert job["message"].endswith("annotations.json: the export is made from it")


def test_export_keeps_the_other_files_of_its_directory(client, tmp_path):
    names = ["notes.txt", "images/train/mine.jpg", "labels/train/mine.txt", "mots/notes.txt"]
    files = [tmp_path / "set" / name for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    for format in "yolo", "mots":
        for stride in 5, 10:
            options = {"format": format, "directory": "set", "stride": stride, "overwrite": True}
            assert client.run_job("Export", **options)["status"] == "done"
    assert [file.read_text() for file in files] == ["mine"] * 4
    assert len(list(files[1].parent.iterdir())) == 3


def test_opening_a_result_runs_no_export_that_is_stored_in_it(
    result_directory, start_server, tmp_path
):
    (file := tmp_path / "mots.txt").write_text("mine")
    command = {"type": "Export", "format": "mots", "directory": str(tmp_path), "overwrite": True}
    store = CatalogEntry.from_path(result_directory, tmp_path).store
    store.write_documents({("jobs", "a"): JobSpec("a", command, 0)})
    assert Client(start_server(result_directory).url).get_json("status")["jobs"] == []
    assert file.read_text() == "mine"


@pytest.fixture
def fake_detector(monkeypatch, ground_truth):
    """Make the detector's annotator return `ground_truth`."""

    class FakeAnnotator:
        def __init__(self, settings, device):
            pass

        @contextmanager
        def annotate(self, source, journal, on_progress):
            on_progress(len(list(source.pictures())))
            yield ground_truth

    monkeypatch.setattr("carq_cli.stream.annotator.Annotator", FakeAnnotator)


@pytest.mark.usefixtures("fake_detector")
def test_detect_adds_each_object_once_and_keeps_attributes(client, result_directory, ground_truth):
    client.send_command("SetAttribute", id=1, key="occluded", value="true", first=2, last=4)
    tracks = read_video(result_directory).tracks
    job = client.run_job("Detect", task="vis")
    assert (job["message"], job["created"], job["done"]) == ("Found 1 new object", [5], 20)
    video = read_video(result_directory)
    assert get_masks(video, 5) == get_masks(ground_truth, 3)
    assert {id: video.tracks[id] for id in tracks} == tracks
    assert client.run_job("Detect", task="vis")["created"] == []
    client.send_command("Delete", id=5)
    assert client.run_job("Detect", task="vis")["created"] == []


def test_find_adds_similar_objects_as_one_step(follower, start_server, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "load_dinov2", lambda *_: FakeDinov2())
    monkeypatch.setattr(ExampleDetector, "fingerprint", "fake")
    follower.predict_candidates = FakeSearchEngine().predict_candidates
    objects = [("ant", 1, 10, 10), ("ant", 2, 70, 60), ("bee", 3, 120, 10)]
    client = Client(start_server(write_frames(tmp_path / "nest", [objects] * 4)).url)
    client.send_command("Add", name="ant", prompts=[{"id": 0, "frame": 0, "box": [10, 10, 30, 30]}])
    client.run_job("Spread", id=1, frame=0)
    job = client.run_job("Find", id=1)
    assert (job["message"], job["created"]) == ("Found 1 new object", [2])
    masks = get_masks(read_video(tmp_path / "carq-out/nest"), 2)
    assert {tuple(mask.box) for mask in masks} == {(70, 60, 20, 20)}
    assert client.run_job("Find", id=1)["created"] == []
    assert client.send_command("Undo")["message"] == "Undone: Found the objects like object 1"
    assert client.run_job("Find", id=9)["message"] == "nest: there is no track 9"


def test_export_is_downloaded_as_one_file_or_an_archive(client, tmp_path):
    job = client.run_job("Export", format="mots", download=True)
    path = f"jobs/{job['id']}/download"
    assert job["download"] == "mots.txt"
    assert len(client.send_request(path).body.splitlines()) == 40
    assert client.send_request(path, query="").status == 403
    job = client.run_job("Export", format="yolo", download=True, stride=10)
    with ZipFile(io.BytesIO(client.send_request(f"jobs/{job['id']}/download").body)) as archive:
        suffixes = sorted(name.rpartition(".")[2] for name in archive.namelist())
        assert suffixes == ["jpg", "jpg", "txt", "txt", "yaml"]
        assert "path:" not in archive.read("data.yaml").decode()
    assert not (tmp_path / "carq-export").exists()


def test_edit_that_an_unfinished_spread_would_revert_is_refused(client, follower, result_directory):
    before = read_video(result_directory)
    follower.resume_event.clear()
    job_id = client.send_command("Spread", id=2, frame=9, first=9, last=19)["job"]
    assert follower.paused_event.wait(60)
    for command in [
        {"type": "Split", "id": 2, "frame": 15},
        {"type": "Swap", "id": 4, "other_id": 2, "frame": 15},
        {"type": "Merge", "id": 1, "other_ids": [2]},
        {"type": "Batch", "commands": [{"type": "Delete", "id": 2, "first": 10}]},
    ]:
        reply = client.send_command(**command)
        assert not reply["ok"] and "object 2 is being spread" in reply["message"]
    assert read_video(result_directory) == before
    assert client.send_command("Split", id=1, frame=5)["ok"]
    follower.resume_event.set()
    assert client.wait_for_job(job_id)["status"] == "done"
    assert client.send_command("Split", id=2, frame=15)["ok"]
