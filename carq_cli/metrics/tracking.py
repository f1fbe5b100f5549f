"""HOTA, the CLEAR metrics and IDF1, for masks or boxes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from carq_cli.annotations import Video
from carq_cli.mask import compute_mask_iou, compute_region_overlap
from carq_cli.metrics import Scores
from carq_cli.metrics.overlap import divide_or_zero, pair_frame_masks
from carq_cli.ops.matching import match_pairs
from carq_cli.ops.numpy_boxes import compute_box_coverage, compute_xywh_iou, xywh_to_xyxy

EPS = float(np.finfo(float).eps)
ALPHAS = np.arange(0.05, 0.99, 0.05)
"""HOTA's IoU thresholds."""
MIN_MATCH_IOU = 0.5 - EPS

Boxes = Mapping[int, Sequence[float]]
"""One frame's left, top, width and height, by track id."""


class FrameOverlaps(NamedTuple):
    """One class in one frame: the track ids, [G] and [P], and their sparse IoU matrix."""

    true_ids: Sequence[int]
    predicted_ids: Sequence[int]
    rows: np.ndarray
    columns: np.ndarray
    iou: np.ndarray
    """The nonzero entries of the [G, P] matrix, at `rows` and `columns`."""

    @classmethod
    def from_dense(
        cls, true_ids: Sequence[int], predicted_ids: Sequence[int], iou: np.ndarray
    ) -> Self:
        """Store the nonzero entries of `iou` [G, P], between `true_ids` and `predicted_ids`."""
        rows, columns = iou.nonzero()
        return cls(true_ids, predicted_ids, rows, columns, iou[rows, columns])

    def to_dense(self, values: np.ndarray) -> np.ndarray:
        """Return a [G, P] matrix with `values` at the nonzero entries."""
        matrix = np.zeros((len(self.true_ids), len(self.predicted_ids)))
        matrix[self.rows, self.columns] = values
        return matrix


class TrackingCounts(NamedTuple):
    """The statistics of one class that can be summed over videos."""

    true_count: int
    predicted_count: int
    hota_true_positives: np.ndarray
    """One for each of `ALPHAS`."""
    association_sums: np.ndarray
    """The summed association scores of `hota_true_positives`."""
    clear_true_positives: int
    iou_sum: float
    """The summed IoU of `clear_true_positives`."""
    id_switches: int
    id_true_positives: int


def score_masks(truth: Video, predicted: Video) -> dict[int, TrackingCounts]:
    """Return the counts of `predicted` against `truth`, by thing class id.

    The crowd tracks of all classes form the ignore region. An unmatched prediction that lies more
    than half inside it is removed.
    """
    true_class, predicted_class = (
        {id: track.category_id for id, track in video.tracks.items() if not track.iscrowd}
        for video in (truth, predicted)
    )
    thing_classes = {category.id for category in truth.categories if category.isthing}
    class_ids = thing_classes & {*true_class.values(), *predicted_class.values()}
    frames_by_class: dict[int, list[FrameOverlaps]] = {class_id: [] for class_id in class_ids}
    for true_masks, predicted_masks in pair_frame_masks(truth, predicted):
        crowds = [mask for id, mask in true_masks.items() if id not in true_class]
        for class_id, frames in frames_by_class.items():
            true_ids = [id for id in true_masks if true_class.get(id) == class_id]
            predicted_ids = [id for id in predicted_masks if predicted_class.get(id) == class_id]
            masks = [predicted_masks[id] for id in predicted_ids]
            iou = compute_mask_iou([true_masks[id] for id in true_ids], masks)
            if crowds and masks:
                matched = _assign_matches(iou, iou)[1].tolist()
                unmatched = {i: mask for i, mask in enumerate(masks) if i not in matched}
                fractions = compute_region_overlap(unmatched.values(), crowds)
                if ignored := [i for i, x in zip(unmatched, fractions, strict=True) if x > 0.5]:
                    predicted_ids = np.delete(predicted_ids, ignored).tolist()
                    iou = np.delete(iou, ignored, 1)
            frames.append(FrameOverlaps.from_dense(true_ids, predicted_ids, iou))
    return {class_id: score_frames(frames) for class_id, frames in frames_by_class.items()}


