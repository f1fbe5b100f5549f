"""The tracker with the bundled propagator, on synthetic detections."""

import numpy as np
import pytest
import torch
from footage import build_toy_network

from carq_cli.checkpoints.load import load_propagator
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.optical_flow import Motion
from carq_cli.tracking.detections import Detection
from carq_cli.tracking.linking import merge_interim_tracks
from carq_cli.tracking.tracker import Tracker
from carq_cli.tracking.tracks import TrackingState

RNG = np.random.default_rng(0)
APPEARANCE = RNG.normal(size=(3, 64))


def create_detection(x, y=0.4, score=0.99):
    """Return a person at `x`, `y`. All have the same appearance, apart from noise."""
    appearance = APPEARANCE + RNG.normal(0, 0.25, APPEARANCE.shape)
    box = np.array([x, y, x + 0.06, y + 0.25])
    patch = CroppedLogits(box, np.ones((4, 4), np.float32))
    return Detection(0, np.array([score, 0]), box, patch, appearance[0], appearance)


def create_motion(detections, shifts):
    """Return a static camera, and the flow of `detections` that move right by `shifts`."""
    flow = np.zeros((100, 100, 2), np.float32)
    for detection, shift in reversed(list(zip(detections, shifts, strict=False))):
        left, top, right, bottom = (100 * detection.box).astype(int)
        flow[top:bottom, left : right + 1, 0] = -100 * shift
    return Motion(flow, np.array([1.0, 0, 0]))


def run_tracker(frames, threshold=0.9, shifts=()):
    """Return the kept tracks, each detection's final id by frame, and the number of live tracks."""
    tracker = Tracker(load_propagator(build_toy_network()), threshold)
    state = TrackingState()
    assigned_ids = []
    for t, detections in enumerate(frames):
        assignments = tracker.update_tracks(
            state, detections, create_motion(detections, shifts) if t else None, t, t / 25
        )
        for tracklet in assignments.values():
            tracklet.drawn = True
        assigned_ids.append(
            [assignments[k].id if k in assignments else None for k in range(len(detections))]
        )
    live_count, ended = len(state.live), tracker.finalize_tracks(state)
    final_ids = {id: kept.ids[0] for kept in ended for id in kept.ids}
    return ended, [[final_ids.get(id) for id in ids] for ids in assigned_ids], live_count


def test_identical_objects_keep_their_ids_when_they_cross():
    pairs = [
        (create_detection(0.2 + 0.01 * t), create_detection(0.7 - 0.01 * t, 0.39))
        for t in range(50)
    ]
    frames = [[a] if abs(a.box[0] - b.box[0]) < 0.04 else [a, b] for a, b in pairs]
    _, ids, _ = run_tracker(frames, shifts=(0.01, -0.01))
    assert ids[0] == ids[-1] == [1, 2]
    assert {frame[0] for frame in ids} == {1}


def test_track_that_is_confirmed_late_is_kept_from_its_start():
    _, ids, _ = run_tracker(
        [[create_detection(0.5, score=0.86 if t < 80 else 0.98)] for t in range(90)]
    )
    assert ids == [[1]] * 90


def test_a_score_is_the_highest_threshold_that_keeps_the_track():
    scores = np.random.default_rng(0).uniform(0.86, 1, 40)
    frames = [[create_detection(0.5, score=score)] for score in scores]
    (kept,), _, _ = run_tracker(frames)
    assert kept.level > scores.mean()
    assert [other.level for other in run_tracker(frames, kept.level)[0]] == [
        pytest.approx(kept.level)
    ]
    assert not run_tracker(frames, kept.level + 1e-3)[0]


def test_lost_queries_time_out():
    ended, _, live_count = run_tracker(
        [[create_detection(0.5)] if t < 10 else [] for t in range(110)]
    )
    assert len(ended) == 1 and not live_count


def create_state_with_link(unseen, ages, probability):
    """Return a state in which track 2 matches track 1 with this `probability`."""
    detections = [create_detection(0.2), create_detection(0.7)]
    state = TrackingState()
    Tracker(load_propagator(build_toy_network()), 0.9).update_tracks(state, detections, None, 0, 0)
    state.queries = state.queries._replace(unseen=torch.tensor([unseen]), age=torch.tensor([ages]))
    state.live[1].claims = {1: probability}
    return state


@pytest.mark.parametrize(
    ("waited", "probability", "ids"),
    [(0.5, 0.6, [[1, 2]]), (0.5, 0.2, [[1], [2]]), (0.1, 0.6, [[1], [2]])],
)
def test_rematched_track_absorbs_the_track_that_filled_its_gap(waited, probability, ids):
    state = create_state_with_link(unseen=[0.0, 0.04], ages=[2.0, 0.4], probability=probability)
    merge_interim_tracks(state, [waited, 0.04], lambda lost: 0.3)
    assert [tracklet.ids for tracklet in state.live] == ids
