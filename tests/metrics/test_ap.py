"""Video AP, compared with TrackEval and with hand-computed cases."""

import numpy as np
import pytest
from metrics_helpers import generate_video_pair, parse_video
from pytest import approx
from trackeval.metrics import TrackMAP

from carq_cli.annotations import Track
from carq_cli.metrics import ap


def build_trackeval_input(truth, predicted, category):
    data = {"iou_type": "mask"}
    for side, video in (("gt", truth), ("dt", predicted)):
        tracks = [t for t in video.tracks.values() if t.category_id == category]
        tracks.sort(key=lambda track: -track.score)
        masks = [{f.index: f.masks[t.id] for f in video.frames if t.id in f.masks} for t in tracks]
        data |= {
            f"{side}_track_ids": [track.id for track in tracks],
            f"{side}_track_scores": [track.score for track in tracks],
            f"{side}_track_areas": [np.mean([m.area for m in ms.values()]) for ms in masks],
            f"{side}_tracks": [{t: m.rle for t, m in ms.items()} for ms in masks],
        }
    return data


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_trackeval(seed, monkeypatch):
    areas = {"APs": (0, 80), "APm": (80, 160), "APl": (160, 1e10)}
    monkeypatch.setattr(ap, "VIDEO_AREA_RANGES", areas)
    pairs = [generate_video_pair(100 * seed + i, object_count=i + 2) for i in range(7)]
    scored = [ap.score_video(*pair) for pair in pairs]
    for category in (1, 2):
        actual = ap.aggregate_scores(video[category] for video in scored if category in video)
        assert 0 < actual["AP"] < 100
        for max_detections in (1, 10, 100):
            config = {"AREA_RANGES": [*areas.values()], "AREA_RANGE_LABELS": [*areas]}
            oracle = TrackMAP(config | {"USE_TIME_RANGES": False, "MAX_DETECTIONS": max_detections})
            videos = [
                oracle.eval_sequence(build_trackeval_input(*pair, category)) for pair in pairs
            ]
            expected = oracle.combine_sequences(dict(enumerate(videos)))
            assert actual[f"AR{max_detections}"] == approx(100 * expected["AR_all"].mean())
        assert actual["AP"] == approx(100 * expected["AP_all"].mean())
        assert [actual["AP50"], actual["AP75"]] == approx(100 * expected["AP_all"][[0, 5]])
        for name in areas:
            assert actual.get(name, -100) == approx(100 * expected[f"AP_{name}"].mean())


def test_iou_sums_over_frames():
    truth = parse_video(["1111", "1111", "1..."], Track(1, 1))
    predicted = parse_video(["1111", "111.", ".1.."], Track(1, 1))  # 7/10
    assert ap.aggregate_scores([ap.score_video(truth, predicted)[1]])["AP"] == approx(50)


def test_video_crowd_matches_several_predictions_by_plain_iou():
    truth = parse_video(["2222" + "1111"], Track(1, 1), Track(2, 1, iscrowd=True))
    halves = parse_video(["2233" + "1111"], Track(1, 1, 0.5), Track(2, 1), Track(3, 1))
    scores = ap.aggregate_scores([ap.score_video(truth, halves)[1]])
    assert (scores["AP50"], scores["AP75"]) == approx((100, 100 / 3))


def test_occlusion_subsets_are_scored_separately():
    truth = parse_video(["112233"], Track(1, 1), Track(2, 1), Track(3, 1))
    predicted = parse_video(["11..33"], Track(1, 1), Track(3, 1))
    scores = ap.aggregate_scores([ap.score_video(truth, predicted, {1: 0, 2: 0.75, 3: 0.25})[1]])
    assert [scores[name] for name in ("APso", "APmo", "APho")] == approx([100, 100, 0])


def test_a_class_without_truth_has_no_score_and_one_without_predictions_scores_0():
    scored = ap.score_video(parse_video(["11"], Track(1, 1)), parse_video(["11"], Track(1, 2)))
    assert ap.aggregate_scores([scored[1]])["AP"] == 0
    assert ap.aggregate_scores([scored[2]]) == {}
