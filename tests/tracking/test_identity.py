"""Track identity through occlusion, cuts and camera motion, on synthetic clips of rectangles."""

import numpy as np
import pytest
from footage import (
    CAR,
    DOG,
    PERSON,
    STATELESS_CONFIG,
    InMemorySource,
    build_toy_network,
    collect_annotations,
    generate_moving_frames,
    render_scene,
)

from carq_cli.errors import UsageError
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator
from carq_cli.tracking.correction import IdExchange
from carq_cli.tracking.tracker import Tracker


def annotate_clip(frames, network=None, rate=None, **settings):
    annotator = Annotator(
        Settings(**{"threshold": 0.9} | settings),
        "cpu",
        network or build_toy_network(**STATELESS_CONFIG),
    )
    return collect_annotations(annotator, InMemorySource(list(frames), rate))


def list_track_frames(frames, **settings):
    """Return each track's category id and the indices of the frames that contain it."""
    tracks, frames = annotate_clip(frames, **settings)
    return [(t.category_id, [f.index for f in frames if id in f.masks]) for id, t in tracks.items()]


def create_moving_person(t, step=2):
    return PERSON, 10 + step * t, 30, 16, 32


def test_masks_overlap_their_objects():
    pixels = list(generate_moving_frames(4))
    tracks, frames = annotate_clip(pixels)
    assert [track.category_id for track in tracks.values()] == [1, 3]
    for image, frame in zip(pixels, frames, strict=True):
        for id, color in (1, PERSON), (2, CAR):
            expected, actual = (image == color).all(2), frame.masks[id].to_array()
            assert (expected & actual).sum() / (expected | actual).sum() > 0.8


@pytest.mark.parametrize("hidden", [range(10, 23), range(10, 35)])
def test_occluded_object_keeps_its_id(hidden):
    frames = [render_scene([] if t in hidden else [create_moving_person(t)]) for t in range(45)]
    assert list_track_frames(frames) == [(1, [t for t in range(45) if t not in hidden])]


def test_an_object_that_passes_behind_a_pole_keeps_its_id():
    pole = (128, 128, 128), 70, 0, 22, 96
    frames = [render_scene([(PERSON, 4 * t, 30, 28, 32), pole]) for t in range(30)]
    assert list_track_frames(frames) == [(1, list(range(30)))]


def test_gap_of_two_frames_is_filled():
    frames = [render_scene([] if t in (6, 7) else [create_moving_person(t, 0)]) for t in range(12)]
    assert list_track_frames(frames) == [(1, list(range(12)))]


def test_no_mask_follows_the_last_detection():
    assert list_track_frames(
        render_scene([create_moving_person(t)] if t < 6 else []) for t in range(12)
    ) == [(1, list(range(6)))]


def test_occluded_object_is_rematched_after_camera_motion():
    pans = [0] * 8 + list(range(0, 100, 5)) + [100] * 8
    frames = [
        render_scene([] if 8 <= t < 28 else [(PERSON, 125 - pan, 30, 12, 20)], pan)
        for t, pan in enumerate(pans)
    ]
    assert list_track_frames(frames) == [(1, [*range(8), *range(28, 36)])]


def test_new_object_on_the_same_query_gets_a_new_id():
    frames = [render_scene([(PERSON, 4 if t < 8 else 140, 30, 12, 20)]) for t in range(16)]
    assert list_track_frames(frames) == [(1, list(range(8))), (1, list(range(8, 16)))]


def test_query_identity_mode_uses_the_query_index_as_id():
    frames = [render_scene([(PERSON, 4 if t < 3 else 140, 30, 12, 20)]) for t in range(6)]
    assert list_track_frames(frames, network=build_toy_network(identity="query")) == [
        (1, list(range(6)))
    ]


