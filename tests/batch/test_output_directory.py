import json
import os
import shutil
from pathlib import Path

import pytest
from batch_helpers import read_annotations_json, read_result_files
from footage import build_toy_network, generate_moving_frames, write_clip

from carq_cli.batch.output_directory import claim_result_directory
from carq_cli.checkpoints.store import save_checkpoint
from carq_cli.errors import CarqError

RESULT_DIRECTORY = Path("carq-out/walk")
RECORD_PATH = RESULT_DIRECTORY / ".carq/record.json"


def test_batch_loads_the_model_once_and_equals_single_runs(segment, clip, loaded_models):
    other = write_clip(Path("other.mp4"), list(generate_moving_frames(30))[::-5])
    segment([other, clip], "batch")
    assert len(loaded_models) == 1
    segment(clip)
    assert read_result_files(Path("batch/walk")) == read_result_files(RESULT_DIRECTORY)


def test_inputs_of_the_same_name_get_separate_directories(segment, clip):
    Path("b").mkdir()
    inputs = [clip, shutil.copy(clip, "b"), shutil.copy(clip, "walk.mov")]
    directories = [outcome.output for outcome in segment(inputs[:2]) + segment(inputs[2])]
    assert len(set(directories)) == 3
    shutil.rmtree(directories[0])
    rerun_outcomes = segment(inputs[::-1])[::-1]
    assert [outcome.output for outcome in rerun_outcomes] == directories
    assert [outcome.status for outcome in rerun_outcomes] == ["done", "skipped", "skipped"]


def test_finished_result_is_skipped_after_an_mtime_change_and_a_move(segment, clip, loaded_models):
    Path("project").mkdir()
    (done,) = segment(shutil.move(clip, "project"), "project/out")
    os.utime("project/walk.mp4", (1, 1))
    Path("project").rename("moved")
    (skipped,) = segment("moved/walk.mp4", "moved/out")
    assert (skipped.status, skipped.classes) == ("skipped", done.classes)
    assert len(loaded_models) == 1


def test_copied_model_has_the_same_fingerprint(segment, clip, toy_model):
    segment(clip)
    assert segment(clip, model=shutil.copy(toy_model, "copy"))[0].status == "skipped"


@pytest.mark.parametrize("change", ["input changed", "another model", "another --stride"])
def test_a_change_is_refused_without_overwrite(segment, clip, toy_model, change):
    options = {"model": shutil.copy(toy_model, "model.safetensors")}
    segment(clip, **options)
    before = read_result_files(RESULT_DIRECTORY)
    if change == "input changed":
        write_clip(clip, generate_moving_frames(5))
    elif change == "another model":
        save_checkpoint(build_toy_network(size=64), Path(options["model"]))
    else:
        options["stride"] = 2
    (outcome,) = segment(clip, **options)
    assert change in outcome.error and "--overwrite" in outcome.error
    assert read_result_files(RESULT_DIRECTORY) == before
    assert segment(clip, overwrite=True, **options)[0].status == "done"
    assert read_result_files(RESULT_DIRECTORY) != before


def test_overwrite_removes_only_tracked_files(segment, clip):
    segment(clip, task="vps", formats=["davis"])
    for name in "notes.txt", "panoptic/mine.png", "mots.txt":
        (RESULT_DIRECTORY / name).write_text("mine")
    segment(clip, overwrite=True)
    expected_names = ["annotations.json", "mots.txt", "notes.txt", "panoptic/mine.png"]
    assert sorted(read_result_files(RESULT_DIRECTORY)) == expected_names
    assert not (RESULT_DIRECTORY / "davis").exists()


def test_overwrite_removes_nothing_if_validation_fails(segment, clip):
    segment(clip)
    before = read_result_files(RESULT_DIRECTORY)
    with pytest.raises(CarqError, match="no such model"):
        segment(clip, overwrite=True, model="mistyped")
    clip.write_bytes(b"")
    assert segment(clip, overwrite=True)[0].status == "failed"
    assert read_result_files(RESULT_DIRECTORY) == before


def test_conflicting_untracked_file_is_kept(segment, clip):
    RESULT_DIRECTORY.mkdir(parents=True)
    (RESULT_DIRECTORY / "mots.txt").write_text("mine")
    assert "mots.txt: is in the way" in segment(clip, task="mots")[0].error
    assert read_result_files(RESULT_DIRECTORY) == {"mots.txt": b"mine"}


def test_missing_files_are_written_without_the_model_and_edits_are_kept(
    segment, clip, loaded_models
):
    segment(clip, "at once", task="vps", formats=["mots"], preview=True)
    segment(clip, task="vps")
    loaded_models.clear()
    edited, deleted, *_ = sorted((RESULT_DIRECTORY / "panoptic").iterdir())
    edited.write_bytes(b"corrected")
    deleted.unlink()
    assert segment(clip, task="vps", formats=["mots"], preview=True)[0].status == "done"
    expected = read_result_files(Path("at once/walk")) | {f"panoptic/{edited.name}": b"corrected"}
    assert read_result_files(RESULT_DIRECTORY) == expected
    assert not loaded_models


def test_deleted_annotations_are_regenerated(segment, clip):
    segment(clip, preview=True)
    before = read_annotations_json(RESULT_DIRECTORY)
    (RESULT_DIRECTORY / "annotations.json").unlink()
    assert segment(clip)[0].status == "done"
    assert read_annotations_json(RESULT_DIRECTORY) == before


def test_two_runs_cannot_write_one_directory(segment, clip):
    with claim_result_directory(RESULT_DIRECTORY.parent, clip, 0):
        assert "another carq is writing" in segment(clip, overwrite=True)[0].error
    assert segment(clip)[0].status == "done"


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 3}, "newer carq"), ({"files": {"mots": ["../../walk.mp4"]}}, "outside")],
)
def test_invalid_record_is_rejected(segment, clip, change, cause):
    segment(clip)
    RECORD_PATH.write_text(json.dumps(json.loads(RECORD_PATH.read_text()) | change))
    assert cause in segment(clip, overwrite=True)[0].error
    assert clip.exists()
