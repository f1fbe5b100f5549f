"""The one propagation loop, and the ways in which frames are fed to it."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from carq_cli.annotations import Frame
from carq_cli.media.frames import read_frames_backward
from carq_cli.media.source import DecodedFrame, FrameSource
from carq_cli.propagation.request import StepRequest

if TYPE_CHECKING:
    from carq_cli.propagation.engine import PropagationEngine
    from carq_cli.propagation.state import TrackerState


class Policy(Protocol):
    """Decides when an object starts, is prompted again and ends."""

    @property
    def tracker(self) -> "TrackerState":
        """The tracker state that the engine updates on each frame."""
        ...

    def plan_frame(self, decoded_frame: DecodedFrame) -> StepRequest | None:
        """Return the prompts and hints for a frame, or None to skip the frame."""
        ...

    def finish_frame(self, decoded_frame: DecodedFrame, tracked: Frame) -> Frame | None:
        """Return the frame to output, given the engine's masks, or None if nothing changes."""
        ...


def propagate_masks(
    engine: "PropagationEngine", decoded_frames: Iterable[DecodedFrame], policy: Policy
) -> Generator[Frame | None, None, None]:
    """Track objects through `decoded_frames`, whose order is the direction of propagation.

    Yields the policy's output for each frame that it does not skip. At each yield the policy's
    state is up to date, and can be stored.
    """
    for decoded_frame in decoded_frames:
        if request := policy.plan_frame(decoded_frame):
            yield policy.finish_frame(
                decoded_frame, engine.track_frame(policy.tracker, decoded_frame, request)
            )


def read_in_order(source: FrameSource, indices: Sequence[int]) -> Iterator[DecodedFrame]:
    """Yield the frames at `indices`, which ascend or descend."""
    if not indices or indices[0] > indices[-1]:
        yield from read_frames_backward(source, indices)
        return
    selected = set(indices)
    for decoded_frame in source.pictures(after=indices[0] - 1):
        if decoded_frame.index in selected:
            yield decoded_frame
        if decoded_frame.index >= indices[-1]:
            return


def read_backward(
    source: FrameSource, get_indices: Callable[[], Sequence[int]], is_idle: Callable[[], bool]
) -> Iterator[DecodedFrame]:
    """Yield the frames at `get_indices()`, last first, skipping ranges with nothing to track.

    Whenever `is_idle()` holds after a frame, `get_indices` is called again for the remaining work.
    """
    while indices := get_indices():
        for decoded_frame in read_frames_backward(source, indices):
            yield decoded_frame
            if is_idle():
                break
        else:
            return
