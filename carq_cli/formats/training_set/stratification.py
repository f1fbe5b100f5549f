"""Moves whole videos between training and validation, so that each class is in both."""

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
from scipy.optimize import milp
from scipy.sparse import csc_array, eye_array, hstack


def stratify_videos(
    class_names: Sequence[Collection[str]],
    frame_counts: Sequence[int],
    is_validation: Sequence[bool],
    val: float,
) -> list[bool]:
    """Return `is_validation`, changed to put as many classes as possible in both splits.

    The sequences have an entry for each video, and some class must be in several videos. `val` is
    the target fraction of the frames in validation.
    """
    rows = {name: row for row, name in enumerate(sorted(set(chain(*class_names))))}
    entries = [(rows[name], video) for video, names in enumerate(class_names) for name in names]
    coordinates = np.transpose(entries)
    membership = csc_array(
        (np.ones(len(entries)), tuple(coordinates)), shape=(len(rows), len(class_names))
    )
    membership = membership[np.flatnonzero(membership.sum(1) > 1)]
    counts = np.array(frame_counts)
    selection = _solve_assignment(membership, np.array(is_validation), counts)
    return _rebalance_frames(membership, selection, counts, val).tolist()


def _find_split_classes(validation_counts: np.ndarray, video_counts: np.ndarray) -> np.ndarray:
    """Return whether each class is in both splits, from its videos in validation and in total."""
    return (validation_counts > 0) & (validation_counts < video_counts)


def _solve_assignment(
    membership: csc_array, is_validation: np.ndarray, frame_counts: np.ndarray
) -> np.ndarray:
    """Return the selection [V] that splits the most classes, and then moves the fewest frames.

    `membership` [C, V] is 1 where a class is in a video. A greedy search can miss the solution of
    this set splitting problem, so it is solved as an integer program.
    """
    class_count = membership.shape[0]
    # The variables are each video's selection, then whether each class is left in one split.
    slack = eye_array(class_count)
    move_costs = np.where(is_validation, -frame_counts, frame_counts)
    solution = milp(
        np.append(move_costs, np.full(class_count, frame_counts.sum() + 1)),
        integrality=1,
        bounds=(0, 1),
        constraints=[
            (hstack([membership, slack]), 1, np.inf),
            (hstack([membership, -slack]), -np.inf, membership.sum(1) - 1),
        ],
    )
    return solution.x[:-class_count] > 0.5


def _rebalance_frames(
    membership: csc_array, is_validation: np.ndarray, frame_counts: np.ndarray, val: float
) -> np.ndarray:
    """Move each video that brings validation nearer to `val` and leaves every split class split."""
    validation_counts, video_counts = membership @ is_validation, membership.sum(1)
    is_split = _find_split_classes(validation_counts, video_counts)
    excess_frames = frame_counts[is_validation].sum() - val * frame_counts.sum()
    for video, frame_count in enumerate(frame_counts):
        sign = -1 if is_validation[video] else 1
        if abs(excess_frames + sign * frame_count) < abs(excess_frames):
            new_counts = validation_counts + sign * membership[:, video].toarray()
            if _find_split_classes(new_counts, video_counts)[is_split].all():
                is_validation[video], validation_counts = sign > 0, new_counts
                excess_frames += sign * frame_count
    return is_validation
