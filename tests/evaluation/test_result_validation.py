"""Rejection of results that do not match the labels, and the limit on predictions."""

import pickle
from dataclasses import replace
from pathlib import Path

import dataset_layouts
import pytest
from dataset_layouts import LAYOUT_WRITERS, format_mots_text, write_file
from formats_helpers import make_rectangle_mask, make_street_video

from carq_cli import datasets, formats
from carq_cli.annotations import Frame, Track
from carq_cli.evaluation import score

KITTI_ARGUMENTS = ["--dataset", "kitti-mots", "--root", "kitti", "--sequences", "0002"]


def save_video(video, directory, footage=None, format="coco-video"):
    if footage:
        Path(directory).mkdir(parents=True, exist_ok=True)
        Path(directory, f"{video.name}.mp4").write_bytes(footage)
        video = replace(video, source=Path(directory, f"{video.name}.mp4"))
    formats.write(format, video, Path(directory))


def test_only_benchmarks_limit_predictions_to_100():
    tracks = {id: Track(id, 1) for id in range(1, 501)}
    video = replace(make_street_video(), tracks=tracks)
    video = replace(
        video, frames=[Frame(id, {id: make_rectangle_mask(1, 1, 4, 4)}) for id in tracks]
    )
    dataset = datasets.Dataset("own", "vis", "ap", video.categories, [video])
    assert [score(dataset, [video]).scores[key] for key in ("AP", "AR")] == [100, 100]
    assert round(score(replace(dataset, is_benchmark=True), [video]).scores["AP"]) == 21


@pytest.mark.parametrize(
    ("name", "true_footage", "footage", "is_accepted"),
    [
        ("street", None, None, True),
        ("other", None, None, False),
        ("street", b"one", b"two", False),
        ("other", b"one", b"one", True),
    ],
)
def test_results_of_another_video_are_rejected(carq_eval, name, true_footage, footage, is_accepted):
    save_video(make_street_video(), "truth", true_footage)
    save_video(replace(make_street_video(), name=name), "found", footage)
    save_video(replace(make_street_video(), name=name), "found", format="mots")
    for results in "found", "found/mots.txt":
        run = carq_eval("--dataset", "truth", "--results", results, status=int(not is_accepted))
        assert is_accepted or "street" in run.err


def test_text_results_of_another_sequence_are_rejected(carq_eval, tmp_path):
    dataset_layouts.write_kitti_mots(tmp_path / "kitti")
    for name in "0013.txt", "tracker.txt":
        write_file(tmp_path / name, format_mots_text())
    assert "not of 0002" in carq_eval(*KITTI_ARGUMENTS, "--results", "0013.txt", status=1).err
    assert carq_eval(*KITTI_ARGUMENTS, "--results", "tracker.txt", "--json").json["HOTA"] == 100


@pytest.mark.parametrize("frame_slice", [slice(None, None, 3), slice(5)])
def test_frames_skipped_in_mots_results_are_not_scored_as_empty(carq_eval, tmp_path, frame_slice):
    dataset_layouts.write_kitti_mots(tmp_path / "kitti")
    video = datasets.load("kitti-mots", tmp_path / "kitti").videos[0]
    video = replace(video, frames=video.frames[frame_slice])
    save_video(video, "out", format="mots")
    if not frame_slice.step:  # MOTS text does not record a frame range.
        save_video(video, "out")
    assert (
        "they lack frame" in carq_eval(*KITTI_ARGUMENTS, "--results", "out/mots.txt", status=1).err
    )


def test_unlabelled_frames_are_neither_truth_nor_predictions(carq_eval):
    sparse = [
        f if f.index != 2 else Frame(2, {}, labelled=False) for f in make_street_video().frames
    ]
    save_video(replace(make_street_video(), frames=sparse), "sparse")
    save_video(make_street_video(), "whole")
    assert carq_eval("--dataset", "sparse", "--results", "whole", "--json").json["VPQ"] == 100
    assert "lack frame 2" in carq_eval("--dataset", "whole", "--results", "sparse", status=1).err


def test_image_results_are_matched_by_file_name(carq_eval, tmp_path):
    masks = [make_rectangle_mask(8 * n, 2, 6, 6).rle for n in range(3)]
    images = [
        {"id": n, "file_name": f"{(n + 1) % 3}.png", "width": 32, "height": 24} for n in range(3)
    ]
    labels = [
        {"id": n, "image_id": n, "category_id": 1, "segmentation": masks[n]} for n in range(3)
    ]
    content = {"images": images, "annotations": labels, "categories": [{"id": 1, "name": "crate"}]}
    write_file(tmp_path / "labels.json", content)
    results = [
        label | {"image_id": int(image["file_name"][0]), "file_name": image["file_name"]}
        for label, image in zip(labels, images, strict=True)
    ]
    write_file(tmp_path / "found.json", results)
    run = carq_eval("--dataset", "labels.json", "--results", "found.json", "--json")
    assert run.json["AP"] == 100


def test_saved_predictions_never_replace_the_ground_truth(carq_eval):
    save_video(make_street_video(), "L/street")
    before = Path("L/street/annotations.json").read_bytes()
    run = carq_eval("--dataset", "L/street", "-o", "L", "--overwrite", status=1)
    assert "ground truth" in run.err and Path("L/street/annotations.json").read_bytes() == before
    assert "standard output" in carq_eval("--dataset", "L", "-o", "-", status=2).err


@pytest.mark.parametrize("name", ["cityscapes-vps", "vipseg", "davis"])
def test_datasets_pickle_for_loader_workers(name, tmp_path):
    LAYOUT_WRITERS[name](tmp_path)
    video = datasets.load(name, tmp_path).videos[0]
    assert list(pickle.loads(pickle.dumps(video)).frames) == list(video.frames)


def test_missing_benchmark_error_gives_the_download_source(carq_eval):
    for name in datasets.BENCHMARK_LAYOUTS:
        assert "\n  1. Download it from https://" in carq_eval("--dataset", name, status=1).err
    assert "--mode val" in carq_eval("--dataset", "cityscapes-vps", status=1).err
    assert "labels may be withheld" in carq_eval("--dataset", "ovis", status=1).err
