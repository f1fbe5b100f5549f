"""The detector's input size, which follows the objects in view on a CPU."""

from contextlib import suppress
from itertools import groupby

import numpy as np
import pytest
from footage import (
    CAR,
    PERSON,
    STATELESS_CONFIG,
    InMemorySource,
    build_toy_network,
    collect_annotations,
    render_scene,
)

from carq_cli.ops.boxes import compute_box_area
from carq_cli.segmenters import read_no_frame
from carq_cli.segmenters.queries import input_scale
from carq_cli.segmenters.queries.detect import QueryDetector
from carq_cli.segmenters.queries.runner import QueryRunner
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator
from carq_cli.tracking.detections import Detection

FRAME_COUNT, ENTRY_INDEX = 36, 12


def create_annotator(**settings):
    network = build_toy_network(reliable_side=18, **STATELESS_CONFIG)
    return Annotator(Settings(**settings), "cpu", network)


def create_clip(entry_index=ENTRY_INDEX):
    """A person of 64×48 pixels, and from `entry_index` on a car of 20×16."""
    frames = [
        render_scene([(PERSON, 8 + t, 4, 64, 48), *[(CAR, 100, 68, 20, 16)] * (t >= entry_index)])
        for t in range(FRAME_COUNT)
    ]
    return InMemorySource(frames, 25)


@pytest.fixture(autouse=True)
def scales(monkeypatch):
    """The scale of each keyframe by index. The detector misses the car in a reduced input."""
    scales, annotate_frames = {}, QueryRunner._annotate_frames
    score_queries = QueryDetector.score_queries

    def record_scale(runner, encoded, read_frame):
        scales[encoded.group.frames[-1].decoded_frame.index] = encoded.group.scale
        return annotate_frames(runner, encoded, read_frame)

    def miss_small_objects(detector, features, *arguments):
        candidates, scores = score_queries(detector, features, *arguments)
        cell_counts = compute_box_area(candidates.boxes) * features.pixels[0].shape[-2:].numel()
        return candidates, scores * (cell_counts > 15)

    monkeypatch.setattr(QueryRunner, "_annotate_frames", record_scale)
    monkeypatch.setattr(QueryDetector, "score_queries", miss_small_objects)
    return scales


def test_large_object_is_followed_in_a_reduced_input_with_regular_full_size_passes(scales):
    tracks, frames = collect_annotations(create_annotator(), create_clip(FRAME_COUNT))
    assert len(tracks) == 1
    assert [frame.masks[1].area for frame in frames] == pytest.approx([64 * 48] * 36, rel=0.15)
    assert [scale for scale, _ in groupby(scales.values())] == [1, 8 / 15, 1, 8 / 15]
    assert list(scales.values()).count(1) == input_scale.HOLD_KEYFRAME_COUNT + 1


@pytest.mark.parametrize(
    ("entry_index", "settings"),
    [(0, {}), (FRAME_COUNT, {"size": 96}), (FRAME_COUNT, {"task": "vps"})],
)
def test_small_object_or_explicit_size_or_stuff_keeps_the_full_size(scales, entry_index, settings):
    collect_annotations(create_annotator(**settings), create_clip(entry_index))
    assert set(scales.values()) == {1}


def test_run_that_cannot_revise_frames_keeps_the_full_size(scales):
    segmenter, clip = create_annotator().segmenter, create_clip(FRAME_COUNT)
    list(segmenter.run_steps(clip, segmenter.create_state(clip), read_no_frame))
    assert set(scales.values()) == {1}


def test_small_object_that_enters_a_reduced_input_is_traced_back(scales):
    _, frames = collect_annotations(create_annotator(), create_clip())
    first_full_size = min(k for k, scale in scales.items() if k >= ENTRY_INDEX and scale == 1)
    assert first_full_size > ENTRY_INDEX + 5
    assert {scale for k, scale in scales.items() if k >= first_full_size} == {1}
    assert [x.index for x in frames if 2 in x.masks] == list(range(ENTRY_INDEX, FRAME_COUNT))


def test_result_does_not_depend_on_interruptions_or_predictions(tmp_path, monkeypatch, scales):
    annotator, clip = create_annotator(), create_clip()
    expected, expected_scales = collect_annotations(annotator, clip), dict(scales)
    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    actual, run_count = None, 0
    while actual is None:
        reports, run_count = [], run_count + 1

        def interrupt_run(done, reports=reports):
            reports.append(done)
            if len(reports) == 2:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            actual = collect_annotations(annotator, clip, tmp_path / "journal", interrupt_run)
    assert run_count > 10 and (actual, scales) == (expected, expected_scales)


def create_detection(left, score):
    box = np.array([left, 0, left + 0.2, 0.5])
    return Detection(0, np.array([score]), box, None, None, appearance="reduced")


@pytest.mark.parametrize(
    ("detections", "expected_appearances"),
    [
        ([(0.52, 0.99), (0.02, 0.8)], ["right", "left"]),
        ([(0.02, 0.99), (0.52, 0.99), (0.8, 0.75)], ["left", "right"]),
        ([(0.02, 0.99), (0.52, 0.99), (0.8, 0.95)], []),
        ([(0.02, 0.99), (0.65, 0.99)], []),
        ([(0.02, 0.99)], []),
        ([], []),
    ],
)
def test_reduced_input_only_continues_known_objects(detections, expected_appearances):
    objects = [(create_detection(0, 1).box, "left"), (create_detection(0.5, 1).box, "right")]
    continued = input_scale.continue_objects(
        objects, [create_detection(*x) for x in detections], threshold=0.9
    )
    assert [x.appearance for x in continued] == expected_appearances
