"""HOTA, CLEAR and IDF1, compared with TrackEval and with hand-computed cases."""

import tracemalloc

import numpy as np
import pytest
import trackeval
from metrics_helpers import generate_video_pair, parse_video, score_with_trackeval
from pytest import approx

from carq_cli.annotations import Track
from carq_cli.metrics import tracking

MASK_SCORE_NAMES = {"sMOTA": "sMOTSA", "MOTA": "MOTSA", "MOTP": "MOTSP"}


def write_trackeval_inputs(directory, sequences):
    """Write `sequences`, pairs of true and predicted lines of 8 frames, and return the config."""
    for side, name in enumerate(["true", "predicted"]):
        (directory / name).mkdir()
        for index, pair in enumerate(sequences):
            (directory / name / f"{index}.txt").write_text("".join(pair[side]))
    return {
        "GT_FOLDER": directory,
        "GT_LOC_FORMAT": "{gt_folder}/true/{seq}.txt",
        "TRACKERS_FOLDER": directory,
        "TRACKERS_TO_EVAL": ["predicted"],
        "TRACKER_SUB_FOLDER": "",
        "SEQ_INFO": {str(index): 8 for index in range(len(sequences))},
    }


def format_mots_lines(video):
    for frame in video.frames:
        for id, mask in frame.masks.items():
            category = 10 if video.tracks[id].iscrowd else video.tracks[id].category_id
            yield f"{frame.index} {id} {category} {mask.height} {mask.width} {mask.counts}\n"


@pytest.mark.parametrize("seed", range(5))
def test_masks_agree_with_trackeval(tmp_path, seed):
    pairs = [
        generate_video_pair(100 * seed + i, object_count=2 * i + 1, has_crowd=True)
        for i in range(5)
    ]
    config = write_trackeval_inputs(
        tmp_path, [list(map(format_mots_lines, pair)) for pair in pairs]
    )
    scored = [tracking.score_masks(*pair) for pair in pairs]
    for id, name in [(1, "car"), (2, "pedestrian")]:
        expected = score_with_trackeval(trackeval.datasets.KittiMOTS(config), name)
        actual = tracking.aggregate_scores(video[id] for video in scored if id in video)
        assert actual == approx(
            {MASK_SCORE_NAMES.get(key, key): value for key, value in expected.items()}
        )


@pytest.mark.parametrize("seed", range(5))
def test_crowded_boxes_agree_with_trackeval(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def generate_boxes():
        frames = [rng.permutation(5)[: rng.integers(0, 5)] + 1 for _ in range(8)]
        return [{id: rng.uniform(0, 8, 4) + np.array([0, 0, 16, 16]) for id in f} for f in frames]

    def format_mot_lines(frames):
        for index, boxes in enumerate(frames, 1):
            yield from (f"{index},{id},{','.join(map(str, boxes[id]))},1,1,1\n" for id in boxes)

    pairs = [(generate_boxes(), generate_boxes()) for _ in range(3)]
    config = write_trackeval_inputs(tmp_path, [list(map(format_mot_lines, pair)) for pair in pairs])
    reader = trackeval.datasets.MotChallenge2DBox(
        config | {"BENCHMARK": "MOT15", "SKIP_SPLIT_FOL": True}
    )
    actual = tracking.aggregate_scores(
        (tracking.score_boxes(*pair) for pair in pairs), use_box_names=True
    )
    assert actual == approx(score_with_trackeval(reader, "pedestrian"))


def test_a_switch_counts_after_a_gap():
    truth = parse_video(["1"] * 4, Track(1, 1))
    predicted = parse_video(["1", ".", "2", "2"], Track(1, 1), Track(2, 1))
    scores = tracking.aggregate_scores(tracking.score_masks(truth, predicted).values())
    assert (scores["IDS"], scores["MOTSA"], scores["DetA"]) == (1, 50, 75)
    assert scores["AssA"] == approx(100 * (1 / 4 + 2 * 2 / 4) / 3)


@pytest.mark.parametrize(
    ("predicted", "false_positives"), [("..11", 0), (".111", 0), (".11.", 1), ("....", 0)]
)
def test_mask_more_than_half_inside_the_ignore_region_is_ignored(predicted, false_positives):
    truth = parse_video(["2.99"], Track(2, 1), Track(9, 2, iscrowd=True))
    counts = tracking.score_masks(truth, parse_video([predicted], Track(1, 1)))
    assert tracking.aggregate_scores(counts.values())["MOTSA"] == -100 * false_positives


def test_memory_scales_with_overlapping_pairs():
    frames = [{id: (20 * id, 0, 10, 10) for id in range(200)}] * 50
    dense_bytes = 8 * 200 * 200 * len(frames)
    tracemalloc.start()
    try:
        assert tracking.aggregate_scores([tracking.score_boxes(frames, frames)])["HOTA"] == 100
        assert tracemalloc.get_traced_memory()[1] < dense_bytes / 2
    finally:
        tracemalloc.stop()
