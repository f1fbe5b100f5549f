"""The objects that a detector has started, and the matching of its detections to them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from carq_cli.annotations import Track
from carq_cli.mask import Mask, compute_mask_boxes, compute_mask_iou, compute_region_overlap
from carq_cli.ops.matching import match_pairs
from carq_cli.ops.numpy_boxes import compute_xywh_iou
from carq_cli.segmenters.detected.detector import FrameDetection
from carq_cli.segmenters.joining import MIN_LINK_IOU

CONFIRMATION_COUNT = 2
"""In how many key frames an object must reach the threshold."""
MIN_MATCH_IOU = 0.25
CLASS_MISMATCH_FACTOR = 0.7
MAX_CONTAINED_FRACTION = 0.6
"""With more of it inside masks of its class, a mask is a part of those objects."""


@dataclass
class DetectorTracklet:
    """An object, from the key frame that started it until the detector has long missed it."""

    first_time: float
    last_time: float
    """The seconds at which the detector first and last found it."""
    class_votes: dict[int, float] = field(default_factory=dict)
    """By category id, the sum of its detections' scores."""
    top_scores: list[float] = field(default_factory=list)
    """Its best `CONFIRMATION_COUNT`, descending."""
    disagreement_count: int = 0
    """The key frames in a row in which a confident detection disagreed with its mask."""
    last_index: int = -1
    """The latest frame in which it has a mask."""
    gaps: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of frames with a mask that have frames without one between them."""

    @property
    def category_id(self) -> int:
        """The id of the category with the highest sum of detection scores."""
        return max(self.class_votes, key=self.class_votes.__getitem__)

    @property
    def score(self) -> float:
        """The highest threshold that enough detections reach, or −1 if they are too few."""
        return self.top_scores[-1] if len(self.top_scores) == CONFIRMATION_COUNT else -1.0

    def add_detection(self, detection: FrameDetection, time: float) -> None:
        """Count a matched `detection`, made at `time` seconds."""
        votes = self.class_votes.get(detection.category_id, 0)
        self.class_votes[detection.category_id] = votes + detection.score
        scores = sorted([*self.top_scores, detection.score], reverse=True)
        self.top_scores, self.last_time = scores[:CONFIRMATION_COUNT], time

    def waive_confirmation(self) -> None:
        """Confirm the tracklet at its best score, by repeating that score in `top_scores`."""
        self.top_scores = self.top_scores[:1] * CONFIRMATION_COUNT

    def record_mask(self, index: int, previous_index: int) -> None:
        """Record a mask in frame `index`, and a gap if it had none in frame `previous_index`."""
        if self.last_index < previous_index:
            self.gaps.append((self.last_index, index))
        self.last_index = index

    def to_track(self, id: int) -> Track:
        """Return track `id`, with the highest-voted class and the runner-up's vote fraction."""
        votes = Counter(self.class_votes)
        (category_id, _), *others = votes.most_common(2)
        runner_up = next(((other, vote / votes.total()) for other, vote in others), None)
        return Track(id, category_id, self.score, runner_up=runner_up)


def match_detections(
    masks: Mapping[int, Mask],
    tracklets: Mapping[int, DetectorTracklet],
    detections: Sequence[FrameDetection],
) -> dict[int, tuple[int, float]]:
    """Return, by index in `detections`, the id of the matching mask and the IoU with it.

    Matching is one to one, and penalizes a class mismatch. Unmatched detections are omitted. The
    IoU is that of the boxes, averaged with that of the masks if the detection has one.
    """
    if not masks or not detections:
        return {}
    ids = list(masks)
    ious = compute_xywh_iou(
        compute_mask_boxes(masks.values()), np.array([each.box.xywh for each in detections])
    )
    if segmented := {k: each.mask for k, each in enumerate(detections) if each.mask}:
        ious[:, list(segmented)] += compute_mask_iou(masks.values(), segmented.values())
        ious[:, list(segmented)] /= 2
    mismatches = [
        [d.category_id not in tracklets[id].class_votes for d in detections] for id in ids
    ]
    gains = (ious * CLASS_MISMATCH_FACTOR ** np.array(mismatches) - MIN_MATCH_IOU).clip(0)
    pairs = zip(*match_pairs(gains), strict=True)
    return {int(k): (ids[row], float(ious[row, k])) for row, k in pairs}


def is_duplicate_mask(
    mask: Mask,
    category_id: int,
    masks: Mapping[int, Mask],
    tracklets: Mapping[int, DetectorTracklet],
) -> bool:
    """Return whether `mask` repeats one of `masks`, or is a part of those of `category_id`."""
    same_class = [other for id, other in masks.items() if tracklets[id].category_id == category_id]
    if same_class and compute_region_overlap([mask], same_class)[0] > MAX_CONTAINED_FRACTION:
        return True
    return bool(masks) and bool(compute_mask_iou([mask], masks.values()).max() > MIN_LINK_IOU)
