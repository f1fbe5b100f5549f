"""`--fast` traces an object back to where it entered, and weights class votes by frame count."""

import numpy as np
import pytest
from footage import (
    CAR,
    HEIGHT,
    PERSON,
    STATELESS_CONFIG,
    WIDTH,
    InMemorySource,
    build_toy_network,
    collect_annotations,
    render_scene,
)

from carq_cli.mask import are_disjoint
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.template_matching import find_object_shift
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

ENTRY_INDEX, SPEED = 10, 4


def create_annotator(**settings):
    network = build_toy_network(**STATELESS_CONFIG)
    return Annotator(Settings(fast=True, **settings), "cpu", network)


def create_entry_clip():
    """Return a clip in which a person enters from the left, between keyframes 8 and 16."""
    lefts = [SPEED * (t - ENTRY_INDEX + 1) - 24 for t in range(30)]
    return InMemorySource([render_scene([(PERSON, left, 28, 24, 32)]) for left in lefts])


def list_person_boxes(tracks, frames):
    [id] = [id for id, track in tracks.items() if track.category_id == 1]
    return {frame.index: frame.masks[id].box for frame in frames if id in frame.masks}


@pytest.mark.parametrize("seekable", [True, False])
def test_object_has_a_mask_from_the_frame_in_which_it_enters(seekable):
    clip = create_entry_clip()
    clip.seekable = seekable
    tracks, frames = collect_annotations(create_annotator(task="vps"), clip)
    boxes = list_person_boxes(tracks, frames)
    assert list(boxes) == list(range(ENTRY_INDEX, 30))
    for index in range(ENTRY_INDEX, 16):
        expected = 0, 28, SPEED * (index - ENTRY_INDEX + 1), 32
        assert boxes[index] == pytest.approx(expected, abs=5)
    assert all(are_disjoint(frame.masks.values()) for frame in frames)


def test_object_that_appears_suddenly_is_not_traced_into_the_background():
    frames = [render_scene([(PERSON, 60, 28, 16, 32)] * (t >= 13)) for t in range(26)]
    boxes = list_person_boxes(*collect_annotations(create_annotator(), InMemorySource(frames)))
    assert min(boxes) == 13


def test_tracing_resumes_after_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    annotator, clip = create_annotator(), create_entry_clip()
    is_finished = False
    while not is_finished:
        with annotator.open_driver(clip, tmp_path / "journal") as driver:
            steps = driver.run_steps()
            is_finished = next(steps, None) is None
            steps.close()
    tracks, frames = collect_annotations(annotator, clip, tmp_path / "journal")
    assert (tracks, frames) == collect_annotations(annotator, clip)
    assert min(list_person_boxes(tracks, frames)) == ENTRY_INDEX


@pytest.mark.parametrize(("left", "expected_shift"), [(14, (4, 0)), (-2, (-12, 0)), (-30, None)])
def test_shift_is_found_while_a_part_of_the_object_is_in_the_frame(left, expected_shift):
    window = np.array([10, 28, 34, 60]) / (WIDTH, HEIGHT, WIDTH, HEIGHT)
    images = (render_scene([(CAR, x, 28, 24, 32)]) for x in (10, left))
    shift = find_object_shift(CroppedLogits(window, np.ones((8, 8), np.float32)), *images)
    actual = None if shift is None else tuple(shift * (WIDTH, HEIGHT))
    assert actual == (expected_shift and pytest.approx(expected_shift))


def test_class_is_the_one_seen_in_most_frames_not_in_most_keyframes(monkeypatch):
    # Five consecutive keyframes show a person, and the 24 frames of three later ones a car.
    keyframe_indices = 0, 1, 2, 3, 4, 12, 20, 28
    monkeypatch.setattr(
        "carq_cli.segmenters.queries.keyframes.KeyframeScheduler.is_keyframe_due",
        lambda self, thumbnail, time, group: group[-1].decoded_frame.index in keyframe_indices,
    )
    annotator = create_annotator()
    network = annotator.segmenter.config.network
    predict_probabilities, calls = network.predict_probabilities, []

    def predict_changing_class(features, queries):
        calls.append(None)
        class_order = [0, 1, 2, 3] if len(calls) <= 5 else [1, 0, 2, 3]
        return predict_probabilities(features, queries)[..., class_order]

    network.predict_probabilities = predict_changing_class
    clip = InMemorySource([render_scene([(PERSON, 60, 28, 16, 32)])] * 29)
    clip.seekable = False  # Keyframes are then detected in order.
    tracks, _ = collect_annotations(annotator, clip)
    assert [track.category_id for track in tracks.values()] == [3]
