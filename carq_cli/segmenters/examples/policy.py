"""The forward pass of a search by example: when to search, and which tracks stay supported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from carq_cli.mask import Mask
from carq_cli.media.frame_range import get_playback_time
from carq_cli.media.source import DecodedFrame
from carq_cli.prompts import compute_bounding_box
from carq_cli.propagation.request import StepRequest
from carq_cli.segmenters.detected.detector import FrameDetection
from carq_cli.segmenters.detected.forward import KEYFRAME_INTERVAL, DetectionPolicy
from carq_cli.segmenters.examples.detector import ExampleDetector, to_detection
from carq_cli.segmenters.examples.known_classes import exceeds_detection
from carq_cli.segmenters.examples.search import (
    DETECTION_TOKENS,
    Candidate,
    SearchMemory,
    are_overlapping,
)

MAX_SEARCH_INTERVAL_SECONDS = 1.0
SEARCH_TOKENS_PER_OBJECT, MIN_BUDGETED_OBJECTS = 50, 2
"""Each frame adds this many tokens per tracked object to the budget for searching."""
MIN_SUPPORT_RATIO = 0.75
"""A track stays active while its score is this fraction of the threshold."""
MAX_AREA_GROWTH, MAX_SCORE_DROP = 3.0, 0.1
"""A mask that has both grown and lost score by more than this has drifted off its object."""
MAX_GALLERY_SIZE, MAX_GALLERY_SIMILARITY = 48, 0.85
"""An object joins its class's gallery unless it is this similar to a member."""


@dataclass
class SearchState:
    last_time: float | None = None
    """The seconds at which the last search ran."""
    token_debt: int = 0
    """The cost of the last search, less the budget of the frames since."""
    detection_debt: int = 0
    """The same for the default model alone, which is cheaper and so runs between searches too."""
    remaining_count: int | None = None
    """The frames after the current one, if they are known to be at most `KEYFRAME_INTERVAL`."""
    verified_ids: set[int] = field(default_factory=set)
    """The confirmed tracks that resembled the examples when they were last scored."""
    last_accepted: dict[int, tuple[int, float]] = field(default_factory=dict)
    """By track id: the area and score of its last mask that reached the threshold."""
    memory: SearchMemory = field(default_factory=SearchMemory)


