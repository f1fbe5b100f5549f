"""A stopped `carq edit` resumes from its journals, and `--refine` matches `segment --refine`."""

import os
import shutil
import signal
import time
from dataclasses import replace

import pytest
from editing_helpers import (
    get_masks,
    make_box_mask,
    make_two_track_video,
    read_video,
    render_footage,
    replace_masks,
    save_result,
)
from fake_engine import FakeEngine
from footage import CAR, DOG, PERSON, STATELESS_CONFIG, build_toy_network, render_scene
from PIL import Image

from carq_cli.batch import segment
from carq_cli.checkpoints.store import save_checkpoint
from carq_cli.editing import Spreader, delete, refine
from carq_cli.editing.spreader import MAX_JOURNAL_AGE_SECONDS
from carq_cli.storage.files import EDIT_JOURNALS_DIRECTORY

ADD = "--add", "person@8:20,8"


class SignallingEngine(FakeEngine):
    """Raises `signal_number` in this process instead of doing step `stop_step`, counted from 0."""

    stop_step, signal_number = None, signal.SIGINT

    def track_frame(self, state, decoded_frame, request):
        if len(self.frame_indices) == self.stop_step:
            self.stop_step = None
            signal.raise_signal(self.signal_number)
        return super().track_frame(state, decoded_frame, request)


