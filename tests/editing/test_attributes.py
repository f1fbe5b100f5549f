"""Attributes: editing them, and their round trip through CVAT, COCO and CSV."""

import csv
import json
import random
import re
from dataclasses import replace

import pytest
from editing_helpers import (
    get_masks,
    make_box_mask,
    make_two_track_video,
    make_video,
    read_video,
    save_result,
)

import carq_cli
from carq_cli import formats
from carq_cli.attributes import get_attributes
from carq_cli.editing import delete, merge, set_attribute, split
from carq_cli.editing.track_edits import swap_tracks
from carq_cli.errors import CarqError

FORMAT_NAMES = ["coco-video", "coco", "cvat", "cvat-video", "csv"]
SPECIAL_TEXT = '=1+1 <b a="c">&\'é猫;,\nnext line'
SET_OPTIONS = [
    *("--set", "1@5-8:occluded=true", "--set", "2@3:occluded=partly"),
    *("--set", f"1:note={SPECIAL_TEXT}", "--set", "1@10-11:note="),
    *("--set", "2:speed=007", "--set", "2@15-19:speed=-2", "--set", "2:a <&> b='=x"),
]


def get_values(video):
    """Return the attributes of each mask of `video`, by frame index and mask."""
    return {
        (frame.index, mask.box): get_attributes(video.tracks[id], frame.index)
        for frame in video.frames
        for id, mask in frame.masks.items()
    }


def get_track_values(video, id, key):
    """Return the value of `key` in each frame in which track `id` has one, by frame index."""
    values = {
        f.index: get_attributes(video.tracks[id], f.index) for f in video.frames if id in f.masks
    }
    return {index: each[key] for index, each in values.items() if key in each}


