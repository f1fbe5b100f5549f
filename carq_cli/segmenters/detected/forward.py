"""The forward pass: on key frames, detections start objects, support them or prompt them again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from carq_cli.annotations import Frame
from carq_cli.mask import Mask
from carq_cli.media.frame_range import get_playback_time
from carq_cli.media.source import DecodedFrame
from carq_cli.ops.overlap_resolution import resolve_overlaps_with_priority
from carq_cli.ops.shot_boundaries import ShotSignature, are_in_same_shot
from carq_cli.prompts import Prompt
from carq_cli.propagation.detections import MIN_AGREEMENT_IOU, create_objects
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.state import TrackerState
from carq_cli.segmenters.detected.detector import FrameDetection, FrameDetector, is_class_selected
from carq_cli.segmenters.detected.tracklets import (
    DetectorTracklet,
    is_duplicate_mask,
    match_detections,
)

KEYFRAME_INTERVAL, KEYFRAME_SECONDS = 3, 0.3
"""A key frame is due after either."""
MAX_CONFIRMATION_SECONDS = 0.6
"""Key frames that are further apart cannot confirm each other's objects."""
MIN_TIMEOUT, MAX_TIMEOUT = 0.4, 2.0
"""An object may go undetected for as long as it had been detected, within these seconds."""
MIN_BOX_AREA_RATIO = 0.7
"""With less of the detector's box, a propagated mask is only a part of the object."""
MAX_DISAGREEMENTS = 3


@dataclass
class TrackRegistry:
    """All that the forward pass carries from one frame to the next."""

    tracker: TrackerState = field(default_factory=lambda: TrackerState(searches_full_frame=False))
    active: dict[int, DetectorTracklet] = field(default_factory=dict)
    ended: dict[int, DetectorTracklet] = field(default_factory=dict)
    """Those that ever reached the threshold."""
    last_masks: dict[int, Mask] = field(default_factory=dict)
    """Of each active object."""
    next_id: int = 1
    last_index: int = -1
    shot_starts: list[int] = field(default_factory=list)
    frames_to_keyframe: int = 0
    keyframe_time: float = 0.0
    keyframe_count: int = 0
    """In this shot."""

    def end_tracklets(self, ids: Sequence[int], threshold: float) -> None:
        """Stop tracking `ids`, and keep those that had a detection scoring `threshold`."""
        for id in ids:
            self.tracker.objects.pop(id, None)
            tracklet = self.active.pop(id)
            if self.last_masks.pop(id, None) and tracklet.top_scores[0] >= threshold:
                self.ended[id] = tracklet

    def end_shot(self, threshold: float) -> None:
        """End every active tracklet as `end_tracklets` does, and make the next frame a keyframe.

        If the shot had only one keyframe, a single detection confirms a tracklet.
        """
        for tracklet in self.active.values() if self.keyframe_count == 1 else ():
            tracklet.waive_confirmation()
        self.end_tracklets(list(self.active), threshold)
        self.frames_to_keyframe = self.keyframe_count = 0


