"""J&F of DAVIS 2017: region similarity (J, the mask IoU) and boundary accuracy (F)."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment

from carq_cli.annotations import Video
from carq_cli.mask import Mask, compute_mask_iou, crop_mask, merge_masks, subtract_mask
from carq_cli.metrics import Scores
from carq_cli.metrics.overlap import Masks, pair_frame_masks

BOUNDARY_TOLERANCE = 0.008
"""The maximum distance between matching boundary pixels, as a fraction of the frame's diagonal."""


class Boundary:
    """The pixels of `mask` that differ from their right, lower or lower-right neighbor.

    Arrays cover a window, the mask's box plus a margin, and are indexed [x, y], like the RLE.
    `radius` is the matching tolerance in pixels.
    """

    def __init__(self, mask: Mask, radius: int) -> None:
        self.mask, self.radius = mask, radius
        left, top, width, height = mask.box
        margin = radius + 1
        self.left, self.right = left - margin, left + width + margin
        self.top, self.bottom = top - margin, top + height + margin
        self.exists = mask.area < mask.height * mask.width

    @cached_property
    def pixels(self) -> np.ndarray:
        """The boundary as a boolean array over the window."""
        margin = self.radius + 1
        window_mask = np.zeros((self.right - self.left, self.bottom - self.top), bool)
        window_mask[margin:-margin, margin:-margin] = crop_mask(self.mask)[0].T
        pixels = np.zeros_like(window_mask)
        frame = self._to_window_slices(0, 0, self.mask.width, self.mask.height)
        mask, edge = window_mask[frame], pixels[frame]
        edge[:-1] = mask[:-1] != mask[1:]
        edge[:, :-1] |= mask[:, :-1] != mask[:, 1:]
        edge[:-1, :-1] |= mask[:-1, :-1] != mask[1:, 1:]
        return pixels

    @cached_property
    def dilated_pixels(self) -> np.ndarray:
        """`pixels` dilated by a disk of `radius`, one column of the disk at a time, rim first.

        Shifts of the flattened array are fastest, and the margin keeps them from wrapping around.
        """
        column_dilated, half_height = self.pixels.flatten(), 0
        dilated, height = np.zeros_like(column_dilated), self.pixels.shape[1]
        for dx in range(self.radius, -1, -1):
            while half_height < math.isqrt(self.radius**2 - dx**2):
                half_height += 1
                _add_shifted_copies(column_dilated, self.pixels.ravel(), half_height)
            _add_shifted_copies(dilated, column_dilated, dx * height)
        return dilated.reshape(self.pixels.shape)

    def compute_f_measure(self, other: "Boundary") -> float:
        """Return the F-measure, from 0 to 1, of `other` against this boundary."""
        if not (self.exists and other.exists):  # A mask that fills the frame has no boundary.
            return self.exists == other.exists
        overlap_width = min(self.right, other.right) - max(self.left, other.left)
        overlap_height = min(self.bottom, other.bottom) - max(self.top, other.top)
        if min(overlap_width, overlap_height) <= self.radius:
            return 0.0
        precision = other._compute_matched_fraction(self)
        recall = precision and self._compute_matched_fraction(other)
        return recall and 2 * precision * recall / (precision + recall)

    def _compute_matched_fraction(self, other: "Boundary") -> float:
        """Return the fraction of this boundary's pixels that lie within `radius` of `other`."""
        slices = self._to_window_slices(other.left, other.top, other.right, other.bottom)
        other_slices = other._to_window_slices(self.left, self.top, self.right, self.bottom)
        is_matched = self.pixels[slices] & other.dilated_pixels[other_slices]
        return np.count_nonzero(is_matched) / np.count_nonzero(self.pixels)

    def _to_window_slices(
        self, left: int, top: int, right: int, bottom: int
    ) -> tuple[slice, slice]:
        """Return the x and y slices of the window that lie in a rectangle in frame coordinates."""
        x_slice = slice(max(left - self.left, 0), right - self.left)
        return x_slice, slice(max(top - self.top, 0), bottom - self.top)


