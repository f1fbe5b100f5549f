"""The backward pass from each of a user's prompts, which revises the forward pass.

Between two prompts, a frame takes the mask propagated from the nearer one, or else the other's.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

from carq_cli.annotations import Frame
from carq_cli.mask import compute_mask_iou
from carq_cli.media.source import DecodedFrame
from carq_cli.ops.overlap_resolution import resolve_overlaps
from carq_cli.prompts import Prompt
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.state import TrackerState
from carq_cli.segmenters import FrameReader
from carq_cli.segmenters.memory.prompt_index import PromptIndex

MIN_SAME_OBJECT_IOU = 0.5
"""Below this IoU, the two passes are tracking different objects."""


@dataclass
class BackwardState:
    tracker: TrackerState = field(default_factory=TrackerState)
    last_index: int | None = None
    """The earliest frame that is done."""
    origins: dict[int, int] = field(default_factory=dict)
    """By id, the frame of the prompt from which the object is being propagated."""
    drifted_ids: set[int] = field(default_factory=set)
    """Objects that the forward pass had confused with something else."""


@dataclass(frozen=True)
class BackwardPolicy:
    prompts: PromptIndex
    annotated: range
    cuts: Set[int]
    read_frame: FrameReader
    state: BackwardState

    @property
    def tracker(self) -> TrackerState:
        return self.state.tracker

    def get_pending_indices(self) -> Sequence[int]:
        """Return the annotated and the prompted frame indices up to the next one to process.

        That frame precedes the last one done if an object is tracked, or else holds the next prompt
        to propagate backward. The result is not sorted, and is empty if no work remains.
        """
        done, first = self.state.last_index, self.annotated.start
        prompted = [index for index in self.prompts.frame_indices if done is None or index < done]
        if self.tracker.objects and done is not None:
            last = done - 1
        else:
            last = next((index for index in reversed(prompted) if self._get_origins(index)), -1)
        strided = range(first, last + 1, self.annotated.step)
        return [*strided, *(index for index in prompted if first <= index <= last)]

    def plan_frame(self, decoded_frame: DecodedFrame) -> StepRequest | None:
        """Return the prompts to propagate backward from this frame, or None to skip the frame.

        A frame is skipped if it is off the stride and has no such prompt. Objects whose prompt no
        longer decides this frame are ended.
        """
        state, index = self.state, decoded_frame.index
        for id in list(self.tracker.objects):
            if not self._is_in_range(id, state.origins[id], index):
                del self.tracker.objects[id]
        prompts = self._get_origins(index)
        if not prompts and (index - self.annotated.start) % self.annotated.step:
            if not self.tracker.objects:
                state.last_index = index
            return None
        for prompt in prompts:
            state.origins[prompt.id] = index
            state.drifted_ids.discard(prompt.id)
        if old := self.read_frame(index):  # Both passes start from the same mask.
            prompts = [
                Prompt(p.id, index, old.masks[p.id]) if p.id in old.masks else p for p in prompts
            ]
        passed = range(index + 1, (state.last_index or index) + 1)
        is_same_shot = passed.stop <= self.annotated.stop and self.cuts.isdisjoint(passed)
        return StepRequest(prompts, is_same_shot=is_same_shot)

    def finish_frame(self, decoded_frame: DecodedFrame, tracked: Frame) -> Frame | None:
        """Return the forward pass's frame revised with `tracked`, or None if nothing changes.

        A backward mask replaces the forward one, except for objects prompted in this frame. If
        there is none, the forward mask of an object that had drifted is removed.
        """
        self.state.last_index, drifted_ids = decoded_frame.index, self.state.drifted_ids
        if not (old := self.read_frame(decoded_frame.index)):
            return None
        prompted_ids = {prompt.id for prompt in self.prompts.get_frame_prompts(old.index)}
        masks, scores = dict(old.masks), dict(old.scores)
        for id in self.tracker.objects.keys() - prompted_ids:
            forward, backward = old.masks.get(id), tracked.masks.get(id)
            if backward or not forward:
                drifted_ids.discard(id)
            if (
                backward
                and forward
                and compute_mask_iou([backward], [forward]) < MIN_SAME_OBJECT_IOU
            ):
                drifted_ids.add(id)
            if backward:
                masks[id], scores[id] = backward, tracked.scores[id]
            elif id in drifted_ids:
                del masks[id]
        if masks == old.masks:
            return None
        masks = resolve_overlaps(masks, prompted_ids)
        return replace(old, masks=masks, scores={id: scores[id] for id in masks})

    def _is_in_range(self, id: int, origin: int, index: int) -> bool:
        """Return whether the object's prompt in frame `origin` decides frame `index`.

        It does if the object has no earlier prompt. Otherwise `index` must follow that prompt, and
        be nearer to `origin` or have no forward mask.
        """
        if not (previous := self.prompts.find_previous_prompt(id, origin)):
            return True
        if index <= previous.frame:
            return False
        frame = self.read_frame(index)
        return origin - index < index - previous.frame or not (frame and id in frame.masks)

    def _get_origins(self, index: int) -> list[Prompt]:
        """Return the prompts in a frame that decide at least the annotated frame before it."""
        before = range(self.annotated.start, min(index, self.annotated.stop), self.annotated.step)
        prompts = self.prompts.get_frame_prompts(index) if before else ()
        return [
            p for p in prompts if not p.is_absent and self._is_in_range(p.id, index, before[-1])
        ]
