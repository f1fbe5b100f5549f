"""Score trackers in seconds, on transformed copies of the detections that `recording.py` caches.

Every frame of a copy is a key frame, masks are fused before tracking, and gaps are not filled. So
the scores differ slightly from those of `carq eval`.
"""

import hashlib
import pickle
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import cv2
import numpy as np
import safetensors.torch
from accuracy import SEQUENCES_BY_DATASET
from recording import CLASS_INDICES, RecordedFrame, record_video
from scipy.optimize import linear_sum_assignment

from carq_cli import datasets
from carq_cli.metrics import tracking as metric
from carq_cli.ops import optical_flow
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.shot_boundaries import compute_flow_unless_cut
from carq_cli.tracking.detections import Detection
from carq_cli.tracking.tracker import Tracker
from carq_cli.tracking.tracks import TrackingState

HALVED_RECORDINGS = {"davis", "MOT16-11"}
"""The datasets and sequences of which only every second frame is recorded, to save time."""


class Transform(NamedTuple):
    """How a copy differs from the recording. Optical flow is measured on the transformed frames.

    The detector does not run again: mirroring flips the recorded detections, and `scale` changes
    only the resolution of the flow.
    """

    frames: slice
    is_mirrored: bool = False
    scale: float = 1.0


TRANSFORMS = {
    "original": Transform(slice(None)),
    "reversed": Transform(slice(None, None, -2)),
    "mirrored": Transform(slice(1, None, 2), is_mirrored=True),
    "rescaled": Transform(slice(None, None, 3), scale=0.6),
}


@dataclass
class RecordedMotion:
    """Replaces `optical_flow.Motion` for detections whose `patch` holds their measured shift."""

    camera: np.ndarray

    def compute_object_shift(self, patch: np.ndarray) -> np.ndarray:
        """Return `patch`, which holds the shift."""
        return patch


Copy = list[tuple[RecordedFrame, RecordedMotion | None]]
"""Each frame, with the motion since the previous one. That is None at a cut."""
Counts = dict[int, metric.TrackingCounts] | list[float]
"""The result on one copy: tracking counts by class index, or the J&F of each object."""
CopyKey = tuple[str, str, str]
"""The names of a dataset, a sequence and a transform."""
Results = dict[CopyKey, Counts]


def _mirror_detection(detection: Detection) -> Detection:
    """Return `detection` flipped from left to right."""
    box, window = (
        x[[2, 1, 0, 3]] * np.float32([-1, 1, -1, 1]) + np.float32([1, 0, 1, 0])
        for x in (detection.box, detection.patch.window)
    )
    return replace(detection, box=box, patch=CroppedLogits(window, detection.patch.logits[:, ::-1]))


def transform_recording(frames: list[RecordedFrame], transform: Transform) -> Copy:
    """Return the copy of `frames` that `transform` describes, without thumbnails and masks."""
    copy, previous, frames = Copy(), None, frames[transform.frames]
    for frame in frames:
        scale, detections, motion = transform.scale, frame.detections, None
        thumbnail = cv2.resize(frame.thumbnail, None, None, scale, scale, cv2.INTER_AREA)
        if transform.is_mirrored:
            thumbnail, detections = cv2.flip(thumbnail, 1), [*map(_mirror_detection, detections)]
        if (
            previous is not None
            and (flow := compute_flow_unless_cut(previous, thumbnail)) is not None
        ):
            motion = optical_flow.estimate_motion(thumbnail, flow, (d.box for d in detections))
        previous = thumbnail
        detections = [
            replace(d, patch=motion and motion.compute_object_shift(d.patch)) for d in detections
        ]
        time = abs(frame.time - frames[0].time)
        frame = replace(frame, time=time, thumbnail=None, detections=detections)
        copy.append((frame, motion and RecordedMotion(motion.camera)))
    return copy


def load_sequence_copies(directory: Path, dataset: str, sequence: str) -> dict[str, Copy]:
    """Return the copies of one sequence by transform name, cached in `directory`."""
    if not (path := directory / f"{sequence}.pkl").exists():
        [video] = datasets.load(dataset, sequences=[sequence]).videos
        stride = 2 if HALVED_RECORDINGS & {dataset, sequence} else 1
        frames = list(record_video(video, stride, directory / sequence))
        copies = {name: transform_recording(frames, x) for name, x in TRANSFORMS.items()}
        path.write_bytes(pickle.dumps(copies))
    return pickle.loads(path.read_bytes())


def load_copies(directory: Path, selected: Collection[str] = ()) -> dict[CopyKey, Copy]:
    """Return the copies of the `selected` sequences, or of all, cached in `directory`."""
    return {
        (dataset, sequence, name): copy
        for dataset, sequences in SEQUENCES_BY_DATASET.items()
        for sequence in sequences.split(",")
        if not selected or sequence in selected
        for name, copy in load_sequence_copies(directory, dataset, sequence).items()
    }


