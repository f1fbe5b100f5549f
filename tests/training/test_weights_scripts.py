"""Smoke tests of the scripts in weights/ that run a network."""

import json
from pathlib import Path
from runpy import run_path

import pytest
from PIL import Image
from safetensors.torch import load_file

from carq_cli.media.frames import open_source
from carq_cli.model.detr.crop_classifier import CROP_DESCRIPTOR_DIM
from carq_cli.model.detr.linear_probe import DESCRIPTOR_DIM

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "weights/coco.safetensors"


def load_script_main(name):
    return run_path(str(ROOT / "weights" / name))["main"]


@pytest.fixture
def image_directory(tmp_path):
    """A directory with the example clip's first frame."""
    decoded_frame = next(open_source(ROOT / "examples/clip.mp4").pictures())
    Image.fromarray(decoded_frame.pixels).save(tmp_path / "1.jpg")
    return tmp_path


def test_things_are_labelled_once(image_directory):
    for _ in range(2):
        load_script_main("label_things.py")(
            MODEL, image_directory, image_directory / "things.jsonl"
        )
    [line] = (image_directory / "things.jsonl").read_text().splitlines()
    person, cup = 1, 47
    assert {person, cup} <= {entry["category_id"] for entry in json.loads(line)["objects"]}


def test_negatives_hold_descriptors_of_objects_and_other_boxes(image_directory):
    load_script_main("make_negatives.py")(
        MODEL, image_directory, image_directory / "bank.safetensors"
    )
    rows, columns = load_file(image_directory / "bank.safetensors")["descriptions"].shape
    assert 4 <= rows <= 8 and columns == DESCRIPTOR_DIM


def test_crop_negatives_omit_crowds_and_small_objects(image_directory, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "weights")
    (image_directory / "images").symlink_to(image_directory)
    (image_directory / "annotations").mkdir()
    annotations = [
        {"image_id": 1, "category_id": 1, "bbox": [0, 0, w, w], "area": w * w, "iscrowd": iscrowd}
        for w, iscrowd in [(90, 0), (60, 0), (60, 1), (20, 0)]
    ]
    content = {"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": annotations}
    (image_directory / "annotations/instances_val.json").write_text(json.dumps(content))
    output_path = image_directory / "negatives.safetensors"
    load_script_main("make_crop_negatives.py")(image_directory, output_path)
    assert load_file(output_path)["descriptions"].shape == (2, CROP_DESCRIPTOR_DIM)
