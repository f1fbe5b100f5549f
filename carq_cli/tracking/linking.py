"""Linking a new track to a lost one, whose id it then takes.

An object that emerges from occlusion is barely visible at first, so no query may match it
confidently. It starts a new track, which the lost queries keep scoring during a probation period.
"""

from collections.abc import Callable

import numpy as np

from carq_cli.model.caroq.tokens import Queries
from carq_cli.tracking.tracks import TrackingState, Tracklet

MIN_RECORDED_PROBABILITY = 0.01
# Two tracks that coexisted for longer are two objects. One object that passes behind a pole is
# briefly visible on both sides of it.
MAX_COEXISTENCE_SECONDS = 0.1

LinkThreshold = Callable[[Tracklet], float]
"""Returns the mean probability that a given lost track needs, to be linked with a new one."""


def accumulate_link_probabilities(
    state: TrackingState, track: Tracklet, probabilities: np.ndarray
) -> None:
    """Add to the new `track` each query's probability [N] of matching its latest detection."""
    for row in np.flatnonzero(probabilities > MIN_RECORDED_PROBABILITY):
        id = state.live[row].id
        track.claims[id] = track.claims.get(id, 0) + float(probabilities[row])


def link_lost_tracks(
    state: TrackingState, probation_seconds: float, get_threshold: LinkThreshold
) -> None:
    """Merge each track that is at least `probation_seconds` old into a lost track, if one matches.

    Pairs whose mean probability exceeds `get_threshold` are linked, the most probable first.
    """
    while (queries := state.queries) is not None:
        rows = {track.id: row for row, track in enumerate(state.live)}
        ages, unseen = queries.age[0].tolist(), queries.unseen[0].tolist()
        due_rows = [row for row, age in enumerate(ages) if age >= probation_seconds]
        candidates = (
            (probability_sum / state.live[row].sightings, rows[id], row)
            for row in due_rows
            for id, probability_sum in state.live[row].claims.items()
            if id in rows
            and probability_sum / state.live[row].sightings > get_threshold(state.live[rows[id]])
            and ages[rows[id]] > ages[row]
            and unseen[rows[id]] > max(ages[row] - MAX_COEXISTENCE_SECONDS, unseen[row])
        )
        probability, lost_row, new_row = max(candidates, default=(0.0, 0, 0))
        if not probability:
            for row in due_rows:
                state.live[row].claims.clear()
            return
        merge_rows(state, lost_row, new_row, probability)


def merge_rows(state: TrackingState, lost_row: int, new_row: int, probability: float) -> None:
    """Merge the track at `new_row` of `state` into the one at `lost_row`, with `probability`."""
    assert state.queries is not None
    lost_track, new_track = state.live[lost_row], state.live[new_row]
    lost_track.merge_tracklet(new_track, probability)
    for track in state.live:
        if new_track.id in track.claims:
            track.claims[lost_track.id] = max(
                track.claims.pop(new_track.id), track.claims.get(lost_track.id, 0)
            )
    state.live[new_row] = lost_track
    state.queries = _merge_queries(state.queries, lost_row, new_row)
    state.keep_rows([row for row in range(len(state.live)) if row != lost_row])


def merge_interim_tracks(
    state: TrackingState, unseen_before: list[float], get_threshold: LinkThreshold
) -> None:
    """Merge into each rematched track a new track that covered its object during the gap.

    `unseen_before` is each query's seconds without a match, before the latest frame.
    """
    assert state.queries is not None
    ages, unseen_after = state.queries.age[0].tolist(), state.queries.unseen[0].tolist()
    rematched_rows = {state.live[row].id: row for row, gap in enumerate(unseen_after) if not gap}
    merged_rows = set()
    for row, new_track in enumerate(state.live):
        candidates = (
            (probability_sum / new_track.sightings, rematched_rows[id])
            for id, probability_sum in new_track.claims.items()
            if id in rematched_rows
            and unseen_after[row]
            and unseen_before[rematched_rows[id]] > ages[row] - MAX_COEXISTENCE_SECONDS
            and probability_sum / new_track.sightings
            > get_threshold(state.live[rematched_rows[id]])
        )
        probability, old_row = max(candidates, default=(0.0, 0))
        if probability:
            state.live[old_row].merge_tracklet(new_track, probability)
            del rematched_rows[state.live[old_row].id]
            merged_rows.add(row)
    state.keep_rows([row for row in range(len(ages)) if row not in merged_rows])


def _merge_queries(queries: Queries, lost_row: int, new_row: int) -> Queries:
    """Give the query at `new_row` the appearance history and age of the one at `lost_row`."""
    appearance, counts, age = (x.clone() for x in (queries.lasting, queries.sightings, queries.age))
    counts[0, new_row] += counts[0, lost_row]
    appearance[0, new_row].lerp_(appearance[0, lost_row], counts[0, lost_row] / counts[0, new_row])
    age[0, new_row] = age[0, lost_row]
    return queries._replace(lasting=appearance, sightings=counts, age=age)
