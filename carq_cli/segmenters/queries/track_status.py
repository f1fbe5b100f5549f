"""Reports which provisional ids of a step are tentative, merged or not yet linked."""

from collections.abc import Iterable
from dataclasses import replace

from carq_cli.segmenters import Step
from carq_cli.tracking.config import TrackerConfig
from carq_cli.tracking.tracks import TrackingState, Tracklet


def add_track_status(
    step: Step, earlier_tracklets: Iterable[Tracklet], tracks: TrackingState, threshold: float
) -> Step:
    """Return `step` with its `tentative_ids`, `unlinked_ids` and `merged_ids`.

    `earlier_tracklets` were live during the step, `tracks` is the state after it, and `threshold`
    is the minimum score of an object.
    """
    # The oldest tracklet is last, so that it wins when merges are chained.
    tracklets = sorted([*earlier_tracklets, *tracks.live], key=lambda tracklet: -tracklet.id)
    tracklets_by_id = {id: tracklet for tracklet in tracklets for id in tracklet.ids}
    return replace(
        step,
        tentative_ids={id for id, tracklet in tracklets_by_id.items() if tracklet.peak < threshold},
        unlinked_ids=_find_unlinked_ids(tracks, threshold),
        merged_ids={id: x.id for id, x in tracklets_by_id.items() if id != x.id},
    )


def _find_unlinked_ids(tracks: TrackingState, threshold: float) -> set[int]:
    """Return the ids of the tracks on probation that an older lost track may still take over."""
    if tracks.queries is None:
        return set()
    lost_tracklets = [x for x in tracks.live if x.recent[-1][0] < tracks.time]
    return {
        new.id
        for new, age in zip(tracks.live, tracks.queries.age[0].tolist(), strict=True)
        if age < TrackerConfig.probation_seconds
        for lost in lost_tracklets
        if lost.id < new.id and (lost.peak >= threshold or lost.id in new.claims)
    }
