"""AP and AR: YouTube-VIS's protocol with OVIS's occlusion subsets, or COCO's for images."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carq_cli.annotations import Video
from carq_cli.metrics import Scores
from carq_cli.metrics.overlap import PixelCounts, pair_frame_masks

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
BENCHMARK_MAX_PREDICTIONS = 100
"""How many predictions the benchmarks count, per video and class."""
VIDEO_AREA_RANGES: dict[str, tuple[float, float]] = {
    "APs": (0, 128**2),
    "APm": (128**2, 256**2),
    "APl": (256**2, np.inf),
}
IMAGE_AREA_RANGES = {"APs": (0, 32**2), "APm": (32**2, 96**2), "APl": (96**2, np.inf)}
OCCLUSION_RANGES = {"APso": (0, 0.25), "APmo": (0.25, 0.5), "APho": (0.5, 1)}


class Matches(NamedTuple):
    """One class's predictions in one video, matched against one subset of the ground truth."""

    true_count: int
    scores: np.ndarray
    """[P], in descending order."""
    outcomes: np.ndarray
    """[10, P], per IoU threshold: 1 for a true positive, -1 for a false positive, 0 if ignored."""


def score_video(
    truth: Video,
    predicted: Video,
    occlusion_rates: Mapping[int, float] | None = None,
    max_predictions: int | None = None,
    is_image: bool = False,
) -> dict[int, dict[str, Matches]]:
    """Match the tracks of `predicted` to `truth`. Return the matches by class id, then by subset.

    Args:
        occlusion_rates: From 0 to 1, by ground-truth track id. Adds the occlusion subsets.
        max_predictions: How many of the highest-scoring predictions of each class count.
        is_image: Apply COCO's area ranges, and measure a prediction's overlap with a crowd as the
            fraction of its own area inside the crowd.
    """
    counts, true_lengths, predicted_lengths = PixelCounts(), Counter[int](), Counter[int]()
    for true_masks, predicted_masks in pair_frame_masks(truth, predicted):
        counts.add_counts(PixelCounts.from_masks(true_masks, predicted_masks))
        true_lengths.update(true_masks.keys())
        predicted_lengths.update(predicted_masks.keys())
    candidates: dict[int, dict[int, float]] = defaultdict(dict)
    crowd_ids = {id for id, track in truth.tracks.items() if track.iscrowd and is_image}
    for (true_id, predicted_id), intersection in counts.intersections.items():
        if true_id in crowd_ids:
            overlap = intersection / counts.predicted_areas[predicted_id]
        else:
            overlap = counts.compute_iou(true_id, predicted_id)
        if overlap >= IOU_THRESHOLDS[0]:
            candidates[predicted_id][true_id] = overlap
    ranked = sorted(predicted.tracks.values(), key=lambda track: -track.score)
    class_ids = {track.category_id for track in (*truth.tracks.values(), *ranked)}
    matches = {}
    for class_id in class_ids & {c.id for c in truth.categories if c.isthing}:
        objects = [track for track in truth.tracks.values() if track.category_id == class_id]
        predictions = [track for track in ranked if track.category_id == class_id][:max_predictions]
        columns = {track.id: column for column, track in enumerate(objects)}
        ious = [
            {columns[id]: iou for id, iou in candidates[track.id].items() if id in columns}
            for track in predictions
        ]
        is_crowd = np.array([track.iscrowd for track in objects], bool)
        true_areas = [counts.true_areas.get(t.id, 0) / max(true_lengths[t.id], 1) for t in objects]
        predicted_areas = [
            counts.predicted_areas.get(t.id, 0) / max(predicted_lengths[t.id], 1)
            for t in predictions
        ]
        all_predictions = np.ones(len(predictions), bool)
        subsets = {"AP": (~is_crowd, all_predictions)}
        for name, bounds in (IMAGE_AREA_RANGES if is_image else VIDEO_AREA_RANGES).items():
            is_target = ~is_crowd & _is_in_range(true_areas, *bounds)
            subsets[name] = is_target, _is_in_range(predicted_areas, *bounds)
        if occlusion_rates is not None:
            rates = [occlusion_rates.get(track.id, 0) for track in objects]
            for name, bounds in OCCLUSION_RANGES.items():
                subsets[name] = ~is_crowd & _is_in_range(rates, *bounds), all_predictions
        scores = np.array([track.score for track in predictions])
        matches[class_id] = {
            name: Matches(
                int(is_target.sum()), scores, _match_greedily(ious, is_target, is_crowd, is_counted)
            )
            for name, (is_target, is_counted) in subsets.items()
        }
    return matches