def replay_copy(tracker: Tracker, copy: Copy) -> tuple[list[dict[int, int]], dict[int, int]]:
    """Run `tracker` on `copy`.

    Returns each frame's final ids by detection index, and the class index of each final id.
    """
    state, ids_by_frame = TrackingState(), []
    for index, (frame, motion) in enumerate(copy):
        kept = [d for d in frame.detections if d.score >= tracker.config.min_continue_score]
        assignments = tracker.update_tracks(state, kept, motion, index, frame.time)
        for track in assignments.values():
            track.drawn = True
        ids_by_frame.append({k: track.id for k, track in assignments.items()})
        for first_index, new_ids in tracker.correct_ids(state):
            for ids in ids_by_frame[first_index:]:
                ids.update({k: new_ids.get(id, id) for k, id in ids.items()})
    ended = tracker.finalize_tracks(state)
    final_ids = {id: track.ids[0] for track in ended for id in track.ids}
    return (
        [{k: final_ids[id] for k, id in ids.items() if id in final_ids} for ids in ids_by_frame],
        {track.ids[0]: track.labels[0][0] for track in ended},
    )


def count_matches(copy: Copy, ids_by_frame: list[dict[int, int]], labels: dict[int, int]) -> Counts:
    """Compare the labels of `copy` with `ids_by_frame` and `labels`, from `replay_copy`."""
    frames = [frame for frame, _ in copy]
    if any(None in frame.true_labels for frame in frames):
        return _compute_object_scores(frames, ids_by_frame, list(labels))
    return {
        label: metric.score_frames(list(_select_overlaps(frames, ids_by_frame, labels, label)))
        for label in CLASS_INDICES.values()
    }


def _select_overlaps(
    frames: list[RecordedFrame],
    ids_by_frame: list[dict[int, int]],
    labels: dict[int, int],
    label: int,
) -> Iterator[metric.FrameOverlaps]:
    """Yield each frame's overlaps between the true and the predicted objects of class `label`."""
    for frame, ids in zip(frames, ids_by_frame, strict=True):
        rows = [row for row, other in enumerate(frame.true_labels) if other == label]
        is_counted = ~frame.is_ignored | (frame.overlaps[rows].max(0, initial=0) >= 0.5)
        columns = {id: k for k, id in ids.items() if labels[id] == label and is_counted[k]}
        yield metric.FrameOverlaps.from_dense(
            [frame.true_ids[row] for row in rows],
            list(columns),
            frame.overlaps[rows][:, list(columns.values())],
        )


def _compute_object_scores(
    frames: list[RecordedFrame], ids_by_frame: list[dict[int, int]], predicted_ids: list[int]
) -> list[float]:
    """Return the J&F of each true object in `frames` against its best one of `predicted_ids`."""
    true_ids = sorted({id for frame in frames for id in frame.true_ids})
    # The extra columns are empty proposals, so that every object is assigned one.
    sums = np.zeros((len(true_ids), len(predicted_ids) + len(true_ids)))
    for frame, ids in zip(frames, ids_by_frame, strict=True):
        rows = [true_ids.index(id) for id in frame.true_ids]
        columns = [predicted_ids.index(id) for id in ids.values()]
        scores = np.ones_like(sums)  # An object and a proposal that are both absent score 1.
        scores[rows] = scores[:, columns] = 0
        scores[np.ix_(rows, columns)] = frame.overlaps[:, list(ids)]
        sums += scores
    return (sums[linear_sum_assignment(sums, maximize=True)] / len(frames)).tolist()


def score_tracker(tracker: Tracker, copies: dict[CopyKey, Copy], directory: Path) -> Results:
    """Run `tracker` on each of `copies`, and return its counts.

    They are cached in `directory`/scores, which must be deleted if the tracker's code changes.
    """
    digest = hashlib.sha256(repr((tracker.config, type(tracker.propagator).__name__)).encode())
    digest.update(safetensors.torch.save(tracker.propagator.state_dict()))
    directory /= f"scores/{digest.hexdigest()[:16]}"
    directory.mkdir(parents=True, exist_ok=True)
    results = Results()
    for key, copy in copies.items():
        if not (path := directory / f"{'.'.join(key)}.pkl").exists():
            path.write_bytes(pickle.dumps(count_matches(copy, *replay_copy(tracker, copy))))
        results[key] = pickle.loads(path.read_bytes())
    return results


def aggregate_counts(counts: Iterable[Counts]) -> float:
    """Pool the `counts` of one dataset: HOTA averaged over the labelled classes, or J&F."""
    counts = list(counts)
    if isinstance(counts[0], list):
        return 100 * fmean(score for scores in counts for score in scores)
    by_class = ([video[label] for video in counts] for label in CLASS_INDICES.values())
    return fmean(
        metric.aggregate_scores(class_counts)["HOTA"]
        for class_counts in by_class
        if any(x.true_count for x in class_counts)
    )