def test_a_cut_ends_every_track():
    frames = [render_scene([(PERSON, 70, 30, 12, 20)], seed=t // 5) for t in range(10)]
    assert list_track_frames(frames) == [(1, list(range(5))), (1, list(range(5, 10)))]


def test_a_late_object_is_written_from_its_first_frame():
    frames = [render_scene([create_moving_person(t - 500)] if t >= 500 else []) for t in range(506)]
    assert list_track_frames(frames, size=32) == [(1, list(range(500, 506)))]


def test_single_detection_is_dropped_in_a_video_but_kept_in_an_image():
    assert (
        list_track_frames(
            render_scene([create_moving_person(0)] if t == 4 else []) for t in range(10)
        )
        == []
    )
    assert list_track_frames([render_scene([create_moving_person(0)])]) == [(1, [0])]


def test_fast_gives_every_frame_its_masks():
    pixels = list(generate_moving_frames(14))
    tracks, frames = annotate_clip(pixels, fast=True)
    assert len(tracks) == 2
    for image, frame in zip(pixels, frames, strict=True):
        expected, actual = (image == CAR).all(2), frame.masks[2].to_array()
        assert (expected & actual).sum() / (expected | actual).sum() > 0.7
    assert frames != annotate_clip(pixels)[1]


@pytest.mark.parametrize(
    ("settings", "classes"),
    [
        ({}, [1, 3]),
        ({"threshold": 0.8}, [1, 3, 18]),
        ({"threshold": 0.97}, [1]),
        ({"threshold": 0.8, "task": "mots"}, [1, 3]),
        ({"threshold": 0.8, "classes": ("Dog", "car")}, [3, 18]),
        ({"task": "vps"}, [1, 3, 199]),
    ],
)
def test_settings_choose_the_classes(settings, classes):
    assert [
        category for category, _ in list_track_frames(generate_moving_frames(4), **settings)
    ] == classes


@pytest.mark.parametrize(("name", "message"), [("persn", "did you mean person"), ("wall", "vps")])
def test_unavailable_class_is_rejected(name, message):
    with pytest.raises(UsageError, match=message):
        annotate_clip(generate_moving_frames(1), classes=(name,))


def test_masks_are_disjoint():
    objects = [
        [create_moving_person(t, 6), (CAR, 30, 40, 40, 20), (DOG, 50, 20, 20, 30)] for t in range(8)
    ]
    _, frames = annotate_clip(map(render_scene, objects), task="vps", threshold=0.8)
    for frame in frames:
        assert all(mask.area for mask in frame.masks.values())
        assert np.sum([mask.to_array() for mask in frame.masks.values()], 0).max() == 1


def test_benchmark_mode_keeps_the_best_pairs_at_any_score():
    network = build_toy_network(identity="query")
    network.classifier.bias[:4] += 17
    tracks, frames = annotate_clip(
        generate_moving_frames(3), network, benchmark=True, threshold=None
    )
    scores = [track.score for track in tracks.values()]
    assert len(scores) == 9 and scores == sorted(scores, reverse=True) and scores[-1] < 0.01
    assert len(set(frames[0].masks.values())) == 3


def test_unrelated_images_keep_their_detections():
    frames = [render_scene([(PERSON, 15 * t, 30, 16, 32)], seed=t) for t in range(8)]
    assert [t for _, visible in list_track_frames(frames) for t in visible] == list(range(8))


def test_time_lapse_without_cuts_keeps_its_detections():
    objects = (PERSON, 10, 10, 16, 32), (CAR, 110, 70, 30, 20)
    placements = [
        (template[0], (template[1] + 53 * t) % 130, *template[2:])
        for t, template in enumerate(objects * 4)
    ]
    frames = [render_scene([placement]) for placement in placements]
    assert sorted(t for _, visible in list_track_frames(frames) for t in visible) == list(range(8))


def test_single_detection_confirms_a_track_at_a_large_stride():
    frames = [render_scene([create_moving_person(0)] if t == 20 else []) for t in range(50)]
    assert list_track_frames(frames, stride=10) == [(1, [20])]
    assert list_track_frames(frames, stride=2) == []


def test_black_bars_do_not_hide_a_cut():
    frames = [render_scene([(PERSON, 70, 36, 12, 20)], seed=t // 5) for t in range(10)]
    for frame in frames:
        frame[:24] = frame[-24:] = 0
    assert list_track_frames(frames) == [(1, list(range(5))), (1, list(range(5, 10)))]


@pytest.mark.parametrize("rate", [24, 240])
def test_lost_track_timeout_is_independent_of_frame_rate(rate):
    visible = [t < rate // 4 or t >= 3 * rate // 4 for t in range(rate)]
    tracks, _ = annotate_clip(
        [render_scene([create_moving_person(0)] * is_visible) for is_visible in visible],
        rate=rate,
        size=32,
    )
    assert len(tracks) == 1


@pytest.mark.parametrize("rate", [24, 240])
def test_confirmation_time_is_independent_of_frame_rate(rate):
    visible = [rate // 8 <= t < rate // 6 for t in range(rate // 2)]
    assert not annotate_clip(
        [render_scene([create_moving_person(0)] * is_visible) for is_visible in visible],
        rate=rate,
        size=32,
    )[0]


def test_fast_mode_fills_a_missed_keyframe():
    frames = [render_scene([] if t == 12 else [create_moving_person(0)]) for t in range(25)]
    assert list_track_frames(frames, fast=True) == [(1, list(range(25)))]


def test_id_exchange_revises_earlier_frames(monkeypatch):
    def exchange_once(self, state):
        is_due = round(25 * state.time) == 9
        if is_due:
            state.live.reverse()  # Each track gets the other's query.
        return [IdExchange(4, {1: 2, 2: 1})] * is_due

    monkeypatch.setattr(Tracker, "correct_ids", exchange_once)
    _, frames = annotate_clip(
        generate_moving_frames(12), precision="fp32", classes=("person", "car")
    )
    is_person_first = [frame.masks[1].box[1] < frame.masks[2].box[1] for frame in frames]
    assert is_person_first == [True] * 4 + [False] * 8
