"""The two passes of `DetectorSegmenter`, with examples in place of a trained detector."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from carq_cli.annotations import Frame
from carq_cli.checkpoints.hub import DINOV2
from carq_cli.errors import UsageError
from carq_cli.mask import Mask
from carq_cli.media.source import DecodedFrame, FrameSource
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.loop import propagate_masks
from carq_cli.segmenters.detected.forward import KEYFRAME_INTERVAL
from carq_cli.segmenters.detected.segmenter import DetectorSegmenter, DetectorState
from carq_cli.segmenters.examples.collection import ExampleSet
from carq_cli.segmenters.examples.detector import ExampleDetector
from carq_cli.segmenters.examples.features import FeatureEncoder
from carq_cli.segmenters.examples.known_classes import KnownClassDetector
from carq_cli.segmenters.examples.policy import ExamplePolicy, SearchState
from carq_cli.settings import Settings

MAX_BUFFERED_BYTES = 1 << 30
"""The limit on the frames of a pipe that are held until an example's frame has been read."""


@dataclass
class ExampleState(DetectorState):
    search: SearchState = field(default_factory=SearchState)


class ExampleSegmenter(DetectorSegmenter):
    detector: ExampleDetector

    def __init__(
        self,
        settings: Settings,
        example_set: ExampleSet,
        engine: PropagationEngine,
        threads: int | None = None,
        get_excluded_masks: Callable[[int], Sequence[Mask]] = lambda index: (),
    ) -> None:
        """Encode `example_set` once. Its unread frames are taken from the first source.

        `get_excluded_masks` is as in `ExamplePolicy`.
        """
        encoder = FeatureEncoder(engine.device, settings.precision, threads)
        known_detector = KnownClassDetector(engine.device, settings.precision, threads)
        detector = ExampleDetector(example_set, engine, encoder, known_detector, settings.threshold)
        super().__init__(settings, detector, engine)
        self.model, self._get_excluded_masks = DINOV2.name, get_excluded_masks

    def create_state(self, source: FrameSource) -> ExampleState:
        """Return the initial state. Unread examples are read from `source`, if it is seekable."""
        if self.detector.example_set.list_unread_examples():
            example_set = self.detector.example_set.read_frames(source)
            if source.seekable:
                self.detector.set_examples(example_set)
        return ExampleState()

    def track_forward(
        self, source: FrameSource, decoded_frames: Iterator[DecodedFrame], state: DetectorState
    ) -> Iterator[Frame | None]:
        """Run `ExamplePolicy` on `decoded_frames`, after reading a pipe up to its examples."""
        assert isinstance(state, ExampleState)
        if self.detector.example_set.list_unread_examples():
            decoded_frames = chain(self._read_examples(source, decoded_frames), decoded_frames)
        if source.seekable:  # Reading ahead would delay a live stream.
            decoded_frames = _count_remaining_frames(decoded_frames, state.search)
        policy = ExamplePolicy(
            self.detector, self.engine, state.forward, state.search, self._get_excluded_masks
        )
        return propagate_masks(self.engine, decoded_frames, policy)

    def _read_examples(
        self, source: FrameSource, decoded_frames: Iterator[DecodedFrame]
    ) -> Iterator[DecodedFrame]:
        """Encode the unread examples from the start of `decoded_frames`; return the frames read."""
        example_set, buffered = self.detector.example_set, list[DecodedFrame]()
        unread = {example.prompt.frame: example for example in example_set.list_unread_examples()}
        for decoded_frame in decoded_frames:
            buffered.append(decoded_frame)
            unread.pop(decoded_frame.index, None)
            if not unread:
                break
            context = f"{source.name}: {unread[min(unread)].context}"
            if min(unread) < decoded_frame.index:
                raise UsageError(f"{context}: --start or --stride skips its frame")
            if len(buffered) * decoded_frame.pixels.nbytes > MAX_BUFFERED_BYTES:
                raise UsageError(
                    f"{context}: in a pipe or arrays, FRAME must be below {len(buffered)}"
                )
        self.detector.set_examples(example_set.attach_frames(buffered, source.name))
        return iter(buffered)


def _count_remaining_frames(
    decoded_frames: Iterator[DecodedFrame], state: SearchState
) -> Iterator[DecodedFrame]:
    """Yield `decoded_frames`, reading ahead to set `state.remaining_count` near their end."""
    pending = deque(islice(decoded_frames, KEYFRAME_INTERVAL + 1))
    for decoded_frame in decoded_frames:
        state.remaining_count = None
        yield pending.popleft()
        pending.append(decoded_frame)
    while pending:
        state.remaining_count = len(pending) - 1
        yield pending.popleft()
