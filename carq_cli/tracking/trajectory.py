"""A track's latest detections, from which its identity is checked. The field names are stored."""

from typing import NamedTuple, Self

import numpy as np

MAX_OBSERVATION_COUNT = 48
MIN_SAMPLING_PERIOD_SECONDS = 0.085
"""An observation is dropped if the two next to it are closer in time, which bounds their rate."""


class Trajectory(NamedTuple):
    """K observations of one track, in time order."""

    frame_indices: np.ndarray
    times: np.ndarray
    boxes: np.ndarray
    """[K, 4], moved with the camera to the latest frame."""
    appearances: np.ndarray
    """[K, D], of unit length."""
    weights: np.ndarray
    """[K]: how much of each box no nearer object covers."""

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        """Return the observations at `rows`."""
        return type(self)(*(column[rows] for column in self))

    def split_at_time(self, time: float) -> tuple[Self, Self]:
        """Return the observations before `time` seconds, and the others."""
        row = int(np.searchsorted(self.times, time))
        return self.select_rows(slice(row)), self.select_rows(slice(row, None))

    def apply_camera(self, camera: np.ndarray) -> Self:
        """Return the trajectory with its boxes moved by `camera` [3]: a zoom, and an x, y shift."""
        return self._replace(boxes=self.boxes * camera[0] + camera[[1, 2, 1, 2]])


def join_trajectories(first: Trajectory | None, second: Trajectory | None) -> Trajectory | None:
    """Return the latest observations of `first` and `second`, at a bounded rate."""
    if first is None or second is None:
        return first or second
    joined = Trajectory(*map(np.concatenate, zip(first, second, strict=True)))
    rows = joined.times.argsort(stable=True)
    if len(rows) > 2 and np.ptp(joined.times[rows[-3:]]) < MIN_SAMPLING_PERIOD_SECONDS:
        rows = np.delete(rows, -2)
    return joined.select_rows(rows[-MAX_OBSERVATION_COUNT:])
