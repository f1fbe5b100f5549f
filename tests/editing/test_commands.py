import json
import subprocess
import sys

import pytest
from editing_helpers import get_masks, make_box_mask, read_video, replace_masks, save_result
from footage import CATEGORIES, generate_moving_frames, write_clip

from carq_cli import batch, editing, formats
from carq_cli.prompts import Prompt


def read_track_rows(carq, result_directory):
    report = json.loads(carq("info", result_directory, "--json").out)
    return {t["id"]: (t["class"], t["first"], t["last"], t["gaps"]) for t in report["tracks"]}


def test_options_apply_in_order_as_one_undo_step(carq, result_directory):
    before = read_track_rows(carq, result_directory)
    options = "--split 1@10 --rename 3=dog --split 3@15 --merge 4,1 --rename 3=cat --delete 2@5-6"
    run = carq("edit", result_directory, *options.split())
    assert run.status == 0
    assert "track 1: removed" in run.out
    after = {2: ("car", 0, 19, [[5, 6]]), 3: ("cat", 10, 14, []), 4: ("dog", 0, 19, [[10, 14]])}
    assert read_track_rows(carq, result_directory) == after
    assert carq("edit", result_directory, "--undo", "--undo").status == 1
    assert carq("edit", result_directory, "--undo").out == f"undone: {options}\n"
    assert read_track_rows(carq, result_directory) == before
    carq("edit", result_directory, "--redo")
    assert read_track_rows(carq, result_directory) == after


@pytest.mark.parametrize(
    ("options", "status", "expected_message"),
    [
        ("", 2, "give edits"),
        ("--undo --delete 1", 2, "give edits"),
        ("--undo", 1, "nothing to undo"),
        ("--rename dog", 2, "ID=CLASS"),
        ("--merge 1", 2, "two or more"),
        ("--split 1", 2, "ID@FRAME"),
        ("--delete 1@9-3", 2, "after the last"),
        ("--fix dog@3:4,4", 2, "track's id"),
        ("--delete 1 --delete 1", 1, "no track 1"),
        ("--add dog@3:4,4 --add cat@3:400,4", 2, "outside"),
        ("--delete 1 --labels nowhere.xml", 1, "nowhere.xml"),
    ],
)
def test_failed_step_changes_nothing(carq, result_directory, options, status, expected_message):
    before = (result_directory / "annotations.json").read_bytes()
    run = carq("edit", result_directory, *options.split())
    assert (run.status, expected_message in run.err) == (status, True), run.err
    assert (result_directory / "annotations.json").read_bytes() == before


def test_simple_edits_and_info_do_not_import_torch(result_directory):
    for command in ["edit", result_directory, "--merge", "1,2"], ["info", result_directory]:
        python = [sys.executable, "-X", "importtime", "-m", "carq_cli"]
        run = subprocess.run([*python, *command], capture_output=True, text=True, check=True)
        assert "| carq_cli.editing" in " ".join(run.stderr.split())
        assert " torch" not in run.stderr


def test_labels_option_applies_a_cvat_file(carq, ground_truth, tmp_path):
    result_directory = save_result(
        replace_masks(ground_truth, 1, {4: make_box_mask(70, 20)}), tmp_path / "result"
    )
    formats.write("cvat", ground_truth, tmp_path)
    run = carq("edit", result_directory, "--labels", tmp_path / "cvat.xml")
    assert run.out == "track 1: person, frames 0-19, 1 of its masks changed\n"
    assert get_masks(read_video(result_directory)) == get_masks(ground_truth)


def test_class_names_are_escaped_in_the_terminal(carq, result_directory):
    name = "[red]a\x1b[2J=b"
    refused = carq("edit", result_directory, "--rename", f"1={name}")
    assert refused.status == 1 and "cannot contain the character '\\x1b'" in refused.err
    assert "[red]a=b" in carq("edit", result_directory, "--rename", "1=[red]a=b").out
    path = result_directory / "annotations.json"
    path.write_text(path.read_text().replace('"[red]a=b"', json.dumps(name)))
    assert "[red]a\\x1b[2J=b" in carq("info", result_directory).out
    assert read_track_rows(carq, result_directory)[1][0] == name


def test_info_lists_model_classes(carq, toy_model):
    classes = json.loads(carq("info", toy_model, "--json").out)["classes"]
    assert [each["name"] for each in classes] == [each.name for each in CATEGORIES]
    assert CATEGORIES[0].name in carq("info", toy_model).out


def test_derived_files_and_summary_update_after_an_edit(carq, toy_model, tmp_path):
    def run_segment():
        return batch.segment(clip, tmp_path, model=str(toy_model), formats=["mots", "panoptic"])[0]

    clip = write_clip(tmp_path / "walk.mp4", generate_moving_frames(6))
    first = run_segment()
    result_directory, names = first.output, ["mots.txt", "panoptic.json", "preview.mp4"]
    before = [(result_directory / name).read_bytes() for name in names]
    ids = list(read_video(result_directory).tracks)
    carq(
        "edit",
        result_directory,
        "--rename",
        f"{ids[0]}=kite",
        *(f"--delete={id}" for id in ids[1:]),
    )
    second = run_segment()
    assert (second.status, second.classes) == ("skipped", {"kite": 1})
    assert get_masks(read_video(result_directory / "panoptic.json")) == get_masks(
        read_video(result_directory)
    )
    assert all(
        (result_directory / name).read_bytes() != old
        for name, old in zip(names, before, strict=True)
    )
    carq("edit", result_directory, "--undo")
    assert run_segment().classes == first.classes
    assert [(result_directory / name).read_bytes() for name in names[:2]] == before[:2]


def test_segment_keeps_tracks_added_to_an_empty_result(toy_model, ground_truth, tmp_path):
    result_directory = editing.start(ground_truth.source, tmp_path / "out")
    with editing.Result(result_directory) as result:
        result.apply(
            "add", lambda v: editing.add(v, "kite", Prompt(0, 2, make_box_mask(0, 0)), None)
        )
    batch.segment(ground_truth.source, tmp_path / "out", model=str(toy_model))
    assert read_video(result_directory).frames[2].masks == {1: make_box_mask(0, 0)}


def test_sam_adds_an_object_from_a_box(carq, tmp_path):
    clip = write_clip(tmp_path / "walk.mp4", generate_moving_frames(4))
    result_directory = editing.start(clip, tmp_path)
    red = [
        (p[..., 0] > 150) & (p[..., 1] < 100) & (p[..., 2] < 100) for p in generate_moving_frames(4)
    ]
    rows, columns = red[2].nonzero()
    box = f"{columns.min()},{rows.min()},{columns.max() + 1},{rows.max() + 1}"
    assert carq("edit", result_directory, "--add", f"kite@2:{box}").status == 0
    for mask, expected in zip(get_masks(read_video(result_directory), 1), red, strict=True):
        assert (mask.to_array() & expected).sum() > 0.7 * (mask.to_array() | expected).sum()