@pytest.fixture(autouse=True)
def enable_keyboard_interrupt():
    """A process that a shell starts in the background ignores SIGINT."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def engine(monkeypatch):
    """The engine of every command. Journals commit after each frame."""
    engine = SignallingEngine()
    monkeypatch.setattr("carq_cli.segmenters.memory.Follower", lambda *arguments: engine)
    monkeypatch.setattr(
        "carq_cli.segmenters.refined.segmenter.PropagationEngine", lambda *_: engine
    )
    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    return engine


@pytest.fixture
def draft(ground_truth):
    """The person is missing, and the mask of the car is too large."""
    return replace_masks(
        delete(ground_truth, 1), 2, dict.fromkeys(range(20), make_box_mask(39, 29, 12, 12))
    )


@pytest.fixture
def run_edit(carq, engine):
    def run(directory, *options, stop_step=None):
        """Return the command's outcome, with the engine's `step_count`."""
        engine.frame_indices.clear()
        engine.stop_step = stop_step
        outcome = carq("edit", directory, *options)
        outcome.step_count = len(engine.frame_indices)
        return outcome

    return run


def list_journals(directory):
    return list((directory / EDIT_JOURNALS_DIRECTORY).glob("*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("options", "stop_step"),
    [(ADD, 5), (ADD, 16), (["--refine"], 8), (["--refine"], 30), ([*ADD, "--refine"], 30)],
)
def test_stopped_edit_resumes_to_the_same_result(
    run_edit, engine, draft, tmp_path, options, stop_step, signal_number
):
    expected, actual = (save_result(draft, tmp_path / name) for name in ("expected", "actual"))
    step_count = run_edit(expected, *options).step_count
    engine.signal_number = signal_number
    stopped = run_edit(actual, *options, stop_step=stop_step)
    assert stopped.status == 128 + signal_number and "again to resume" in stopped.err
    assert get_masks(read_video(actual)) == get_masks(draft)

    resumed = run_edit(actual, *options)
    assert resumed.status == 0 and resumed.step_count <= step_count - stop_step + 1
    assert read_video(actual).frames == read_video(expected).frames
    assert get_masks(read_video(actual)) != get_masks(draft)
    assert not (actual / EDIT_JOURNALS_DIRECTORY).exists()


def test_finished_propagation_is_kept_before_a_commit_is_due(
    run_edit, draft, tmp_path, monkeypatch
):
    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", float("inf"))
    directory = save_result(draft, tmp_path / "result")
    run_edit(directory, *ADD, stop_step=14)
    assert run_edit(directory, *ADD).step_count == len(range(8, -1, -1))


def test_journal_is_not_reused_for_other_masks(run_edit, draft, tmp_path):
    expected, actual = (save_result(draft, tmp_path / name) for name in ("expected", "actual"))
    run_edit(actual, "--refine", stop_step=30)
    step_counts = set()
    for directory in expected, actual:
        run_edit(directory, "--confirm", "2@3")
        step_counts.add(run_edit(directory, "--refine").step_count)
    assert len(step_counts) == 1 and read_video(actual).frames == read_video(expected).frames


def test_journal_is_not_reused_for_other_footage_without_a_stored_digest(engine, draft, tmp_path):
    moved = replace_masks(
        make_two_track_video(), 2, dict.fromkeys(range(20), make_box_mask(41, 31))
    )
    other_source = render_footage(moved, tmp_path / "other").source
    spreader = Spreader(engine, journal_directory=tmp_path / "journals")
    assert draft.footage is None
    assert set(get_masks(refine(draft, spreader), 2)) == {make_box_mask(40, 30)}
    refined = refine(replace(draft, source=other_source), spreader)
    assert set(get_masks(refined, 2)) == {make_box_mask(41, 31)}


def test_another_edit_deletes_only_abandoned_journals(run_edit, draft, tmp_path):
    directory = save_result(draft, tmp_path / "result")
    run_edit(directory, *ADD, stop_step=16)
    old, recent = list_journals(directory)
    os.utime(old, (time.time() - MAX_JOURNAL_AGE_SECONDS - 60,) * 2)
    assert run_edit(directory, "--rename", "2=bus").status == 0
    assert list_journals(directory) == [recent]


@pytest.fixture
def segment_scene(engine, tmp_path):
    """A function that annotates three objects with the toy network, and returns the directory."""
    source, model = tmp_path / "scene", tmp_path / "toy.safetensors"
    save_checkpoint(build_toy_network(**STATELESS_CONFIG), model)
    source.mkdir()
    for t in range(12):
        # The fake engine tells objects apart by blue. The network misses the faded person.
        person = (70, 70, PERSON[2]) if t < 2 else PERSON, 20 + 3 * t, 9, 31, 45
        objects = [((*CAR[:2], 30), 61, 41, 45, 33), person, (DOG, 131, 21, 21, 19)]
        Image.fromarray(render_scene(objects)).save(source / f"{t:02d}.png")

    def run(output_name, **options):
        (outcome,) = segment(source, tmp_path / output_name, model=model, preview=False, **options)
        assert outcome.status == "done" and not outcome.notes
        return outcome.output

    return run


def test_journals_do_not_affect_exports_and_are_deleted_by_overwrite(
    carq, run_edit, segment_scene, tmp_path
):
    directory = segment_scene("out")
    shutil.copy(directory / "annotations.json", tmp_path / "before.json")
    run_edit(directory, "--refine", stop_step=5)
    assert list_journals(directory)
    assert carq("export", directory.parent, "--to", "coco", "-o", tmp_path / "coco").status == 0
    assert not list((tmp_path / "coco").rglob("*.sqlite"))
    segment_scene("out", overwrite=True)
    assert not list_journals(directory) and not list(directory.glob("edited-*"))
    assert read_video(directory).frames == read_video(tmp_path / "before.json").frames


@pytest.mark.parametrize("options", [{}, {"task": "vps"}, {"stride": 2}])
def test_edit_refine_equals_segment_refine_where_a_track_had_a_mask(
    run_edit, segment_scene, options
):
    directory = segment_scene("default", **options)
    before = get_masks(read_video(directory))
    expected = get_masks(read_video(segment_scene("refined", refine=True, **options)))
    assert run_edit(directory, "--refine").status == 0
    actual = get_masks(video := read_video(directory))
    thing_ids = {id for id, track in video.tracks.items() if track.category_id != 199}
    assert len(thing_ids) == 3 and actual != before
    for old, new, refined in zip(before, actual, expected, strict=True):
        assert new.keys() == old.keys()
        assert all(new[id] == refined[id] for id in thing_ids & old.keys())
