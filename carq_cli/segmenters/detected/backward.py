"""The backward pass: from each object's first detection, and from the end of each gap in it."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from carq_cli.annotations import Frame
from carq_cli.mask import Mask, compute_mask_iou
from carq_cli.media.source import DecodedFrame
from carq_cli.ops.overlap_resolution import subtract_occluders
from carq_cli.prompts import Prompt
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.state import TrackerState
from carq_cli.segmenters import FrameReader
from carq_cli.segmenters.detected.tracklets import DetectorTracklet, is_duplicate_mask
from carq_cli.segmenters.joining import MIN_LINK_IOU, TrackLink

MAX_MISSED_FRAMES = 2
MAX_IDLE_FRAMES = 8
"""With nothing to track for longer, seeking is quicker than decoding."""


class Gap(NamedTuple):
    """Object `id` is propagated back from frame `origin`, and stops after frame `limit`."""

    origin: int
    limit: int
    id: int


@dataclass
class GapFillingState:
    pending_gaps: list[Gap]
    """Ascending."""
    tracker: TrackerState = field(default_factory=lambda: TrackerState(searches_full_frame=False))
    active_gaps: dict[int, Gap] = field(default_factory=dict)
    last_index: int = -1
    """The earliest frame that is done."""
    links: list[TrackLink] = field(default_factory=list)
    """Objects that were propagated back to where another had ended."""


def find_gaps(tracklets: Mapping[int, DetectorTracklet], shot_starts: Sequence[int]) -> list[Gap]:
    """Return the ranges in which the tracklets lack a mask, ascending. None crosses a cut."""
    gaps = (
        Gap(origin, max(last_index, shot_starts[bisect_right(shot_starts, origin) - 1] - 1), id)
        for id, tracklet in tracklets.items()
        for last_index, origin in tracklet.gaps
    )
    return sorted(gap for gap in gaps if gap.origin > gap.limit + 1)


@dataclass(frozen=True)
class GapFillingPolicy:
    tracklets: Mapping[int, DetectorTracklet]
    """Those that are kept."""
    stride: int
    read_frame: FrameReader
    state: GapFillingState

    @property
    def tracker(self) -> TrackerState:
        return self.state.tracker

    def get_pending_indices(self) -> range:
        """Return the ascending frame indices up to the next one to process, or none if finished.

        That frame precedes the last one done if an object is tracked, or else ends the next gap.
        """
        if self.tracker.objects:
            last = self.state.last_index - self.stride
        elif self.state.pending_gaps:
            last = self.state.pending_gaps[-1].origin
        else:
            return range(0)
        return range(last % self.stride, last + 1, self.stride)

    def is_idle(self) -> bool:
        """Return whether nothing is tracked now or in the next few frames."""
        gaps, horizon = self.state.pending_gaps, MAX_IDLE_FRAMES * self.stride
        return not (
            self.tracker.objects or (gaps and gaps[-1].origin >= self.state.last_index - horizon)
        )

    def plan_frame(self, decoded_frame: DecodedFrame) -> StepRequest:
        """Start the gaps that end at this frame, and return their objects' masks as prompts."""
        state, index, prompts = self.state, decoded_frame.index, []
        old = self.read_frame(index)
        while state.pending_gaps and state.pending_gaps[-1].origin >= index:
            origin, limit, id = gap = state.pending_gaps.pop()
            if old and origin == index and id in old.masks and index - self.stride > limit:
                self.tracker.objects.pop(id, None)
                state.active_gaps[id] = gap
                prompts.append(Prompt(id, index, old.masks[id]))
        return StepRequest(prompts, is_same_shot=True)

    def finish_frame(self, decoded_frame: DecodedFrame, tracked: Frame) -> Frame | None:
        """Return the stored frame with the `tracked` masks added, or None if none is added.

        Objects that are lost, or have reached the start of their gap, are no longer tracked.
        """
        state, objects, gaps = self.state, self.tracker.objects, self.state.active_gaps
        index = state.last_index = decoded_frame.index
        old = self.read_frame(index)
        masks = {id: mask for id, mask in tracked.masks.items() if gaps[id].origin != index}
        revised = old and self._add_masks(old, masks, tracked.scores)
        for id in list(objects):
            if (
                objects[id].missed_count > MAX_MISSED_FRAMES
                or index - self.stride <= gaps[id].limit
            ):
                del objects[id]
        state.active_gaps = {id: gaps[id] for id in objects}
        return revised

    def _add_masks(
        self, old: Frame, masks: Mapping[int, Mask], scores: Mapping[int, float]
    ) -> Frame | None:
        """Return `old` with `masks` added, or None if none is added.

        They take pixels from dropped tracklets, but not from kept ones. An object whose mask
        duplicates another object's, or disagrees with its own in `old`, is ended instead, and
        linked to any track of its class that it overlaps by more than `MIN_LINK_IOU`.
        """
        kept = {id: mask for id, mask in old.masks.items() if id in self.tracklets}
        added: dict[int, Mask] = {}
        for id, mask in masks.items():
            others = {other_id: other for other_id, other in kept.items() if other_id != id}
            ious = dict(
                zip(kept, compute_mask_iou([mask], kept.values()).ravel().tolist(), strict=True)
            )
            category_id = self.tracklets[id].category_id
            is_duplicate = is_duplicate_mask(mask, category_id, others, self.tracklets)
            if ious.get(id, 1) > MIN_LINK_IOU and not is_duplicate:
                added |= subtract_occluders({id: mask}, others)
                continue
            del self.tracker.objects[id]
            self.state.links += [
                TrackLink(ious[other], self.state.active_gaps[id].origin, (other, id))
                for other in others
                if ious[other] > MIN_LINK_IOU and self.tracklets[other].category_id == category_id
            ]
        if not added:
            return None
        dropped = subtract_occluders(
            {id: mask for id, mask in old.masks.items() if id not in kept}, added
        )
        merged = dict(sorted((kept | dropped | added).items()))
        scores = {id: (scores if id in added else old.scores)[id] for id in merged}
        return replace(old, masks=merged, scores=scores)
