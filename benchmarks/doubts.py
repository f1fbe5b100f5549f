"""Count the id switches and false tracks that the top doubts of `carq info` detect.

    CARQ_DATASETS=DATA python benchmarks/doubts.py RESULTS [--top 20]

RESULTS holds the output of `carq segment`, as kitti-mots/<sequence>/ and mot15/<sequence>/. Only
the dataset's classes count. A doubt detects a switch if it names the old or the new id within
MAX_FRAME_DISTANCE frames of that id's end or start. It detects a false track, in which fewer than
half of the masks match an object, if it names that track. The baseline samples masks at random.
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from carq_cli import datasets, editing, formats
from carq_cli.annotations import Frame, Video
from carq_cli.evaluation.normalization import normalize_pair
from carq_cli.mask import compute_mask_boxes, compute_mask_iou, compute_region_overlap
from carq_cli.ops.matching import match_pairs
from carq_cli.ops.numpy_boxes import compute_xywh_iou

MAX_FRAME_DISTANCE = 5
RANDOM_SAMPLE_COUNT = 1000
Location = tuple[int, tuple[int, ...]]
Switch = tuple[tuple[int, int], tuple[int, int]]
"""The frame index and predicted id of an object's match, before and after an id switch."""


def compute_ious(truth: Video, true: Frame, predicted_frame: Frame) -> tuple[list[int], np.ndarray]:
    """Return the ids in `true`, and their IoU [G, P] with the predicted masks or their boxes."""
    if true_boxes := {id: box for id, box in true.boxes.items() if not truth.tracks[id].iscrowd}:
        xywh = np.array([(a, b, c - a, d - b) for a, b, c, d in true_boxes.values()])
        return list(true_boxes), compute_xywh_iou(
            xywh, compute_mask_boxes(predicted_frame.masks.values())
        )
    masks = {id: mask for id, mask in true.masks.items() if not truth.tracks[id].iscrowd}
    return list(masks), compute_mask_iou(masks.values(), predicted_frame.masks.values())


def find_errors(truth: Video, predicted: Video) -> tuple[list[Switch], list[int]]:
    """Return the id switches of `predicted`, as CLEAR counts them, and its false tracks' ids."""
    switches, latest, match_counts, miss_counts = [], {}, Counter(), Counter()
    for true, predicted_frame in zip(truth.frames, predicted.frames, strict=True):
        (objects, iou), ids = (
            compute_ious(truth, true, predicted_frame),
            list(predicted_frame.masks),
        )
        continues = np.array([[latest.get(g, (0, 0))[1] == p for p in ids] for g in objects])
        weights = (iou + 10 * continues.reshape(iou.shape)) * (iou >= 0.5)
        pairs = zip(*match_pairs(weights), strict=True)
        matched = {ids[column]: objects[row] for row, column in pairs}
        for id, object_id in matched.items():
            if object_id in latest and latest[object_id][1] != id:
                switches.append((latest[object_id], (true.index, id)))
            latest[object_id] = true.index, id
        ignored = [mask for id, mask in true.masks.items() if truth.tracks[id].iscrowd]
        match_counts.update(matched.keys())
        for id in predicted_frame.masks.keys() - matched:
            miss_counts[id] += (
                not ignored
                or compute_region_overlap([predicted_frame.masks[id]], ignored)[0] <= 0.5
            )
    return switches, [id for id in miss_counts if miss_counts[id] > match_counts[id]]


def count_detected_errors(
    locations: list[Location], switches: list[Switch], false_ids: list[int]
) -> np.ndarray:
    """Return how many of `switches` and of `false_ids` the `locations` detect, as [2]."""

    def is_near(switch: Switch) -> bool:
        return any(
            abs(frame_index - frame) <= MAX_FRAME_DISTANCE and id in ids
            for frame, id in switch
            for frame_index, ids in locations
        )

    reported_ids = {id for _, ids in locations for id in ids}
    return np.array([sum(map(is_near, switches)), len(reported_ids.intersection(false_ids))])


def iter_sequences(
    results: Path, name: str
) -> Iterator[tuple[str, Video, list[Switch], list[int]]]:
    """Yield each sequence's name, result and errors, for the classes of the dataset `name`."""
    names = sorted(path.name for path in (results / name).iterdir() if path.is_dir())
    dataset = datasets.load(name, sequences=names)
    for truth in dataset.videos:
        (video,) = formats.read(results / name / truth.name)
        truth, predicted = normalize_pair(dataset, truth, video)
        video = replace(video, tracks={id: video.tracks[id] for id in predicted.tracks})
        yield truth.name, video, *find_errors(truth, predicted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--top", type=int, default=20)
    options, rng = parser.parse_args(), random.Random(0)
    print(f"{'':16} switches   top  random   false tracks   top  random")
    for name in "kitti-mots", "mot15":
        rows = {}
        for sequence, video, switches, false_ids in iter_sequences(options.results, name):
            top = [(doubt.frame, doubt.ids) for doubt in editing.doubts(video)[: options.top]]
            masks = [(f.index, (id,)) for f in video.frames for id in f.masks if id in video.tracks]
            samples = (rng.sample(masks, options.top) for _ in range(RANDOM_SAMPLE_COUNT))
            random_counts = np.mean(
                [count_detected_errors(sample, switches, false_ids) for sample in samples], 0
            )
            counts = (
                [len(switches), len(false_ids)],
                count_detected_errors(top, switches, false_ids),
                random_counts,
            )
            rows[sequence] = np.transpose(counts).ravel()
        for label, row in (rows | {name: sum(rows.values())}).items():
            print("{:16} {:8.0f} {:5.0f} {:7.1f} {:14.0f} {:5.0f} {:7.1f}".format(label, *row))


if __name__ == "__main__":
    main()
