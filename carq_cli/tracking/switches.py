"""Finding id switches after the fact, by comparing the parts of tracks before and after a time.

While two objects overlap, one detection may cover both, and a single frame cannot tell which is
which. Their appearance over the next half second can. So all trajectories are split at each recent
time into a head and a tail, and two tracks exchange their tails if that fits better: a 2-opt move.

Shapes: N tracks, C split times, K observations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carq_cli.tracking.config import TrackerConfig
from carq_cli.tracking.trajectory import Trajectory

MOTION_WINDOW_SECONDS = 0.5
"""Velocity and size are estimated over this time, next to the split."""
VELOCITY_RIDGE = 0.01
"""In squared seconds. It shrinks the velocity of a very short part towards zero."""
HALF_CONFIDENCE_WEIGHT = 2
"""Appearance counts half if the shorter part has this total weight."""
MIN_RELATIVE_DISTANCE = 0.05
# The expected error of a predicted position, in box sizes: a constant, a term per second of the
# gap, and a fraction of the predicted motion.
POSITION_ERROR, POSITION_ERROR_PER_SECOND, MOTION_ERROR_FRACTION = 0.25, 0.8, 0.4
LOG_HEIGHT_ERROR = 0.2
"""The expected change of the logarithm of the height. It doubles over a gap of one second."""


class Switch(NamedTuple):
    """Two tracks that should exchange their observations from `time` seconds on."""

    rows: tuple[int, int]
    time: float
    probability: float
    """That the tracks are correct after the exchange, rather than before it."""


class _Parts(NamedTuple):
    """The heads or the tails of trajectories. Each field is [C, N, ...]."""

    weight: np.ndarray
    """The summed weight of the observations. It is 0 for an empty part."""
    appearance: np.ndarray
    time: np.ndarray
    """Of the observation next to the split, as is `center`."""
    center: np.ndarray
    size: np.ndarray
    velocity: np.ndarray


def find_switch(
    trajectories: Sequence[Trajectory], time: float, config: TrackerConfig
) -> Switch | None:
    """Return the most probable id switch among `trajectories` of one class, at `time` seconds.

    Returns None if there is none, or if it is too recent to be judged.
    """
    if len(trajectories) < 2:
        return None
    split_times = np.unique(np.concatenate([x.times for x in trajectories]))
    split_times = split_times[split_times >= time - config.switch_window_seconds]
    if not len(split_times):
        return None
    padded = _pad_trajectories(trajectories)
    is_tail = padded.times[:, None] >= split_times[:, None]
    heads, tails = (_summarize_parts(padded, x, split_times) for x in (~is_tail, is_tail))
    scores = _score_appearance(padded, heads, tails, config) + _score_motion(heads, tails)
    # The propagator chose the current pairs, and rarely errs between consecutive frames.
    is_continuous = tails.time - heads.time < 1.5 * config.max_gap_seconds
    scores += np.eye(len(trajectories)) * config.switch_margin * (1 + is_continuous[..., None])
    scores *= (heads.weight[:, :, None] > 0) & (tails.weight[:, None] > 0)

    current, transposed = scores.diagonal(0, 1, 2), scores.swapaxes(1, 2)
    gains = scores + transposed - current[:, :, None] - current[:, None]
    gains *= (np.maximum(scores, transposed) > 0) & ~np.eye(len(trajectories), dtype=bool)
    split, first, second = map(int, np.unravel_index(gains.argmax(), gains.shape))
    if gains[split, first, second] <= 0:
        return None
    start = min(tails.time[split, row] for row in (first, second) if tails.weight[split, row])
    if time - start < config.switch_delay_seconds:
        return None
    return Switch(
        (first, second), float(start), float(1 / (1 + np.exp(-gains[split, first, second])))
    )


def _pad_trajectories(trajectories: Sequence[Trajectory]) -> Trajectory:
    """Stack the fields of `trajectories` as [N, K, ...]. Padding has weight 0."""
    length, columns = max(len(x.times) for x in trajectories), []
    for arrays in zip(*trajectories, strict=True):
        stacked = np.zeros((len(arrays), length, *arrays[0].shape[1:]), arrays[0].dtype)
        for row, array in enumerate(arrays):
            stacked[row, : len(array)] = array
        columns.append(stacked)
    return Trajectory(*columns)


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` [..., D] at unit length. A zero vector stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-6)


def _summarize_parts(padded: Trajectory, is_part: np.ndarray, split_times: np.ndarray) -> _Parts:
    """Summarize the observations of `padded` that `is_part` [N, C, K] selects."""
    weights = is_part * padded.weights[:, None]
    distances = np.where(weights > 0, np.abs(padded.times[:, None] - split_times[:, None]), np.inf)
    nearest = np.arange(len(weights))[:, None], distances.argmin(2)
    offsets = padded.times[:, None] - padded.times[nearest][..., None]
    is_near = (weights > 0) & (np.abs(offsets) <= MOTION_WINDOW_SECONDS)
    mean_weights = is_near / is_near.sum(2, keepdims=True).clip(1)
    offsets = is_near * (offsets - (mean_weights * offsets).sum(2, keepdims=True))
    starts, ends = padded.boxes[..., :2], padded.boxes[..., 2:]
    centers = (starts + ends) / 2
    columns = (
        weights.sum(2),
        _normalize_vectors(weights @ padded.appearances),
        padded.times[nearest],
        centers[nearest],
        (mean_weights @ (ends - starts)).clip(1e-3),
        offsets @ centers / (np.square(offsets).sum(2, keepdims=True) + VELOCITY_RIDGE),
    )
    return _Parts(*(column.swapaxes(0, 1) for column in columns))


def _score_appearance(
    padded: Trajectory, heads: _Parts, tails: _Parts, config: TrackerConfig
) -> np.ndarray:
    """Return the log-odds [C, N, N] from appearance that each head and tail are one object.

    Distances are relative to those between the tracks of `padded`, so they depend neither on the
    network nor on how alike the objects of a video are.
    """
    means = _normalize_vectors((padded.weights[:, None] @ padded.appearances)[:, 0])
    references = ((1 - means @ means.T).sum(1) / (len(means) - 1)).clip(1e-3)
    distances = 1 - heads.appearance @ tails.appearance.swapaxes(1, 2)
    distances = (distances / np.sqrt(references[:, None] * references)).clip(MIN_RELATIVE_DISTANCE)
    weights = np.minimum(heads.weight[:, :, None], tails.weight[:, None])
    confidence = weights / (weights + HALF_CONFIDENCE_WEIGHT)
    return config.appearance_weight * confidence * np.log(config.max_appearance_ratio / distances)


def _score_motion(heads: _Parts, tails: _Parts) -> np.ndarray:
    """Return the log-likelihood [C, N, N], at most 0, of the motion from each head to each tail.

    The errors of position and height have Student's t distributions with two degrees of freedom.
    """
    gaps = (tails.time[:, None] - heads.time[:, :, None]).clip(0)
    sizes = (heads.size[:, :, None] + tails.size[:, None]) / 2
    offsets = (tails.center[:, None] - heads.center[:, :, None]) / sizes
    motion = (heads.velocity[:, :, None] + tails.velocity[:, None]) / 2 * gaps[..., None] / sizes
    position_errors = np.linalg.norm(offsets - motion, axis=-1) / (
        POSITION_ERROR
        + POSITION_ERROR_PER_SECOND * gaps
        + MOTION_ERROR_FRACTION * np.linalg.norm(motion, axis=-1)
    )
    height_errors = np.log(tails.size[:, None, :, 1] / heads.size[:, :, None, 1]) / (
        LOG_HEIGHT_ERROR * (1 + gaps)
    )
    return -1.5 * (np.log1p(position_errors**2 / 2) + np.log1p(height_errors**2 / 2))
