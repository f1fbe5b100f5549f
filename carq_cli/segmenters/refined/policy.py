"""One pass of the engine over a draft, backwards or forwards."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from carq_cli.annotations import Frame
from carq_cli.mask import Mask, compute_mask_iou, compute_region_overlap
from carq_cli.media.source import DecodedFrame
from carq_cli.ops.numpy_boxes import compute_box_coverage
from carq_cli.ops.overlap_resolution import resolve_overlaps_with_priority, subtract_occluders
from carq_cli.prompts import Prompt, compute_bounding_box
from carq_cli.propagation.detections import are_masks_consistent, create_objects
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.state import TrackerState
from carq_cli.segmenters import FrameReader
from carq_cli.segmenters.joining import MIN_LINK_IOU, TrackLink
from carq_cli.segmenters.refined.anchors import TrackSpan

TOKEN_SCALE = 2.3
"""No user waits for each frame, so objects share more tokens than they do for prompts."""
AREA_HYSTERESIS = 0.7
"""An object that is being redrawn may shrink to this fraction of the budget's minimum area."""
MIN_PROMPT_SCORE = 0.9
"""The least score of a draft mask that prompts the engine, or counts against its mask."""
TRUSTED_IOU, MIN_CONTACT_IOU = 0.8, 0.1
"""With the first predicted IoU, a propagated mask overrides a draft that it overlaps at all."""
MIN_BOX_AREA_RATIO = 0.75
"""With less of the draft's box, a propagated mask is only a part of the object."""
MAX_DISAGREEMENTS = 3
"""An object is prompted again after so many confident draft masks in a row disagree."""
MAX_MISSED_FRAMES = 2
"""For how many frames a lost object is searched for. The draft will find it again."""
MAX_UNSUPPORTED_FRAMES = 50
"""For how many frames an object that the draft lacks is propagated."""
MIN_EXTENSION_IOU, MIN_EXTENSION_AREA_RATIO = 0.5, 0.4
"""Past the ends of its track, a mask needs this predicted IoU and fraction of its recent area."""
AREA_DECAY = 0.95
MAX_OCCLUDED_COVERAGE = 0.2
"""With this fraction of its box in another's, an object is behind that one."""


@dataclass
class DraftAgreement:
    """How an object's propagated masks compare with the draft's."""

    recent_area: float
    disagreement_count: int = 0
    unsupported_count: int = 0
    drift_count: int = 0


@dataclass
class PassState:
    direction: int
    """1 forwards, and −1 backwards."""
    last_index: int | None = None
    frame_count: int = 0
    tracker: TrackerState = field(default_factory=lambda: TrackerState(searches_full_frame=False))
    agreements: dict[int, DraftAgreement] = field(default_factory=dict)
    links: set[TrackLink] = field(default_factory=set)
    visible_ids: set[int] = field(default_factory=set)
    """The ids that have been left a pixel."""