@dataclass(frozen=True)
class ExamplePolicy(DetectionPolicy):
    """On each keyframe, scores the tracks that are in doubt. On some, it also searches."""

    detector: ExampleDetector
    search_state: SearchState
    get_excluded_masks: Callable[[int], Sequence[Mask]]
    """Returns the objects in a frame that are already annotated, given its index."""

    def plan_frame(self, decoded_frame: DecodedFrame) -> StepRequest:
        """Plan as `DetectionPolicy` does, and schedule the searches that the budget may miss.

        One is in an example's own frame. The other is in the last frame whose objects a later
        keyframe can confirm.
        """
        budget = SEARCH_TOKENS_PER_OBJECT * max(len(self.tracker.objects), MIN_BUDGETED_OBJECTS)
        self.search_state.token_debt -= budget
        self.search_state.detection_debt -= budget
        remaining_count = self.search_state.remaining_count
        if remaining_count == KEYFRAME_INTERVAL or self.detector.get_example_masks(decoded_frame):
            self.state.frames_to_keyframe = self.search_state.token_debt = 0
        elif remaining_count == 0:
            self.state.frames_to_keyframe = 0
        return super().plan_frame(decoded_frame)

    def detect_objects(
        self, decoded_frame: DecodedFrame, masks: dict[int, Mask]
    ) -> list[FrameDetection]:
        """Return a detection for each of the tracked `masks` that is supported, and new objects.

        A mask that has drifted, or that a new one replaces, is removed from `masks`, so that its
        track is prompted again.
        """
        state, active = self.search_state, self.state.active
        time = get_playback_time(decoded_frame.index, decoded_frame.time)
        is_due = self._is_search_due(masks, time)
        state.verified_ids = set() if is_due else state.verified_ids & masks.keys()
        search = self.detector.create_search(decoded_frame, state.memory)
        # Scoring an unverified track runs the default model anyway.
        if is_detecting := is_due or state.detection_debt <= 0 or state.verified_ids < masks.keys():
            state.detection_debt = DETECTION_TOKENS
            for id in [id for id in masks if exceeds_detection(masks[id], search.known_objects)]:
                self._remove_mask(id, masks)
        ids = [id for id in masks if id not in state.verified_ids]
        tracked = dict(zip(ids, search.score_masks([masks[id] for id in ids]), strict=True))
        for id in [id for id in ids if self._has_drifted(id, tracked[id])]:
            self._remove_mask(id, masks)
            del tracked[id]
        # A score of 0 keeps a track active, and changes neither its class nor its score.
        detections = [
            FrameDetection(0, active[id].category_id, compute_bounding_box(mask), mask)
            for id, mask in masks.items()
            if id in state.verified_ids
        ]
        excluded, found = self.get_excluded_masks(decoded_frame.index), []
        if is_due:
            seeds = search.score_masks(self.detector.get_example_masks(decoded_frame))
            found = search.find_objects(list(tracked.values()), seeds, excluded)
            state.last_time, state.token_debt = time, search.token_count
            state.last_accepted = {id: x for id, x in state.last_accepted.items() if id in active}
        elif is_detecting:
            found = search.find_known_objects([*excluded, *masks.values()])
        for id, candidate in tracked.items():
            if are_overlapping(candidate.mask, [each.mask for each in found]):
                self._remove_mask(id, masks)
            elif self._verify_track(id, candidate) and not are_overlapping(
                candidate.mask, excluded
            ):
                detections.append(to_detection(candidate))
        return [*detections, *map(to_detection, found)]

    def _remove_mask(self, id: int, masks: dict[int, Mask]) -> None:
        """Remove track `id` from `masks`, and stop propagating it until it is detected again."""
        del masks[id], self.tracker.objects[id]
        self.search_state.verified_ids.discard(id)

    def _has_drifted(self, id: int, candidate: Candidate) -> bool:
        """Return whether `candidate`, the scored mask of track `id`, has spread off its object."""
        area, score = self.search_state.last_accepted.get(id, (0, 0.0))
        has_grown = candidate.mask.area > MAX_AREA_GROWTH * area
        return has_grown and not candidate.is_detected and candidate.score < score - MAX_SCORE_DROP

    def _is_search_due(self, masks: Mapping[int, Mask], time: float) -> bool:
        """Return whether to search at `time` seconds, where the tracked objects have `masks`.

        That is at the start of a shot, when the budget or the interval allows, and when a verified
        object has just been lost.
        """
        state = self.search_state
        return (
            state.last_time is None
            or self.state.keyframe_count == 0
            or state.token_debt <= 0
            or time - state.last_time >= MAX_SEARCH_INTERVAL_SECONDS
            or not state.verified_ids <= masks.keys()
        )

    def _verify_track(self, id: int, candidate: Candidate) -> bool:
        """Return whether `candidate`, the scored mask of track `id`, still resembles the examples.

        If so, and if the track is confirmed, it is not scored again until the next search, and its
        descriptor may join the gallery.
        """
        threshold, state = self.detector.threshold, self.search_state
        if candidate.score < MIN_SUPPORT_RATIO * threshold:
            return False
        if candidate.score >= threshold:
            state.last_accepted[id] = candidate.mask.area, candidate.score
        if self.state.active[id].score >= threshold:
            state.verified_ids.add(id)
            row = candidate.descriptor[None].astype(np.float32)
            gallery = state.memory.gallery
            members = gallery.get(candidate.category_id, row[:0])
            is_novel = (members @ row[0]).max(initial=0) < MAX_GALLERY_SIMILARITY
            if is_novel and self.detector.prototypes.classify_object(row[0], {})[1] >= threshold:
                gallery[candidate.category_id] = np.vstack([members, row])[-MAX_GALLERY_SIZE:]
        return True
