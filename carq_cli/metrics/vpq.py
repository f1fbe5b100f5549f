"""Video panoptic quality (VPQ): PQ of the mask tubes in a sliding window of labelled frames."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import numpy as np

from carq_cli.annotations import Category, Track
from carq_cli.metrics import Scores
from carq_cli.metrics.overlap import PixelCounts

VpqCounts = dict[tuple[int, int], np.ndarray]
"""By (window length, class id): the summed IoU of the matches, and TP + FP/2 + FN/2."""


def score_video(
    true_tracks: Mapping[int, Track],
    predicted_tracks: Mapping[int, Track],
    frames: Sequence[PixelCounts],
    windows: Iterable[int],
) -> VpqCounts:
    """Match the tracks in every run of consecutive `frames`, for each length in `windows`."""
    counts: VpqCounts = defaultdict(lambda: np.zeros(2))
    for window in windows:
        for start in range(len(frames) - window + 1):
            tubes = PixelCounts.sum_frames(frames[start : start + window])
            for class_id, iou, weight in _match_tubes(true_tracks, predicted_tracks, tubes):
                counts[window, class_id] += iou, weight
    return dict(counts)


def aggregate_scores(videos: Iterable[VpqCounts], categories: Sequence[Category]) -> Scores:
    """Pool `videos`, then average over the `categories` that occur, then over window lengths.

    A window that is longer than every video is omitted. VPQ1 is the image metric PQ.
    """
    qualities = _compute_qualities(videos)

    def average_classes(*isthing_values: bool) -> dict[int, float]:
        """Return the mean quality by window length of the classes with these `isthing` values."""
        by_window = defaultdict(list)
        for category in (category for category in categories if category.isthing in isthing_values):
            for window, quality in qualities.get(category.id, {}).items():
                by_window[window].append(quality)
        return {window: fmean(by_window[window]) for window in sorted(by_window)}

    groups = {
        "VPQ": average_classes(True, False),
        "VPQth": average_classes(True),
        "VPQst": average_classes(False),
    }
    scores = {name: fmean(by_window.values()) for name, by_window in groups.items() if by_window}
    return scores | {f"VPQ{window}": value for window, value in groups["VPQ"].items()}


def aggregate_class_scores(videos: Iterable[VpqCounts]) -> dict[int, Scores]:
    """Pool `videos`, and return VPQ by class id."""
    qualities = _compute_qualities(videos)
    return {id: {"VPQ": fmean(by_window.values())} for id, by_window in qualities.items()}


def _compute_qualities(videos: Iterable[VpqCounts]) -> dict[int, dict[int, float]]:
    """Return the pooled panoptic quality of `videos`, by class id and then by window length."""
    total: VpqCounts = defaultdict(lambda: np.zeros(2))
    for counts in videos:
        for key, values in counts.items():
            total[key] += values
    qualities: dict[int, dict[int, float]] = defaultdict(dict)
    for (window, class_id), (iou, weight) in total.items():
        qualities[class_id][window] = float(100 * iou / weight)
    return qualities


def _match_tubes(
    true_tracks: Mapping[int, Track], predicted_tracks: Mapping[int, Track], tubes: PixelCounts
) -> Iterable[tuple[int, float, float]]:
    """Yield (class id, IoU, weight): weight 1 for a match, 0.5 for a false negative or positive."""
    non_void_areas = tubes.count_covered_pixels(true_tracks)
    unmatched_true = {id for id in tubes.true_areas if not true_tracks[id].iscrowd}
    unmatched_predicted = set(tubes.predicted_areas)
    for (true_id, predicted_id), intersection in tubes.intersections.items():
        union = tubes.true_areas[true_id] + non_void_areas[predicted_id] - intersection
        iou, class_id = intersection / union, true_tracks[true_id].category_id
        is_candidate = true_id in unmatched_true and iou > 0.5
        if is_candidate and class_id == predicted_tracks[predicted_id].category_id:
            unmatched_true.remove(true_id)
            unmatched_predicted.discard(predicted_id)
            yield class_id, iou, 1
    yield from ((true_tracks[id].category_id, 0, 0.5) for id in unmatched_true)
    # As in the benchmarks' code, only the last crowd of each class counts.
    crowds = {true_tracks[id].category_id: id for id in tubes.true_areas if true_tracks[id].iscrowd}
    for id in unmatched_predicted:
        class_id = predicted_tracks[id].category_id
        crowd_area = tubes.intersections.get((crowds.get(class_id, 0), id), 0)
        if 2 * (non_void_areas[id] - crowd_area) >= tubes.predicted_areas[id]:
            yield class_id, 0, 0.5
