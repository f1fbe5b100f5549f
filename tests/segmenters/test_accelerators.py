"""The GPU code path: simulated on a CPU, and run in full where a GPU is available."""

import threading
from collections import defaultdict

import msgspec
import pytest
import torch
from fake_accelerator import enable_fake_accelerator
from footage import (
    CATEGORIES,
    STATELESS_CONFIG,
    InMemorySource,
    build_toy_network,
    collect_annotations,
    generate_moving_frames,
)
from torch.utils._pytree import tree_leaves

from carq_cli.checkpoints.load import ARCHITECTURES
from carq_cli.checkpoints.store import build_network
from carq_cli.model.config import ModelConfig
from carq_cli.model.detr.network import MASK_BATCH_SIZE
from carq_cli.model.resnet import ConvNorm
from carq_cli.model.runtime import cuda_graphs
from carq_cli.model.runtime.engine import prepare_for_inference
from carq_cli.ops import optical_flow, shot_boundaries
from carq_cli.segmenters.queries import runner
from carq_cli.segmenters.queries.detect import QueryDetector
from carq_cli.segmenters.queries.encoder import KeyframeEncoder
from carq_cli.segmenters.queries.keyframes import EVERY_FRAME_SCHEDULER, group_by_keyframe
from carq_cli.segmenters.queries.zoom_cache import ZoomCache
from carq_cli.segmenters.queries.zoom_window import ZoomDetector
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

SMALL_CONFIG = msgspec.structs.replace(ARCHITECTURES["small"], categories=CATEGORIES)


def capture_on_cpu(function):
    """Simulate a CUDA graph, which reads the captured tensors and overwrites its first result."""
    result = function()

    def replay_graph():
        for old, new in zip(tree_leaves(result), tree_leaves(function()), strict=True):
            old.copy_(new)

    return replay_graph, result


@torch.inference_mode()
def test_captured_step_equals_the_eager_step(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "capture_graph", capture_on_cpu)
    torch.manual_seed(0)
    network = build_network(SMALL_CONFIG).eval()
    frames = network.encode_images(255 * torch.rand(4, 3, 64, 96)).split_batch()

    def run_steps(step):
        results = [(frames[0].levels[0], network.create_initial_state(frames[0]))]
        for frame in frames:
            results.append(step(frame, results[-1][1]))
        return results

    torch.testing.assert_close(
        run_steps(cuda_graphs.GraphedFunction(network.decode_frame)),
        run_steps(network.decode_frame),
    )


@pytest.mark.parametrize(
    "config", [SMALL_CONFIG, ModelConfig(family="detr", categories=CATEGORIES)]
)
def test_step_never_synchronizes_with_the_host(config):
    """Meta tensors have no values, so a step that runs on them can be captured in a graph."""
    with torch.device("meta"):
        network = build_network(config).eval()
    frame = network.to("meta").encode_images(torch.empty(1, 3, 64, 96, device="meta"))
    queries, _ = network.decode_frame(frame, network.create_initial_state(frame))
    assert queries.shape == (1, config.queries, config.dim)