@dataclass(frozen=True)
class RefinementPolicy:
    engine: PropagationEngine
    read_draft: FrameReader
    next_indices: Mapping[int, int]
    """For each frame index, the one that follows it in this pass."""
    spans: Mapping[int, TrackSpan]
    state: PassState

    @property
    def tracker(self) -> TrackerState:
        return self.state.tracker

    @property
    def _min_tracked_area(self) -> float:
        """The area in pixels below which an object that is being redrawn is released."""
        return AREA_HYSTERESIS * self.engine.budget.min_refined_area

    def plan_frame(self, decoded_frame: DecodedFrame) -> StepRequest | None:
        """Return a request with the draft's confident boxes, or None if the frame has no draft.

        It ends the objects that a user confirmed in this frame. Objects that the draft continues
        are no longer tracked once they are too small, or not among the largest.
        """
        if not (draft := self.read_draft(decoded_frame.index)):
            return None
        objects, continuing_ids = self.tracker.objects, self._get_continuing_ids(draft)
        max_rank = self.engine.budget.max_refined_objects + 2  # With hysteresis.
        for rank, id in enumerate(_sort_things(draft)):
            if id in objects and id in continuing_ids:
                area = max(draft.masks[id].area, self.state.agreements[id].recent_area)
                if area < self._min_tracked_area or rank >= max_rank:
                    del objects[id]
        confident = [id for id in draft.masks if draft.scores[id] >= MIN_PROMPT_SCORE]
        return StepRequest(
            [Prompt(id, draft.index) for id in draft.confirmed],
            {id: compute_bounding_box(draft.masks[id]) for id in confident},
            token_scale=TOKEN_SCALE,
        )

    def finish_frame(self, decoded_frame: DecodedFrame, tracked: Frame) -> Frame | None:
        """Return the draft merged with the accepted `tracked` masks, or None if it is unchanged.

        Objects that have drifted or are lost are ended, and those that need a prompt are prompted
        from the draft.
        """
        state, objects, draft = (
            self.state,
            self.tracker.objects,
            self.read_draft(decoded_frame.index),
        )
        assert draft is not None
        state.last_index, state.frame_count = draft.index, state.frame_count + 1
        masks = {
            id: mask
            for id, mask in tracked.masks.items()
            if self._review_mask(id, mask, tracked.scores[id], draft)
        }
        for id in [id for id in objects if objects[id].missed_count > MAX_MISSED_FRAMES]:
            del objects[id]
        continuing_ids = self._get_continuing_ids(draft)
        prompts = [
            self._create_prompt(id, draft, id in continuing_ids)
            for rank, id in enumerate(_sort_things(draft))
            if rank < self.engine.budget.max_refined_objects or id in objects
        ]
        for id, new in create_objects(
            self.engine, decoded_frame, list(filter(None, prompts)), TOKEN_SCALE
        ).items():
            masks[id], objects[id] = new.mask, new.state
            state.agreements[id] = DraftAgreement(new.mask.area)
        state.agreements = {id: state.agreements[id] for id in objects}
        frame = merge_into_draft(draft, masks, tracked.scores, self.spans) if masks else draft
        state.visible_ids.update(frame.masks)
        return None if frame == draft else frame

    def _get_continuing_ids(self, draft: Frame) -> Collection[int]:
        """Return the draft's ids in this pass's next frame or, if there is none, in `draft`."""
        index = self.next_indices.get(draft.index)
        following = None if index is None else self.read_draft(index)
        return (following or draft).masks.keys()

    def _review_mask(self, id: int, mask: Mask, predicted_iou: float, draft: Frame) -> bool:
        """Return whether a propagated mask is used.

        One that has drifted onto other things, or away from the detected mask, is not used. After
        `MAX_DISAGREEMENTS` of them in a row, the object is ended.
        """
        agreement = self.state.agreements[id]
        if not (drafted := draft.masks.get(id)):
            return self._review_unsupported_mask(id, mask, predicted_iou, draft)
        agreement.unsupported_count = 0
        agreement.recent_area = max(mask.area, AREA_DECAY * agreement.recent_area)
        is_consistent = are_masks_consistent(mask, drafted)
        is_in_contact = compute_mask_iou([mask], [drafted]).item() > MIN_CONTACT_IOU
        is_elsewhere = not is_in_contact and draft.scores[id] > 0
        if not is_consistent and (is_elsewhere or _is_on_other_things(id, mask, draft)):
            # Behind a pole, SAM and the detector may briefly see different parts of the object.
            agreement.drift_count += 1
            if agreement.drift_count >= MAX_DISAGREEMENTS:
                del self.tracker.objects[id]
            return False
        agreement.drift_count = 0
        is_whole = prod(mask.box[2:]) >= MIN_BOX_AREA_RATIO * prod(drafted.box[2:])
        is_trusted = predicted_iou >= TRUSTED_IOU and is_in_contact
        if is_whole and (is_trusted or is_consistent):
            agreement.disagreement_count = 0
        else:
            agreement.disagreement_count += draft.scores[id] >= MIN_PROMPT_SCORE
        return agreement.recent_area >= self._min_tracked_area

    def _review_unsupported_mask(
        self, id: int, mask: Mask, predicted_iou: float, draft: Frame
    ) -> bool:
        """Return whether to use the propagated `mask` of `id`, which `draft` lacks.

        The object is ended if the mask matches another track of its class, to which it is then
        linked; if it lies on the draft's other things; if it is unreliable outside its track's
        span; or after `MAX_UNSUPPORTED_FRAMES`. A mask behind another object of its class is not
        used.
        """
        agreement, span = self.state.agreements[id], self.spans[id]
        agreement.unsupported_count += 1
        same_class = _select_class(draft.masks, span.category_id, self.spans)
        ious = zip(
            same_class, compute_mask_iou([mask], same_class.values()).ravel().tolist(), strict=True
        )
        links = {
            TrackLink(iou, draft.index, (id, other)) for other, iou in ious if iou > MIN_LINK_IOU
        }
        self.state.links |= links
        is_supported = span.first_index <= draft.index <= span.last_index or (
            predicted_iou >= MIN_EXTENSION_IOU
            and mask.area >= MIN_EXTENSION_AREA_RATIO * agreement.recent_area
        )
        is_expired = agreement.unsupported_count > MAX_UNSUPPORTED_FRAMES
        if links or is_expired or not is_supported or _is_on_other_things(id, mask, draft):
            del self.tracker.objects[id]
            return False
        # Behind another object of its class, the mask may as well be a part of that one.
        coverages = (
            compute_box_coverage(compute_bounding_box(mask), compute_bounding_box(m))
            for m in same_class.values()
        )
        return all(coverage < MAX_OCCLUDED_COVERAGE for coverage in coverages)

    def _create_prompt(self, id: int, draft: Frame, continues: bool) -> Prompt | None:
        """Return a prompt for object `id` from its mask in `draft`, or None if it needs none.

        A confirmed mask is always a prompt. From its anchor on, a large, confident object is
        prompted if it is lost or keeps disagreeing with the draft. An untracked object is also
        prompted before a gap, when `continues` is false, unless it is large and before its anchor.
        """
        mask, span, direction = draft.masks[id], self.spans[id], self.state.direction
        tracked = self.tracker.objects.get(id)
        if id in draft.confirmed:
            return Prompt(id, draft.index, mask)
        is_past_anchor = direction * (draft.index - span.anchor_index) >= 0
        is_large = mask.area >= self.engine.budget.min_refined_area
        is_confident = draft.scores[id] >= MIN_PROMPT_SCORE or draft.index == span.anchor_index
        if is_past_anchor and is_large and is_confident:
            is_lost = tracked is None or tracked.missed_count > 1 or tracked.shot_signature
            if is_lost or self.state.agreements[id].disagreement_count >= MAX_DISAGREEMENTS:
                if draft.index == span.anchor_index and direction > 0 and span.anchor_quality:
                    return Prompt(id, draft.index, mask)  # The backward pass has redrawn it.
                return Prompt(id, draft.index, box=compute_bounding_box(mask), hint_mask=mask)
        if tracked is None and not continues and (is_past_anchor or not is_large):
            return Prompt(id, draft.index, mask)
        return None


