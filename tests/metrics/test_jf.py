"""J&F, compared with TrackEval and with hand-computed cases."""

from dataclasses import replace

import numpy as np
import pytest
from metrics_helpers import build_video, generate_video_pair, parse_video
from pytest import approx
from trackeval.metrics import JAndF

from carq_cli.annotations import Track
from carq_cli.metrics import jf


def score_with_trackeval(truth, predicted):
    data = {"num_timesteps": len(truth.frames)}
    for side, video in (("gt", truth), ("tracker", predicted)):
        ids = list(video.tracks)
        data[f"num_{side}_ids"] = len(ids)
        data[f"{side}_ids"] = [[ids.index(id) for id in f.masks] for f in video.frames]
        data[f"{side}_dets"] = [[mask.rle for mask in f.masks.values()] for f in video.frames]
    oracle = JAndF()
    oracle.optim_type = "J&F"
    scores = oracle.eval_sequence(data)
    return {"J&F": 100 * scores["J&F"], "J": 100 * scores["J-Mean"], "F": 100 * scores["F-Mean"]}


@pytest.mark.parametrize(("seed", "size"), [(0, 16), (1, 16), (2, 48), (3, 100), (4, 200)])
def test_agrees_with_trackeval(seed, size):
    truth, predicted = generate_video_pair(seed, frame_count=4, object_count=3, size=size)
    assert jf.aggregate_scores([jf.score_video(truth, predicted)]) == approx(
        score_with_trackeval(truth, predicted)
    )


def test_agrees_on_irregular_masks_at_the_border_with_too_few_proposals():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 4, (2, 5, 9, 12)).repeat(16, 2).repeat(16, 3)
    labels[1] = np.roll(labels[0], (2, 1), (1, 2)) % 3
    labels[:, 3] = 1  # a mask that fills the frame has no boundary
    labels[0, 4] = 2
    truth, predicted = (build_video(side, [Track(id, 1) for id in (1, 2, 3)]) for side in labels)
    assert jf.aggregate_scores([jf.score_video(truth, predicted)]) == approx(
        score_with_trackeval(truth, predicted)
    )


def test_void_is_subtracted_from_predictions():
    truth = parse_video([".11.99999"], Track(1, 1), Track(9, 1, iscrowd=True))
    assert jf.score_video(truth, parse_video([".11...111"], Track(1, 2))).tolist() == [[1, 1]]


def test_without_proposals_only_frames_without_the_object_score():
    truth = parse_video([".1.", "...", "...", "..."], Track(1, 1))
    empty = replace(truth, tracks={}, frames=[])
    assert jf.aggregate_scores([jf.score_video(truth, empty)]) == {"J&F": 75, "J": 75, "F": 75}
