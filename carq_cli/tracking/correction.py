"""Applying the id switches that `switches.py` finds to the tracker's state."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from carq_cli.model.caroq.tokens import Queries, gather_rows
from carq_cli.ops.numpy_boxes import compute_box_coverage
from carq_cli.tracking.config import TrackerConfig
from carq_cli.tracking.detections import Detection
from carq_cli.tracking.linking import MAX_COEXISTENCE_SECONDS, merge_rows
from carq_cli.tracking.switches import Switch, find_switch
from carq_cli.tracking.tracks import TrackingState, Tracklet
from carq_cli.tracking.trajectory import Trajectory, join_trajectories

MIN_OBSERVATION_WEIGHT = 0.1
MAX_CORRECTIONS_PER_CHECK = 4
"""For each class. Three tracks that were confused need two exchanges."""


class IdExchange(NamedTuple):
    """A correction of the provisional ids in the frames from `first_index` on."""

    first_index: int
    new_ids: dict[int, int]
    """By old id. Other ids do not change."""


def record_observations(
    tracks: Sequence[Tracklet], detections: Sequence[Detection], frame_index: int, time: float
) -> None:
    """Append to the trajectory of each of `tracks` its one of `detections`, at `time` seconds."""
    boxes = np.reshape([detection.box for detection in detections], (-1, 4))
    is_nearer = boxes[:, 3] > boxes[:, None, 3]
    coverage = (compute_box_coverage(boxes[:, None], boxes) * is_nearer).max(1, initial=0)
    weights = (1 - coverage).clip(MIN_OBSERVATION_WEIGHT).astype(np.float32)
    for track, detection, weight in zip(tracks, detections, weights, strict=True):
        appearance = detection.appearance.ravel().astype(np.float32)
        values = frame_index, time, detection.box, appearance, weight
        observation = Trajectory(*(np.array([value]) for value in values))
        track.trajectory = join_trajectories(track.trajectory, observation)


def correct_switches(
    state: TrackingState, threshold: float, config: TrackerConfig
) -> list[IdExchange]:
    """Correct the id switches between the tracks of `state` that are confirmed at `threshold`.

    Returns the exchanges that the caller must apply to its frames, in order.
    """
    tracks_by_label, exchanges = defaultdict(list), []
    for track in state.live:
        if track.level >= threshold and track.trajectory:
            tracks_by_label[track.votes.argmax()].append(track.id)
    for ids in tracks_by_label.values():
        for _ in range(MAX_CORRECTIONS_PER_CHECK):
            rows = [row for row, track in enumerate(state.live) if track.id in ids]
            switch = find_switch([_get_trajectory(state, row) for row in rows], state.time, config)
            if switch is None:
                break
            switch = switch._replace(rows=(rows[switch.rows[0]], rows[switch.rows[1]]))
            if not _merge_if_consecutive(state, switch):
                exchanges.append(_exchange_tails(state, switch))
    return exchanges


def _get_trajectory(state: TrackingState, row: int) -> Trajectory:
    """Return the trajectory of the track at `row` of `state`, which must have one."""
    trajectory = state.live[row].trajectory
    assert trajectory is not None
    return trajectory


def _merge_if_consecutive(state: TrackingState, switch: Switch) -> bool:
    """Merge the tracks of `switch` if one ends where the other begins. Return whether they do."""
    for lost_row, new_row in switch.rows, switch.rows[::-1]:
        end, start = (
            _get_trajectory(state, lost_row).times[-1],
            _get_trajectory(state, new_row).times[0],
        )
        if end < min(switch.time, start + MAX_COEXISTENCE_SECONDS):
            merge_rows(state, lost_row, new_row, switch.probability)
            return True
    return False


def _exchange_tails(state: TrackingState, switch: Switch) -> IdExchange:
    """Exchange the observations and the queries of the two tracks of `switch`, from its time on."""
    assert state.queries is not None
    tracks = [state.live[row] for row in switch.rows]
    heads, tails = zip(
        *(_get_trajectory(state, row).split_at_time(switch.time) for row in switch.rows),
        strict=True,
    )
    first_index = 1 + max(int(head.frame_indices.max(initial=-1)) for head in heads)
    link = min(int(x.frame_indices[0]) for x in tails if len(x.times)), switch.probability
    recent_tails = [[x for x in track.recent if x[0] >= switch.time] for track in tracks]

    order = torch.arange(len(state.live))
    order[list(switch.rows)] = torch.tensor(switch.rows[::-1])
    queries = gather_rows(state.queries, order[None])
    state.queries = queries._replace(age=state.queries.age, sightings=state.queries.sightings)
    for row, track, head, tail, recent_tail in zip(
        switch.rows, tracks, heads, tails[::-1], recent_tails[::-1], strict=True
    ):
        track.trajectory = join_trajectories(head, tail)
        trajectory = _get_trajectory(state, row)
        recent = [x for x in track.recent if x[0] < switch.time] + recent_tail
        track.recent = recent or [(float(trajectory.times[-1]), track.level)]
        track.claims.clear()
        track.record_uncertain_links(link)
        _restore_query(state.queries, row, trajectory, state.time, is_lost=not len(tail.times))
    return IdExchange(
        first_index,
        {id: other.id for track, other in (tracks, tracks[::-1]) for id in track.ids},
    )


def _restore_query(
    queries: Queries, row: int, trajectory: Trajectory, time: float, is_lost: bool
) -> None:
    """Recompute the long-term appearance of the query at `row` from `trajectory`, in place.

    If it `is_lost`, it also returns to the last observation, as seen from `time` seconds.
    """
    mean = np.average(trajectory.appearances, 0, trajectory.weights)
    queries.lasting[0, row] = torch.from_numpy(mean).view_as(queries.lasting[0, row])
    if is_lost:
        box = torch.from_numpy(trajectory.boxes[-1])
        queries.boxes[0, row], queries.velocity[0, row] = box, 0
        queries.size[0, row] = (box[2:] - box[:2]).clamp(min=1e-3).log()
        queries.appearance[0, row] = queries.lasting[0, row]
        queries.unseen[0, row] = time - float(trajectory.times[-1])