def merge_into_draft(
    draft: Frame,
    masks: Mapping[int, Mask],
    scores: Mapping[int, float],
    spans: Mapping[int, TrackSpan],
) -> Frame:
    """Return `draft` with the redrawn `masks`, and one owner for each pixel.

    A redrawn mask takes pixels from the drafts of its class. Then stable things take precedence
    over those that flicker, and stuff has the rest. `scores` are for ids that `draft` lacks.
    """
    things = dict(masks)
    for id in [id for id in draft.masks if id > 0 and id not in masks]:
        same_class = _select_class(masks, spans[id].category_id, spans)
        things |= subtract_occluders({id: draft.masks[id]}, same_class)
    things = resolve_overlaps_with_priority(
        things, [id for id in things if spans[id].anchor_quality]
    )
    merged = (
        subtract_occluders({id: mask for id, mask in draft.masks.items() if id < 0}, things)
        | things
    )
    all_scores = {**scores, **draft.scores}
    return replace(draft, masks=merged, scores={id: all_scores[id] for id in merged})


def _is_on_other_things(id: int, mask: Mask, draft: Frame) -> bool:
    """Return whether `draft` gives most of `mask`, the mask of object `id`, to other things."""
    others = [other for other_id, other in draft.masks.items() if 0 < other_id != id]
    return bool(others) and compute_region_overlap([mask], others)[0] > MIN_LINK_IOU


def _sort_things(draft: Frame) -> list[int]:
    """Return the ids of the draft's things, largest first."""
    return sorted((id for id in draft.masks if id > 0), key=lambda id: -draft.masks[id].area)


def _select_class(
    masks: Mapping[int, Mask], category_id: int, spans: Mapping[int, TrackSpan]
) -> dict[int, Mask]:
    """Return the `masks` of the things whose category in `spans` is `category_id`."""
    return {id: m for id, m in masks.items() if id > 0 and spans[id].category_id == category_id}
