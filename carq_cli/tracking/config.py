"""The tracker's parameters. benchmarks/tune_tracker.py searches the first group."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class TrackerConfig:
    """Thresholds and timeouts. Frames without timestamps are assumed to be 1/25 s apart."""

    min_continue_score: float = 0.7
    """The minimum score of a detection that continues a track."""
    min_start_score: float = 0.85
    """The minimum score of a detection that starts a track, unless the threshold is lower."""
    min_match_probability: float = 0.5
    """The minimum probability at which a query is matched with a detection."""
    min_rematch_probability: float = 0.95
    """The same for a lost query. Below it a new track starts, which may be linked later."""
    min_link_probability: float = 0.3
    """The minimum mean probability at which a lost track is linked with a newer one."""
    probation_seconds: float = 0.8
    """How long lost queries score a new track before linking is decided."""
    switch_margin: float = 1.5
    """The log-odds by which a correction must beat a match that the propagator made across a gap.
    It doubles without a gap."""
    appearance_weight: float = 4.0
    """The log-odds that two parts of tracks are one object, per e-fold of appearance distance."""
    max_appearance_ratio: float = 0.55
    """Appearance supports a correction if its distance is below this fraction of the mean distance
    between tracks."""

    switch_window_seconds: float = 1.2
    """How far back an id switch is corrected."""
    switch_delay_seconds: float = 0.5
    """How long tracks are observed after an id switch, before it is corrected."""
    switch_check_seconds: float = 0.3
    """The interval between searches for id switches."""
    min_crowd_size: int = 6
    """With fewer objects, `min_link_probability` falls with the square of their number."""
    confirmation_seconds: float = 0.32
    """The total time for which a track must reach the threshold to be confirmed."""
    confirmation_window_seconds: float = 1.0
    """The span within which `confirmation_seconds` must be reached."""
    lost_timeout_seconds: float = 3.6
    """How long a lost query is kept."""
    max_gap_seconds: float = 0.1
    """After a gap this short, or of one frame, a query does not count as lost."""
    max_frame_interval_seconds: float = 0.3
    """If frames are further apart, a single detection confirms a track."""
    min_confident_probability: float = 0.8
    """A less probable match is recorded in the track's `links`, for `carq info`."""
    max_query_count: int = 128
    """The maximum number of propagated queries. Those unseen for longest are evicted."""

    def compute_match_thresholds(self, unseen: Tensor, elapsed: Tensor) -> Tensor:
        """Return the probability [B, N] that each query needs to match a detection.

        `unseen` [B, N] is the time since each query's last match, and `elapsed` [B] the time since
        the previous frame, both in seconds.
        """
        intervals = elapsed[:, None]
        is_lost = unseen - intervals > (1.5 * intervals).clamp(min=self.max_gap_seconds)
        return torch.where(is_lost, self.min_rematch_probability, self.min_match_probability)