def _add_shifted_copies(target: np.ndarray, source: np.ndarray, shift: int) -> None:
    """OR the flat array `source` into `target`, moved by `shift` elements in each direction."""
    target[shift:] |= source[: len(source) - shift]
    target[: len(source) - shift] |= source[shift:]


def score_video(truth: Video, predicted: Video) -> np.ndarray:
    """Return J and F of each object of `truth` against its assigned track of `predicted`.

    The result is [G, 2], from 0 to 1. The assignment maximizes J&F. Crowd tracks are void.
    """
    object_ids = [id for id, track in truth.tracks.items() if not track.iscrowd]
    # Negative ids are empty proposals, added so that every object is assigned one.
    proposal_ids = [*predicted.tracks, *range(-1, len(predicted.tracks) - len(object_ids) - 1, -1)]
    sums, frame_count = np.zeros((len(object_ids), len(proposal_ids), 2)), 0
    for true_masks, predicted_masks in pair_frame_masks(truth, predicted):
        if crowds := [mask for id, mask in true_masks.items() if truth.tracks[id].iscrowd]:
            void = merge_masks(crowds)
            true_masks = _subtract_void(true_masks, void)
            predicted_masks = _subtract_void(predicted_masks, void)
        rows = [row for row, id in enumerate(object_ids) if id in true_masks]
        columns = [column for column, id in enumerate(proposal_ids) if id in predicted_masks]
        scores = np.ones_like(sums)  # An object and a proposal that are both absent score 1.
        scores[rows] = scores[:, columns] = 0
        if rows and columns:
            scores[np.ix_(rows, columns)] = compare_masks(
                [true_masks[object_ids[row]] for row in rows],
                [predicted_masks[proposal_ids[column]] for column in columns],
            )
        sums += scores
        frame_count += 1
    return sums[linear_sum_assignment(sums.sum(2), maximize=True)] / max(frame_count, 1)


def score_video_by_id(truth: Video, predicted: Video) -> np.ndarray:
    """Return J and F of each track of `truth` against the same id in `predicted`, as [G, 2]."""
    sums, frame_count = np.zeros((len(truth.tracks), 2)), 0
    for true_masks, predicted_masks in pair_frame_masks(truth, predicted):
        for row, id in enumerate(truth.tracks):
            if id in true_masks and id in predicted_masks:
                sums[row] += compare_masks([true_masks[id]], [predicted_masks[id]])[0, 0]
            else:
                sums[row] += id not in true_masks and id not in predicted_masks
        frame_count += 1
    return sums / max(frame_count, 1)


def compare_masks(true_masks: Sequence[Mask], predicted_masks: Sequence[Mask]) -> np.ndarray:
    """Return J and F of each pair of `true_masks` and `predicted_masks`, as [G, P, 2]."""
    radius = math.ceil(BOUNDARY_TOLERANCE * math.hypot(true_masks[0].width, true_masks[0].height))
    true_boundaries = [Boundary(mask, radius) for mask in true_masks]
    predicted_boundaries = [Boundary(mask, radius) for mask in predicted_masks]
    f_measures = [[g.compute_f_measure(p) for p in predicted_boundaries] for g in true_boundaries]
    return np.dstack([compute_mask_iou(true_masks, predicted_masks), f_measures])


def aggregate_scores(videos: Iterable[np.ndarray]) -> Scores:
    """Average the [G, 2] scores of `videos`, with equal weight for every object."""
    objects = np.concatenate(list(videos))
    if not len(objects):
        return {}
    j, f = (100 * objects.mean(0)).tolist()
    return {"J&F": (j + f) / 2, "J": j, "F": f}


def _subtract_void(masks: Masks, void: Mask) -> Masks:
    """Return `masks` without the pixels of `void`, omitting those that become empty."""
    return {id: rest for id, mask in masks.items() if (rest := subtract_mask(mask, void))}
