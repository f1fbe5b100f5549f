"""The sequential part of inference: decoding queries, tracking and fusing masks."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch

from carq_cli.annotations import Frame
from carq_cli.model.features import DecoderState
from carq_cli.model.runtime.cuda_graphs import capture_on_cuda
from carq_cli.ops import optical_flow
from carq_cli.ops.mask_fusion import WeightedMask, binarize_masks, fuse_masks
from carq_cli.ops.shot_boundaries import compute_flow_unless_cut
from carq_cli.segmenters import FrameReader, Step, read_no_frame
from carq_cli.segmenters.queries.backtracking import Backtracker
from carq_cli.segmenters.queries.detect import DetectorOutput
from carq_cli.segmenters.queries.encoder import EncodedGroup, KeyframeEncoder, PreparedGroup
from carq_cli.segmenters.queries.inference_config import InferenceConfig
from carq_cli.segmenters.queries.input_scale import InputScaler, InputScaleState
from carq_cli.segmenters.queries.interpolation import KeyFrame, interpolate_masks, smooth_masks
from carq_cli.segmenters.queries.keyframes import ThumbnailedFrame
from carq_cli.segmenters.queries.relabeling import relabel_frames, relabel_keyframe
from carq_cli.segmenters.queries.stuff import StuffAccumulator, get_stuff_id, segment_stuff
from carq_cli.segmenters.queries.track_status import add_track_status
from carq_cli.segmenters.queries.zoom_cache import ZoomCache
from carq_cli.tracking.detections import Detection, remove_duplicate_detections
from carq_cli.tracking.tracks import TrackingState


@dataclass
class QueryState:
    """The state needed to resume a video. The field names are stored in the journal."""

    key: KeyFrame | None = None
    """The latest keyframe."""
    memory: DecoderState | None = None
    recall: ZoomCache | None = None
    tracks: TrackingState = field(default_factory=TrackingState)
    tally: StuffAccumulator | None = None
    stuff: set[int] = field(default_factory=set)
    """The ids of the stuff classes that have had a pixel."""
    backtracker: Backtracker = field(default_factory=Backtracker)
    input_scale: InputScaleState = field(default_factory=InputScaleState)


class QueryRunner:
    """Annotates encoded groups of frames in order, updating `state`."""

    def __init__(
        self,
        config: InferenceConfig,
        encoder: KeyframeEncoder,
        state: QueryState,
        read_frame: FrameReader,
    ) -> None:
        self.config, self.encoder, self.state, self.read_frame = config, encoder, state, read_frame
        assert encoder.zoom_detector is not None
        self.zoom_detector = encoder.zoom_detector
        # A reduced input misses small objects that enter, which must then be traced back.
        scales_input = config.scales_input and read_frame is not read_no_frame
        self.scaler = InputScaler(encoder, state.input_scale, config.threshold, scales_input)
        network = config.network
        self.decode_queries = capture_on_cuda(network.decode_frame, network.mean.device)

    @torch.inference_mode()
    def annotate_group(self, encoded: EncodedGroup) -> Step:
        """Return the annotated frames of `encoded`, and any earlier frames that it revises."""
        encoded = self.scaler.start_group(encoded)
        *skipped, last_frame = encoded.group.frames
        keyframe, output = self.state.key, encoded.detector_output
        groups: Iterable[EncodedGroup] = [encoded]
        if (
            self.config.scheduler.checks_consistency
            and skipped
            and keyframe
            and output
            and not output.proposals.is_consistent_with(keyframe.hints)
        ):
            # An object appeared or disappeared, so every frame is detected to find when.
            flow = compute_flow_unless_cut(skipped[-1].thumbnail, last_frame.thumbnail)
            prepared = self.encoder.prepare_groups(([x] for x in skipped), keyframe.thumbnail)
            last_group = encoded.group._replace(frames=[last_frame], flow=flow)
            groups = chain(
                map(self.scaler.encode_group, prepared), [encoded._replace(group=last_group)]
            )
        frames, classes = dict[int, Frame](), dict[int, int]()

        def read_frame(index: int) -> Frame | None:
            """Return frame `index` from this step, else from an earlier one, else None."""
            return frames.get(index) or self.read_frame(index)

        earlier_tracklets = []
        for group in groups:
            earlier_tracklets += self.state.tracks.live
            classes |= self._get_class_ids()  # Includes tracks that end at this keyframe.
            frames |= {frame.index: frame for frame in self._annotate_frames(group, read_frame)}
        step = Step(list(frames.values()), classes | self._get_class_ids())
        return add_track_status(step, earlier_tracklets, self.state.tracks, self.config.threshold)

    def _annotate_frames(self, encoded: EncodedGroup, read_frame: FrameReader) -> list[Frame]:
        """Segment the keyframe of `encoded`, and interpolate the frames before it."""
        config, state = self.config, self.state
        group, features = encoded.group, encoded.features
        (*skipped, frame), flow = group.frames, group.flow
        previous = state.key
        output = self._detect_objects(encoded, flow is None)
        detections = self._apply_zoom_pass(encoded, output, flow)
        things = self._track_things(detections, group)
        stuff, state.tally = segment_stuff(config, features, detections, frame, flow, state.tally)
        weighted_masks = things + stuff
        keyframe = KeyFrame(
            frame.decoded_frame.index, frame.thumbnail, weighted_masks, output.proposals
        )

        frames = []
        for number, other in enumerate(skipped, 1):
            assert previous is not None
            fraction = number / len(group.frames)
            interpolated = interpolate_masks(other.thumbnail, fraction, previous, keyframe, flow)
            frames.append(self._build_frame(other, interpolated))
        frames.append(self._build_frame(frame, weighted_masks))
        visible_ids = frames[-1].masks.keys()
        state.key = replace(
            keyframe, claims=[mask for mask in weighted_masks if mask.id in visible_ids]
        )
        if config.traces_back or state.input_scale.needs_tracing(frame.time):
            state.backtracker.record_group(group.frames, is_cut=flow is None)
            frames = state.backtracker.trace_tracks(
                frames, read_frame, state.tracks.live, config.threshold
            )
        else:
            state.backtracker = Backtracker()

        state.stuff.update(id for id in visible_ids if id < 0)
        for track in state.tracks.live:
            track.drawn = track.drawn or not visible_ids.isdisjoint(track.ids)
        for exchange in config.tracker.correct_ids(state.tracks):
            frames = relabel_frames(frames, read_frame, exchange)
            state.key = relabel_keyframe(state.key, exchange)
        return frames

    def _detect_objects(self, encoded: EncodedGroup, is_cut: bool) -> DetectorOutput:
        """Return the detections of the keyframe of `encoded`, decoding its queries if necessary.

        Decoding updates `state.memory`. With `is_cut`, that is reset first, unless ids are query
        indices.
        """
        if encoded.detector_output is not None:
            return encoded.detector_output
        state, features = self.state, encoded.features
        # After a shot boundary, a query would keep following an object that is gone.
        if state.memory is None or (is_cut and not self.config.uses_query_ids):
            state.memory = self.config.network.create_initial_state(features)
        queries, state.memory = self.decode_queries(features, state.memory)
        return self.config.detector(features, queries)

    def _apply_zoom_pass(
        self, encoded: EncodedGroup, output: DetectorOutput, flow: np.ndarray | None
    ) -> list[Detection]:
        """Return the detections of `output`, corrected by a new or a cached zoom pass."""
        state, frames, detections = self.state, encoded.group.frames, output.detections
        if encoded.group.scale < 1:  # No small object is in view.
            state.recall = None
            return detections
        if encoded.zoom_result:  # A GPU has run the pass, whether or not it is due.
            state.recall = None
            return encoded.zoom_result.detections
        frame, decoded_frame, cache = frames[-1], frames[-1].decoded_frame, None
        if flow is not None and state.key and (cache := state.recall):
            cache.apply_flow(state.key.thumbnail, frame.thumbnail, flow)
            merged = cache.merge_detections(
                detections, self.zoom_detector.find_replaced_detections(detections, cache.window)
            )
            if not cache.is_zoom_due(decoded_frame.time, len(frames)):
                return merged
        zoom_result = self.encoder.call_on_network_thread(
            lambda: self.zoom_detector(decoded_frame.pixels, encoded.features, output)
        )
        state.recall = (
            ZoomCache.from_zoom_result(zoom_result, detections, decoded_frame.time, cache)
            if zoom_result
            else None
        )
        return zoom_result.detections if zoom_result else detections

    def _get_class_ids(self) -> dict[int, int]:
        """Return the current category id of each live track and stuff class, by provisional id."""
        network = self.config.network
        return {
            get_stuff_id(network, category): category.id
            for category in self.config.stuff_categories
        } | {
            id: network.classes[track.votes.argmax()].id
            for track in self.state.tracks.live
            for id in track.ids
        }

    def _track_things(
        self, detections: list[Detection], group: PreparedGroup
    ) -> list[WeightedMask]:
        """Update the tracks with the `detections` in the keyframe of `group`.

        Returns the masks of the detections that have a track.
        """
        config, state, frame, flow = self.config, self.state, group.frames[-1], group.flow
        things = [d for d in detections if config.network.classes[d.label].isthing]
        if not config.uses_query_ids:
            things = remove_duplicate_detections(things, *frame.thumbnail.shape)
        motion = None
        if flow is not None:
            motion = optical_flow.estimate_motion(frame.thumbnail, flow, (d.box for d in things))
        # Keyframes are densest while an object enters, when its class is hardest to recognize.
        vote_weight = len(group.frames)
        assignments = config.tracker.update_tracks(
            state.tracks, things, motion, frame.decoded_frame.index, frame.time, vote_weight
        )
        self.scaler.record_objects(group, [things[k] for k in assignments])
        weighted_masks = [
            config.build_weighted_mask(things[k], track) for k, track in sorted(assignments.items())
        ]
        if flow is None or state.key is None or not config.smooths_masks:
            return weighted_masks
        return smooth_masks(weighted_masks, frame.thumbnail, state.key)

    def _build_frame(
        self,
        frame: ThumbnailedFrame,
        weighted_masks: list[WeightedMask],
    ) -> Frame:
        """Return the annotations of `frame`: `weighted_masks`, fused unless they may overlap."""
        config, decoded_frame = self.config, frame.decoded_frame
        height, width = decoded_frame.pixels.shape[:2]
        if config.allows_overlap:
            masks = binarize_masks(weighted_masks, height, width)
        else:
            masks = fuse_masks(weighted_masks, height, width, config.min_kept_fraction)
        scores = {mask.id: mask.score for mask in weighted_masks if mask.id in masks}
        return Frame(
            decoded_frame.index, masks, decoded_frame.time, decoded_frame.name, scores=scores
        )
