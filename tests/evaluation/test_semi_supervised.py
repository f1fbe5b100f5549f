"""DAVIS's semi-supervised protocol: `carq eval --first-frame`."""

from dataclasses import replace

import dataset_layouts
import pytest
from formats_helpers import make_rectangle_mask, make_street_video
from metrics_helpers import parse_video

from carq_cli import datasets, formats
from carq_cli.annotations import Box, Frame, Point, Track
from carq_cli.evaluation import score, semi_supervised
from carq_cli.mask import merge_masks

TWO_TRACKS = Track(1, 1), Track(2, 1)


def compute_j(truth, predicted, prompted=True):
    dataset = datasets.Dataset("clip", "vis", "jf", truth.categories, [truth])
    return score(dataset, [predicted], prompted).scores["J"]


def test_objects_are_matched_by_id():
    truth, swapped = parse_video(["1122"] * 3, *TWO_TRACKS), parse_video(["2211"] * 3, *TWO_TRACKS)
    assert (compute_j(truth, swapped), compute_j(truth, swapped, prompted=False)) == (0, 100)


def test_first_and_last_frames_are_not_scored():
    truth = parse_video(["1122", "1122", "11..", "1122"], *TWO_TRACKS)
    predicted = parse_video(["....", "1.22", "11..", "...."], *TWO_TRACKS)
    assert compute_j(truth, predicted) == pytest.approx(100 * (0.5 + 1 + 1 + 1) / 4)


def test_void_is_background():
    truth = parse_video(["1122"] * 3, Track(1, 1), Track(2, 1, iscrowd=True))
    assert compute_j(truth, parse_video(["1111"] * 3, Track(1, 1))) == 50


def test_each_object_is_prompted_in_its_first_frame():
    mask = merge_masks(
        [
            make_rectangle_mask(2, 2, 5, 5),
            make_rectangle_mask(2, 2, 20, 1),
            make_rectangle_mask(2, 2, 1, 20),
        ]
    )
    video = replace(make_street_video(), frames=[Frame(0, {1: mask}), Frame(1, {1: mask, 2: mask})])
    masks, boxes, clicks = (
        semi_supervised.build_prompts(video, prompt_type)
        for prompt_type in semi_supervised.PROMPT_TYPES
    )
    assert [(p.id, p.frame, p.mask) for p in masks] == [(1, 0, mask), (2, 1, mask)]
    assert (boxes[0].box, boxes[0].mask) == (Box(2, 2, 22, 22), None)
    assert (clicks[0].points, clicks[0].box) == ((Point(4, 4),), None)


def test_davis_uses_its_semi_supervised_labels(carq_eval, tmp_path):
    dataset_layouts.LAYOUT_WRITERS["davis"](tmp_path / "davis")
    for video in datasets.load("davis", tmp_path).videos:
        formats.write("davis", video, tmp_path)
    command = ["--dataset", "davis", "--root", "davis", "--first-frame", "masks", "--json"]
    assert "unsupervised task's objects" in carq_eval(*command, "--results", "davis").err
    (tmp_path / "davis/Annotations_unsupervised").rename(tmp_path / "davis/Annotations")
    run = carq_eval(*command, "--results", "davis")
    assert (run.json["J&F"], run.err) == (100, "")


def test_model_propagates_each_object_from_its_box(carq_eval, tmp_path):
    dataset_layouts.LAYOUT_WRITERS["davis"](tmp_path / "davis")
    command = ["--dataset", "davis", "--root", "davis", "--sequences", "bear", "--json"]
    scores = carq_eval(*command, "--first-frame", "boxes", "-o", "kept").json
    assert scores["J"] > 70
    assert carq_eval(*command, "--first-frame", "boxes", "--results", "kept").json == scores
