"""Selection of each keyframe's input scale from the size of the objects in view.

The trunk's time is proportional to the input's pixels, and large objects need few. The scale is a
function of the state after the previous keyframe. The network's threads run ahead of that state on
a predicted scale, and a wrong prediction is encoded again, so it never changes the result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from carq_cli.ops.numpy_boxes import compute_box_area, compute_box_iou
from carq_cli.segmenters.queries.detect import MIN_CONSISTENT_IOU
from carq_cli.segmenters.queries.encoder import (
    WORKER_COUNT,
    EncodedGroup,
    KeyframeEncoder,
    PreparedGroup,
)
from carq_cli.tracking.detections import Detection, remove_duplicate_detections

REDUCED_SCALES = 8 / 15, 10 / 15, 12 / 15
"""In ascending order. They turn a short side of 480 pixels into 256, 320 and 384."""
MIN_RELATIVE_SIDE = 4 / 3
"""The minimum side of an object in a reduced input, over the network's `reliable_side`."""
# A keyframe's required scale applies for this long, and to at least this many later keyframes.
HOLD_SECONDS = 0.7
HOLD_KEYFRAME_COUNT = WORKER_COUNT + 1
# Small objects that enter are found by full-size passes, which are at most this far apart. With the
# time to confirm a track, this is within the range of `backtracking`.
MAX_FULL_SIZE_INTERVAL_SECONDS = 0.7
MAX_FULL_SIZE_INTERVAL_FRAMES = 20
TRACING_SECONDS = 1.5
"""Confirmed tracks are traced back for this long after a reduced keyframe."""


@dataclass
class InputScaleState:
    """What recent keyframes require of the next one. The field names are stored in the journal."""

    requirements: list[tuple[float, float]] = field(default_factory=list)
    """The time and the required scale of each recent keyframe, oldest first."""
    objects: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """The box and the full-size appearance of each object in the latest keyframe."""
    full_size_time: float = 0.0
    """The time of the latest full-size keyframe."""
    reduced_time: float = -math.inf
    """The time of the latest reduced keyframe."""
    reduced_frame_count: int = 0
    """The number of frames since the latest full-size keyframe."""

    def select_scale(self, group: PreparedGroup) -> float:
        """Return the input scale for `group`, which follows the latest keyframe."""
        time = group.frames[-1].time
        if (
            group.flow is None
            or len(self.requirements) < HOLD_KEYFRAME_COUNT
            or abs(time - self.full_size_time) >= MAX_FULL_SIZE_INTERVAL_SECONDS
            or self.reduced_frame_count + len(group.frames) >= MAX_FULL_SIZE_INTERVAL_FRAMES
        ):
            return 1.0
        return max(scale for _, scale in self._list_held_requirements(time))

    def record_keyframe(self, group: PreparedGroup, required_scale: float) -> None:
        """Advance past `group`, whose objects need at least `required_scale`."""
        time = group.frames[-1].time
        self.requirements = [*self._list_held_requirements(time), (time, required_scale)]
        if group.scale < 1:
            self.reduced_time = time
            self.reduced_frame_count += len(group.frames)
        else:
            self.full_size_time, self.reduced_frame_count = time, 0

    def needs_tracing(self, time: float) -> bool:
        """Return whether a reduced keyframe shortly before `time` may have missed an object."""
        return abs(time - self.reduced_time) < TRACING_SECONDS

    def _list_held_requirements(self, time: float) -> list[tuple[float, float]]:
        """Return the `requirements` that still apply to a keyframe at `time` seconds."""
        older = self.requirements[:-HOLD_KEYFRAME_COUNT]
        held = [(t, scale) for t, scale in older if 0 < time - t < HOLD_SECONDS]
        return held + self.requirements[-HOLD_KEYFRAME_COUNT:]


