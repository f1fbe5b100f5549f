"""`--class-map` and `--classes` fix an export's class names and ids."""

import json
from dataclasses import replace

import pytest
import yaml
from editing_helpers import make_box_mask, make_video, read_video, render_footage, save_result

import carq_cli
from carq_cli.annotations import Category
from carq_cli.errors import CarqError

CLASS_MAPS = {
    "classes.txt": "\ufeffbike\r\nvehicle = car, Truck\r\npedestrian \r\n\r\n",
    "data.yaml": "nc: 3\nnames: [bike, vehicle, pedestrian]\nmerge:\n  vehicle: [car, Truck]\n",
}


def save_source(directory, used_names, unused_names=()):
    """Save a result in `directory` with one track for each of `used_names`, and return its path."""
    masks = {id: make_box_mask(12 * id, 0) for id in range(1, len(used_names) + 1)}
    video = make_video([masks, masks], {id: id for id in masks})
    categories = [Category(id, name) for id, name in enumerate([*used_names, *unused_names], 1)]
    directory.mkdir()
    video = replace(video, name=directory.name, categories=categories)
    return save_result(render_footage(video, directory / directory.name), directory / "result")


def read_yolo(directory):
    """Return the class names of a YOLO set, and the class indices in its last label file."""
    rows = max((directory / "labels/train").iterdir()).read_text().splitlines()
    names = yaml.safe_load((directory / "data.yaml").read_text())["names"]
    return list(names.values()), [int(row.split()[0]) for row in rows]


@pytest.fixture
def street(tmp_path):
    return save_source(tmp_path / "street", ["person", "truck", "car"], ["bus"])


@pytest.fixture
def class_map(tmp_path):
    (tmp_path / "map.yaml").write_text(CLASS_MAPS["data.yaml"])
    return tmp_path / "map.yaml"


@pytest.mark.parametrize("name", CLASS_MAPS)
def test_yolo_has_the_ids_of_the_map(carq, street, tmp_path, name):
    (tmp_path / name).write_bytes(CLASS_MAPS[name].encode())
    carq("export", street, "--to", "yolo", "--class-map", tmp_path / name, "-o", tmp_path / "out")
    assert read_yolo(tmp_path / "out") == (["bike", "vehicle", "pedestrian"], [2, 1, 1])


@pytest.mark.parametrize(
    ("name", "expected_id"),
    {
        "coco": 1,
        "coco-video": 1,
        "panoptic": 1,
        "cvat": 1,
        "cvat-video": 1,
        "mots": 4,
        "mots-png": 4,
    }.items(),
)
def test_every_source_gets_the_same_ids(street, class_map, tmp_path, name, expected_id):
    for source in street, save_source(tmp_path / "road", ["car"]):
        path = carq_cli.export(source, name, source.parent / "out", class_map=class_map)
        video = read_video(path)
        assert Category(expected_id, "vehicle") in video.get_used_categories(video.tracks.values())


def test_mot_lists_every_class_of_the_map(street, class_map, tmp_path):
    carq_cli.export(street, "mot", tmp_path / "out", class_map=class_map)
    assert (tmp_path / "out/mot/gt/labels.txt").read_text() == "bike\nvehicle\npedestrian\n"
    rows = (tmp_path / "out/mot/gt/gt.txt").read_text().splitlines()
    assert [row.split(",")[7] for row in rows[:3]] == ["3", "2", "2"]


@pytest.mark.parametrize("name", ["coco", "yolo", "cvat", "mots", "mots-png"])
def test_applying_a_mapped_export_changes_nothing(carq, street, class_map, tmp_path, name):
    path = carq_cli.export(street, name, tmp_path / "out", class_map=class_map)
    assert carq("edit", street, "--labels", path).out == "nothing changed\n"


def test_classes_fix_the_order_for_every_source(street, tmp_path):
    names = ["truck", "person", "car", "bus"]
    road = save_source(tmp_path / "road", ["car"], ["bus", "person", "truck"])
    for source, expected_indices in (street, [1, 0, 2]), (road, [2]):
        classes = ["truck", "people", "Car", "bus", "person"]
        path = carq_cli.export(source, "yolo", source.parent / "yolo", classes=classes)
        assert read_yolo(path) == (names, expected_indices)
        path = carq_cli.export(source, "coco", source.parent / "coco", classes=classes)
        categories = json.loads(path.read_text())["categories"]
        assert [(c["id"], c["name"]) for c in categories] == list(enumerate(names, 1))


def test_a_missing_class_is_an_error_unless_it_is_filtered_out(street, tmp_path):
    path = tmp_path / "classes.txt"
    path.write_text("person\n")
    with pytest.raises(CarqError, match=r"classes\.txt: has no class 'car', 'truck'"):
        carq_cli.export(street, "yolo", tmp_path / "out", class_map=path)
    assert not (tmp_path / "out").exists()
    carq_cli.export(street, "yolo", tmp_path / "out", class_map=path, classes="person")
    assert read_yolo(tmp_path / "out") == (["person"], [0])


def test_a_map_cannot_renumber_the_labels_in_the_output_directory(street, class_map, tmp_path):
    carq_cli.export(save_source(tmp_path / "road", ["car"]), "yolo", tmp_path / "out")
    with pytest.raises(CarqError, match="class 0 is 'bike', but it is 'car'"):
        carq_cli.export(street, "yolo", tmp_path / "out", class_map=class_map)


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.txt", "", "lists no classes"),
        ("a.txt", "car\n\nperson\n", "class 1 has an empty name"),
        ("a.txt", "car\nvehicle = Car\n", "'Car' is both class 0 and class 1"),
        ("a.yaml", "nc: 3\n", "missing required field `names`"),
        ("a.yaml", "names: [car\n", "not valid YAML"),
        ("a.yaml", "names: [car]\nmerge: {van: bus}\n", "'van', which `names` does not list"),
        ("a.yaml", "names: {1: car, 2: person, 3: truck}\n", "count from 0 without gaps"),
    ],
)
def test_an_invalid_map_names_its_cause(street, tmp_path, name, text, expected_message):
    (tmp_path / name).write_text(text)
    with pytest.raises(CarqError, match=f"{name}: .*{expected_message}"):
        carq_cli.export(street, "yolo", tmp_path / "out", class_map=tmp_path / name)
