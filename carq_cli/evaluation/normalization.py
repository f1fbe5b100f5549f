"""Conversion of a prediction to the ground truth's frames, size and classes, for the metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.classes import map_classes
from carq_cli.datasets.dataset import Dataset
from carq_cli.errors import CarqError
from carq_cli.evaluation.alignment import align_frames
from carq_cli.formats import davis
from carq_cli.formats.filters import require_masks_lazily
from carq_cli.labels.builders import add_mask_part, map_frames
from carq_cli.mask import Mask, are_disjoint
from carq_cli.sources.orientation import resize_labels


def normalize_pair(dataset: Dataset, truth: Video, predicted: Video) -> tuple[Video, Video]:
    """Return `truth` and `predicted` with the same frames and size, and the classes of `dataset`.

    Only labelled frames remain. They are converted, and checked for overlaps, when accessed.
    """
    sizes = [(truth.width, truth.height)]
    if height := dataset.scoring_height:
        sizes.append((height * truth.width // truth.height, height))
    if (predicted.width, predicted.height) not in sizes:
        raise CarqError(
            f"{truth.name}: the results are {predicted.width}×{predicted.height}, "
            f"but the video is {truth.width}×{truth.height}"
        )
    truth, predicted = align_frames(truth, predicted, is_complete=dataset.is_benchmark)
    predicted = _convert_classes(dataset, truth, predicted)
    if dataset.metric != "boxes":
        truth = require_masks_lazily(truth, dataset.name)
        predicted = require_masks_lazily(predicted, predicted.name)
    if dataset.metric in ("tracking", "panoptic"):
        predicted = _require_disjoint_masks(predicted, f"{truth.name}: predicted")
    if dataset.metric == "panoptic":
        truth = _require_disjoint_masks(truth, f"{truth.name}: labelled")
    return resize_labels(truth, sizes[-1]), resize_labels(predicted, sizes[-1])


def find_unmapped_classes(dataset: Dataset, model_categories: Sequence[Category]) -> list[str]:
    """Return the names of the scored classes of `dataset` that no `model_categories` map to."""
    mapped_ids = set(_build_class_map(dataset, model_categories).values())
    scored = (c for c in dataset.categories if c.isthing or dataset.metric == "panoptic")
    return [category.name for category in scored if category.id not in mapped_ids]


def _build_class_map(dataset: Dataset, model_categories: Sequence[Category]) -> dict[int, int]:
    """Return the category id in `dataset` for each of `model_categories` that has one."""
    if dataset.metric == "jf":  # J&F is class-agnostic.
        return {c.id: dataset.categories[0].id for c in model_categories if c.isthing}
    return map_classes(tuple(model_categories), tuple(dataset.categories))


def _convert_classes(dataset: Dataset, truth: Video, predicted: Video) -> Video:
    """Return `predicted` in the classes of `dataset`, without the tracks that map to none."""
    class_map = _build_class_map(dataset, predicted.categories)
    kept = [track for track in predicted.tracks.values() if track.category_id in class_map]
    if dataset.metric != "panoptic":  # There, a crowd's pixels still count for their class.
        kept = [track for track in kept if not track.iscrowd]
    if dataset.metric == "jf":  # A false proposal has no penalty, so their number is limited.
        object_count = sum(not track.iscrowd for track in truth.tracks.values())
        max_proposals = max(davis.MAX_BENCHMARK_OBJECTS, object_count)
        kept = sorted(kept, key=lambda track: -track.score)[:max_proposals]
    # Tracks that map to one stuff class are merged into one segment. Stuff that is predicted in the
    # dataset's own classes is not merged, because the metric tests that its id stays the same.
    is_identity = all(class_map.get(c.id) == c.id for c in predicted.categories)
    stuff_ids = set() if is_identity else {c.id for c in dataset.categories if not c.isthing}
    segment_by_class: dict[int, int] = {}
    tracks: dict[int, Track] = {}
    id_map = {}
    for track in kept:
        class_id, id = class_map[track.category_id], track.id
        if class_id in stuff_ids:
            id = segment_by_class.setdefault(class_id, id)
        id_map[track.id] = id
        tracks.setdefault(id, replace(track, category_id=class_id))
    frames = map_frames(predicted.frames, lambda f: replace(f, masks=_remap_masks(f.masks, id_map)))
    return replace(predicted, categories=dataset.categories, tracks=tracks, frames=frames)


def _remap_masks(masks: Mapping[int, Mask], id_map: Mapping[int, int]) -> dict[int, Mask]:
    """Return the `masks` that are in `id_map` under their new ids, merging those that share one."""
    merged: dict[int, Mask] = {}
    for id in (id for id in masks if id in id_map):
        add_mask_part(merged, id_map[id], masks[id])
    return merged


def _require_disjoint_masks(video: Video, error_prefix: str) -> Video:
    """Return `video` with frames that raise CarqError on access if their masks overlap."""

    def check_frame(frame: Frame) -> Frame:
        """Return `frame`, or raise CarqError if two of its masks overlap."""
        if not are_disjoint(frame.masks.values()):
            raise CarqError(
                f"{error_prefix} masks overlap in frame {frame.name or frame.index}; "
                "this metric needs each pixel to be in at most one mask"
            )
        return frame

    return replace(video, frames=map_frames(video.frames, check_frame))
