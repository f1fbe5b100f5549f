"""A constant-velocity model of each object's position and extent, in frame pixels."""

from dataclasses import dataclass

import numpy as np

from carq_cli.ops.numpy_boxes import enclose_boxes, expand_box
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.regions import RegionTarget

MIN_SIZE_DECAY, MIN_AREA_DECAY = 0.97, 0.75
"""The expected size and area shrink at most by these factors per frame. A crop that shrank with a
partly occluded object would exclude the rest of it for good."""
OCCLUDED_MARGIN_RATIO = 0.8
"""The part of an object's expected size that its mask lacks may lie on either side of the mask."""
VELOCITY_GAIN, CONTACT_VELOCITY_GAIN = 0.6, 0.4
THICKNESS_GAIN, CONTACT_AREA_GAIN, MIN_CONTACT_GAIN = 0.3, 0.1, 0.03
UNKNOWN_MOTION_MARGIN, MAX_MOTION_MARGIN = 0.15, 0.75
"""While its motion is unknown, an object may move by this fraction of its size per frame."""
MAX_COASTING_FRAMES = 15
"""For how many frames without a mask the position is extrapolated."""
CONTACT_AREA_RATIOS = 0.8, 0.97
"""Next to a look-alike, a mask with the first fraction of the expected area says nothing of the
position, and one with the second is trusted in full."""


@dataclass
class MotionState:
    box: np.ndarray
    """Left, top, right and bottom of the last mask."""
    center: np.ndarray
    """The estimated centroid in the last frame."""
    covariance: np.ndarray
    """[2, 2], of the mask's pixels."""
    extent: np.ndarray
    """The box of the whole object, relative to its centroid."""
    size: np.ndarray
    """The expected width and height."""
    area: float
    thickness: float
    velocity: np.ndarray | None = None
    """Pixels per frame. None until the object has been seen twice."""
    missed_count: int = 0

    @classmethod
    def from_mask(cls, mask: MaskCrop) -> "MotionState":
        """Return the state of an object that is first seen as `mask`."""
        box, (center, covariance) = mask.box, mask.moments
        extent, size = box - np.tile(center, 2), box[2:] - box[:2]
        return cls(
            box, center, covariance, extent, size, float(mask.area), mask.compute_thickness()
        )

    def predict_shift(self) -> np.ndarray:
        """Return the expected displacement [2] since the last mask.

        It is zero while the velocity is unknown, and stops growing at `MAX_COASTING_FRAMES`.
        """
        if self.velocity is None:
            return np.zeros(2)
        return self.velocity * min(self.missed_count + 1, MAX_COASTING_FRAMES)

    def predict_center(self) -> np.ndarray:
        """Return the expected centroid [2] in the next frame."""
        return self.center + self.predict_shift()

    def predict_target(self) -> RegionTarget:
        """Return where to look for the object in the next frame."""
        middle = (self.box[:2] + self.box[2:]) / 2 + self.predict_shift()
        visible_size = self.box[2:] - self.box[:2]
        reach = visible_size / 2 + OCCLUDED_MARGIN_RATIO * (self.size - visible_size)
        box = enclose_boxes(np.concatenate([middle - reach, middle + reach]), self.box)
        if self.velocity is None or self.missed_count:
            margin = min(UNKNOWN_MOTION_MARGIN * (1 + self.missed_count), MAX_MOTION_MARGIN)
            box = expand_box(box, margin)
        return RegionTarget(box, self.thickness)

    def can_reach(self, mask: MaskCrop, frame_size: np.ndarray) -> bool:
        """Return whether the object can have moved to `mask` since its last one.

        An object that left the frame can return only near where it left.
        """
        gaps = np.maximum(mask.box[:2] - self.box[2:], self.box[:2] - mask.box[2:]).clip(0)
        distance, size = np.hypot(*gaps), self.size.max()
        shifted = (self.box + np.tile(self.predict_shift(), 2)).reshape(2, 2)
        has_left = (shifted[0] <= 0).any() or (shifted[1] >= frame_size).any()
        if has_left and self.missed_count:
            return bool(distance <= max(size, frame_size.min() / 4))
        if self.velocity is None:
            return True
        speed = max(2 * np.hypot(*self.velocity), size / 2)
        return bool(distance <= size + speed * (self.missed_count + 1))

    def constrain_center(self, center: np.ndarray, box: np.ndarray) -> np.ndarray:
        """Return the point nearest to `center` at which the object fits in `box`, or covers it."""
        bounds = (box - self.extent).reshape(2, 2)
        return center.clip(bounds.min(0), bounds.max(0))

    def update_from_mask(self, mask: MaskCrop, contact_center: np.ndarray | None = None) -> None:
        """Correct the estimate with this frame's `mask`.

        `contact_center` is the expected centroid of an object that touches a look-alike. Its mask
        may then be partial, and only constrains its position.
        """
        (centroid, covariance), predicted = mask.moments, self.predict_center()
        center, gain, velocity_gain = centroid, 1.0, VELOCITY_GAIN
        if contact_center is None:
            self.area = max(float(mask.area), MIN_AREA_DECAY * self.area)
        else:
            area_ratio = min(mask.area / self.area, self.area / mask.area)
            gain = float(np.interp(area_ratio, CONTACT_AREA_RATIOS, (MIN_CONTACT_GAIN, 1)))
            center = self.constrain_center(contact_center, mask.box)
            center, velocity_gain = center + gain * (centroid - center), CONTACT_VELOCITY_GAIN
            self.area += CONTACT_AREA_GAIN * gain * (mask.area - self.area)
        correction = (center - predicted) / (self.missed_count + 1)
        if self.velocity is None:
            self.velocity = correction
        else:
            self.velocity = self.velocity + velocity_gain * correction
        self.covariance = self.covariance + gain * (covariance - self.covariance)
        self.extent = self.extent + gain * (mask.box - np.tile(centroid, 2) - self.extent)
        shrunk_size = (1 - gain * (1 - MIN_SIZE_DECAY)) * self.size
        self.size = np.maximum(mask.box[2:] - mask.box[:2], shrunk_size)
        self.thickness += THICKNESS_GAIN * gain * (mask.compute_thickness() - self.thickness)
        self.box, self.center, self.missed_count = mask.box, center, 0
