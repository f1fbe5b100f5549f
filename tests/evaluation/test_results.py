"""`carq eval --results`."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import dataset_layouts
import pytest
from dataset_layouts import (
    FRAME_COUNT,
    HEIGHT,
    WIDTH,
    draw_label_map,
    encode_rle_counts,
    format_mots_text,
    write_file,
    write_panoptic_frame,
)
from metrics_helpers import parse_video

from carq_cli import datasets, formats
from carq_cli.annotations import Category, Track
from carq_cli.errors import CarqError
from carq_cli.evaluation import score

KITTI_ARGUMENTS = ["--dataset", "kitti-mots", "--root", "kitti", "--sequences", "0002"]


@pytest.fixture
def kitti_video(tmp_path):
    dataset_layouts.write_kitti_mots(tmp_path / "kitti")
    return datasets.load("kitti-mots", tmp_path / "kitti").videos[0]


def test_results_need_neither_frames_nor_torch(tmp_path):
    write_file(tmp_path / "kitti/instances_txt/0002.txt", format_mots_text())
    # Without frames the length is unknown, so masks past the last labelled one are false positives.
    write_file(
        tmp_path / "out/0002.txt",
        format_mots_text() + f"12 1001 1 {HEIGHT} {WIDTH} {encode_rle_counts(0, 2)}\n",
    )
    code = "import sys; sys.modules['torch'] = None; from carq_cli.cli import main; main()"
    command = [sys.executable, "-c", code, "eval", *KITTI_ARGUMENTS, "--results", "out", "--json"]
    scores = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert scores["per_class"]["car"]["MOTSA"] == 90
    assert scores["MOTSA"] == scores["per_sequence"]["0002"]["MOTSA"] == 95


def test_score_table_has_header_and_total_rows(carq_eval, tmp_path, kitti_video):
    write_file(tmp_path / "out/0002.txt", format_mots_text(ids=[(1, 5, 2)]))
    rows = [
        line.split() for line in carq_eval(*KITTI_ARGUMENTS, "--results", "out").out.splitlines()
    ]
    assert ["Class", "HOTA", "DetA", "AssA", "sMOTSA", "MOTSA", "IDS", "IDF1"] in rows
    assert ["all", *["50.00"] * 5, "0", "50.00"] in rows


@pytest.mark.parametrize("format", ["coco-video", "mots"])
@pytest.mark.parametrize("path_template", ["out/img1", "out/img1/{}"])
def test_carq_output_is_read_as_results(carq_eval, tmp_path, format, path_template):
    dataset_layouts.write_mots20(tmp_path / "datasets/mots20")
    video = datasets.load("mots20", tmp_path / "datasets").videos[0]
    formats.write(format, replace(video, name="img1"), tmp_path / "out/img1")
    path = path_template.format(formats.WRITERS[format].output_name)
    run = carq_eval("--dataset", "mots20", "--sequences", video.name, "--results", path, "--json")
    assert run.json["HOTA"] == 100


def test_results_with_equal_names_are_matched_by_frame_path(carq_eval, tmp_path):
    dataset_layouts.write_mots20(tmp_path / "datasets/mots20")
    first, second = datasets.load("mots20", tmp_path / "datasets").videos
    empty_frames = [replace(frame, masks={}) for frame in first.frames]
    formats.write("coco-video", replace(second, name="img1"), tmp_path / "out/img1")
    formats.write(
        "coco-video", replace(first, name="img1", frames=empty_frames), tmp_path / "out/img1-2"
    )
    scores = carq_eval("--dataset", "mots20", "--results", "out", "--json").json["per_sequence"]
    assert [scores[video.name]["HOTA"] for video in (first, second)] == [0, 100]


def test_youtube_vis_results_are_scored_by_occlusion_subset(carq_eval, tmp_path):
    dataset_layouts.write_ovis(tmp_path / "datasets/ovis")
    tracks = json.loads((tmp_path / "datasets/ovis/annotations_valid.json").read_text())[
        "annotations"
    ]
    write_file(
        tmp_path / "results.json", [t | {"score": 0.5} for t in tracks if t["category_id"] == 1]
    )
    for selection in ([], ["--sequences", "b2"]):
        scores = carq_eval("--dataset", "ovis", "--results", ".", "--json", *selection).json
        assert [scores.get(key) for key in ("AP", "APso", "APmo", "APho")] == [50, 0, None, 100]


def test_cityscapes_results_pair_with_their_pngs_by_position(carq_eval, tmp_path):
    dataset_layouts.write_cityscapes_vps(tmp_path / "datasets/cityscapes-vps")
    truth = json.loads(
        (tmp_path / "datasets/cityscapes-vps/panoptic_gt_val_city_vps.json").read_text()
    )
    entries = []
    for n, image in enumerate(truth["images"]):
        classes = (11, 13, 3 if n < 2 else 10)  # the second clip's wall is predicted as sky
        png = tmp_path / "out/pan_pred" / f"{image['id']}.png"
        entries.append({"segments_info": write_panoptic_frame(png, 4 + n % 2 * 5, classes)})
    write_file(tmp_path / "out/pred.json", {"annotations": entries})
    scores = carq_eval("--dataset", "cityscapes-vps", "--results", "out", "--json").json
    assert (scores["VPQth"], scores["StuffAcc"]) == (100, 50)
    assert scores["per_class"]["wall"]["VPQ"] == pytest.approx(200 / 3)


def test_panoptic_and_list_results_are_scored_on_coco_images(carq_eval, tmp_path):
    images = [{"id": t, "file_name": f"{t:03d}.jpg", **dataset_layouts.SIZE} for t in (1, 2)]
    entries = [
        {"image_id": t, "file_name": f"{t:03d}.png"}
        | {"segments_info": write_panoptic_frame(tmp_path / f"truth/{t:03d}.png", t, (60, 48, 0))}
        for t in (1, 2)
    ]
    content = {
        "images": images,
        "annotations": entries,
        "categories": dataset_layouts.VIPSEG_CLASSES,
    }
    write_file(tmp_path / "truth.json", content)
    shutil.copytree(tmp_path / "truth", tmp_path / "found")
    write_file(tmp_path / "found.json", {"annotations": entries[::-1]})
    command = ["--dataset", "truth.json", "--json", "--results"]
    assert carq_eval(*command, "found.json").json["VPQ"] == 100
    mask = {"size": [HEIGHT, WIDTH], "counts": encode_rle_counts(2, 1)}
    write_file(tmp_path / "list.json", [{"image_id": 2, "category_id": 60, "segmentation": mask}])
    assert carq_eval(*command, "list.json", "--task", "vis").json["AR1"] == 25


def test_davis_keeps_the_twenty_best_proposals():
    truth = parse_video([".11."], Track(1, 1))
    dataset = datasets.Dataset("clip", "vis", "jf", truth.categories, [truth])
    for other_count, expected in [(19, 100), (20, 0)]:
        tracks = {id: Track(id, 2, score=id) for id in range(1, other_count + 2)}
        assert score(dataset, [replace(truth, tracks=tracks)]).scores["J&F"] == expected


def test_stuff_that_maps_to_one_class_is_one_segment():
    truth = replace(
        parse_video(["1111"], Track(1, 3)), categories=[Category(3, "vegetation", False)]
    )
    predicted = parse_video(["1122"], Track(1, 1), Track(2, 2))
    predicted = replace(
        predicted, categories=[Category(1, "tree", False), Category(2, "grass", False)]
    )
    dataset = datasets.Dataset("clip", "vps", "panoptic", truth.categories, [truth])
    assert score(dataset, [predicted]).scores["VPQ"] == 100


def test_panoptic_truth_with_a_crowd_scores_100_against_itself():
    truth = parse_video(["1223"], Track(1, 1), Track(2, 1, iscrowd=True), Track(3, 3))
    dataset = datasets.Dataset("clip", "vps", "panoptic", truth.categories, [truth])
    assert set(score(dataset, [truth]).scores.values()) == {100}


def test_a_users_labels_may_cover_part_of_a_video():
    predicted = parse_video(["1.", ".1", "1.", ".1"], Track(1, 1))
    truth = replace(predicted, frames=predicted.frames[::2])
    dataset = datasets.Dataset("clip", "vis", "ap", truth.categories, [truth])
    assert score(dataset, [predicted]).scores["AP"] == 100
    with pytest.raises(CarqError, match="do not pair"):
        score(dataset, [replace(predicted, frames=predicted.frames[:2])])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("0013.txt", format_mots_text(), "has no results for 0002"),
        ("0002.txt", format_mots_text(first=1), f"frame {FRAME_COUNT} is outside"),
        ("0002.txt", format_mots_text(ids=[(1, 1, 1), (1, 2, 2)]), "overlap in frame 000000.png"),
        ("0002/000000.png", draw_label_map(0), "do not pair"),
        ("results.json", [], "needs a dataset in COCO's JSON"),
    ],
    ids=range(5),
)
def test_mismatched_results_are_rejected(carq_eval, tmp_path, kitti_video, name, content, message):
    write_file(tmp_path / "out" / name, content)
    assert message in carq_eval(*KITTI_ARGUMENTS, "--results", "out", status=1).err


def test_results_of_another_sequence_are_not_matched(carq_eval, tmp_path, kitti_video):
    formats.write(
        "coco-video", replace(kitti_video, name="0006", source=None), tmp_path / "out/0006"
    )
    assert "no results for 0002" in carq_eval(*KITTI_ARGUMENTS, "--results", "out", status=1).err


@pytest.mark.parametrize(
    "arguments", [["--model", "coco"], ["--refine"], ["--split", "dev"], ["--task", "x"]]
)
def test_invalid_options_are_usage_errors(carq_eval, arguments):
    assert carq_eval(*KITTI_ARGUMENTS, "--results", "out", *arguments, status=2).err.startswith(
        "carq: --"
    )
