"""Tracks the objects that a user's prompts point out."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence

from carq_cli.annotations import Frame
from carq_cli.media.source import DecodedFrame
from carq_cli.prompts import Prompt
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.loop import propagate_masks
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.state import TrackerState


class Follower(PropagationEngine):
    """The engine, with one pass over any frames."""

    def follow(
        self,
        pictures: Iterable[DecodedFrame],
        prompts: Sequence[Prompt],
        tracker: TrackerState | None = None,
    ) -> Generator[Frame, None, None]:
        """Yield a frame of masks for each of `pictures`, in whichever order they come.

        An object starts at the first of its `prompts` that is reached, and an empty prompt ends it
        until its next one. `tracker` is up to date at each yield, and can be given again to resume.
        """
        policy = _SinglePassPolicy(prompts, tracker or TrackerState())
        yield from filter(None, propagate_masks(self, pictures, policy))


class _SinglePassPolicy:
    def __init__(self, prompts: Sequence[Prompt], tracker: TrackerState) -> None:
        self.tracker, self._prompts_by_frame = tracker, defaultdict[int, list[Prompt]](list)
        for prompt in prompts:
            self._prompts_by_frame[prompt.frame].append(prompt)

    def plan_frame(self, decoded_frame: DecodedFrame) -> StepRequest:
        """Return a request with the prompts of this frame, if any."""
        return StepRequest(self._prompts_by_frame.get(decoded_frame.index, ()))

    def finish_frame(self, decoded_frame: DecodedFrame, tracked: Frame) -> Frame:
        """Return `tracked` unchanged."""
        return tracked
