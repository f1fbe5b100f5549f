import json
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from editing_helpers import get_masks, make_box_mask, make_video, read_video, save_result

from carq_cli.batch.result_directory import ResultDirectory
from carq_cli.editing import (
    Result,
    add,
    confirm,
    delete,
    doubts,
    fix,
    merge,
    rename,
    split,
    start,
    summarise,
)
from carq_cli.errors import CarqError
from carq_cli.formats import coco_video
from carq_cli.prompts import Prompt
from carq_cli.results.history import EditHistory


def get_class_names(video):
    return {id: track.name for id, track in summarise(video).items()}


def read_class_names_from_file(result_directory):
    file = json.loads((result_directory / "annotations.json").read_text())
    category_names = {category["id"]: category["name"] for category in file["categories"]}
    return {track["id"]: category_names[track["category_id"]] for track in file["annotations"]}


def edit_json_by_hand(result_directory, change):
    file = json.loads((result_directory / "annotations.json").read_text())
    change(file)
    (result_directory / "annotations.json").write_text(json.dumps(file, indent=1))


def choose_random_edit(video, rng):
    id, other = (rng.choice(list(video.tracks) or [1]) for _ in range(2))
    frame, mask = (
        rng.randrange(20),
        make_box_mask(rng.randrange(45), rng.randrange(30), 14, 14),
    )
    return rng.choice(
        [
            lambda v: rename(v, id, rng.choice(["dog", "car"])),
            lambda v: rename(v, "person", "walker"),
            lambda v: merge(v, id, other),
            lambda v: split(v, id, frame),
            lambda v: delete(v, id),
            lambda v: delete(v, id, frame, frame + 3),
            lambda v: confirm(v, id, frame),
            lambda v: add(v, "kite", Prompt(0, frame, mask), None),
            lambda v: fix(v, Prompt(id, frame, mask), None),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_can_be_undone_and_redone_after_reopening(result_directory, seed):
    rng, file, result = (
        random.Random(seed),
        result_directory / "annotations.json",
        Result(result_directory),
    )
    states = [file.read_bytes()]
    while len(states) < 12:
        try:
            edited = choose_random_edit(result.video, rng)(result.video)
        except CarqError:
            continue
        if result.apply("step", lambda _, edited=edited: edited):
            assert result.video == read_video(result_directory) == edited
            assert result.summaries == summarise(edited)
            assert result.doubts() == doubts(edited)
            states.append(file.read_bytes())
    for move, order in [(Result.undo, states[-2::-1]), (Result.redo, states[1:])]:
        for state in order:
            move(Result(result_directory))
            assert file.read_bytes() == state
        with pytest.raises(CarqError, match="nothing to"):
            move(Result(result_directory))


def test_new_step_clears_the_redo_stack(result_directory):
    result = Result(result_directory)
    for name in "ab":
        result.apply(name, lambda video, name=name: rename(video, 1, name))
    assert result.undo() == "b"
    assert (result.undoable, result.redoable) == (["a"], ["b"])
    result.apply("c", lambda video: delete(video, 2))
    assert (result.undoable, result.redoable) == (["a", "c"], [])


def test_conflicting_concurrent_edits_are_both_saved(result_directory):
    first, second = Result(result_directory), Result(result_directory)
    runs = []

    def run_slow_edit(video):
        if not runs:
            second.apply("split", lambda v: split(v, 2, 5))
        runs.append(1)
        return split(video, 1, 10)

    assert first.apply("split", run_slow_edit).created == [4]
    revision = second.revision
    assert second.refresh() > revision
    assert second.video == first.video == read_video(result_directory)
    assert get_class_names(first.video) == {1: "person", 2: "car", 3: "car", 4: "person"}


def test_edit_is_not_retried_after_an_unrelated_concurrent_edit(result_directory):
    first, second = Result(result_directory), Result(result_directory)

    def run_slow_edit(video):
        assert second.apply("rename", lambda v: rename(v, 2, "person"))
        return delete(video, 1, 3, 4)

    first.apply("delete", run_slow_edit)
    assert get_class_names(read_video(result_directory)) == {1: "person", 2: "person"}
    assert summarise(read_video(result_directory))[1].gaps == [(3, 4)]


def test_hand_edit_survives_later_edits_and_undos(result_directory):
    result = Result(result_directory)
    result.apply("rename", lambda video: rename(rename(video, 1, "dog"), 2, "dog"))
    edit_json_by_hand(result_directory, lambda file: file["annotations"][1].update(category_id=1))
    result.apply("delete", lambda video: delete(video, 1, 0, 3))
    assert get_class_names(result.video) == {1: "dog", 2: "person"}
    result.undo(), result.undo()
    assert read_class_names_from_file(result_directory) == {1: "person", 2: "person"}


def test_file_with_unknown_keys_is_backed_up(result_directory):
    edit_json_by_hand(result_directory, lambda file: file["annotations"][0].update(remark="limps"))
    before, warnings = (result_directory / "annotations.json").read_bytes(), []
    Result(result_directory, on_warning=warnings.append).apply(
        "delete", lambda video: delete(video, 2)
    )
    assert (result_directory / "annotations.before-edit-1.json").read_bytes() == before
    assert "remark" in warnings[0]


def test_full_disk_changes_nothing(result_directory, ground_truth, monkeypatch):
    def write_to_full_disk(video, path, on_warning):
        path.write_text("{")
        raise OSError("no space left on device")

    result = Result(result_directory)
    monkeypatch.setattr(coco_video, "write_coco_video", write_to_full_disk)
    with pytest.raises(OSError, match="no space"):
        result.apply("delete", lambda video: delete(video, 1))
    assert (
        get_masks(result.video)
        == get_masks(read_video(result_directory))
        == get_masks(ground_truth)
    )
    assert result.undoable == []


@pytest.mark.parametrize("renamed", [False, True])
def test_step_interrupted_after_the_history_write_is_complete(
    result_directory, ground_truth, monkeypatch, renamed
):
    def interrupt_replace(path, target, move=Path.replace):
        if renamed:
            move(path, target)
        raise KeyboardInterrupt

    def apply_edits(video):
        return merge(split(delete(video, 2), 1, 5), 3, 1)

    result = Result(result_directory)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_replace)
        result.apply("step", apply_edits)
    assert get_masks(read_video(result_directory)) == get_masks(apply_edits(ground_truth))
    Result(result_directory).undo()
    assert (get_masks(read_video(result_directory)), read_video(result_directory).tracks) == (
        get_masks(ground_truth),
        ground_truth.tracks,
    )


KILLED_EDITOR_SCRIPT = """
import os, sys
from carq_cli.editing import Result, background_writer as background, rename, result
result.MAX_SYNCHRONOUS_WRITE_BYTES = 0
if sys.argv[2] == "without-writer":
    background.BackgroundWriter.request_write = lambda self: None
Result(sys.argv[1], background=True).apply("rename", lambda video: rename(video, 1, "dog"))
os.kill(os.getpid(), 9)
"""


def test_background_writer_finishes_after_the_editor_is_killed(result_directory):
    # The writer process inherits stderr, so `run` also waits for it.
    run = subprocess.run(
        [sys.executable, "-c", KILLED_EDITOR_SCRIPT, result_directory, "with-writer"],
        stderr=subprocess.PIPE,
    )
    assert (run.returncode, run.stderr) == (-9, b"")
    assert read_class_names_from_file(result_directory) == {1: "dog", 2: "car"}


def test_readers_see_an_edit_that_is_only_in_the_history(result_directory):
    subprocess.run([sys.executable, "-c", KILLED_EDITOR_SCRIPT, result_directory, "without-writer"])
    assert read_class_names_from_file(result_directory) == {1: "person", 2: "car"}
    edit_json_by_hand(result_directory, lambda file: file["annotations"][1].update(category_id=1))
    assert get_class_names(read_video(result_directory)) == {1: "dog", 2: "person"}
    Result(result_directory).close()
    assert read_class_names_from_file(result_directory) == {1: "dog", 2: "person"}


def test_history_size_is_independent_of_result_size(tmp_path):
    video = make_video(
        [{id: make_box_mask(10 * id, t % 30) for id in range(1, 9)} for t in range(2100)]
    )
    result = Result(save_result(video, tmp_path))
    for name in "abc":
        result.apply("rename", lambda video, name=name: rename(video, 1, name))
    result.apply("delete", lambda video: delete(video, 2, 5, 9))
    assert sum(file.stat().st_size for file in (tmp_path / ".carq").rglob("*")) < 50_000
    assert result.path.stat().st_size > 1_000_000
    assert read_video(tmp_path) == replace(result.video)


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("PRAGMA user_version = 3", "newer carq"),
        ('UPDATE steps SET change = replace(change, \'"counts":"\', \'"counts":"9\')', "sqlite"),
    ],
)
def test_newer_or_corrupt_history_raises(result_directory, statement, expected_message):
    Result(result_directory).apply("delete", lambda video: delete(video, 1))
    with (
        closing(
            sqlite3.connect(EditHistory(result_directory / "annotations.json").path)
        ) as connection,
        connection,
    ):
        connection.execute(statement)
    with pytest.raises(CarqError, match=expected_message):
        Result(result_directory).undo()


@pytest.mark.parametrize(("name", "export_count"), [("redacted", 0), ("matte", 0), ("mots", 1)])
def test_only_a_label_format_beside_a_result_counts_as_an_export(
    ground_truth, tmp_path, name, export_count
):
    """`--labels` deletes a track that a file omits only if an export held it."""
    directory = ResultDirectory(start(ground_truth.source, tmp_path / "out"))
    directory.load_record()
    directory.record.files[name] = []
    directory.save_record()
    assert len(Result(directory.path).exports) == export_count
