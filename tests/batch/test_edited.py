import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from batch_helpers import read_annotations_json, read_result_files
from footage import generate_moving_frames, write_clip

from carq_cli import editing, formats
from carq_cli.batch.empty_result import create_empty_result
from carq_cli.batch.result_directory import ResultDirectory
from carq_cli.errors import CarqError

RESULT_DIRECTORY = Path("carq-out/walk")


def delete_non_person_tracks(directory=RESULT_DIRECTORY):
    """Keep only the person's track in annotations.json, as a user would in a text editor."""
    file = read_annotations_json(directory)
    file["annotations"] = [track for track in file["annotations"] if track["category_id"] == 1]
    (directory / "annotations.json").write_text(json.dumps(file))


def test_rejection_states_whether_the_annotations_were_edited(segment, clip):
    segment(clip)
    assert "edited" not in segment(clip, stride=2)[0].error
    delete_non_person_tracks()
    assert "annotations.json was edited" in segment(clip, stride=2)[0].error


def test_overwrite_keeps_each_edited_result(carq, clip):
    carq(clip, "--format", "mots", "--format", "mot")
    delete_non_person_tracks()
    (RESULT_DIRECTORY / "mots.txt").write_text("corrected")
    names = "annotations.json", "mots.txt", "mots/labels.txt"
    first_edit_files = {name: (RESULT_DIRECTORY / name).read_bytes() for name in names}
    run = carq(clip, "--overwrite", "--quiet")
    assert "is kept in carq-out/walk/edited-1: annotations.json, mots, mots.txt" in run.err
    assert carq(clip, "--overwrite", "--quiet").err == ""
    delete_non_person_tracks()
    carq(clip, "--overwrite", "--stride", 2)
    assert read_result_files(RESULT_DIRECTORY / "edited-1") == first_edit_files
    (video,) = formats.read(RESULT_DIRECTORY / "edited-2")
    assert (len(video.tracks), len(video.frames), video.source) == (1, 6, clip)


def test_overwrite_keeps_the_history_with_its_annotations(segment, clip):
    segment(clip)
    with editing.Result(RESULT_DIRECTORY) as result:
        result.apply("delete", lambda video: editing.delete(video, 1))
    assert "was edited" in segment(clip, stride=2)[0].error
    segment(clip, overwrite=True)
    with (
        editing.Result(RESULT_DIRECTORY) as new_result,
        editing.Result(RESULT_DIRECTORY / "edited-1") as backup,
    ):
        assert (len(new_result.video.tracks), new_result.undoable) == (3, [])
        assert (len(backup.video.tracks), backup.undo(), len(backup.video.tracks)) == (
            2,
            "delete",
            3,
        )


def test_an_edit_that_was_interrupted_updates_derived_formats(segment, clip, monkeypatch):
    segment(clip, formats=["mot"])
    with monkeypatch.context() as patch:
        patch.setattr(ResultDirectory, "update_derived_formats", lambda *_: None)
        with editing.Result(RESULT_DIRECTORY) as result:
            result.apply("delete", lambda video: editing.delete(video, 1))
    (outcome,) = segment(clip)
    assert (outcome.status, len(outcome.classes)) == ("skipped", 2)
    assert len((RESULT_DIRECTORY / "mot.txt").read_text().splitlines()) == 12


def test_overwrite_backs_up_an_untracked_file(segment, clip):
    RESULT_DIRECTORY.mkdir(parents=True)
    (RESULT_DIRECTORY / "annotations.json").write_text("mine")
    assert segment(clip, overwrite=True)[0].status == "done"
    assert read_result_files(RESULT_DIRECTORY / "edited-1") == {"annotations.json": b"mine"}


def test_a_format_added_after_an_interrupted_run_includes_the_edits(segment, clip):
    def interrupt_run(progress):
        if progress.writing == "preview":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        segment(clip, preview=True, on_progress=interrupt_run)
    delete_non_person_tracks()
    (outcome,) = segment(clip, formats=["mot"])
    assert outcome.classes == {"person": 1}
    assert len((RESULT_DIRECTORY / "mot.txt").read_text().splitlines()) == 6


def test_a_format_is_not_added_to_changed_footage(segment, clip):
    segment(clip)
    write_clip(clip, list(generate_moving_frames(6))[::-1])
    assert "input changed" in segment(clip, formats=["yolo"])[0].error
    with pytest.raises(CarqError, match="before it changed"):
        create_empty_result(clip, RESULT_DIRECTORY.parent)


def test_footage_that_changes_during_the_run_is_not_paired(segment, clip):
    def replace_video(progress):
        if progress.done == 6 and not progress.writing:
            write_clip(clip, list(generate_moving_frames(6))[::-1])

    (outcome,) = segment(clip, preview=True, on_progress=replace_video)
    assert "changed while it was read" in outcome.error and outcome.files == ["annotations.json"]
    assert formats.read(RESULT_DIRECTORY)[0].source is None


def test_results_contain_no_absolute_path(segment, clip, toy_model):
    segment(clip, clip.parent / "out", task="vps", formats=list(formats.WRITERS))
    for name, data in read_result_files(Path("out/walk")).items():
        assert bytes(clip.parent) not in data and bytes(toy_model.parent) not in data, name


def test_derived_formats_are_updated_after_an_edit(segment, clip):
    segment(clip, formats=["mot", "mots"], preview=True)
    before, warnings = read_result_files(RESULT_DIRECTORY), []
    (RESULT_DIRECTORY / "mots.txt").write_text("corrected")
    delete_non_person_tracks()
    (video,) = formats.read(RESULT_DIRECTORY)
    ResultDirectory(RESULT_DIRECTORY).update_derived_formats(
        replace(video, source=None), 0, warnings.append
    )
    assert len((RESULT_DIRECTORY / "mot.txt").read_text().splitlines()) == 6
    assert read_result_files(RESULT_DIRECTORY / "edited-1") == {
        "mots.txt": b"corrected",
        "mots/labels.txt": before["mots/labels.txt"],
    }
    assert read_result_files(RESULT_DIRECTORY)["preview.mp4"] == before["preview.mp4"]
    assert any("preview.mp4 is not updated" in warning for warning in warnings)
    ResultDirectory(RESULT_DIRECTORY).update_derived_formats(video, 0, warnings.append)
    assert read_result_files(RESULT_DIRECTORY)["preview.mp4"] != before["preview.mp4"]
    assert not (RESULT_DIRECTORY / "edited-2").exists()
    assert segment(clip)[0].classes == {"person": 1}


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_an_empty_result_has_the_frames_of_a_run(segment, clip, name):
    directory = create_empty_result(write_clip(Path(name)), Path("carq-out"))
    (empty,) = formats.read(directory)
    shutil.copytree(directory, "edited/a")
    assert segment(name)[0].status == "done"
    (full,) = formats.read(directory)
    assert not empty.tracks and empty.source == full.source
    assert [(f.index, f.time) for f in empty.frames] == [(f.index, f.time) for f in full.frames]
    delete_non_person_tracks(Path("edited/a"))
    assert "made in carq review" in segment(name, "edited")[0].error