@dataclass(frozen=True)
class DetectionPolicy:
    detector: FrameDetector
    engine: PropagationEngine
    state: TrackRegistry

    @property
    def tracker(self) -> TrackerState:
        return self.state.tracker

    def plan_frame(self, decoded_frame: DecodedFrame) -> StepRequest:
        """Return a request without prompts. At a cut, first end all tracklets and start a shot."""
        previous, current = (
            self.tracker.shot_signature,
            ShotSignature.from_image(decoded_frame.pixels),
        )
        is_cut = previous and not current.is_blank and not are_in_same_shot(previous, current)
        if is_cut or not self.state.shot_starts:
            self.state.shot_starts.append(decoded_frame.index)
            self.state.end_shot(self.detector.threshold)
        return StepRequest(is_same_shot=True, shot_signature=current)

    def finish_frame(self, decoded_frame: DecodedFrame, tracked: Frame) -> Frame:
        """Return `tracked` with disjoint masks, after running the detector if a keyframe is due.

        Detections start, support or prompt tracklets again, and tracklets that time out are ended.
        """
        state, time = self.state, get_playback_time(decoded_frame.index, decoded_frame.time)
        masks, scores = dict(tracked.masks), dict(tracked.scores)
        state.last_masks |= masks
        state.frames_to_keyframe -= 1
        if state.frames_to_keyframe <= 0 or time - state.keyframe_time >= KEYFRAME_SECONDS:
            detections = self.detect_objects(decoded_frame, masks)
            replacements = self._update_tracklets(detections, masks, time)
            self._prompt_objects(decoded_frame, replacements, masks, scores)
            self._finish_keyframe(time)
        masks = self._resolve_overlaps({id: m for id, m in masks.items() if id in state.active})
        for id, mask in masks.items():
            state.last_masks[id] = mask
            state.active[id].record_mask(decoded_frame.index, state.last_index)
        state.last_index = decoded_frame.index
        return replace(tracked, masks=masks, scores={id: scores[id] for id in masks})

    def detect_objects(
        self, decoded_frame: DecodedFrame, masks: dict[int, Mask]
    ) -> Sequence[FrameDetection]:
        """Return the detections in a keyframe. An override may use or remove tracked `masks`."""
        return self.detector(decoded_frame)

    def _update_tracklets(
        self, detections: Sequence[FrameDetection], masks: Mapping[int, Mask], time: float
    ) -> dict[int, FrameDetection]:
        """Add each of `detections` to its matching tracklet or to a new one, or else ignore it.

        Returns the detections to prompt with, by id: those of objects that have no mask in `masks`,
        or whose mask has disagreed with `MAX_DISAGREEMENTS` confident detections.
        """
        state, replacements = self.state, {}
        matches = match_detections(state.last_masks | dict(masks), state.active, detections)
        for index, detection in enumerate(detections):
            if index in matches:
                id, iou = matches[index]
            elif self._is_new_object(detection, masks):
                id, iou, state.next_id = state.next_id, 0.0, state.next_id + 1
                state.active[id] = DetectorTracklet(time, time)
            else:
                continue
            tracklet = state.active[id]
            tracklet.add_detection(detection, time)
            min_box_area = MIN_BOX_AREA_RATIO * prod(detection.box.xywh[2:])
            if iou >= MIN_AGREEMENT_IOU and id in masks and prod(masks[id].box[2:]) >= min_box_area:
                tracklet.disagreement_count = 0
            else:
                tracklet.disagreement_count += detection.score >= self.detector.threshold
            if id not in masks or tracklet.disagreement_count >= MAX_DISAGREEMENTS:
                tracklet.disagreement_count, replacements[id] = 0, detection
        return replacements

    def _is_new_object(self, detection: FrameDetection, masks: Mapping[int, Mask]) -> bool:
        """Return whether `detection` is confident, of a selected class, and not a duplicate.

        Only a detection with a mask can be a duplicate, of one of `masks`.
        """
        detector, mask, category_id = self.detector, detection.mask, detection.category_id
        if detection.score < detector.threshold or not is_class_selected(detector, category_id):
            return False
        return not (mask and is_duplicate_mask(mask, category_id, masks, self.state.active))

    def _prompt_objects(
        self,
        decoded_frame: DecodedFrame,
        detections: Mapping[int, FrameDetection],
        masks: dict[int, Mask],
        scores: dict[int, float],
    ) -> None:
        """Draw `detections` into `masks` and `scores`, and track them from this frame.

        An empty or duplicate mask is discarded, along with its tracklet if that never had a mask.
        """
        active, objects = self.state.active, self.tracker.objects
        for id in detections:
            objects.pop(id, None)
            masks.pop(id, None)
        prompts = [
            Prompt(id, decoded_frame.index, box=d.box, hint_mask=d.mask)
            for id, d in detections.items()
        ]
        created = create_objects(self.engine, decoded_frame, prompts)
        for id in detections:
            new = created.get(id)
            if new and not is_duplicate_mask(new.mask, active[id].category_id, masks, active):
                masks[id], scores[id], objects[id] = new
            elif id not in self.state.last_masks:
                del active[id]

    def _finish_keyframe(self, time: float) -> None:
        """Schedule the next key frame, and end the objects that have timed out.

        If the previous keyframe is over `MAX_CONFIRMATION_SECONDS` before `time`, a single
        detection confirms each active tracklet.
        """
        state = self.state
        if state.last_index >= 0 and time - state.keyframe_time > MAX_CONFIRMATION_SECONDS:
            for tracklet in state.active.values():
                tracklet.waive_confirmation()
        state.frames_to_keyframe, state.keyframe_time = KEYFRAME_INTERVAL, time
        state.keyframe_count += 1
        expired = [
            id
            for id, t in state.active.items()
            if time - t.last_time > min(max(t.last_time - t.first_time, MIN_TIMEOUT), MAX_TIMEOUT)
        ]
        state.end_tracklets(expired, self.detector.threshold)

    def _resolve_overlaps(self, masks: Mapping[int, Mask]) -> dict[int, Mask]:
        """Make the masks disjoint. Confirmed tracks have priority over unconfirmed ones."""
        active, detector = self.state.active, self.detector
        confirmed = [id for id in masks if active[id].score >= detector.threshold]
        return resolve_overlaps_with_priority(
            masks, [id for id in confirmed if is_class_selected(detector, active[id].category_id)]
        )
