"""`DetectorSegmenter`, with a scripted detector and a fake propagation engine."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from fake_engine import FakeEngine, select_color
from footage import CATEGORIES, PERSON, InMemorySource, collect_annotations, render_scene

from carq_cli.prompts import compute_bounding_box
from carq_cli.propagation.loop import propagate_masks
from carq_cli.segmenters.detected.detector import FrameDetection
from carq_cli.segmenters.detected.forward import DetectionPolicy
from carq_cli.segmenters.detected.segmenter import DetectorSegmenter
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator


@dataclass
class ScriptedDetector:
    """`get_prediction(index)` returns the score and the category id of the red object, or None."""

    get_prediction: object
    categories: tuple = CATEGORIES[:2]
    threshold: float = 0.5
    fingerprint = "scripted"
    frame_indices: list = field(default_factory=list)

    def __call__(self, decoded_frame):
        self.frame_indices.append(decoded_frame.index)
        prediction, mask = (
            self.get_prediction(decoded_frame.index),
            select_color(decoded_frame.pixels, PERSON),
        )
        return (
            [FrameDetection(*prediction, compute_bounding_box(mask))] if prediction and mask else []
        )


def generate_moving_person(length, visible_indices=None, size=(16, 32), seed=0):
    visible_indices = range(length) if visible_indices is None else visible_indices
    return [
        render_scene([(PERSON, 4 + t, 30, *size)] * (t in visible_indices), seed=seed)
        for t in range(length)
    ]


def annotate_clip(detector, frames, engine=None, seekable=True, **options):
    settings, clip = Settings(**options), InMemorySource(frames)
    clip.seekable = seekable
    segmenter = DetectorSegmenter(settings, detector, engine or FakeEngine())
    return collect_annotations(Annotator(settings, "cpu", segmenter=segmenter), clip)


def list_visible_indices(frames, id=1):
    return [frame.index for frame in frames if id in frame.masks]


@pytest.mark.parametrize("stride", [1, 2])
def test_late_detection_is_propagated_back_to_the_first_visible_frame(stride):
    detector = ScriptedDetector(lambda index: (0.9, 1) if index >= 17 else None)
    tracks, frames = annotate_clip(
        detector, generate_moving_person(30, range(4, 30)), stride=stride
    )
    assert detector.frame_indices == list(range(0, 30, 3 * stride))
    assert list(tracks) == [1] and list_visible_indices(frames) == list(range(4, 30, stride))


def test_pipe_is_only_propagated_forward():
    detector = ScriptedDetector(lambda index: (0.9, 1) if index >= 17 else None)
    assert list_visible_indices(
        annotate_clip(detector, generate_moving_person(30), seekable=False)[1]
    ) == list(range(18, 30))


def test_track_ends_after_its_detections_stop():
    _, frames = annotate_clip(
        ScriptedDetector(lambda index: (0.9, 1) if index < 7 else None), generate_moving_person(60)
    )
    assert list_visible_indices(frames)[0] == 0 and 6 <= list_visible_indices(frames)[-1] < 20


def test_redetected_object_keeps_its_id():
    detector = ScriptedDetector(lambda index: None if 7 < index < 40 else (0.9, 1))
    tracks, frames = annotate_clip(detector, generate_moving_person(50))
    assert list(tracks) == [1] and list_visible_indices(frames) == list(range(50))
    assert [index for index, _ in tracks[1].links] == [42]


def test_class_is_voted_over_all_keyframes():
    tracks, _ = annotate_clip(
        ScriptedDetector(lambda index: (0.8, 3 if index == 0 else 1)), generate_moving_person(12)
    )
    assert tracks[1].category_id == 1 and tracks[1].runner_up == (3, pytest.approx(0.25))
    assert not annotate_clip(
        ScriptedDetector(lambda index: (0.8, 3 if index == 0 else 18)), generate_moving_person(12)
    )[0]


def test_the_score_is_the_highest_threshold_at_which_a_track_is_kept():
    def get_prediction(index):
        return {0: 0.9, 3: 0.7}.get(index, 0.6), 1

    assert (
        annotate_clip(ScriptedDetector(get_prediction), generate_moving_person(12))[0][1].score
        == 0.7
    )
    assert annotate_clip(
        ScriptedDetector(get_prediction, threshold=0.7), generate_moving_person(12)
    )[0]
    tracks, frames = annotate_clip(
        ScriptedDetector(get_prediction, threshold=0.71), generate_moving_person(12)
    )
    assert not tracks and not any(frame.masks for frame in frames)


@pytest.mark.parametrize(("length", "stride"), [(1, 1), (60, 25)])
def test_one_detection_starts_a_track_if_no_keyframe_can_confirm_it(length, stride):
    detector = ScriptedDetector(lambda index: (0.9, 1) if index == 0 else None)
    assert annotate_clip(detector, generate_moving_person(length), stride=stride)[0][1].score == 0.9


def test_tracks_end_at_a_shot_boundary():
    second_shot = [
        np.where((x == PERSON).all(2, keepdims=True), x, x // 3)
        for x in generate_moving_person(10, seed=1)
    ]
    detector = ScriptedDetector(lambda index: None if 10 <= index < 15 else (0.9, 1))
    _, frames = annotate_clip(detector, generate_moving_person(10) + second_shot)
    assert list_visible_indices(frames, 1) == list(range(10)) and list_visible_indices(
        frames, 2
    ) == list(range(10, 20))


def test_partially_tracked_object_is_prompted_again():
    class TallBoxDetector(ScriptedDetector):
        def __call__(self, decoded_frame):
            [detection] = super().__call__(decoded_frame)
            return [FrameDetection(0.9, 1, detection.box._replace(bottom=80))]

    for detector, expected_frames in (ScriptedDetector, [0]), (TallBoxDetector, [0, 9]):
        annotate_clip(
            detector(lambda index: (0.9, 1)), generate_moving_person(11), engine := FakeEngine()
        )
        assert [prompt.frame for prompt in engine.prompts] == expected_frames


def test_one_detection_in_the_first_frame_of_a_late_start_is_not_confirmed():
    detector = ScriptedDetector(lambda index: (0.9, 1) if index == 20 else None)
    segmenter = DetectorSegmenter(Settings(), detector, FakeEngine())
    source = InMemorySource(generate_moving_person(30))
    state = segmenter.create_state(source)
    policy = DetectionPolicy(detector, segmenter.engine, state.forward)
    frames = list(propagate_masks(segmenter.engine, source.pictures(after=19), policy))
    assert frames[0].index == 20 and frames[0].masks
    assert not segmenter.finalize_tracks(state).tracks
