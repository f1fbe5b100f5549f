"""Scheduling of keyframes and zoom passes, and the latency of live input."""

import numpy as np
import pytest
from footage import (
    STATELESS_CONFIG,
    InMemorySource,
    build_toy_network,
    generate_moving_frames,
    render_scene,
)

from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.segmenters.queries.keyframes import (
    DEFAULT_SCHEDULER,
    FAST_SCHEDULER,
    group_by_keyframe,
)
from carq_cli.segmenters.queries.zoom_cache import MAX_ZOOM_INTERVAL, ZoomCache
from carq_cli.segmenters.queries.zoom_window import ZoomResult
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator
from carq_cli.tracking.detections import Detection

BACKGROUND = render_scene([])[..., 0].copy()
ZERO_FLOW = np.zeros((*BACKGROUND.shape, 2), np.float32)


def create_detection(left, score):
    box = np.array([left, 0.4, left + 0.1, 0.6], np.float32)
    patch = CroppedLogits(box, np.ones((4, 4), np.float32))
    return Detection(0, np.array([score]), box, patch, np.ones(1), np.ones((3, 1)))


def create_cache(small, detections, previous=None, time=None):
    return ZoomCache.from_zoom_result(
        ZoomResult(np.array([0.0, 0, 1, 1]), small, small), detections, time, previous
    )


def measure_zoom_interval(cache, rate=None):
    while not cache.is_zoom_due(rate and cache.age / rate) or not cache.age:
        cache.apply_flow(BACKGROUND, BACKGROUND, ZERO_FLOW)
    return cache.age


def test_zoom_interval_depends_on_the_miss_rate():
    small = [create_detection(0.2, 0.95)]
    assert (
        measure_zoom_interval(create_cache(small, [create_detection(0.2, 0.95)]))
        == MAX_ZOOM_INTERVAL
    )
    assert measure_zoom_interval(create_cache(small, [])) == 1
    assert measure_zoom_interval(create_cache(small, [], time=0), rate=10) == 1
    assert measure_zoom_interval(create_cache(small, [], time=0), rate=30) == 3


def test_cached_zoom_pass_corrects_full_frame_detections():
    cache = create_cache([create_detection(0.2, 0.95)], [])
    detections = [
        create_detection(0.21, 0.75),
        create_detection(0.5, 0.75),
        create_detection(0.7, 0.99),
    ]
    kept = cache.merge_detections(detections, np.ones(3, bool))
    assert [(d.box[0], d.score) for d in kept] == [
        (np.float32(0.7), 0.99),
        (detections[0].box[0], 0.95),
    ]


def test_object_detected_twice_follows_the_flow_until_it_changes():
    small, no_replacements = [create_detection(0.2, 0.95)], np.zeros(0, bool)
    first_cache = create_cache(small, [])
    assert not first_cache.merge_detections([], no_replacements)
    second_cache = create_cache(small, [], first_cache)
    panned = np.roll(BACKGROUND, 8, 1)
    second_cache.apply_flow(BACKGROUND, panned, ZERO_FLOW - np.float32([8, 0]))
    assert [d.box[0] for d in second_cache.merge_detections([], no_replacements)] == pytest.approx(
        [0.25]
    )
    second_cache.apply_flow(panned, np.zeros_like(BACKGROUND), ZERO_FLOW)
    assert not second_cache.merge_detections([], no_replacements)


def list_keyframe_indices(frames, scheduler, rate=None):
    return [
        group[-1].decoded_frame.index
        for group in group_by_keyframe(InMemorySource(frames, rate).pictures(), scheduler, None, 0)
    ]


def test_keyframe_interval_is_maximal_where_flow_explains_the_change():
    pan = [render_scene([], pan=t) for t in range(11)]
    assert list_keyframe_indices(pan, DEFAULT_SCHEDULER) == [0, 3, 6, 9, 10]
    assert list_keyframe_indices(pan, FAST_SCHEDULER) == [0, 8, 10]


@pytest.mark.parametrize(("rate", "expected"), [(10, [0, 2, 4]), (5, [0, 1, 2, 3, 4])])
def test_keyframe_interval_is_bounded_in_seconds(rate, expected):
    assert list_keyframe_indices([render_scene([])] * 5, DEFAULT_SCHEDULER, rate) == expected


def test_small_object_in_one_frame_forces_a_keyframe():
    frames = [render_scene([((255, 255, 255), 70, 40, 14, 14)] * (t == 4)) for t in range(9)]
    assert list_keyframe_indices(frames, DEFAULT_SCHEDULER) == [0, 3, 4, 5, 8]


@pytest.mark.parametrize(
    ("settings", "network", "max_group_size"),
    [
        ({}, STATELESS_CONFIG, 3),
        ({"fast": True}, {}, 8),
        ({"precision": "fp32"}, STATELESS_CONFIG, 1),
        ({}, {}, 1),
        ({}, STATELESS_CONFIG | {"identity": "query"}, 1),
    ],
)
def test_live_frame_is_delayed_only_until_the_next_keyframe(settings, network, max_group_size):
    read_indices, lengths = [], []

    class LiveClip(InMemorySource):
        seekable = False

        def pictures(self, *span):
            for decoded_frame in super().pictures(*span):
                read_indices.append(decoded_frame.index)
                yield decoded_frame

    annotator = Annotator(Settings(**settings), "cpu", build_toy_network(**network))
    with annotator.open_driver(LiveClip(list(generate_moving_frames(10)))) as driver:
        for step, new_indices in driver.run_steps():
            assert max(new_indices) == read_indices[-1] and len(step.frames[0].masks) >= 2
            lengths.append(len(new_indices))
    assert (sum(lengths), max(lengths)) == (10, max_group_size)