def score_boxes(
    truth: Iterable[Boxes],
    predicted: Iterable[Boxes],
    ignored_ids: Collection[int] = (),
    distractor_ids: Collection[int] = (),
    region_ids: Collection[int] = (),
) -> TrackingCounts:
    """Score one class of `predicted` boxes against `truth`, without the tracks in `ignored_ids`.

    Predictions are first matched with all true boxes, as in MOT17. One is removed if it matches a
    track in `distractor_ids`, or if it matches no counted track and lies more than half inside a
    box of `region_ids`.
    """
    frames = []
    for pair in zip(truth, predicted, strict=True):
        true_ids, predicted_ids = map(list, pair)
        true_boxes, predicted_boxes = (np.reshape([*boxes.values()], (-1, 4)) for boxes in pair)
        iou = compute_xywh_iou(true_boxes, predicted_boxes)
        is_counted = np.array([id not in ignored_ids for id in true_ids], bool)
        if not is_counted.all():
            rows, columns = _assign_matches(iou, iou)
            regions = xywh_to_xyxy(true_boxes[[id in region_ids for id in true_ids]])
            coverage = compute_box_coverage(xywh_to_xyxy(predicted_boxes)[:, None], regions)
            is_kept = ~(coverage > 0.5 + 1e-9).any(1)
            is_kept[columns[is_counted[rows]]] = True
            is_kept[columns[[true_ids[row] in distractor_ids for row in rows]]] = False
            true_ids = [*compress(true_ids, is_counted)]
            predicted_ids = [*compress(predicted_ids, is_kept)]
            iou = iou[np.ix_(is_counted, is_kept)]
        frames.append(FrameOverlaps.from_dense(true_ids, predicted_ids, iou))
    return score_frames(frames)


def score_frames(frames: Sequence[FrameOverlaps]) -> TrackingCounts:
    """Return the counts of one class in one video, from its `frames` in order."""
    # A frame with one side empty has no match, and does not end CLEAR's current pairs.
    nonempty_frames = [frame for frame in frames if frame.true_ids and frame.predicted_ids]
    true_ids = np.array([id for frame in frames for id in frame.true_ids])
    predicted_ids = np.array([id for frame in frames for id in frame.predicted_ids])
    totals = len(true_ids), len(predicted_ids)
    if not nonempty_frames:
        return TrackingCounts(*totals, 0 * ALPHAS, 0 * ALPHAS, 0, 0.0, 0, 0)
    overlaps = _VideoOverlaps(frames, true_ids, predicted_ids)
    hota, clear = overlaps.count_hota_matches(), _count_clear_matches(nonempty_frames)
    counts = *totals, *hota, *clear, overlaps.count_identity_matches()
    return TrackingCounts(*counts)


def aggregate_scores(counts: Iterable[TrackingCounts], use_box_names: bool = False) -> Scores:
    """Pool one class's `counts` over videos. `use_box_names` gives MOTA for MOTSA, and so on."""
    total = TrackingCounts(*map(sum, zip(score_frames([]), *counts, strict=True)))  # type: ignore[arg-type]
    true_count, all_count = max(total.true_count, 1), total.true_count + total.predicted_count
    detection = divide_or_zero(total.hota_true_positives, all_count - total.hota_true_positives)
    association = divide_or_zero(total.association_sums, total.hota_true_positives)
    errors = total.predicted_count - total.clear_true_positives + total.id_switches
    prefix = "MOT" if use_box_names else "MOTS"
    return {
        "HOTA": 100 * float(np.sqrt(detection * association).mean()),
        "DetA": 100 * float(detection.mean()),
        "AssA": 100 * float(association.mean()),
        f"s{prefix}A": 100 * (total.iou_sum - errors) / true_count,
        f"{prefix}A": 100 * (total.clear_true_positives - errors) / true_count,
        f"{prefix}P": 100 * total.iou_sum / max(total.clear_true_positives, 1),
        "IDS": total.id_switches,
        "IDF1": 200 * total.id_true_positives / max(all_count, 1),
    }


