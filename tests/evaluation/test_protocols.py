"""The benchmarks' scoring protocols, compared with TrackEval and pycocotools."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import trackeval
from dataset_layouts import write_file
from formats_helpers import make_rectangle_mask, make_street_video
from metrics_helpers import score_with_trackeval
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pytest import approx

from carq_cli import datasets, formats
from carq_cli.annotations import Category
from carq_cli.errors import CarqError
from carq_cli.evaluation import read_results, score

SEQINFO = "[Sequence]\nseqLength=12\nimWidth=64\nimHeight=48\n"


def score_files(truth_path, results_path):
    dataset = datasets.load(str(truth_path))
    return score(dataset, read_results(dataset, results_path)).scores


@pytest.mark.parametrize("benchmark", ["MOT17", "MOT20"])
@pytest.mark.parametrize("seed", range(3))
def test_distractors_agree_with_trackeval(tmp_path, benchmark, seed):
    rng, name = np.random.default_rng(seed), f"{benchmark}-01"
    true_rows, predicted_rows = [], []
    for frame in range(1, 13):
        for id, class_id in enumerate([1, 1, 1, 1, *range(2, 14)], 1):
            box = rng.uniform(0, 30, 4) + np.array([1, 1, 10, 10])
            if 1 < frame < 12:  # The first and last frames have only false positives.
                flag = int(rng.random() < (0.8 if class_id == 1 else 0.2))
                true_rows.append(f"{frame},{id},{','.join(map(str, box))},{flag},{class_id},1\n")
            box += rng.normal(0, 2, 4)
            predicted_rows.append(f"{frame},{id},{','.join(map(str, box))},0.9,-1,-1,-1\n")
    write_file(tmp_path / name / "seqinfo.ini", SEQINFO)
    write_file(tmp_path / name / "gt/gt.txt", "".join(true_rows))
    write_file(tmp_path / "predicted" / f"{name}.txt", "".join(predicted_rows))
    config = {"GT_FOLDER": tmp_path, "TRACKERS_FOLDER": tmp_path, "TRACKERS_TO_EVAL": ["predicted"]}
    config |= {"TRACKER_SUB_FOLDER": "", "SEQ_INFO": {name: 12}, "SKIP_SPLIT_FOL": True}
    reader = trackeval.datasets.MotChallenge2DBox(config | {"BENCHMARK": benchmark})
    expected = score_with_trackeval(reader, "pedestrian")
    assert score_files(tmp_path / name, tmp_path / "predicted") == approx(expected)


@pytest.mark.parametrize(("left", "expected"), [(25, 100), (35, 100), (37, 0)])
def test_box_more_than_half_inside_an_ignore_region_is_ignored(tmp_path, left, expected):
    write_file(tmp_path / "s/seqinfo.ini", SEQINFO)
    write_file(tmp_path / "s/gt/gt.txt", "1,1,1,1,8,8,1,4,0,0\n1,2,21,1,20,40,0,0,0,0\n")
    write_file(tmp_path / "s.csv", f"frame,id,x,y,w,h\n1,1,1,1,8,8\n1,2,{left},5,10,10\n")
    assert score_files(tmp_path / "s", tmp_path / "s.csv")["MOTA"] == expected


def test_mot17_rejects_results_of_several_unnamed_classes(tmp_path):
    write_file(tmp_path / "s/seqinfo.ini", SEQINFO)
    write_file(tmp_path / "s/gt/gt.txt", "1,1,1,1,8,8,1,1,1\n")
    write_file(tmp_path / "s.txt", "1,1,1,1,8,8,0.9,0,-1,-1\n1,2,21,1,8,8,0.9,2,-1,-1\n")
    with pytest.raises(CarqError, match="scores only pedestrians"):
        score_files(tmp_path / "s", tmp_path / "s.txt")
    write_file(tmp_path / "s.txt", "frame,id,x,y,w,h,class\n1,1,1,1,8,8,person\n1,2,21,1,8,8,car\n")
    assert score_files(tmp_path / "s", tmp_path / "s.txt")["MOTA"] == 100


@pytest.mark.parametrize("seed", range(3))
def test_image_ap_with_crowds_agrees_with_pycocotools(tmp_path, seed):
    rng, size = np.random.default_rng(seed), (200, 200)
    images = [{"id": i, "file_name": f"{i}.png", "width": 200, "height": 200} for i in range(1, 5)]
    annotations, results = [], []
    for image in images:
        for index in range(9):
            is_crowd = index == 0
            box = np.append(rng.integers(0, 60, 2), rng.integers(8, 130, 2) if index else [90, 90])
            keys = {"image_id": image["id"], "category_id": 1}
            mask = make_rectangle_mask(*box, size)
            if index < 5:
                entry = {"id": len(annotations) + 1, "iscrowd": int(is_crowd), "area": mask.area}
                annotations.append(keys | entry | {"segmentation": mask.rle})
            mask = make_rectangle_mask(*(box + rng.integers(0, 4, 4)), size)
            results.append(keys | {"score": rng.random(), "segmentation": mask.rle})
    truth = {"info": {}, "images": images, "annotations": annotations}
    write_file(
        tmp_path / "gt.json", json.dumps(truth | {"categories": [{"id": 1, "name": "person"}]})
    )
    write_file(tmp_path / "results.json", json.dumps(results))
    coco = COCO(tmp_path / "gt.json")
    oracle = COCOeval(coco, coco.loadRes(str(tmp_path / "results.json")), "segm")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    scores = score_files(tmp_path / "gt.json", tmp_path / "results.json")
    keys = "AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100"
    assert [scores.get(key, -100) for key in keys] == approx(100 * oracle.stats[:9])


@pytest.mark.parametrize(
    "row", [f"{{}} 2001 2 24 32 {make_rectangle_mask(1, 1, 4, 4).counts}", "{},1,2,2,4,4"]
)
def test_memory_scales_with_row_count_not_frame_range(tmp_path, row):
    write_file(tmp_path / "s/seqinfo.ini", SEQINFO)
    path = write_file(tmp_path / "s/gt/gt.txt", f"{row.format(1)}\n{row.format(1_999_999)}\n")
    tracemalloc.start()
    try:
        assert score_files(path, path)["HOTA"] == 100
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def save_street(directory, first_name, second_name):
    video = make_street_video()
    tracks = {id: replace(track, category_id=id) for id, track in video.tracks.items() if id < 3}
    frames = [replace(f, masks={id: f.masks[id] for id in f.masks if id < 3}) for f in video.frames]
    categories = [Category(1, first_name), Category(2, second_name)]
    video = replace(video, name=directory.name, categories=categories, tracks=tracks, frames=frames)
    formats.write("coco-video", video, directory)


def test_spellings_of_a_class_name_are_one_class(tmp_path):
    save_street(tmp_path / "truth/a", "Tabby_cat", "tabby cat")
    save_street(tmp_path / "truth/b", "tabby-cat", "TABBY CAT")
    for name in "ab":
        save_street(tmp_path / "predicted" / name, "tabby cat", "Tabby_cat")
    assert len(datasets.load(str(tmp_path / "truth")).categories) == 1
    assert score_files(tmp_path / "truth", tmp_path / "predicted")["AP"] == 100
    assert score_files(tmp_path / "truth/a", tmp_path / "predicted/a")["AP"] == 100
