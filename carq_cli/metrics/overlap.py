"""Areas and intersections of ground-truth and predicted tracks, computed on the RLE masks."""

from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from carq_cli.annotations import Video
from carq_cli.mask import Mask, compute_mask_areas, compute_mask_iou

Masks = Mapping[int, Mask]
"""One frame's masks, by track id."""


def pair_frame_masks(truth: Video, predicted: Video) -> Iterator[tuple[Masks, Masks]]:
    """Yield the masks of each labelled frame of `truth`, and those of `predicted` at its index.

    The frames of both videos must be sorted by index.
    """
    predicted_frames = iter(predicted.frames)
    candidate = next(predicted_frames, None)
    for frame in (frame for frame in truth.frames if frame.labelled):
        while candidate and candidate.index < frame.index:
            candidate = next(predicted_frames, None)
        if candidate and candidate.index == frame.index:
            yield frame.masks, candidate.masks
            candidate = next(predicted_frames, None)
        else:
            yield frame.masks, {}


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator` / `denominator` elementwise, with 0/0 = 0."""
    return numerator / np.where(denominator > 0, denominator, 1)


@dataclass
class PixelCounts:
    """Pixel counts by track id, in one frame or summed over several."""

    true_areas: dict[int, int] = field(default_factory=dict)
    predicted_areas: dict[int, int] = field(default_factory=dict)
    intersections: dict[tuple[int, int], int] = field(default_factory=dict)
    """By (ground-truth id, predicted id). Disjoint pairs are omitted."""

    @classmethod
    def from_masks(cls, true_masks: Masks, predicted_masks: Masks) -> "PixelCounts":
        """Count the areas and intersections of one frame's `true_masks` and `predicted_masks`."""
        true_areas, predicted_areas = (
            dict(zip(masks, compute_mask_areas(masks.values()), strict=True))
            for masks in (true_masks, predicted_masks)
        )
        ious = compute_mask_iou(true_masks.values(), predicted_masks.values())
        true_ids, predicted_ids, intersections = list(true_masks), list(predicted_masks), {}
        for row, column in np.argwhere(ious).tolist():
            true_id, predicted_id = true_ids[row], predicted_ids[column]
            iou = float(ious[row, column])
            area_sum = true_areas[true_id] + predicted_areas[predicted_id]
            intersections[true_id, predicted_id] = round(iou * area_sum / (1 + iou))
        return cls(true_areas, predicted_areas, intersections)

    @classmethod
    def sum_frames(cls, frames: Collection["PixelCounts"]) -> "PixelCounts":
        """Return the sum of the counts of `frames`."""
        total = cls()
        for frame in frames:
            total.add_counts(frame)
        return total

    def add_counts(self, other: "PixelCounts") -> None:
        """Add each count of `other` to this object, in place."""
        for sums, counts in zip(vars(self).values(), vars(other).values(), strict=True):
            for key, count in counts.items():
                sums[key] = sums.get(key, 0) + count

    def compute_iou(self, true_id: int, predicted_id: int) -> float:
        """Return the IoU of the tracks `true_id` and `predicted_id` over the counted frames."""
        if not (intersection := self.intersections.get((true_id, predicted_id), 0)):
            return 0
        area_sum = self.true_areas[true_id] + self.predicted_areas[predicted_id]
        return intersection / (area_sum - intersection)

    def count_covered_pixels(self, true_ids: Container[int]) -> Counter[int]:
        """Return how many pixels of each predicted track lie on the tracks in `true_ids`."""
        sums: Counter[int] = Counter()
        for (true_id, predicted_id), count in self.intersections.items():
            sums[predicted_id] += count * (true_id in true_ids)
        return sums
