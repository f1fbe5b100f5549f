"""The class list of a result: its edits, its colors and its numbers in MOTS."""

import json
from dataclasses import astuple, replace
from xml.etree import ElementTree

import pytest
from editing_helpers import make_box_mask, make_video, read_video, save_result

import carq_cli
from carq_cli import formats
from carq_cli.annotations import Category
from carq_cli.editing import Result, rename
from carq_cli.model.config import ModelConfig

PERSON_NAMES = {"mots": "pedestrian", "mots-png": "person"}


def get_colors(path):
    return {category.name: category.color for category in read_video(path).categories}


def test_class_edits_are_saved_and_undone_exactly(carq, result_directory):
    before = [astuple(category) for category in read_video(result_directory).categories]
    options = "--add-class hat --class-color hat=#FF8800 --remove-class road --rename sky=cloud"
    run = carq("edit", result_directory, *options.split(), "--rename", "person=worker")
    assert "class road: removed" in run.out
    classes = [(c.id, c.name, c.color) for c in read_video(result_directory).categories]
    assert classes == [
        (1, "worker", None),
        (2, "car", None),
        (4, "cloud", None),
        (5, "hat", "#ff8800"),
    ]
    carq("edit", result_directory, "--class-color", "hat=")
    assert get_colors(result_directory)["hat"] is None
    carq("edit", result_directory, "--undo", "--undo")
    assert [astuple(category) for category in read_video(result_directory).categories] == before


def test_summaries_follow_a_renamed_class(result_directory):
    with Result(result_directory) as result:
        assert result.summaries[1].name == "person"
        result.apply("rename", lambda video: rename(video, "person", "worker"))
        assert result.summaries[1].name == "worker"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--remove-class car", "track 2 has the class 'car'"),
        ("--remove-class dog", "no class 'dog'"),
        ("--class-color car=red", "not #RRGGBB"),
    ],
)
def test_invalid_class_edit_names_its_cause(carq, result_directory, options, expected_message):
    run = carq("edit", result_directory, *options.split())
    assert run.status == 1 and expected_message in run.err


@pytest.mark.parametrize("name", ["cvat", "cvat-video", "panoptic", "coco"])
def test_colors_come_back_from_an_export(carq, ground_truth, result_directory, tmp_path, name):
    carq(
        "edit", result_directory, "--class-color", "car=#ff8001", "--class-color", "person=#000000"
    )
    path = carq_cli.export(result_directory, name, tmp_path / "out")
    if path.suffix == ".xml":
        assert ElementTree.parse(path).findtext(".//label[name='car']/color") == "#ff8001"
    else:
        assert json.loads(path.read_text())["categories"][1]["color"] == [255, 128, 1]
    assert get_colors(path)["car"] == "#ff8001"
    other_directory = save_result(ground_truth, tmp_path / "other")
    carq("edit", other_directory, "--class-color", "person=#123456", "--labels", path)
    expected = {"person": "#123456", "car": "#ff8001", "road": None, "sky": None}
    assert get_colors(other_directory) == expected


@pytest.mark.parametrize("format", ["mots", "mots-png"])
def test_mots_numbers_survive_class_edits_and_have_a_legend(carq, tmp_path, format):
    names = ["person", "unused", "horse", "dog", "cat"]
    masks = {id: make_box_mask(12 * id, 0) for id in (1, 3, 4, 5)}
    video = make_video([masks], {id: id for id in masks})
    video = replace(video, categories=[Category(id, name) for id, name in enumerate(names, 1)])
    directory = save_result(video, tmp_path / "result")

    def export_classes():
        """Return each track's MOTS class number and name."""
        labels = read_video(carq_cli.export(directory, format, tmp_path / "out"))
        names = {category.id: category.name for category in labels.categories}
        return {id % 1000: (t.category_id, names[t.category_id]) for id, t in labels.tracks.items()}

    assert export_classes() == {1: (2, "person"), 3: (4, "horse"), 4: (5, "dog"), 5: (6, "cat")}
    carq("edit", directory, "--rename", "person=worker", "--rename", "horse=camel")
    assert export_classes() == {1: (2, "worker"), 3: (4, "camel"), 4: (5, "dog"), 5: (6, "cat")}
    carq(
        "edit",
        directory,
        "--remove-class",
        "unused",
        "--rename",
        "camel=cat",
        "--rename",
        "4=person",
    )
    assert export_classes() == {1: (7, "worker"), 3: (6, "cat"), 4: (2, "person"), 5: (6, "cat")}
    carq("edit", directory, "--rename", "worker=person", "--rename", "cat=car")
    assert {name for _, name in export_classes().values()} == {"car", PERSON_NAMES[format]}


def test_mots_png_lowers_only_the_class_numbers_that_it_cannot_store(tmp_path):
    video = make_video(
        [{id: make_box_mask(id, 0, 1, 1) for id in (5, 61, 70)}], {5: 5, 61: 61, 70: 70}
    )
    video = replace(video, categories=[Category(id, f"kind {id}") for id in range(1, 81)])
    warnings = []
    formats.write("mots-png", video, tmp_path, warnings.append)
    labels = read_video(tmp_path / "mots-png")
    classes = [(c.id, c.name) for c in labels.get_used_categories(labels.tracks.values())]
    assert classes == [(7, "kind 5"), (63, "kind 70"), (64, "kind 61")]
    assert "kind 70 is class 63" in warnings[-1]


def test_stride_ignores_the_frames_of_a_deleted_range(carq, tmp_path):
    frames = [{1: make_box_mask(t, 0), 2: make_box_mask(0, 20)} for t in range(60)]
    directory = save_result(make_video(frames), tmp_path / "result")
    carq("edit", directory, "--delete", "1@5-59")
    path = carq_cli.export(directory, "coco-video", tmp_path / "out", stride=10)
    assert [frame.index for frame in read_video(path).frames] == [0, 10, 20, 30, 40, 50]


def test_a_checkpoint_config_stores_no_color():
    """The config is hashed, so another field would change every model's fingerprint."""
    config = ModelConfig(categories=(Category(1, "cat", color="#ff8800", mots_class=3),))
    assert b'"categories":[{"id":1,"name":"cat","isthing":true}],' in config.to_json()


@pytest.mark.parametrize("option", ["--add-class=a\udcff", "--rename=car=\udcff", "--rename=1=a\2"])
def test_class_name_that_no_file_can_store_is_refused(carq, result_directory, option):
    run = carq("edit", result_directory, option)
    assert run.status == 1 and "a class name cannot contain the character" in run.err
