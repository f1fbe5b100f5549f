"""Scheduling of zoom passes, and reuse of the last pass in the frames between them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from carq_cli.ops.boxes import compute_box_iou
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.optical_flow import Motion, compute_changed_fraction, warp_by_flow
from carq_cli.segmenters.queries.detect import sort_by_score
from carq_cli.segmenters.queries.zoom_window import ZoomResult
from carq_cli.tracking.detections import Detection

HIGH_MISS_RATE = 0.1
"""If the full-frame pass misses this fraction of the objects, every keyframe has a zoom pass."""
MAX_ZOOM_INTERVAL = 10
"""In keyframes. The interval grows quickly to this as the miss rate falls."""
MIN_ZOOM_INTERVAL_SECONDS = 0.095
"""This applies if every frame is a keyframe, and scales with the frames per keyframe."""
MIN_CONFIDENT_SCORE = 0.8
MIN_UNVERIFIED_SCORE = 0.9
"""A small detection above this score is kept without confirmation by a zoom pass."""
MIN_MATCH_IOU = 0.4
"""Boxes that overlap more are the same object."""
MIN_ACCURATE_IOU = 0.6
"""A full-frame box that overlaps a zoomed one more is not counted as a miss."""
MAX_CHANGED_FRACTION = 0.25
"""A cached object is dropped if more of it differs from the flow-warped previous frame."""


@dataclass
class ZoomCache:
    """The detections of the last zoom pass. The field names are stored in the journal."""

    time: float | None
    share: float
    """The miss rate: a moving average of the fraction of confident objects that needed zoom."""
    window: np.ndarray
    small: list[Detection]
    """The zoom pass's detections, moved to their positions in the latest frame."""
    lasting: list[bool]
    """For each, whether it was confident and detected twice, and so needs no full-frame match."""
    age: int = 0
    """The number of keyframes since the zoom pass."""

    @classmethod
    def from_zoom_result(
        cls,
        result: ZoomResult,
        detections: list[Detection],
        time: float | None,
        previous: Self | None,
    ) -> Self:
        """Cache the zoom `result` of the frame at `time` seconds, replacing `previous`.

        `detections` are those of the full-frame pass on the same frame.
        """
        confident = [d for d in result.small_detections if d.score > MIN_CONFIDENT_SCORE]
        miss_count = _find_best_matches(
            confident, [d for d in detections if d.score > MIN_CONFIDENT_SCORE], MIN_ACCURATE_IOU
        ).count(None)
        miss_rate = miss_count / max(
            sum(d.score > MIN_CONFIDENT_SCORE for d in result.detections), 1
        )
        miss_rate = previous.share + (miss_rate - previous.share) / 3 if previous else miss_rate
        pairs = zip(
            result.small_detections,
            _find_best_matches(result.small_detections, previous.small if previous else []),
            strict=True,
        )
        is_persistent = [d.score > MIN_CONFIDENT_SCORE and k is not None for d, k in pairs]
        return cls(time, miss_rate, result.window, result.small_detections, is_persistent)

    def is_zoom_due(self, time: float | None, frame_count: int = 1) -> bool:
        """Return whether a keyframe at `time`, ending `frame_count` frames, needs a zoom pass."""
        if (
            time is not None
            and self.time is not None
            and 0 <= time - self.time < MIN_ZOOM_INTERVAL_SECONDS * frame_count
        ):
            return False
        return self.age >= min(
            round((HIGH_MISS_RATE / max(self.share, 0.01)) ** 3), MAX_ZOOM_INTERVAL
        )

    def apply_flow(self, previous: np.ndarray, current: np.ndarray, flow: np.ndarray) -> None:
        """Move the cached detections by `flow`, from the thumbnail `previous` to `current`."""
        self.age += 1
        motion, aligned = Motion(flow, np.array([1.0, 0, 0])), warp_by_flow(previous, flow)
        self.small = [_shift_detection(d, motion.compute_object_shift(d.patch)) for d in self.small]
        for index, detection in enumerate(self.small):
            region, _ = detection.patch.resize_to_frame(*current.shape)
            if (
                not current[region].size
                or compute_changed_fraction(aligned[region], current[region]) > MAX_CHANGED_FRACTION
            ):
                self.lasting[index] = False

    def merge_detections(
        self, detections: list[Detection], is_replaceable: np.ndarray
    ) -> list[Detection]:
        """Return the full-frame `detections` of the latest frame, corrected by the cached ones.

        `is_replaceable` [K] marks those that a zoom pass on `window` would replace.
        """
        # Low-scoring small detections are mostly fragments, unless the zoom pass found them too.
        kept = {
            k: d
            for k, d in enumerate(detections)
            if not is_replaceable[k] or d.score > MIN_UNVERIFIED_SCORE
        }
        missed = []
        for index, k in enumerate(_find_best_matches(self.small, detections)):
            if k is not None:
                # Take the box from the current frame, and the class from the better detection.
                better, _ = sort_by_score([self.small[index], detections[k]])
                self.small[index] = kept[k] = replace(
                    detections[k], probabilities=better.probabilities
                )
            elif self.lasting[index]:
                missed.append(self.small[index])
        return sort_by_score([*kept.values(), *missed])


def _shift_detection(detection: Detection, offset: np.ndarray) -> Detection:
    """Return `detection` with its box and mask moved by the normalized (x, y) `offset`."""
    shift = np.tile(offset, 2).astype(np.float32)
    patch = CroppedLogits(detection.patch.window + shift, detection.patch.logits)
    return replace(detection, box=detection.box + shift, patch=patch)


def _find_best_matches(
    detections: list[Detection], others: list[Detection], min_iou: float = MIN_MATCH_IOU
) -> list[int | None]:
    """Return for each detection the index of its best match in `others`, if above `min_iou`."""
    if not (detections and others):
        return [None] * len(detections)
    boxes, other_boxes = (
        torch.from_numpy(np.stack([d.box for d in x])) for x in (detections, others)
    )
    ious, indices = (x.tolist() for x in compute_box_iou(boxes[:, None], other_boxes).max(1))
    return [k if x > min_iou else None for x, k in zip(ious, indices, strict=True)]