class InputScaler:
    """Applies and updates `state` for the keyframes of `encoder`, if `is_enabled`.

    `threshold` is the minimum score of an object.
    """

    def __init__(
        self, encoder: KeyframeEncoder, state: InputScaleState, threshold: float, is_enabled: bool
    ) -> None:
        self.encoder, self.state = encoder, state
        self.is_enabled, self.threshold = is_enabled, threshold
        self._pending: list[PreparedGroup] = []

    def predict_scale(self, group: PreparedGroup) -> PreparedGroup:
        """Return `group` with the scale that it will get, unless an earlier one needs more.

        Call this on consecutive groups, and `start_group` on each when it has been encoded.
        """
        if not self.is_enabled:
            return group
        forecast = replace(self.state)
        for pending in self._pending:
            forecast.record_keyframe(pending, required_scale=0)
        self._pending.append(group._replace(scale=forecast.select_scale(group)))
        return self._pending[-1]

    def start_group(self, encoded: EncodedGroup) -> EncodedGroup:
        """Return the next group, `encoded`, encoded again if its scale was predicted wrongly."""
        if not self.is_enabled:
            return encoded
        del self._pending[:1]
        scale = self.state.select_scale(encoded.group)
        return self._verify_objects(
            encoded if encoded.group.scale == scale else self._encode_at_scale(encoded.group, scale)
        )

    def encode_group(self, group: PreparedGroup) -> EncodedGroup:
        """Encode `group`, which follows the latest keyframe, at the scale that `state` selects."""
        scale = self.state.select_scale(group) if self.is_enabled else 1.0
        return self._verify_objects(self._encode_at_scale(group, scale))

    def record_objects(self, group: PreparedGroup, tracked: Sequence[Detection]) -> None:
        """Update `state` with the `tracked` detections in the keyframe of `group`."""
        if self.is_enabled:
            self.state.record_keyframe(group, self._compute_required_scale(tracked))
            self.state.objects = [(d.box, d.appearance) for d in tracked]

    def _compute_required_scale(self, detections: Sequence[Detection]) -> float:
        """Return the smallest scale that suffices to follow `detections`, or 1 if there is none."""
        if not detections or any(
            a.label == b.label and compute_box_iou(a.box, b.box) > 0  # These need appearances.
            for a, b in combinations(detections, 2)
        ):
            return 1.0
        area = min(float(compute_box_area(d.box)) for d in detections)
        side = math.sqrt(area * math.prod(self.encoder.size))
        min_side = MIN_RELATIVE_SIDE * self.encoder.network.config.reliable_side
        return next((x for x in REDUCED_SCALES if x * side >= min_side), 1.0)

    def _verify_objects(self, encoded: EncodedGroup) -> EncodedGroup:
        """Return `encoded`, or its full-size encoding if a reduced input shows other objects."""
        group, output, state = encoded.group, encoded.detector_output, self.state
        if group.scale == 1 or output is None:
            return encoded
        detections = remove_duplicate_detections(
            output.detections, *group.frames[-1].thumbnail.shape
        )
        if continued := continue_objects(state.objects, detections, self.threshold):
            return encoded._replace(detector_output=output._replace(detections=continued))
        state.requirements = [*state.requirements[:-1], (state.requirements[-1][0], 1.0)]
        return self._encode_at_scale(group, 1.0)

    def _encode_at_scale(self, group: PreparedGroup, scale: float) -> EncodedGroup:
        """Encode the keyframe of `group` at `scale`, and wait for the result."""
        encoder = self.encoder
        return encoder.call_on_network_thread(lambda: encoder([group._replace(scale=scale)]))[0]


def continue_objects(
    objects: Sequence[tuple[np.ndarray, np.ndarray]],
    detections: Sequence[Detection],
    threshold: float,
) -> list[Detection]:
    """Return the `detections` that continue `objects` (box, appearance), with those appearances.

    Features change with the input scale, so a reduced input's appearances would mislead the
    tracker. The result is empty if an object is missing, or if a new one reaches `threshold`.
    """
    if not detections:
        return []
    boxes, appearances = zip(*objects, strict=True)
    ious = compute_box_iou(np.stack(boxes)[:, None], [d.box for d in detections])
    matches = dict(zip(ious.argmax(1).tolist(), appearances, strict=True))
    if (
        len(matches) < len(objects)
        or ious.max(1).min() < MIN_CONSISTENT_IOU
        or any(d.score >= threshold for k, d in enumerate(detections) if k not in matches)
    ):
        return []
    return [replace(detections[k], appearance=matches[k]) for k in sorted(matches)]
