"""The detections of one frame, before they are assigned ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from carq_cli.model.caroq.tokens import Tokens
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.optical_flow import Motion

MAX_MASK_IOU = 0.55
"""A mask that overlaps a better one by more than this is a duplicate."""
MAX_MASK_COVERAGE = 0.9
"""A mask that better masks of its class cover by more than this fraction is a part of them."""


@dataclass(frozen=True)
class Detection:
    """One object found by one of the network's queries. The field names are stored."""

    query: int
    probabilities: np.ndarray
    """[classes]."""
    box: np.ndarray
    """Left, top, right and bottom, normalized to the frame."""
    patch: CroppedLogits
    embedding: np.ndarray
    """The query, as a unit vector."""
    appearance: np.ndarray
    """Features pooled from the object's own pixels: [bands, D], of unit length."""

    @property
    def score(self) -> float:
        """The probability of any class, so a car that may be a truck still scores high."""
        return float(self.probabilities.sum())

    @property
    def label(self) -> int:
        """The index of the most probable class."""
        return int(self.probabilities.argmax())


def detections_to_tokens(
    detections: Sequence[Detection], motion: Motion | None, elapsed: float
) -> Tokens:
    """Convert one frame's `detections` to a batch of one, for the propagator.

    Velocities come from `motion`, over the `elapsed` seconds since the previous frame. They are 0
    if it is None.
    """

    def to_batch(values: Iterable[object]) -> torch.Tensor:
        """Stack `values`, one per detection, as a float32 tensor [1, M, ...]."""
        return torch.from_numpy(np.array([list(values)], np.float32))

    score = to_batch(each.score for each in detections)
    return Tokens(
        boxes=to_batch(each.box for each in detections),
        velocity=to_batch(
            motion.compute_object_shift(each.patch) / elapsed if motion else (0, 0)
            for each in detections
        ),
        score=score,
        appearance=to_batch(each.appearance for each in detections),
        embedding=to_batch(each.embedding for each in detections),
        classes=to_batch(each.probabilities for each in detections),
        age=torch.zeros_like(score),
        valid=torch.ones_like(score, dtype=torch.bool),
    )


def remove_duplicate_detections(
    detections: Sequence[Detection], height: int, width: int
) -> list[Detection]:
    """Remove the duplicates of better detections, and the parts of better ones of their class.

    `detections` are sorted by descending score. Masks are compared at `height` × `width`.
    """
    kept: list[Detection] = []
    kept_masks = np.zeros((len(detections), height, width), bool)
    areas = np.zeros(len(detections))
    for detection in detections:
        region, logits = detection.patch.resize_to_frame(height, width)
        foreground, kept_count = logits > 0, len(kept)
        area = np.count_nonzero(foreground)
        intersections = kept_masks[:kept_count, *region] & foreground
        intersection_areas = intersections.sum((1, 2))
        is_same_class = np.array([other.label == detection.label for other in kept], bool)
        if (
            intersection_areas > MAX_MASK_IOU * (areas[:kept_count] + area - intersection_areas)
        ).any():
            continue
        if np.count_nonzero(intersections[is_same_class].any(0)) > MAX_MASK_COVERAGE * area:
            continue
        kept_masks[kept_count, *region], areas[kept_count] = foreground, area
        kept.append(detection)
    return kept
