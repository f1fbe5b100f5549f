"""Segmentation and tracking quality (STQ), and pixel accuracy on stuff classes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from carq_cli.annotations import Category, Track
from carq_cli.metrics import Scores
from carq_cli.metrics.overlap import PixelCounts

ConfusionMatrix = Counter[tuple[int, int | None]]
"""Pixel counts by (true class id, predicted class id). None is a prediction of void."""


class StqCounts(NamedTuple):
    """The inputs of STQ, for one video or pooled over several."""

    associations: list[tuple[int, float]]
    """The class id and the association quality of each ground-truth thing track."""
    confusion: ConfusionMatrix


def score_video(
    true_tracks: Mapping[int, Track],
    predicted_tracks: Mapping[int, Track],
    frames: Sequence[PixelCounts],
    categories: Sequence[Category],
) -> StqCounts:
    """Return the association quality of `true_tracks` and the class confusion over `frames`."""
    thing_classes = {category.id for category in categories if category.isthing}
    counts = PixelCounts.sum_frames(frames)
    thing_ids = {id for id in counts.true_areas if true_tracks[id].category_id in thing_classes}
    on_crowd = counts.count_covered_pixels({id for id in thing_ids if true_tracks[id].iscrowd})
    qualities = {id: 0.0 for id in thing_ids if not true_tracks[id].iscrowd}
    confusion: ConfusionMatrix = Counter()
    for true_id, area in counts.true_areas.items():
        confusion[true_tracks[true_id].category_id, None] += area
    for (true_id, predicted_id), intersection in counts.intersections.items():
        true_class = true_tracks[true_id].category_id
        predicted_class = predicted_tracks[predicted_id].category_id
        confusion[true_class, predicted_class] += intersection
        confusion[true_class, None] -= intersection
        if true_id in qualities and predicted_class in thing_classes:
            true_area = counts.true_areas[true_id]
            predicted_area = counts.predicted_areas[predicted_id] - on_crowd[predicted_id]
            iou = intersection / (true_area + predicted_area - intersection)
            qualities[true_id] += intersection * iou / true_area
    associations = [(true_tracks[id].category_id, quality) for id, quality in qualities.items()]
    return StqCounts(associations, +confusion)


def aggregate_scores(videos: Iterable[StqCounts], categories: Sequence[Category]) -> Scores:
    """Pool `videos` into STQ, AQ, mIoU and the pixel accuracy on the stuff of `categories`.

    If void is predicted on any labelled pixel, it enters mIoU as a class that scores 0.
    """
    associations, confusion = _pool_counts(videos)
    ious = _compute_class_ious(confusion)
    scores: Scores = {}
    if ious:
        scores["mIoU"] = fmean(ious.values())
    if associations:
        quality = 100 * fmean(value for _, value in associations)
        scores = {"STQ": math.sqrt(quality * scores["mIoU"]), "AQ": quality} | scores
    return scores | _compute_stuff_accuracy(confusion, {c.id for c in categories if not c.isthing})


def aggregate_class_scores(
    videos: Iterable[StqCounts], categories: Sequence[Category]
) -> dict[int, Scores]:
    """Return AQ, IoU and stuff accuracy by class id, for the `categories` present in `videos`."""
    associations, confusion = _pool_counts(videos)
    ious = _compute_class_ious(confusion)
    per_class: dict[int, Scores] = {}
    for category in (category for category in categories if category.id in ious):
        qualities = [value for id, value in associations if id == category.id]
        scores = {"AQ": 100 * fmean(qualities)} if qualities else {}
        scores["mIoU"] = ious[category.id]
        stuff_ids = set() if category.isthing else {category.id}
        per_class[category.id] = scores | _compute_stuff_accuracy(confusion, stuff_ids)
    return per_class


def _pool_counts(videos: Iterable[StqCounts]) -> StqCounts:
    """Concatenate the associations of `videos`, and sum their confusion matrices."""
    total = StqCounts([], Counter())
    for associations, confusion in videos:
        total.associations.extend(associations)
        total.confusion.update(confusion)
    return total


def _compute_class_ious(confusion: ConfusionMatrix) -> dict[int | None, float]:
    """Return the IoU in percent of each class in `confusion`. The key None is predicted void."""
    unions: dict[int | None, int] = defaultdict(int)
    for pair, count in confusion.items():
        for class_id in set(pair):
            unions[class_id] += count
    return {c: 100 * confusion.get((c, c), 0) / size for c, size in unions.items()}  # type: ignore[arg-type]


def _compute_stuff_accuracy(confusion: ConfusionMatrix, stuff_ids: set[int]) -> Scores:
    """Return "StuffAcc": the percentage of pixels of the classes `stuff_ids` classified correctly.

    The result is empty if the ground truth has no such pixels.
    """
    total = sum(count for (true_class, _), count in confusion.items() if true_class in stuff_ids)
    return {"StuffAcc": 100 * sum(confusion[c, c] for c in stuff_ids) / total} if total else {}
