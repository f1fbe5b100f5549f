"""The forward pass over a user's prompts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from carq_cli.annotations import Frame
from carq_cli.media.frame_range import get_playback_time
from carq_cli.media.source import DecodedFrame, FrameSource
from carq_cli.ops.shot_boundaries import ShotSignature, are_in_same_shot
from carq_cli.prompts import Prompt
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.state import TrackerState
from carq_cli.segmenters.memory.prompt_index import PromptIndex
from carq_cli.settings import Settings


@dataclass
class ForwardState:
    tracker: TrackerState = field(default_factory=TrackerState)
    last_index: int = -1
    """The last frame that is done."""
    first_index: int | None = None
    """The first frame to annotate, from which the stride counts."""
    cuts: set[int] = field(default_factory=set)
    """The frames that begin a shot. Every frame is checked, as a long stride looks like a cut."""


@dataclass(frozen=True)
class ForwardPolicy:
    prompts: PromptIndex
    confirmed: Mapping[int, frozenset[int]]
    """By frame index, as `Frame.confirmed`."""
    settings: Settings
    state: ForwardState
    _signatures: dict[int, ShotSignature] = field(default_factory=dict, init=False)
    """By frame index, from `read_frames` until `plan_frame`."""

    @property
    def tracker(self) -> TrackerState:
        return self.state.tracker

    def read_frames(self, source: FrameSource) -> Iterator[DecodedFrame]:
        """Yield the frames that are annotated or have a prompt, and record cuts in all frames."""
        settings, state = self.settings, self.state
        after, previous = state.last_index, state.tracker.shot_signature
        if source.seekable:
            if not (opening := next(source.pictures(settings.start, settings.end), None)):
                return
            state.first_index = opening.index
            starts = (
                index
                for index in self.prompts.frame_indices
                if not all(prompt.is_absent for prompt in self._get_effective_prompts(index))
            )
            after = max(after, min(next(starts, opening.index), opening.index) - 1)
        for decoded_frame in source.pictures(0, settings.end, 1, after):
            index, signature = decoded_frame.index, ShotSignature.from_image(decoded_frame.pixels)
            if not signature.is_blank:
                if previous and not are_in_same_shot(previous, signature):
                    state.cuts.add(index)
                previous = signature
            if (
                state.first_index is None
                and get_playback_time(index, decoded_frame.time) >= settings.start
            ):
                state.first_index = index
            is_on_stride = (index - (state.first_index or 0)) % settings.stride == 0
            if is_on_stride or self._get_effective_prompts(index):
                self._signatures[index] = signature
                yield decoded_frame

    def plan_frame(self, decoded_frame: DecodedFrame) -> StepRequest:
        """Return a request with this frame's effective prompts, and whether a cut precedes it.

        Objects that are prompted again by the next annotated frame store no memory of this one.
        """
        index, state = decoded_frame.index, self.state
        ids = {*self.tracker.objects, *(p.id for p in self.prompts.get_frame_prompts(index))}
        following = self._find_next_annotated(index + 1)
        restarting = {id for id in ids if self.prompts.find_next_restart(id, index) <= following}
        return StepRequest(
            self._get_effective_prompts(index),
            skipped_memory_ids=restarting,
            is_same_shot=state.cuts.isdisjoint(range(state.last_index + 1, index + 1)),
            shot_signature=self._signatures.pop(index),
        )

    def finish_frame(self, decoded_frame: DecodedFrame, tracked: Frame) -> Frame | None:
        """Return `tracked` with its confirmed ids, or None if the frame is not to be annotated."""
        index = self.state.last_index = decoded_frame.index
        if self._find_next_annotated(index) != index:
            return None
        return replace(tracked, confirmed=self.confirmed.get(index, frozenset()))

    def _find_next_annotated(self, index: int) -> int:
        """Return the first frame to annotate from `index` on.

        Returns `index + 1` while the first frame to annotate is not yet known.
        """
        if (first := self.state.first_index) is None:
            return index + 1
        return max(first, index + (first - index) % self.settings.stride)

    def _get_effective_prompts(self, index: int) -> list[Prompt]:
        """Return a frame's prompts, less those that are superseded before any annotated frame."""
        following, prompts = self._find_next_annotated(index), self.prompts
        return [
            prompt
            for prompt in prompts.get_frame_prompts(index)
            if prompts.find_next_restart(prompt.id, index) > following
        ]