def test_running_out_of_memory_shrinks_the_batch(monkeypatch):
    network = build_toy_network()
    decoded_frames = InMemorySource(list(generate_moving_frames(9))).pictures()
    groups = list(group_by_keyframe(decoded_frames, EVERY_FRAME_SCHEDULER, None, 0))
    encode = network.encode_images

    def encode_with_memory_limit(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return encode(images)

    encoder = KeyframeEncoder(network, (96, 160), use_float16=False)
    groups = list(encoder.prepare_groups(groups, None))
    expected = [x.features for x in encoder.encode_ahead(iter(groups))]
    monkeypatch.setattr(network, "encode_images", encode_with_memory_limit)
    encoder.batch_size = 8
    actual = [x.features for x in encoder.encode_ahead(iter(groups))]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert encoder.batch_size == 2


def test_batched_detection_on_an_accelerator_matches_the_cpu_with_fixed_shapes():
    torch.manual_seed(0)
    config = ModelConfig(family="detr", categories=CATEGORIES, queries=4, blocks=2, ffn=32)
    network = build_network(msgspec.structs.replace(config, **STATELESS_CONFIG))
    decoded_frames = InMemorySource(list(generate_moving_frames(5))).pictures()
    groups = list(group_by_keyframe(decoded_frames, EVERY_FRAME_SCHEDULER, None, 0))
    batch_sizes = defaultdict(set)

    def detect_objects(device, batch_size):
        prepared = prepare_for_inference(network, device, "fp32")
        detector = QueryDetector(prepared, torch.ones(3, dtype=torch.bool).to(device), 0.1)
        encoder = KeyframeEncoder(prepared, (32, 64), False, detector)
        encoder.batch_size = batch_size
        batch_sizes.clear()
        for name in "trunk", "mask_head":
            getattr(prepared, name).register_forward_hook(
                lambda module, inputs, output, name=name: batch_sizes[name].add(len(output[-1]))
            )
        return [
            [(d.query, d.box, d.probabilities, d.patch.logits, d.appearance) for d in detections]
            for _, _, (detections, _), _ in encoder.encode_ahead(
                encoder.prepare_groups(groups, None)
            )
        ]

    expected = detect_objects(torch.device("cpu"), 1)
    with enable_fake_accelerator() as device:
        actual = detect_objects(device, 3)
    assert len(expected) == 5 and all(expected)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert batch_sizes == {"trunk": {3}, "mask_head": {MASK_BATCH_SIZE}}


def test_batched_zoom_passes_on_an_accelerator_give_the_result_of_single_ones(monkeypatch):
    network = build_toy_network(reliable_side=48, **STATELESS_CONFIG)
    source = InMemorySource(list(generate_moving_frames(7)), 10)
    calls, detect_in_windows = [], ZoomDetector._detect_in_windows

    def record_call(zoom_detector, features, *arguments):
        is_main_thread = threading.current_thread() is threading.main_thread()
        calls.append((len(features.levels[0]), is_main_thread))
        detections = detect_in_windows(zoom_detector, features, *arguments)
        assert all(detections)
        return detections

    monkeypatch.setattr(ZoomDetector, "_detect_in_windows", record_call)
    monkeypatch.setattr(ZoomCache, "is_zoom_due", lambda *_: True)  # As it is on an accelerator.
    settings = Settings(precision="fp32", threshold=0.8)
    _, expected = collect_annotations(Annotator(settings, "cpu", network), source)
    assert set(calls) == {(1, False)}
    calls.clear()
    # `QuerySegmenter` reads ahead on any device but MPS, which the fake accelerator stands in for.
    monkeypatch.setattr(KeyframeEncoder, "encode_in_order", encode_in_batches_of_four)
    with enable_fake_accelerator():
        _, actual = collect_annotations(Annotator(settings, "mps", network), source)
    assert calls == [(4, False)] * 2
    assert [x.masks for x in actual] == [x.masks for x in expected]


def encode_in_batches_of_four(encoder, groups):
    encoder.batch_size = 4
    return encoder.encode_ahead(groups)


def test_flow_on_several_threads_equals_flow_in_order():
    decoded_frames = InMemorySource(list(generate_moving_frames(9))).pictures()
    groups = list(group_by_keyframe(decoded_frames, EVERY_FRAME_SCHEDULER, None, 0))
    encoder = KeyframeEncoder(build_toy_network(), (96, 160), use_float16=False)
    expected, actual = (
        [(x.flow, x.image) for x in encoder.prepare_groups(groups, None, thread_count)]
        for thread_count in (0, 3)
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_network_threads_neither_decode_nor_compute_flow_nor_fuse(monkeypatch):
    threads = defaultdict(set)

    def record_thread(owner, name):
        function = getattr(owner, name)

        def call_function(*arguments):
            threads[name].add(threading.current_thread())
            return function(*arguments)

        monkeypatch.setattr(owner, name, call_function)

    annotator = Annotator(Settings(precision="fp32"), "cpu", build_toy_network(**STATELESS_CONFIG))
    for name in "encode_images", "decode_frame", "predict_masks":
        record_thread(annotator.segmenter.config.network, name)
    record_thread(optical_flow, "create_thumbnail")
    record_thread(shot_boundaries, "compute_flow")
    record_thread(runner, "fuse_masks")
    collect_annotations(annotator, InMemorySource(list(generate_moving_frames(6))))
    reader_threads = threads.pop("create_thumbnail") | threads.pop("compute_flow")
    assert threads.pop("fuse_masks") == {threading.current_thread()}
    assert len(reader_threads) == 1 and len(threads) == 3
    assert set.union(*threads.values()).isdisjoint({*reader_threads, threading.current_thread()})


@torch.no_grad()
def test_batch_norm_is_folded_once_with_identical_output(monkeypatch):
    torch.manual_seed(0)
    encoder = {"depths": [1] * 4, "width": 8, "layers": 0, "groups": 1}
    network = build_network(msgspec.structs.replace(SMALL_CONFIG, encoder=encoder)).eval()
    for name, buffer in network.trunk.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    images = 255 * torch.rand(1, 3, 64, 96)
    expected = network.encode_images(images)
    prepared = prepare_for_inference(network, torch.device("cpu"), "fp32")
    monkeypatch.delattr(ConvNorm, "fold_batch_norm")
    torch.testing.assert_close(prepared.encode_images(images), expected, atol=0, rtol=0)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs CUDA or MPS")
def test_accelerator_matches_the_cpu():
    areas = []
    for device in "cpu", "auto":
        with Annotator(Settings(), device, build_toy_network()).annotate(
            InMemorySource(list(generate_moving_frames()))
        ) as video:
            areas.append([mask.area for frame in video.frames for mask in frame.masks.values()])
    assert areas[1] == pytest.approx(areas[0], rel=0.05)
