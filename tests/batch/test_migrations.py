"""Results that carq 0.1.0 wrote for four frames of `generate_moving_frames`.

With the toy model: a finished `vps` result and an interrupted run. With the built-in model: a
finished result.
"""

import json
import shutil
from pathlib import Path

import pytest
from batch_helpers import read_annotations_json, read_result_files
from footage import build_toy_network

from carq_cli import batch, formats
from carq_cli.checkpoints.store import save_checkpoint

OLD_OPTIONS = {"model": "toy.safetensors", "preview": False}


@pytest.fixture(autouse=True)
def unpack_old_results(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("made-by-0.1.0.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def test_finished_results_are_skipped_though_the_models_fingerprints_changed(loaded_models):
    before = read_result_files(Path("finished/walk"))
    for _ in range(2):
        (toy,) = batch.segment("walk.mp4", "finished", task="vps", **OLD_OPTIONS)
        (built_in,) = batch.segment("walk.mp4", "built-in", size=96, preview=False)
        assert (toy.status, built_in.status, loaded_models) == ("skipped", "skipped", [])
        assert (toy.classes, toy.stuff) == ({"person": 1, "car": 1, "dog": 1}, ["wall"])
    assert read_result_files(Path("finished/walk")) == before


def test_a_format_is_added_without_the_model(loaded_models):
    (outcome,) = batch.segment(
        "walk.mp4", "finished", task="vps", formats=["preview"], **OLD_OPTIONS
    )
    assert outcome.status == "done" and "preview.mp4" in outcome.files and not loaded_models


@pytest.mark.parametrize("change", ["--stride", "--object", "model"])
def test_changed_settings_or_model_are_rejected(change):
    options = {"--stride": {"stride": 2}, "--object": {"objects": ("dog@0:1,1",)}}.get(change, {})
    if change == "model":
        save_checkpoint(build_toy_network(size=64), Path(OLD_OPTIONS["model"]))
    (outcome,) = batch.segment("walk.mp4", "finished", task="vps", **OLD_OPTIONS, **options)
    assert f"another {change}" in outcome.error and "may have been edited" in outcome.error


def test_overwrite_backs_up_possibly_edited_files():
    before = read_result_files(Path("finished/walk"))
    batch.segment("walk.mp4", "finished", overwrite=True, **OLD_OPTIONS)
    assert read_result_files(Path("finished/walk/edited-1")) == before
    (video,) = formats.read(Path("finished/walk/edited-1"))
    assert video.source == Path("walk.mp4").resolve() and len(video.tracks) == 4


def test_unfinished_run_restarts_with_a_warning(carq):
    run = carq("walk.mp4", "-o", "unfinished", "--model", OLD_OPTIONS["model"], "--quiet")
    assert run.status == 0 and "starts again: an earlier carq" in run.err
    batch.segment("walk.mp4", "afresh", **OLD_OPTIONS)
    assert read_annotations_json("unfinished/walk") == read_annotations_json("afresh/walk")


def test_a_new_built_in_model_restarts_only_unfinished_runs(monkeypatch):
    def interrupt_run(progress):
        if progress.done == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    monkeypatch.setattr(
        "carq_cli.stream.segmenter_factory.load_network", lambda _: build_toy_network()
    )
    batch.segment("walk.mp4", "whole", preview=False)
    with pytest.raises(KeyboardInterrupt):
        batch.segment("walk.mp4", "half", on_progress=interrupt_run)
    monkeypatch.setattr(
        "carq_cli.stream.segmenter_factory.load_network", lambda _: build_toy_network(size=64)
    )
    assert batch.segment("walk.mp4", "whole", preview=False)[0].status == "skipped"
    progress_updates = []
    (outcome,) = batch.segment(
        "walk.mp4", "half", preview=False, on_progress=progress_updates.append
    )
    assert progress_updates[0].done == 0 and "the model has changed" in outcome.notes[0]
    assert json.loads(Path("half/walk/.carq/record.json").read_text())["frames"] == 4