def rewrite_table(path, edit_row=dict, encoding="utf-8", delimiter=","):
    """Save the CSV `path` again with `edit_row` applied to each row. None drops the row."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = [edited for row in csv.DictReader(file) if (edited := edit_row(row))]
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def test_random_assignments_equal_a_table_of_values():
    rng, video = random.Random(0), make_two_track_video()
    expected = [{} for _ in video.frames]
    for _ in range(200):
        key, value = rng.choice("abc"), rng.choice(["", "x", "y"])
        first, last = sorted(rng.choices(range(20), k=2))
        bounds = (first, last) if rng.random() < 0.85 else ()
        video = set_attribute(video, 1, key, value, *bounds)
        for values in expected[first : last + 1] if bounds else expected:
            values[key] = value
        assert [get_attributes(video.tracks[1], index) for index in range(20)] == [
            {key: value for key, value in values.items() if value} for values in expected
        ]


def test_each_mask_keeps_its_values_through_track_edits():
    video = make_video([{1: make_box_mask(t, 0), 2: make_box_mask(t, 20)} for t in range(20)])
    video = set_attribute(
        set_attribute(video, 1, "occluded", "true", 5, 12), 2, "pose", "up", 0, 15
    )
    assert get_values(swap_tracks(video, 1, 2, 10)) == get_values(video)
    video = set_attribute(video, 1, "color", "red")
    assert get_track_values(swap_tracks(video, 1, 2, 10), 1, "color").keys() == set(range(20))
    assert get_values(delete(video, 1, 6, 7)).items() < get_values(video).items()
    parts = split(video, 1, 10)
    assert get_values(parts) == get_values(video)
    assert merge(parts, 1, 3).tracks[1].attribute_ranges == (("occluded", 5, 12, "true"),)
    parts = set_attribute(parts, 3, "color", "blue")
    assert get_values(merge(parts, 1, 3)) == get_values(merge(parts, 3, 1)) == get_values(parts)


def test_set_is_saved_and_undone_exactly(carq, result_directory):
    path = result_directory / "annotations.json"
    before = json.loads(path.read_text())
    carq("edit", result_directory, "--set", "1:color=a=b", "--set", "1@5-8:occluded=true")
    entry = json.loads(path.read_text())["annotations"][0]
    assert entry["attributes"] == {"color": "a=b"}
    assert entry["attribute_ranges"] == [
        {"key": "occluded", "first": 5, "last": 8, "value": "true"}
    ]
    carq("edit", result_directory, "--set", "1:color=", "--set", "1@6-7:occluded=")
    assert get_track_values(read_video(path), 1, "occluded") == {5: "true", 8: "true"}
    assert read_video(path).tracks[1].attributes == {}
    carq("edit", result_directory, "--undo", "--undo")
    assert json.loads(path.read_text()) == before


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ("1:occluded", "KEY=VALUE"),
        ("1: =x", "KEY=VALUE"),
        ("1@9-3:a=b", "after the last"),
        ("9:a=b", "no track 9"),
        ("1@50-60:a=b", "not in frames 50-60"),
        ("1:score=3", "reserve the key 'score'"),
        ("1:a=\x1b[2J", r"character '\x1b'"),
    ],
)
def test_invalid_set_names_its_cause(carq, result_directory, value, expected_message):
    run = carq("edit", result_directory, "--set", value)
    assert run.status and expected_message in run.err


def test_overlapping_ranges_in_a_file_are_refused(result_directory):
    path = result_directory / "annotations.json"
    document = json.loads(path.read_text())
    document["annotations"][0]["attribute_ranges"] = [
        {"key": "a", "first": first, "last": 9, "value": "b"} for first in (4, 2)
    ]
    path.write_text(json.dumps(document))
    with pytest.raises(CarqError, match="'a' has two values in frame 4"):
        formats.read(path)


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_attributes_come_back_from_an_export(carq, ground_truth, result_directory, tmp_path, name):
    plain_directory = save_result(ground_truth, tmp_path / "plain")
    assert carq("edit", result_directory, *SET_OPTIONS).status == 0
    expected = read_video(result_directory)
    path = carq_cli.export(result_directory, name, tmp_path / "out")
    (labels,) = formats.read(path, ground_truth.source)
    for id, index in ((id, index) for id in (1, 2) for index in range(20)):
        assert get_attributes(labels.tracks[id], index) == get_attributes(
            expected.tracks[id], index
        )
    assert carq("edit", result_directory, "--labels", path).out == "nothing changed\n"
    assert carq("edit", plain_directory, "--labels", path).status == 0
    assert get_values(read_video(plain_directory)) == get_values(expected)
    assert read_video(plain_directory).tracks[2].attributes["a <&> b"] == "'=x"


@pytest.mark.parametrize("name", [*FORMAT_NAMES, "mots"])
def test_an_older_export_reverts_no_attribute(carq, result_directory, tmp_path, name):
    carq("edit", result_directory, "--set", "1:color=red", "--set", "2@0-3:occluded=true")
    path = carq_cli.export(result_directory, name, tmp_path / "out")
    carq("edit", result_directory, "--set", "1@13:color=blue")
    carq("edit", result_directory, "--set", "2:occluded=", "--set", "2@7:occluded=true")
    carq("edit", result_directory, "--rename", "car=van")
    assert carq("edit", result_directory, "--labels", path).out == "nothing changed\n"


def test_cvat_changes_only_the_attributes_that_it_has(carq, result_directory, tmp_path):
    carq("edit", result_directory, *SET_OPTIONS)
    expected = read_video(result_directory)
    path = carq_cli.export(result_directory, "cvat", tmp_path / "out")
    # A task that declares no attribute drops them all, and keeps the flag.
    text = re.sub(
        r"(?s)<attributes>.*?</attributes>|<attribute .*?</attribute>", "", path.read_text()
    )
    path.write_text(text)
    assert carq("edit", result_directory, "--labels", path).out == "nothing changed\n"
    path.write_text(text.replace('occluded="1"', 'occluded="0"'))
    carq("edit", result_directory, "--labels", path)
    for id in 1, 2:
        expected = set_attribute(expected, id, "occluded", "")
    assert read_video(result_directory).tracks == expected.tracks


@pytest.mark.parametrize("delimiter", ",;")
def test_table_that_excel_saved_changes_only_the_edited_cells(
    carq, result_directory, tmp_path, delimiter
):
    carq("edit", result_directory, *SET_OPTIONS)
    before = read_video(result_directory)
    path = carq_cli.export(result_directory, "csv", tmp_path / "out")

    def edit_row(row):
        row["occluded"] = row["occluded"].replace("true", "TRUE")
        row["attribute:speed"] = row["attribute:speed"].lstrip("0")
        row["score"] = row["score"].replace(".", "," if delimiter == ";" else ".")
        row["pose"] = "sits" if row["id"] == "1" and row["frame"] in ("2", "3") else ""
        row["left"] = "70" if row["frame"] == "4" else row["left"]
        return row if row["frame"] != "0" and (row["frame"], row["id"]) != ("6", "2") else None

    rewrite_table(path, edit_row, "utf-8-sig", delimiter)
    assert carq("edit", result_directory, "--labels", path).status == 0
    after = read_video(result_directory)
    assert after.tracks == set_attribute(before, 1, "pose", "sits", 2, 3).tracks
    assert after.frames == before.frames


def test_strided_table_sets_a_whole_track_only_if_every_row_does(carq, result_directory, tmp_path):
    carq("edit", result_directory, "--set", "1@2-3:color=green")
    path = carq_cli.export(result_directory, "csv", tmp_path / "out", stride=5)
    rewrite_table(
        path, lambda r: r | {"color": "red" if r["id"] == "1" or r["frame"] == "5" else ""}
    )
    carq("edit", result_directory, "--labels", path)
    video = read_video(result_directory)
    expected = dict.fromkeys(range(20), "red") | {2: "green", 3: "green"}
    assert get_track_values(video, 1, "color") == expected
    assert get_track_values(video, 2, "color") == {5: "red"}


def test_table_rows_follow_a_later_split(carq, result_directory, tmp_path):
    path = carq_cli.export(result_directory, "csv", tmp_path / "out")
    rewrite_table(path, lambda r: r | {"pose": "up" * (r["id"] == "1" and r["frame"] == "15")})
    carq("edit", result_directory, "--split", "1@10")
    masks = get_masks(read_video(result_directory))
    carq("edit", result_directory, "--labels", path)
    assert get_track_values(read_video(result_directory), 3, "pose") == {15: "up"}
    assert get_masks(read_video(result_directory)) == masks


def test_table_of_several_videos_gives_each_its_own_rows(carq, result_directory, tmp_path):
    other = make_video([{1: make_box_mask(60, t)} for t in range(20)])
    other_directory = save_result(other, tmp_path / "other")
    path = carq_cli.export([result_directory, other_directory], "csv", tmp_path / "out")
    rewrite_table(path, lambda row: row | {"side": "right" if float(row["left"]) == 60 else "left"})
    for directory, expected in (result_directory, "left"), (other_directory, "right"):
        carq("edit", directory, "--labels", path)
        assert read_video(directory).tracks[1].attributes == {"side": expected}


@pytest.mark.parametrize(
    ("text", "status", "expected_message"),
    [
        ("frame,id,pose\n3,1,up\n99,1,up\n", 0, "1 rows, from line 3 on"),
        ("frame,id,pose\n3,9,up\n", 1, "no row has the frame and id"),
        ("frame,id,pose\n3,1,up\n3,1,down\n", 1, "line 3: id 1 appears twice"),
        ("frame,id,pose\nx,1,up\n", 1, "line 2: column 1 is 'x'"),
        ("frame,id,pose,pose\n3,1,up,up\n", 1, "pose is listed twice"),
        ("video,frame,id,pose\nother,3,1,up\n", 1, "rows of 'other', but none of 'scene'"),
    ],
)
def test_table_problems_are_named(carq, result_directory, tmp_path, text, status, expected_message):
    (tmp_path / "table.csv").write_text(text)
    run = carq("edit", result_directory, "--labels", tmp_path / "table.csv")
    assert (run.status, expected_message in run.err) == (status, True), run.err
    expected = {} if status else {3: "up"}
    assert get_track_values(read_video(result_directory), 1, "pose") == expected


def test_ranges_follow_frames_that_pairing_renumbers(ground_truth, tmp_path):
    video = replace(ground_truth, frames=ground_truth.frames[10:])
    formats.write("coco", set_attribute(video, 1, "pose", "up", 12, 13), tmp_path)
    document = json.loads((tmp_path / "coco.json").read_text())
    del document["video"]
    for index, image in enumerate(document["images"]):
        image["frame_index"] = index
    (tmp_path / "coco.json").write_text(json.dumps(document))
    (labels,) = formats.read(tmp_path / "coco.json", ground_truth.source)
    assert get_track_values(labels, 1, "pose") == {12: "up", 13: "up"}


def test_attributes_survive_refining_and_prompt_a_new_result(
    carq, result_directory, ground_truth, follower, tmp_path, monkeypatch
):
    monkeypatch.setattr("carq_cli.segmenters.memory.Follower", lambda *_: follower)
    assert carq("edit", result_directory, *SET_OPTIONS).status == 0
    expected = get_values(read_video(result_directory))
    assert carq("edit", result_directory, "--fix", "2@3:40,30,50,40", "--refine").status == 0
    assert get_values(read_video(result_directory)) == expected
    options = {"labels": result_directory, "preview": False}
    (outcome,) = carq_cli.segment(ground_truth.source, tmp_path / "new", **options)
    assert get_values(read_video(outcome.output)) == expected


def test_key_in_another_case_is_the_same_attribute(carq, result_directory, tmp_path):
    carq("edit", result_directory, "--set", "1@0:café=a", "--set", "1@1:CAFE\u0301=b")
    (tmp_path / "table.csv").write_text("FRAME,ID,Café,OCCLUDED\n2,1,c,TRUE\n", encoding="utf-8")
    carq("edit", result_directory, "--labels", tmp_path / "table.csv")
    video = read_video(result_directory)
    assert get_track_values(video, 1, "café") == {0: "a", 1: "b", 2: "c"}
    assert get_track_values(video, 1, "occluded") == {2: "true"}
