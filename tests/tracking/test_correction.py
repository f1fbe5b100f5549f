"""The correction of id switches, on synthetic detections of people with distinct appearances."""

import numpy as np
import pytest
from footage import build_toy_network

from carq_cli.checkpoints.load import load_propagator
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.optical_flow import Motion
from carq_cli.tracking.config import TrackerConfig
from carq_cli.tracking.detections import Detection
from carq_cli.tracking.switches import find_switch
from carq_cli.tracking.tracker import Tracker
from carq_cli.tracking.tracks import TrackingState
from carq_cli.tracking.trajectory import MAX_OBSERVATION_COUNT, Trajectory, join_trajectories

APPEARANCES = np.random.default_rng(0).normal(size=(4, 3 * 64))
STATIC_MOTION = Motion(np.zeros((100, 100, 2), np.float32), np.array([1.0, 0, 0]))


def create_observation(frame_index, x, person, rate=25):
    """Return a trajectory of one observation of `person`, whose left edge is at `x`."""
    noise = np.random.default_rng([frame_index, person]).normal(0, 0.3, APPEARANCES.shape[1])
    appearance = (APPEARANCES[person] + noise).astype(np.float32)
    box = x, 0.4, x + 0.06, 0.65
    values = frame_index, frame_index / rate, box, appearance / np.linalg.norm(appearance), 1.0
    return Trajectory(*(np.array([value]) for value in values))


def create_trajectory(*runs, rate=25):
    """Return the trajectory of stationary `runs`, each of frame indices, an x and a person."""
    trajectory = None
    for frame_indices, x, person in runs:
        for index in frame_indices:
            trajectory = join_trajectories(trajectory, create_observation(index, x, person, rate))
    return trajectory


def create_swapped_pair(first_x=0.5, second_x=0.53, people=(0, 1), frame_count=50):
    """Return two trajectories that exchange their `people` in a gap from frame 26 to frame 30."""
    head, tail = range(26), range(30, frame_count)
    return [
        create_trajectory((head, first_x, people[0]), (tail, first_x, people[1])),
        create_trajectory((head, second_x, people[1]), (tail, second_x, people[0])),
    ]


def test_swap_between_neighbors_is_found_at_its_time():
    switch = find_switch(create_swapped_pair(), 49 / 25, TrackerConfig())
    assert (switch.rows, switch.time) == ((0, 1), 30 / 25)


@pytest.mark.parametrize(
    ("changes", "time"),
    [
        pytest.param({"people": (0, 0)}, 49 / 25, id="identical people"),
        pytest.param({"first_x": 0.05, "second_x": 0.9}, 49 / 25, id="too far apart"),
        pytest.param({"frame_count": 35}, 34 / 25, id="too recent"),
    ],
)
def test_no_switch_is_found(changes, time):
    assert find_switch(create_swapped_pair(**changes), time, TrackerConfig()) is None


@pytest.mark.parametrize("rate", [25, 240])
def test_trajectory_is_bounded_and_spans_the_switch_window(rate):
    trajectory = create_trajectory((range(5 * rate), 0.5, 0), rate=rate)
    assert len(trajectory.times) == MAX_OBSERVATION_COUNT
    assert trajectory.frame_indices[-1] == 5 * rate - 1
    assert np.ptp(trajectory.times) > 2 * TrackerConfig.switch_window_seconds


def run_tracker(frames, **changes):
    """Track `frames` of (x, person) pairs. Return the set of final ids of each person."""
    tracker = Tracker(load_propagator(build_toy_network()), 0.9, TrackerConfig(**changes))
    state, ids_by_frame = TrackingState(), []
    for index, people in enumerate(frames):
        detections = []
        for x, person in people:
            _, _, (box,), (appearance,), _ = create_observation(index, x, person)
            patch = CroppedLogits(box, np.ones((4, 4), np.float32))
            scores, bands = np.array([0.99, 0]), appearance.reshape(3, -1)
            detections.append(Detection(0, scores, box, patch, np.ones(8), bands))
        motion = STATIC_MOTION if index else None
        assignments = tracker.update_tracks(state, detections, motion, index, index / 25)
        ids_by_frame.append({people[k][1]: track.id for k, track in assignments.items()})
        for track in assignments.values():
            track.drawn = True
        for first_index, new_ids in tracker.correct_ids(state):
            for ids in ids_by_frame[first_index:]:
                ids.update({person: new_ids.get(id, id) for person, id in ids.items()})
    final_ids = {id: track.ids[0] for track in tracker.finalize_tracks(state) for id in track.ids}
    people = sorted({person for ids in ids_by_frame for person in ids})
    return [{final_ids[ids[person]] for ids in ids_by_frame if person in ids} for person in people]


def test_missed_link_is_made_from_appearance():
    frames = [[(0.1, 0)] + [(0.5, 1)] * (t not in range(20, 35)) for t in range(65)]
    no_links = {"min_rematch_probability": 1, "min_link_probability": 1e3}
    assert run_tracker(frames, **no_links, switch_check_seconds=1e3) == [{1}, {2, 3}]
    assert run_tracker(frames, **no_links) == [{1}, {2}]


def test_track_that_jumps_to_a_lost_object_returns_it_and_finds_its_own_again():
    # Person 1 hides behind person 0, and reappears in the frame in which person 0 hides.
    frames = [[(0.1, 2), (0.5, 0), (0.54, 1)]] * 15 + [[(0.1, 2), (0.5, 0)]] * 10
    frames += [[(0.1, 2), (0.5, 1)]] * 25 + [[(0.1, 2), (0.5, 1), (0.46, 0)]] * 25
    always_continue = {"min_match_probability": 0, "min_rematch_probability": 1}
    assert run_tracker(frames, **always_continue, switch_check_seconds=1e3)[1] != {3}
    assert run_tracker(frames, **always_continue) == [{2}, {3}, {1}]
