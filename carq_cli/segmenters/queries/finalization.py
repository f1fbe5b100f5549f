"""The final pass, which gives each track one class and its final id."""

from dataclasses import replace

from carq_cli.annotations import Track
from carq_cli.segmenters import FinalTracks
from carq_cli.segmenters.queries.inference_config import MAX_BENCHMARK_TRACKS, InferenceConfig
from carq_cli.segmenters.queries.runner import QueryState
from carq_cli.segmenters.queries.stuff import get_stuff_id
from carq_cli.tracking.tracks import EndedTrack


def assign_final_identities(config: InferenceConfig, state: QueryState) -> FinalTracks:
    """End the tracks of `state`, and number those that are kept from 1, things before stuff."""
    ended = config.tracker.finalize_tracks(state.tracks)
    selected = (
        _select_benchmark_tracks(config, ended)
        if config.allows_overlap
        else _classify_by_vote(config, ended)
    )
    stuff = (
        (get_stuff_id(config.network, category), category) for category in config.stuff_categories
    )
    selected += [([id], Track(0, category.id)) for id, category in stuff if id in state.stuff]
    tracks, final_ids = {}, dict[int, list[int]]()
    for final_id, (ids, track) in enumerate(selected, 1):
        tracks[final_id] = replace(track, id=final_id)
        for id in ids:
            final_ids.setdefault(id, []).append(final_id)
    return FinalTracks(tracks, final_ids)


def _classify_by_vote(
    config: InferenceConfig, ended: list[EndedTrack]
) -> list[tuple[list[int], Track]]:
    """Return the provisional ids and a `Track` for each of `ended` whose best class is selected.

    A track's score is the highest threshold at which it is kept.
    """
    selected, classes = [], config.network.classes
    for track in ended:
        (label, best_mean), *others = track.labels
        if classes[label].isthing and classes[label] in config.categories:
            runner_up = next(
                ((classes[k].id, mean / (mean + best_mean)) for k, mean in others), None
            )
            final_track = Track(
                0, classes[label].id, track.level, runner_up=runner_up, links=tuple(track.links)
            )
            selected.append((track.ids, final_track))
    return selected


def _select_benchmark_tracks(
    config: InferenceConfig, ended: list[EndedTrack]
) -> list[tuple[list[int], Track]]:
    """Return the best-scoring (track, class) pairs of `ended`, as the VIS benchmarks expect."""
    classes = config.network.classes
    pairs = [
        (track.ids, Track(0, classes[label].id, mean))
        for track in ended
        for label, mean in track.labels
        if classes[label].isthing and classes[label] in config.categories
    ]
    return sorted(pairs, key=lambda pair: -pair[1].score)[:MAX_BENCHMARK_TRACKS]
