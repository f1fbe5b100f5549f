"""The CAROQ segmenter: a network's queries detect objects, and are propagated between frames."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import deepcopy

import torch

from carq_cli.checkpoints.load import accelerate_propagator, load_propagator
from carq_cli.media.source import DecodedFrame, FrameSource
from carq_cli.model.network import Network
from carq_cli.model.runtime.engine import (
    compute_network_fingerprint,
    prepare_for_inference,
    use_torch_threads,
)
from carq_cli.segmenters import FinalTracks, FrameReader, Segmenter, Step
from carq_cli.segmenters.queries.encoder import MAX_FLOW_THREAD_COUNT, WORKER_COUNT, KeyframeEncoder
from carq_cli.segmenters.queries.finalization import assign_final_identities
from carq_cli.segmenters.queries.gap_filling import fill_gaps
from carq_cli.segmenters.queries.inference_config import InferenceConfig
from carq_cli.segmenters.queries.keyframes import group_by_keyframe
from carq_cli.segmenters.queries.runner import QueryRunner, QueryState
from carq_cli.settings import Settings


class QuerySegmenter(Segmenter[QueryState]):
    """Segments and tracks all objects of the selected classes, without prompts."""

    def __init__(
        self, settings: Settings, network: Network, device: torch.device, threads: int
    ) -> None:
        self.settings, self.device, self.threads = settings, device, threads
        # Computed now, so that the float32 weights need not be kept in memory.
        with ThreadPoolExecutor(1) as pool:
            fingerprint = pool.submit(compute_network_fingerprint, network)
            inference_network = prepare_for_inference(network, device, settings.precision)
        self._fingerprint = fingerprint.result()
        propagator = load_propagator(network)
        if device.type != "cpu":  # Beside a CPU's detector, it would not repay its start-up.
            propagator = accelerate_propagator(propagator)
        self.config = InferenceConfig(settings, inference_network, propagator)
        self.categories, self.model = self.config.categories, settings.model
        # cuDNN's plans and oneDNN's kernels are cached by thread, so all videos share these.
        self._network_pool = ThreadPoolExecutor(WORKER_COUNT)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def create_state(self, source: FrameSource) -> QueryState:
        return QueryState()

    def run_steps(
        self, source: FrameSource, state: QueryState, read_frame: FrameReader
    ) -> Generator[Step, None, None]:
        """Yield a step for each keyframe of `source` after that of `state`, then for each gap."""
        settings, after = self.settings, state.key.index if state.key else -1
        decoded_frames = source.pictures(settings.start, settings.end, settings.stride, after)
        yield from self.annotate_frames(source, decoded_frames, state, read_frame)
        if state.key is None or self.config.uses_query_ids or state.tracks.is_time_lapse:
            return
        final = self.finalize_tracks(deepcopy(state))
        classes = {id: final.tracks[ids[0]].category_id for id, ids in final.id_mapping.items()}
        for frames in fill_gaps(read_frame, state.key.index, settings.stride, final.id_mapping):
            yield Step(frames, classes)

    def annotate_frames(
        self,
        source: FrameSource,
        decoded_frames: Iterable[DecodedFrame],
        state: QueryState,
        read_frame: FrameReader,
    ) -> Generator[Step, None, None]:
        """Yield a step for each keyframe among the remaining `decoded_frames` of `source`."""
        config, settings, keyframe = self.config, self.settings, state.key
        size = config.network.compute_input_size(source.height, source.width, settings.size)
        use_float16 = self.device.type == "cuda" and settings.precision == "auto"
        encoder = KeyframeEncoder(config.network, size, use_float16, config.detector)
        runner = QueryRunner(config, encoder, state, read_frame)
        thumbnail = keyframe.thumbnail if keyframe else None
        groups = group_by_keyframe(decoded_frames, config.scheduler, thumbnail, state.tracks.time)
        predict_scale = runner.scaler.predict_scale
        # A live frame must not wait for later ones, and Metal takes commands from one thread.
        if not source.seekable or self.device.type == "mps":
            scaled = map(predict_scale, encoder.prepare_groups(groups, thumbnail))
            with use_torch_threads(self.threads):
                yield from map(runner.annotate_group, encoder.encode_in_order(scaled))
            return
        # Beside a GPU, the CPU's tensors are tiny, and its cores are free for optical flow.
        torch_thread_count, flow_thread_count = (
            (max(1, self.threads // WORKER_COUNT), 0)
            if self.device.type == "cpu"
            else (1, min(self.threads, MAX_FLOW_THREAD_COUNT))
        )
        with (
            use_torch_threads(torch_thread_count),
            closing(encoder.prepare_groups(groups, thumbnail, flow_thread_count)) as prepared,
            closing(encoder.encode_ahead(prepared, predict_scale, self._network_pool)) as encoded,
        ):
            yield from map(runner.annotate_group, encoded)

    def finalize_tracks(self, state: QueryState) -> FinalTracks:
        """End the tracks of `state`, and return those kept, numbered from 1, things first."""
        return assign_final_identities(self.config, state)
