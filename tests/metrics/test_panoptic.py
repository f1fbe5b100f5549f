"""VPQ and STQ, compared with hotcoco's PQ and with hand-computed cases."""

from dataclasses import replace

import pytest
from hotcoco.panoptic import PanopticEval
from metrics_helpers import CATEGORIES, generate_video_pair, parse_video
from pytest import approx

from carq_cli.annotations import Track
from carq_cli.metrics import stq, vpq
from carq_cli.metrics.overlap import PixelCounts, pair_frame_masks

CAR, OTHER_CAR, ROAD = Track(1, 1), Track(2, 1), Track(3, 3)
CROWD = Track(4, 1, iscrowd=True)


def build_metric_inputs(truth, predicted):
    return (
        truth.tracks,
        predicted.tracks,
        [PixelCounts.from_masks(*pair) for pair in pair_frame_masks(truth, predicted)],
    )


def compute_vpq(*pairs, windows=(1,)):
    return vpq.aggregate_scores(
        [vpq.score_video(*build_metric_inputs(*pair), windows) for pair in pairs], CATEGORIES
    )


def compute_stq(*pairs):
    return stq.aggregate_scores(
        [stq.score_video(*build_metric_inputs(*pair), CATEGORIES) for pair in pairs], CATEGORIES
    )


def to_coco(videos):
    return {
        "images": [{"id": i, "width": v.width, "height": v.height} for i, v in enumerate(videos)],
        "categories": [{"id": c.id, "name": c.name, "isthing": int(c.isthing)} for c in CATEGORIES],
        "annotations": [
            {
                "id": 100 * i + id,
                "image_id": i,
                "category_id": video.tracks[id].category_id,
                "iscrowd": int(video.tracks[id].iscrowd),
                "segmentation": mask.rle,
                "area": mask.area,
            }
            for i, video in enumerate(videos)
            for id, mask in video.frames[0].masks.items()
        ],
    }


@pytest.mark.parametrize("seed", range(4))
def test_one_frame_vpq_is_hotcocos_pq(seed):
    pairs = [
        generate_video_pair(100 * seed + i, frame_count=1, object_count=9, has_crowd=True)
        for i in range(12)
    ]
    oracle = PanopticEval(*(to_coco(side) for side in zip(*pairs, strict=True)))
    oracle.evaluate()
    assert 0 < compute_vpq(*pairs)["VPQ"] == approx(100 * oracle.results()["All"]["pq"])


def test_an_id_switch_costs_only_the_windows_that_span_it():
    truth = parse_video(["1133"] * 3, CAR, ROAD)
    predicted = parse_video(["1133", "1133", "2233"], CAR, OTHER_CAR, ROAD)
    # Window 2: a match, then a false negative and two false positives (IoU 1/2 is no match).
    window_2 = 1 / (1 + 3 / 2)
    # Window 3: a match with IoU 2/3 and a false positive. No video fills window 4.
    window_3 = (2 / 3) / (1 + 1 / 2)
    things = (1 + window_2 + window_3) / 3
    assert compute_vpq((truth, predicted), windows=(1, 2, 3, 4)) == approx(
        {
            "VPQ": 50 * (1 + things),
            "VPQth": 100 * things,
            "VPQst": 100,
            "VPQ1": 100,
            "VPQ2": 50 * (1 + window_2),
            "VPQ3": 50 * (1 + window_3),
        }
    )


@pytest.mark.parametrize(
    ("truth_row", "predicted", "expected"),
    [
        ("11....", "11111.", 100),  # pixels on void are left out of the union
        ("114.33", "112223", 100),  # two of three pixels on crowd and void: ignored
        ("114.33", "112222", 100 / 1.5),  # a half is not more than a half
    ],
)
def test_vpq_ignores_pixels_on_void_and_crowds(truth_row, predicted, expected):
    pair = (
        parse_video([truth_row], CAR, ROAD, CROWD),
        parse_video([predicted], CAR, OTHER_CAR, ROAD),
    )
    assert compute_vpq(pair)["VPQth"] == approx(expected)


def test_unlabelled_frames_are_skipped():
    truth, predicted = (
        parse_video(["11", "..", "11"], CAR),
        parse_video(["11", "22", "11"], CAR, OTHER_CAR),
    )
    truth = replace(truth, frames=[replace(f, labelled=f.index != 1) for f in truth.frames])
    assert compute_vpq((truth, predicted), windows=(2, 3)) == {
        "VPQ": 100,
        "VPQth": 100,
        "VPQ2": 100,
    }


def test_stq_penalizes_a_split_track():
    truth = parse_video(["13"] * 5, CAR, ROAD)
    predicted = parse_video(["13"] * 2 + ["23"] * 3, CAR, OTHER_CAR, ROAD)
    quality = (2 * 2 / 5 + 3 * 3 / 5) / 5
    expected = {"STQ": 100 * quality**0.5, "AQ": 100 * quality, "mIoU": 100, "StuffAcc": 100}
    assert compute_stq((truth, predicted)) == approx(expected)


def test_stq_association_ignores_crowd_pixels_and_class_errors():
    scores = compute_stq((parse_video(["1144"], CAR, CROWD), parse_video(["1111"], Track(1, 2))))
    assert (scores["AQ"], scores["mIoU"]) == (100, 0)


def test_predicted_void_is_wrong_and_true_void_is_ignored():
    pair = parse_video(["3333..11"], CAR, ROAD), parse_video(["33.13311"], CAR, ROAD)
    scores = compute_stq(pair)
    assert scores["StuffAcc"] == 50
    assert scores["mIoU"] == approx(100 * (2 / 4 + 2 / 3 + 0) / 3)
    classes = stq.aggregate_class_scores(
        [stq.score_video(*build_metric_inputs(*pair), CATEGORIES)], CATEGORIES
    )
    assert classes[1] == approx({"AQ": 200 / 3, "mIoU": 200 / 3})
    assert classes[3] == {"mIoU": 50, "StuffAcc": 50}