def aggregate_scores(videos: Iterable[Mapping[str, Matches]]) -> Scores:
    """Pool one class's matches in `videos` into AP and AR. Omit subsets with no ground truth."""
    videos = list(videos)
    scores: Scores = {}
    for name in videos[0] if videos else ():
        matches = [video[name] for video in videos]
        if not (true_count := sum(m.true_count for m in matches)):
            continue
        precision = 100 * _compute_average_precision(matches, true_count)
        scores[name] = float(precision.mean())
        if name == "AP":
            scores |= {"AP50": float(precision[0]), "AP75": float(precision[5])}
            for limit in (1, 10, 100, None):
                true_positives = sum(int((m.outcomes[:, :limit] > 0).sum()) for m in matches)
                scores[f"AR{limit or ''}"] = 100 * true_positives / true_count / len(IOU_THRESHOLDS)
    return scores


def _is_in_range(values: list[float], low: float, high: float) -> np.ndarray:
    """Return a boolean array: whether each of `values` is from `low` to `high`, inclusive."""
    return np.array([low <= value <= high for value in values], bool)


def _match_greedily(
    ious: Sequence[Mapping[int, float]],
    is_target: np.ndarray,
    is_crowd: np.ndarray,
    is_counted: np.ndarray,
) -> np.ndarray:
    """Match predictions in score order at every IoU threshold, and return `Matches.outcomes`.

    `ious` has each prediction's candidate matches, by ground-truth index. `is_target` [G] selects
    the subset's objects, and `is_crowd` [G] those that can match repeatedly. `is_counted` [P]
    selects the predictions that are false positives when unmatched.
    """
    outcomes = np.tile(-is_counted.astype(np.int8), (len(IOU_THRESHOLDS), 1))
    is_matched = np.zeros((len(IOU_THRESHOLDS), len(is_target)), bool)
    for prediction, candidates in enumerate(ious):
        if not candidates:
            continue
        # As in COCO's code, targets take precedence over ignored objects, and the last wins a tie.
        order = sorted(candidates, reverse=True)
        columns, overlaps = np.array(order), np.array([candidates[column] for column in order])
        is_available = ~is_matched[:, columns] & (overlaps >= IOU_THRESHOLDS[:, None])
        rows = np.flatnonzero(is_available.any(1))
        best = columns[(is_available * (overlaps + is_target[columns]))[rows].argmax(1)]
        is_matched[rows, best] = ~is_crowd[best]
        outcomes[rows, prediction] = is_target[best]
    return outcomes


def _compute_average_precision(matches: list[Matches], true_count: int) -> np.ndarray:
    """Return the area under the precision-recall curve at each IoU threshold, as [10]."""
    order = np.argsort(-np.concatenate([m.scores for m in matches]), kind="stable")
    areas = []
    for outcomes in np.concatenate([m.outcomes for m in matches], axis=1)[:, order]:
        true_positives = np.cumsum(outcomes[outcomes != 0] > 0)
        precision = np.append(true_positives / np.arange(1, len(true_positives) + 1), 0)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        recall = true_positives / true_count
        areas.append(envelope[np.searchsorted(recall, RECALL_THRESHOLDS)].mean())
    return np.array(areas)
