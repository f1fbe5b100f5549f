"""Assignment of track ids to each frame's detections."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.caroq.tokens import Tokens, advance_rows, concatenate_rows, gather_rows
from carq_cli.ops.optical_flow import Motion
from carq_cli.tracking.config import TrackerConfig
from carq_cli.tracking.correction import IdExchange, correct_switches, record_observations
from carq_cli.tracking.detections import Detection, detections_to_tokens
from carq_cli.tracking.linking import (
    LinkThreshold,
    accumulate_link_probabilities,
    link_lost_tracks,
    merge_interim_tracks,
)
from carq_cli.tracking.tracks import EndedTrack, TrackingState, Tracklet

Assignments = dict[int, Tracklet]
"""The track of each detection, by its index in the frame's detections."""


@dataclass(frozen=True)
class Tracker:
    """Matches detections with propagated queries. It runs on the CPU, as its tensors are small."""

    propagator: Propagator
    threshold: float
    config: TrackerConfig = field(default_factory=TrackerConfig)

    @torch.inference_mode()
    def update_tracks(
        self,
        state: TrackingState,
        detections: Sequence[Detection],
        motion: Motion | None,
        frame_index: int,
        time: float,
        vote_weight: int = 1,
    ) -> Assignments:
        """Match the `detections` of frame `frame_index`, at `time` seconds, updating `state`.

        `motion` is the motion since the previous frame, or None at a shot boundary. `vote_weight`
        is the number of frames that each detection represents in its track's class votes.
        """
        config, elapsed, assignments = self.config, max(time - state.time, 1e-3), Assignments()
        if motion is None:
            self._end_shot(state)
        else:
            self._advance_state(state, motion, elapsed)
        previous_time, state.time, state.shot = state.time, time, state.shot + 1
        unseen = [] if state.queries is None else state.queries.unseen[0].tolist()
        if detections:
            tokens = detections_to_tokens(detections, motion, elapsed)
            assignments, probabilities = self._match_detections(state, tokens, elapsed, frame_index)
            for index, detection in enumerate(detections):
                if motion is not None and detection.score >= self.threshold:
                    is_continued = (
                        index in assignments and assignments[index].recent[-1][0] == previous_time
                    )
                    state.continued += is_continued
                    state.sudden += not is_continued
            min_score = min(config.min_start_score, self.threshold)
            if new_indices := [
                index
                for index, d in enumerate(detections)
                if index not in assignments and d.score >= min_score
            ]:
                assignments |= self._start_tracks(
                    state, tokens, new_indices, probabilities, frame_index
                )
            state.bank = self.propagator.trim_bank([*state.bank, tokens])
        for index, track in assignments.items():
            track.add_observation(
                detections[index].probabilities,
                time,
                config.confirmation_window_seconds,
                state.needed,
                vote_weight,
            )
        if assignments:
            matched = [detections[index] for index in assignments]
            record_observations([*assignments.values()], matched, frame_index, time)
            merge_interim_tracks(
                state, unseen + [0.0] * len(assignments), self._build_link_threshold(state)
            )
        link_lost_tracks(state, config.probation_seconds, self._build_link_threshold(state))
        return assignments

    @torch.inference_mode()
    def correct_ids(self, state: TrackingState) -> list[IdExchange]:
        """Correct the recent id switches in `state`, if a check is due.

        Returns the exchanges that the caller must apply to its frames, in order.
        """
        if 0 <= state.time - state.switch_check_time < self.config.switch_check_seconds:
            return []
        state.switch_check_time = state.time
        return correct_switches(state, self.threshold, self.config)

    @torch.inference_mode()
    def finalize_tracks(self, state: TrackingState) -> list[EndedTrack]:
        """End all tracks of `state`. Return those that reach the threshold, in order of id."""
        self._end_shot(state)
        ended = state.ended
        if state.is_time_lapse:  # Frames cannot confirm each other.
            ended = [replace(track, level=track.peak) for track in ended]
        return sorted((t for t in ended if t.level >= self.threshold), key=lambda t: t.ids[0])

    def _advance_state(self, state: TrackingState, motion: Motion, elapsed: float) -> None:
        """Apply the camera motion and `elapsed` seconds to `state`, and end expired tracks."""
        config = self.config
        state.needed = max(2, round(config.confirmation_seconds / elapsed))
        if elapsed > config.max_frame_interval_seconds:
            state.needed = 1
            for track in state.live:
                track.update_confirmed_score(1)
        camera_and_elapsed = (
            torch.tensor(motion.camera[None], dtype=torch.float32),
            torch.tensor([elapsed]),
        )
        for track in state.live:
            track.trajectory = track.trajectory and track.trajectory.apply_camera(motion.camera)
        state.bank = [advance_rows(tokens, *camera_and_elapsed) for tokens in state.bank]
        if state.queries is not None:
            unseen_times = state.queries.unseen[0].tolist()
            rows = [
                row
                for row, unseen_seconds in enumerate(unseen_times)
                if unseen_seconds < config.lost_timeout_seconds
            ]
            state.queries = advance_rows(state.queries, *camera_and_elapsed)
            self._end_tracks_except(
                state, sorted(sorted(rows, key=unseen_times.__getitem__)[: config.max_query_count])
            )

    def _match_detections(
        self, state: TrackingState, tokens: Tokens, elapsed: float, frame_index: int
    ) -> tuple[Assignments, np.ndarray]:
        """Match the queries of `state` with `tokens`, and update the matched queries and tracks.

        Returns each matched token's track by token index, and the match probabilities [N, M + 1],
        whose last column is no match. Both are empty if `state` has no queries.
        """
        config, queries, assignments = self.config, state.queries, {}
        if queries is None:
            return {}, np.zeros((0, tokens.valid.shape[1]))
        interval = torch.tensor([elapsed])
        thresholds = config.compute_match_thresholds(queries.unseen, interval)
        match = self.propagator.match_tokens(queries, state.bank, tokens, interval, thresholds)
        probabilities = match.probabilities[0].numpy()
        for row, (index, age) in enumerate(
            zip(match.assignment[0].tolist(), queries.age[0].tolist(), strict=True)
        ):
            if index >= 0:
                assignments[index] = track = state.live[row]
                probability = float(probabilities[row, index])
                if probability < config.min_confident_probability:
                    track.record_uncertain_links((frame_index, probability))
                if age - elapsed < config.probation_seconds:
                    accumulate_link_probabilities(state, track, probabilities[:, index])
        state.queries = match.queries
        return assignments, probabilities

    def _start_tracks(
        self,
        state: TrackingState,
        tokens: Tokens,
        new_indices: list[int],
        probabilities: np.ndarray,
        frame_index: int,
    ) -> Assignments:
        """Start a track and a query for each of the `tokens` at `new_indices`."""
        new_tokens = gather_rows(tokens, torch.tensor([new_indices]))
        new_queries, assignments = self.propagator.initialize_queries(new_tokens), {}
        state.queries = (
            new_queries if state.queries is None else concatenate_rows(state.queries, new_queries)
        )
        for index in new_indices:
            assignments[index] = Tracklet(
                [state.next_id], frame_index, np.zeros(tokens.classes.shape[-1])
            )
            accumulate_link_probabilities(state, assignments[index], probabilities[:, index])
            state.live.append(assignments[index])
            state.next_id += 1
        return assignments

    def _build_link_threshold(self, state: TrackingState) -> LinkThreshold:
        """Return a function that gives the probability that a lost track needs to be linked.

        It is `min_link_probability`, lowered for a confirmed track if `state` has fewer than
        `min_crowd_size` confirmed tracks.
        """
        # The propagator was trained on crowds. With few objects, a new object is rarer, and a new
        # track is more likely to be a confirmed object that was lost.
        confirmed_count = sum(track.level >= self.threshold for track in state.live)
        sparsity_factor = min(max(confirmed_count, 1) / self.config.min_crowd_size, 1) ** 2
        return lambda lost: (
            self.config.min_link_probability
            * (sparsity_factor if lost.level >= self.threshold else 1)
        )

    def _end_shot(self, state: TrackingState) -> None:
        """Decide all pending links, then end every track."""
        ages = [] if state.queries is None else state.queries.age[0].tolist()
        for age in sorted(set(ages), reverse=True):  # In the order in which their probation ends.
            link_lost_tracks(state, age, self._build_link_threshold(state))
        for track in state.live:  # A short shot needs fewer detections for confirmation.
            track.update_confirmed_score(min(state.needed, (state.shot + 1) // 2))
        self._end_tracks_except(state, [])
        state.bank, state.shot, state.needed = [], 0, 2

    def _end_tracks_except(self, state: TrackingState, rows: list[int]) -> None:
        """Remove the live tracks of `state` whose indices are not in `rows`.

        Those that had a visible mask and reached the threshold are added to `state.ended`.
        """
        ending = (track for row, track in enumerate(state.live) if row not in rows)
        state.ended += [
            EndedTrack.from_tracklet(t) for t in ending if t.drawn and t.peak >= self.threshold
        ]
        state.keep_rows(rows)


@dataclass(frozen=True)
class IndexTracker:
    """Uses the index of a network's query as its track id, as in the CAROQ paper."""

    class_count: int
    """How many of each track's most probable classes to report."""

    def update_tracks(
        self,
        state: TrackingState,
        detections: Sequence[Detection],
        motion: Motion | None,
        frame_index: int,
        time: float,
        vote_weight: int = 1,
    ) -> Assignments:
        """Add each of `detections` to the track of its query. `motion` is unused."""
        tracks_by_id = {track.id: track for track in state.live}
        for d in detections:
            new_track = Tracklet([d.query + 1], frame_index, 0 * d.probabilities)
            tracks_by_id.setdefault(new_track.id, new_track).add_observation(
                d.probabilities, time, window_seconds=0, required_count=1, vote_weight=vote_weight
            )
        state.live, state.time = list(tracks_by_id.values()), time
        return {index: tracks_by_id[d.query + 1] for index, d in enumerate(detections)}

    def correct_ids(self, state: TrackingState) -> list[IdExchange]:
        """Return no exchanges, since a query's index is its id."""
        return []

    def finalize_tracks(self, state: TrackingState) -> list[EndedTrack]:
        """Return the tracks of `state` that had a visible mask."""
        return [
            EndedTrack.from_tracklet(track, self.class_count) for track in state.live if track.drawn
        ]
