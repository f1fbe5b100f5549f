"""The tracker's state, whose size does not grow with the length of a track.

The field names are stored in the journal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from carq_cli.devices import ON_CPU
from carq_cli.model.caroq.tokens import Queries, Tokens, gather_rows
from carq_cli.tracking.trajectory import Trajectory, join_trajectories

MAX_LINK_COUNT = 20


@dataclass
class Tracklet:
    """The history of one tracked object."""

    ids: list[int]
    """The provisional ids of the tracks merged into it. The first is its own."""
    first: int
    """The index of its first frame."""
    votes: np.ndarray
    """Class probabilities, summed over its detections with their weights."""
    sightings: int = 0
    """The number of its detections."""
    recent: list[tuple[float, float]] = field(default_factory=list)
    """The time and score of its latest detections."""
    peak: float = 0.0
    """Its best score."""
    level: float = 0.0
    """Its confirmed score: the best one that it has sustained for long enough."""
    drawn: bool = False
    """Whether it has ever kept a pixel after mask fusion."""
    claims: dict[int, float] = field(default_factory=dict)
    """During probation: by lost track id, the match probability summed over its detections."""
    links: list[tuple[int, float]] = field(default_factory=list)
    """The frame index and probability of its least confident matches, for `Track.links`."""
    trajectory: Trajectory | None = None

    @property
    def id(self) -> int:
        """The tracklet's own provisional id, the first of `ids`."""
        return self.ids[0]

    def add_observation(
        self,
        probabilities: np.ndarray,
        time: float,
        window_seconds: float,
        required_count: int,
        vote_weight: int,
    ) -> None:
        """Record a detection with class `probabilities` at `time` seconds, as `vote_weight` votes.

        `required_count` detections within the last `window_seconds` confirm a score.
        """
        score = min(float(probabilities.sum()), 1.0)
        self.votes = self.votes + vote_weight * probabilities
        self.sightings += 1
        kept = [
            observation for observation in self.recent if observation[0] > time - window_seconds
        ]
        self.recent, self.peak = [*kept, (time, score)], max(self.peak, score)
        self.update_confirmed_score(required_count)

    def update_confirmed_score(self, required_count: int) -> None:
        """Raise `level` to the score that `required_count` recent detections reach.

        A third as many suffice if they score much higher: level = max over k of (k-th best score) ^
        (required_count / k)².
        """
        scores = sorted((score for _, score in self.recent), reverse=True)
        for k in range(
            max(math.ceil(required_count / 3), min(required_count, 2)),
            min(required_count, len(scores)) + 1,
        ):
            self.level = max(self.level, scores[k - 1] ** (required_count / k) ** 2)

    def record_uncertain_links(self, *links: tuple[int, float]) -> None:
        """Add (frame index, probability) `links`, keeping the `MAX_LINK_COUNT` least probable."""
        self.links = sorted([*self.links, *links], key=lambda link: link[1])[:MAX_LINK_COUNT]

    def merge_tracklet(self, later: "Tracklet", probability: float) -> None:
        """Absorb the tracklet `later`, which is the same object with this `probability`."""
        self.ids += later.ids
        self.votes, self.sightings = self.votes + later.votes, self.sightings + later.sightings
        self.peak, self.level = max(self.peak, later.peak), max(self.level, later.level)
        self.recent = max(self.recent, later.recent, key=lambda observations: observations[-1])
        self.drawn = self.drawn or later.drawn
        self.trajectory = join_trajectories(self.trajectory, later.trajectory)
        self.record_uncertain_links((later.first, probability), *later.links)


@dataclass(frozen=True)
class EndedTrack:
    """The summary that is kept of a tracklet after it ends."""

    ids: list[int]
    labels: list[tuple[int, float]]
    """Its most probable classes, each with its mean probability."""
    peak: float
    level: float
    links: list[tuple[int, float]]

    @classmethod
    def from_tracklet(cls, track: Tracklet, class_count: int = 2) -> "EndedTrack":
        """Summarize `track`, keeping its `class_count` most probable classes."""
        labels = np.argsort(-track.votes, stable=True)[:class_count].tolist()
        vote_count = max(track.sightings, float(track.votes.sum()))
        means = [(label, float(track.votes[label]) / vote_count) for label in labels]
        return cls(track.ids, means, track.peak, track.level, sorted(track.links))


@dataclass
class TrackingState:
    """Everything that the tracker carries from one frame to the next."""

    live: list[Tracklet] = field(default_factory=list)
    queries: Queries | None = field(default=None, metadata=ON_CPU)
    """One for each of `live`, in order."""
    bank: list[Tokens] = field(default_factory=list, metadata=ON_CPU)
    """The tokens of the last T − 1 frames that had detections."""
    ended: list[EndedTrack] = field(default_factory=list)
    next_id: int = 1
    time: float = 0.0
    shot: int = 0
    """The number of frames since the last shot boundary."""
    needed: int = 1
    """The number of detections that confirm a track, at the latest frame rate."""
    continued: int = 0
    """The number of confident detections that continued a track from the previous frame."""
    sudden: int = 0
    """The number that did not, other than at a shot boundary."""
    switch_check_time: float = 0.0
    """The time of the last search for id switches."""

    @property
    def is_time_lapse(self) -> bool:
        """Whether many confident detections do not continue from the previous frame.

        In a video, nearly all do. Two outliers are tolerated.
        """
        return self.sudden > 2 + self.continued / 2

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Drop all live tracks and their queries, except those at the indices `rows`."""
        if self.queries is not None and len(rows) < len(self.live):
            self.live = [self.live[row] for row in rows]
            self.queries = gather_rows(self.queries, torch.tensor([rows])) if rows else None
