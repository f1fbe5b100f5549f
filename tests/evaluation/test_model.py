"""`carq eval` with a model."""

import json
import shutil
import zipfile

import dataset_layouts
import pytest
from dataset_layouts import FRAME_COUNT, LAYOUT_WRITERS, write_file

from carq_cli import datasets
from carq_cli.annotations import Category
from carq_cli.datasets import vipseg
from carq_cli.evaluation import build_settings

CHECKED_SCORES = {
    "ovis": "AP75",
    "cityscapes-vps": "VPQ",
    "vipseg": "STQ",
    "kitti-mots": "HOTA",
    "mots20": "sMOTSA",
    "mot15": "HOTA",
    "davis": "J",
}
SUBMISSION_FILES = {
    "ovis": {"results.json"},
    "cityscapes-vps": {"pred.json", "pan_pred.zip"},
    "vipseg": {"pred.json", "pan_pred"},
    "kitti-mots": {"0002.txt", "0006.txt", "0017.txt"},
    "mots20": {"MOTS20-02.txt", "MOTS20-05.txt"},
    "mot15": {"KITTI-17.txt", "TUD-Campus.txt"},
    "davis": {"bear", "cows"},
}


@pytest.mark.parametrize("name", CHECKED_SCORES)
def test_saved_predictions_and_submission_reproduce_the_scores(
    carq_eval, tmp_path, toy_model, monkeypatch, name
):
    monkeypatch.setattr(vipseg, "SCORING_HEIGHT", 144)
    LAYOUT_WRITERS[name](tmp_path / "datasets" / name)
    scores = carq_eval("--dataset", name, "--model", toy_model, "-o", "kept", "--json").json
    assert scores[CHECKED_SCORES[name]] > 80
    assert carq_eval("--dataset", name, "--results", "kept", "--json").json == scores

    LAYOUT_WRITERS[name](tmp_path / "hidden", is_labelled=False)
    split = "val" if name == "ovis" else "test"
    withheld_arguments = [
        "--dataset",
        name,
        "--root",
        "hidden",
        "--split",
        split,
        "--model",
        toy_model,
    ]
    run = carq_eval(*withheld_arguments)
    assert "withheld" in run.err.splitlines()[0]
    assert run.out.strip() == f"carq-out/{name}-{split}.zip"
    assert "--overwrite" in carq_eval(*withheld_arguments, status=1).err
    with zipfile.ZipFile(run.out.strip()) as archive:
        assert {file.split("/")[0] for file in archive.namelist()} == SUBMISSION_FILES[name]
        archive.extractall("sent")
    if name == "cityscapes-vps":
        shutil.unpack_archive("sent/pan_pred.zip", "sent/pan_pred")
        assert (tmp_path / "sent/pan_pred/0005_0025_frankfurt_000000_000504.png").is_file()
    submission_scores = carq_eval("--dataset", name, "--results", "sent", "--json").json
    assert submission_scores[CHECKED_SCORES[name]] == pytest.approx(scores[CHECKED_SCORES[name]])


def test_unmapped_classes_are_listed_and_count_as_missed(carq_eval, tmp_path, toy_model):
    dataset_layouts.write_youtube_vis(tmp_path, "own.json", "images", names=("Person", "[b]Lizard"))
    run = carq_eval("--dataset", "own.json", "--model", toy_model, "--sequences", "a1", "--json")
    assert "no class for these, which count as missed: [b]Lizard" in run.err
    assert (run.json["unmapped"], run.json["AP50"]) == (["[b]Lizard"], 50)


def test_settings_are_applied_and_saved_predictions_are_not_overwritten(
    carq_eval, tmp_path, toy_model
):
    dataset_layouts.write_kitti_mots(tmp_path / "datasets" / "kitti-mots")
    command = ["--dataset", "kitti-mots", "--model", toy_model, "--sequences", "0017", "-o", "kept"]
    scores = carq_eval(*command, "--threshold", "0.97", "--size", "64", "--json").json["per_class"]
    assert scores["car"]["HOTA"] == 0 < scores["pedestrian"]["HOTA"]
    saved_path = tmp_path / "kept" / "0017" / "annotations.json"
    content = json.loads(saved_path.read_text())
    assert (content["info"]["settings"]["size"], content["videos"][0]["length"]) == (
        64,
        FRAME_COUNT,
    )
    assert "--overwrite" in carq_eval(*command, status=1).err
    assert json.loads(saved_path.read_text()) == content


def test_missing_frames_are_reported_before_the_model_is_loaded(carq_eval, tmp_path):
    dataset_layouts.write_mot15(tmp_path / "train15")
    shutil.rmtree(tmp_path / "train15/train/TUD-Campus/img1")
    run = carq_eval("--dataset", "mot15", "--root", "train15", "--model", "absent", status=1)
    assert "TUD-Campus: the model needs its frames" in run.err


def test_synthetic_dataset_uses_the_task_of_the_run(carq_eval, tmp_path, toy_model, monkeypatch):
    monkeypatch.setitem(datasets.synthetic.VIDEO_COUNT_BY_SPLIT, "val", 1)
    write_file(tmp_path / "run" / "recipe.json", {"task": "mots"})
    shutil.copy(toy_model, tmp_path / "run" / "model.safetensors")
    command = ["--dataset", "synthetic", "--json", "--model"]
    assert "HOTA" in carq_eval(*command, "run").json
    assert "VPQ" in carq_eval(*command, "run", "--task", "vps").json
    assert "AP" in carq_eval(*command, toy_model).json


def test_mots_settings_include_additional_dataset_classes():
    model_categories = [Category(1, "car"), Category(2, "cyclist"), Category(3, "dog")]
    dataset = datasets.Dataset("own", "mots", "tracking", model_categories[:2], [])
    assert build_settings(dataset, model_categories).classes == ("car", "cyclist")
