"""The rules of MOT17, MOT20, VisDrone and KITTI for which boxes of a table are scored."""

from dataclasses import replace

from carq_cli.annotations import Video
from carq_cli.classes import normalize_class_name
from carq_cli.datasets.dataset import Dataset
from carq_cli.formats.mot import PEDESTRIAN
from carq_cli.formats.tables.layouts import KITTI_IGNORE_CLASS, MOT17_CLASSES, VISDRONE_CLASSES

_MOT17_DISTRACTORS = frozenset({2, 7, 8, 12})
_MOT20_DISTRACTORS = _MOT17_DISTRACTORS | {6}
_IGNORE_REGION_NAMES = {
    normalize_class_name(VISDRONE_CLASSES[0]),
    normalize_class_name(KITTI_IGNORE_CLASS),
}


def apply_mot17_protocol(dataset: Dataset) -> Dataset:
    """If `dataset` has MOT17's classes, score only pedestrians, and set the distractor classes."""
    categories = dataset.categories
    pedestrians = [category for category in categories if category.id == PEDESTRIAN.id]
    if not pedestrians or any(
        normalize_class_name(c.name) != MOT17_CLASSES.get(c.id) for c in categories
    ):
        return dataset
    distractors = {
        video.name: _MOT20_DISTRACTORS if video.name.startswith("MOT20") else _MOT17_DISTRACTORS
        for video in dataset.videos
    }
    tracks = (track for video in dataset.videos for track in video.tracks.values())
    warnings = list(dataset.warnings)
    if any(track.category_id != PEDESTRIAN.id and not track.iscrowd for track in tracks):
        warnings.append(f"{dataset.name} has MOT17's classes, of which only pedestrian is scored")
    return replace(
        dataset, categories=pedestrians, distractor_classes=distractors, warnings=warnings
    )


def find_ignore_regions(truth: Video) -> set[int]:
    """Return the ids of the tracks that are VisDrone's or KITTI's ignore regions."""
    class_ids = {
        c.id for c in truth.categories if normalize_class_name(c.name) in _IGNORE_REGION_NAMES
    }
    return {id for id, t in truth.tracks.items() if t.iscrowd and t.category_id in class_ids}
