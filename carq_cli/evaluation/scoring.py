"""Scoring of each video with its dataset's metric, and aggregation by class and by sequence."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from carq_cli.annotations import Video
from carq_cli.datasets import Dataset
from carq_cli.datasets.box_protocol import find_ignore_regions
from carq_cli.errors import CarqError
from carq_cli.evaluation import semi_supervised
from carq_cli.evaluation.normalization import find_unmapped_classes, normalize_pair
from carq_cli.labels.shapes import get_xywh_boxes
from carq_cli.metrics import Scores, ap, jf, stq, tracking, vpq
from carq_cli.metrics.overlap import PixelCounts, pair_frame_masks


@dataclass(frozen=True)
class Report:
    """Scores in percent, except the count IDS. The first score is the metric's primary one."""

    scores: Scores
    per_class: Mapping[str, Scores] = field(default_factory=dict)
    per_sequence: Mapping[str, "Report"] = field(default_factory=dict)
    unmapped: Sequence[str] = ()
    """The dataset's classes that no predicted class maps to. They count as missed."""

    def to_json(self) -> dict[str, Any]:
        """Return the object that `carq eval --json` prints."""
        sequences = {
            name: {**report.scores, "per_class": report.per_class}
            for name, report in self.per_sequence.items()
        }
        return {
            **self.scores,
            "per_class": self.per_class,
            "per_sequence": sequences,
            "unmapped": list(self.unmapped),
        }


def score(dataset: Dataset, predictions: Iterable[Video], prompted: bool = False) -> Report:
    """Score `predictions`, one for each of `dataset.videos` in order, with the dataset's metric.

    One prediction is in memory at a time. `prompted` selects DAVIS's semi-supervised protocol, for
    predictions that were prompted with each object's first frame.
    """
    if not dataset.is_labelled:
        raise CarqError(f"{dataset.name}: the labels of its {dataset.split} split are withheld")
    counts, unmapped = {}, {category.name for category in dataset.categories}
    has_videos = any(len(video.frames) > 1 for video in dataset.videos)
    for truth, predicted in zip(dataset.videos, predictions, strict=True):
        unmapped.intersection_update(find_unmapped_classes(dataset, predicted.categories))
        pair = normalize_pair(dataset, truth, predicted)
        if prompted:
            counts[truth.name] = semi_supervised.score_video(*pair)
        else:
            counts[truth.name] = _score_video(dataset, *pair, has_videos)
    report = _aggregate_counts(dataset, list(counts.values()))
    if dataset.metric != "ap" and has_videos:  # AP ranks tracks across videos.
        per_sequence = {name: _aggregate_counts(dataset, [counts[name]]) for name in counts}
        report = replace(report, per_sequence=per_sequence)
    return replace(report, unmapped=[c.name for c in dataset.categories if c.name in unmapped])


def _score_video(dataset: Dataset, truth: Video, predicted: Video, has_videos: bool) -> Any:
    """Return one video's counts for `_aggregate_counts`. Their type depends on the metric."""
    match dataset.metric:
        case "ap":
            rates = {id: t.occlusion for id, t in truth.tracks.items() if t.occlusion is not None}
            limit = ap.BENCHMARK_MAX_PREDICTIONS if dataset.is_benchmark else None
            return ap.score_video(truth, predicted, rates or None, limit, is_image=not has_videos)
        case "jf":
            return jf.score_video(truth, predicted)
        case "tracking":
            return tracking.score_masks(truth, predicted)
        case "boxes":
            return {dataset.categories[0].id: _score_boxes(dataset, truth, predicted)}
        case "panoptic":
            frames = [PixelCounts.from_masks(*pair) for pair in pair_frame_masks(truth, predicted)]
            return (
                vpq.score_video(truth.tracks, predicted.tracks, frames, dataset.vpq_windows),
                stq.score_video(truth.tracks, predicted.tracks, frames, dataset.categories),
            )


def _aggregate_counts(dataset: Dataset, video_counts: Sequence[Any]) -> Report:
    """Return the overall and per-class scores of `video_counts`, the results of `_score_video`."""
    categories = dataset.categories
    names = {category.id: category.name for category in categories}
    if dataset.metric == "jf":
        return Report(jf.aggregate_scores(video_counts))
    if dataset.metric == "panoptic":
        vpq_counts, stq_counts = zip(*video_counts, strict=True)
        overall = vpq.aggregate_scores(vpq_counts, categories)
        overall |= stq.aggregate_scores(stq_counts, categories)
        class_vpq = vpq.aggregate_class_scores(vpq_counts)
        class_stq = stq.aggregate_class_scores(stq_counts, categories)
        merged = {name: class_vpq.get(id, {}) | class_stq.get(id, {}) for id, name in names.items()}
        return Report(overall, {name: scores for name, scores in merged.items() if scores})
    per_class, averaged = {}, []
    for id, name in names.items():
        if not (class_counts := [video[id] for video in video_counts if id in video]):
            continue
        if dataset.metric == "ap":
            scores = ap.aggregate_scores(class_counts)
        else:
            is_boxes = dataset.metric == "boxes"
            scores = tracking.aggregate_scores(class_counts, use_box_names=is_boxes)
        if scores:
            per_class[name] = scores
        if dataset.metric == "ap" or any(counts.true_count for counts in class_counts):
            averaged.append(scores)
    overall = {}
    for key in dict.fromkeys(key for scores in averaged for key in scores):
        overall[key] = (sum if key == "IDS" else fmean)([s[key] for s in averaged if key in s])
    is_pooled = dataset.metric == "boxes" and len(names) > 1
    return Report(overall, {} if is_pooled else per_class)


def _score_boxes(dataset: Dataset, truth: Video, predicted: Video) -> tracking.TrackingCounts:
    """Score the boxes of all the dataset's classes as one class."""
    class_ids = {category.id for category in dataset.categories}
    distractor_classes = dataset.distractor_classes.get(truth.name, ())
    tracks = truth.tracks.values()
    return tracking.score_boxes(
        map(get_xywh_boxes, truth.frames),
        (
            {id: box for id, box in get_xywh_boxes(frame).items() if id in predicted.tracks}
            for frame in predicted.frames
        ),
        ignored_ids={t.id for t in tracks if t.iscrowd or t.category_id not in class_ids},
        distractor_ids={t.id for t in tracks if t.category_id in distractor_classes},
        region_ids=find_ignore_regions(truth),
    )
