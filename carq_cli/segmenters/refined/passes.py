"""The two passes that redraw a draft. `segment --refine` and `edit --refine` both run them."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from carq_cli.annotations import Frame
from carq_cli.media.source import FrameSource
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.loop import propagate_masks, read_in_order
from carq_cli.segmenters import FrameReader
from carq_cli.segmenters.refined.anchors import TrackSpan, find_track_spans
from carq_cli.segmenters.refined.policy import PassState, RefinementPolicy


@dataclass
class RefinementState:
    spans: dict[int, TrackSpan] | None = None
    """Set when the passes begin."""
    backward: PassState = field(default_factory=lambda: PassState(-1))
    forward: PassState = field(default_factory=lambda: PassState(1))

    @property
    def frame_count(self) -> int:
        """The frames done, summed over both passes."""
        return self.backward.frame_count + self.forward.frame_count


def refine_draft(
    engine: PropagationEngine,
    source: FrameSource,
    indices: Sequence[int],
    read_draft: FrameReader,
    classes: Mapping[int, int],
    state: RefinementState,
) -> Generator[Frame | None, None, None]:
    """Propagate each object backwards and forwards from its anchor, resuming from `state`.

    Yields once per frame and pass: the redrawn frame, or None if it is unchanged. `read_draft`
    must return it from then on. `indices` ascend, and `classes` maps ids to category ids.
    """
    if state.spans is None:
        state.spans = find_track_spans(filter(None, map(read_draft, indices)), classes)
    for pass_state in state.backward, state.forward:
        direction, done = pass_state.direction, pass_state.last_index
        pending = [i for i in indices[::direction] if done is None or direction * (i - done) > 0]
        decoded_frames = read_in_order(source, pending)
        next_indices = dict(pairwise(pending))
        policy = RefinementPolicy(engine, read_draft, next_indices, state.spans, pass_state)
        yield from propagate_masks(engine, decoded_frames, policy)