def _assign_matches(weights: np.ndarray, iou: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns that maximize `weights` [G, P] among pairs with `iou` ≥ 0.5."""
    return match_pairs(weights * (iou >= MIN_MATCH_IOU))


class _VideoOverlaps:
    """The nonzero IoU entries of all frames, concatenated.

    `rows` and `columns` index the video's `true_ids` and `predicted_ids`, which have one element
    for each mask or box. `pair_indices` gives each entry's pair of tracks.
    """

    def __init__(
        self, frames: Sequence[FrameOverlaps], true_ids: np.ndarray, predicted_ids: np.ndarray
    ) -> None:
        self.frames = frames
        self.iou = np.concatenate([frame.iou for frame in frames])
        shapes = np.array([(len(frame.true_ids), len(frame.predicted_ids)) for frame in frames])
        offsets = np.repeat(shapes.cumsum(0) - shapes, [len(frame.iou) for frame in frames], axis=0)
        self.rows = offsets[:, 0] + np.concatenate([frame.rows for frame in frames])
        self.columns = offsets[:, 1] + np.concatenate([frame.columns for frame in frames])
        _, true_tracks, true_lengths = np.unique(true_ids, return_inverse=True, return_counts=True)
        _, predicted_tracks, predicted_lengths = np.unique(
            predicted_ids, return_inverse=True, return_counts=True
        )
        keys = true_tracks[self.rows] * len(predicted_lengths) + predicted_tracks[self.columns]
        pair_keys, self.pair_indices = np.unique(keys, return_inverse=True)
        self.pairs = np.divmod(pair_keys, len(predicted_lengths))
        self.length_sums = true_lengths[self.pairs[0]] + predicted_lengths[self.pairs[1]]

    def count_hota_matches(self) -> tuple[np.ndarray, np.ndarray]:
        """Return HOTA's true positives and summed association scores, for each of `ALPHAS`."""
        iou, pair_indices = self.iou, self.pair_indices
        iou_sums = sum(np.bincount(axis, iou)[axis] for axis in (self.rows, self.columns))
        potential_matches = np.bincount(pair_indices, iou / (iou_sums - iou))
        weights = (potential_matches / (self.length_sums - potential_matches))[pair_indices] * iou
        is_match, start = np.zeros(len(iou), bool), 0
        for frame in (frame for frame in self.frames if frame.iou.size):
            entries = slice(start, start := start + len(frame.iou))
            rows, columns = linear_sum_assignment(frame.to_dense(weights[entries]), maximize=True)
            column_of_row = np.full(len(frame.true_ids), -1)
            column_of_row[rows] = columns
            is_match[entries] = column_of_row[frame.rows] == frame.columns
        matches = np.array([np.bincount(pair_indices, is_match & (iou >= a - EPS)) for a in ALPHAS])
        return matches.sum(1), (matches**2 / (self.length_sums - matches)).sum(1)

    def count_identity_matches(self) -> int:
        """Return IDTP, the matched frames under the best one-to-one assignment of tracks.

        The matrix is sparse, because each of thousands of tracks overlaps only a few others.
        """
        height, width = (tracks.max(initial=0) + 1 for tracks in self.pairs)
        match_counts = np.bincount(self.pair_indices, self.iou >= 0.5)
        # SciPy needs a full matching and nonzero weights: add a dummy column per row, and add 1.
        dummies = np.arange(height)
        rows, columns = np.append(self.pairs[0], dummies), np.append(self.pairs[1], width + dummies)
        indices = rows.astype(np.int32), columns.astype(np.int32)
        weights = csr_array((np.append(match_counts, np.zeros(height)) + 1, indices))
        assignment = min_weight_full_bipartite_matching(weights, maximize=True)
        return int(weights[assignment].sum() - height)


def _count_clear_matches(frames: Sequence[FrameOverlaps]) -> tuple[int, float, int]:
    """Return CLEAR's true positives, their summed IoU and the id switches over `frames`."""
    match_count, iou_sum, switch_count = 0, 0.0, 0
    previous_frame_matches: dict[int, int] = {}
    latest_matches: dict[int, int] = {}
    for frame in frames:
        iou = frame.to_dense(frame.iou)
        rows, columns = (axis.tolist() for axis in (iou >= MIN_MATCH_IOU).nonzero())
        if min(len(set(rows)), len(set(columns))) < len(rows):  # Some candidates conflict.
            previous_ids = [previous_frame_matches.get(id) for id in frame.true_ids]
            continues = np.array([[id == p for p in frame.predicted_ids] for id in previous_ids])
            rows, columns = (axis.tolist() for axis in _assign_matches(1000 * continues + iou, iou))
        previous_frame_matches = {}
        for row, column in zip(rows, columns, strict=True):
            true_id, predicted_id = frame.true_ids[row], frame.predicted_ids[column]
            switch_count += latest_matches.get(true_id, predicted_id) != predicted_id
            previous_frame_matches[true_id] = latest_matches[true_id] = predicted_id
            iou_sum += iou.item(row, column)
        match_count += len(rows)
    return match_count, iou_sum, switch_count
