"""Forwards through the video with a detector, then back from each object's first detection."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field

from carq_cli.annotations import Frame
from carq_cli.media.source import DecodedFrame, FrameSource
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.loop import propagate_masks, read_backward
from carq_cli.segmenters import FinalTracks, FrameReader, Segmenter, Step
from carq_cli.segmenters.detected.backward import GapFillingPolicy, GapFillingState, find_gaps
from carq_cli.segmenters.detected.detector import FrameDetector
from carq_cli.segmenters.detected.forward import DetectionPolicy, TrackRegistry
from carq_cli.segmenters.detected.tracklets import DetectorTracklet
from carq_cli.segmenters.joining import TrackLink, join_tracks, select_links
from carq_cli.settings import Settings


@dataclass
class DetectorState:
    forward: TrackRegistry = field(default_factory=TrackRegistry)
    backward: GapFillingState | None = None
    """Set once the forward pass is over."""
    links: list[TrackLink] = field(default_factory=list)


class DetectorSegmenter(Segmenter[DetectorState]):
    def __init__(
        self, settings: Settings, detector: FrameDetector, engine: PropagationEngine
    ) -> None:
        self.settings, self.detector, self.engine = settings, detector, engine
        self.categories, self.model = detector.categories, settings.model
        self._category_ids = {category.id for category in self.categories}

    @property
    def fingerprint(self) -> str:
        return self.detector.fingerprint

    def create_state(self, source: FrameSource) -> DetectorState:
        return DetectorState()

    def run_steps(
        self, source: FrameSource, state: DetectorState, read_frame: FrameReader
    ) -> Generator[Step, None, None]:
        """Yield a step for each frame of the forward pass, then each that gap filling revises.

        The backward pass, which fills gaps and links tracks, runs only if `source` is seekable.
        """
        settings, registry, stride = self.settings, state.forward, self.settings.stride
        if state.backward is None:
            decoded_frames = source.pictures(
                settings.start, settings.end, stride, registry.last_index
            )
            for frame in filter(None, self.track_forward(source, decoded_frames, state)):
                yield self._create_step(frame, registry.active)
            registry.end_shot(self.detector.threshold)
        kept = self._select_tracklets(registry)
        state.backward = state.backward or GapFillingState(find_gaps(kept, registry.shot_starts))
        if source.seekable:
            backward = GapFillingPolicy(kept, stride, read_frame, state.backward)
            decoded_frames = read_backward(source, backward.get_pending_indices, backward.is_idle)
            for frame in filter(None, propagate_masks(self.engine, decoded_frames, backward)):
                yield self._create_step(frame, registry.ended)
            frames = filter(None, map(read_frame, range(registry.last_index, -1, -stride)))
            state.links = select_links(state.backward.links, frames)

    def track_forward(
        self, source: FrameSource, decoded_frames: Iterator[DecodedFrame], state: DetectorState
    ) -> Iterator[Frame | None]:
        """Run the forward pass on `decoded_frames`, the remaining frames of `source`."""
        policy = DetectionPolicy(self.detector, self.engine, state.forward)
        return propagate_masks(self.engine, decoded_frames, policy)

    def finalize_tracks(self, state: DetectorState) -> FinalTracks:
        """Return the confirmed tracks of selected classes, joined by links and numbered from 1."""
        kept = self._select_tracklets(state.forward)
        tracks = {id: tracklet.to_track(id) for id, tracklet in kept.items()}
        return join_tracks(FinalTracks(tracks, {id: [id] for id in kept}), state.links, kept)

    def _select_tracklets(self, registry: TrackRegistry) -> dict[int, DetectorTracklet]:
        """Return the tracklets of annotated classes that reached the threshold, by id."""
        return {
            id: tracklet
            for id, tracklet in sorted((registry.ended | registry.active).items())
            if tracklet.score >= self.detector.threshold
            and tracklet.category_id in self._category_ids
        }

    def _create_step(self, frame: Frame, tracklets: Mapping[int, DetectorTracklet]) -> Step:
        """Return a step with `frame`, the selected classes of its `tracklets`, and tentative ids.

        An id is tentative if none of its detections has reached the threshold.
        """
        classes = {id: tracklets[id].category_id for id in frame.masks if id in tracklets}
        classes = {id: c for id, c in classes.items() if c in self._category_ids}
        threshold = self.detector.threshold
        tentative_ids = {id for id in classes if max(tracklets[id].top_scores) < threshold}
        return Step([frame], classes, tentative_ids)
