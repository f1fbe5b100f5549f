"""SAM propagation, on colored rectangles at known positions."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from footage import CAR, DOG, HEIGHT, PERSON, WIDTH, render_scene, write_clip

from carq_cli.annotations import Box, Category, Point, Track
from carq_cli.formats import coco_video
from carq_cli.mask import Mask, are_disjoint, compute_mask_iou
from carq_cli.media.frames import open_source
from carq_cli.media.source import DecodedFrame
from carq_cli.ops.overlap_resolution import resolve_overlaps
from carq_cli.prompts import Prompt, compute_bounding_box
from carq_cli.propagation.state import TrackerState
from carq_cli.segmenters.memory import Follower
from carq_cli.segmenters.memory.segmenter import PromptSegmenter
from carq_cli.segmenters.prompts import PromptSet
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator


def make_rectangle_mask(left, top, width, height):
    return Mask.from_crop(np.ones((height, width), bool), left, top, HEIGHT, WIDTH)


def make_car_mask(t):
    return make_rectangle_mask(10 + 4 * t, 60, 36, 24)


def make_person_mask(t):
    return make_rectangle_mask(120 - 3 * t, 8, 18, 32)


def render_street(t, with_car=True, seed=0):
    return render_scene(
        [(PERSON, *make_person_mask(t).box), *[(CAR, *make_car_mask(t).box)] * with_car], seed=seed
    )


def is_matching_mask(mask, expected):
    return mask is not None and compute_mask_iou([mask], [expected]).item() > 0.8


def to_decoded_frames(frames):
    return [DecodedFrame(index, pixels) for index, pixels in enumerate(frames)]


@pytest.fixture(scope="module")
def follower():
    return Follower("cpu", threads=2)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(
        tmp_path_factory.mktemp("street") / "street.mp4", map(render_street, range(8))
    )


@pytest.fixture
def make_annotator(follower):
    def build_annotator(prompts, **options):
        settings, tracks = Settings(**options), {p.id: Track(p.id, 1) for p in prompts}
        prompt_set = PromptSet([Category(1, "thing")], tracks, prompts)
        segmenter = PromptSegmenter(
            settings, torch.device("cpu"), load_prompts=lambda _: prompt_set
        )
        segmenter.engine = follower
        return Annotator(settings, "cpu", segmenter=segmenter)

    return build_annotator


def collect_masks(annotator, source, journal=None):
    with annotator.annotate(source, journal) as video:
        return {frame.index: frame.masks for frame in video.frames}


def test_box_or_click_prompt_gives_the_object_mask(follower):
    [decoded_frame] = to_decoded_frames([render_street(0)])
    for prompt in (
        Prompt(1, 0, box=compute_bounding_box(make_car_mask(0))),
        Prompt(1, 0, points=(Point(25, 70),)),
    ):
        mask, score = follower.draw(decoded_frame, prompt)
        assert is_matching_mask(mask, make_car_mask(0))
        assert score > 0.7
    moved, _ = follower.draw(replace(decoded_frame, pixels=render_street(3)), prompt)
    assert is_matching_mask(moved, make_car_mask(3))


def test_further_clicks_on_a_small_object_encode_nothing(follower, monkeypatch):
    pixels = np.full((480, 854, 3), 128, np.uint8)
    pixels[200:240, 300:330] = CAR
    decoded_frame, clicks = DecodedFrame(0, pixels), (Point(310, 210), Point(320, 230))
    follower.draw(decoded_frame, Prompt(1, 0, points=clicks[:1]))
    monkeypatch.setattr(follower.predictor, "_encode_images", None)
    mask, _ = follower.draw(decoded_frame, Prompt(1, 0, points=clicks))
    assert is_matching_mask(mask, Mask.from_array(pixels[..., 0] < 128))


def test_occluded_object_has_no_mask_until_it_reappears(follower):
    frames = [render_street(2 * t, with_car=t not in (2, 3, 4)) for t in range(7)]
    actual = [
        f.masks.get(5)
        for f in follower.follow(to_decoded_frames(frames), [Prompt(5, 0, make_car_mask(0))])
    ]
    assert actual[0] == make_car_mask(0)
    assert actual[2:5] == [None] * 3
    assert all(is_matching_mask(actual[t], make_car_mask(2 * t)) for t in (1, 5, 6))


def test_track_stops_at_a_shot_boundary_and_resumes_in_the_same_shot(follower):
    other = render_street(2, seed=1) // np.uint8([1, 1, 4])
    frames = [render_street(0), render_street(1), other, render_street(3), 0 * other, other]
    actual = [
        f.masks.get(1)
        for f in follower.follow(to_decoded_frames(frames), [Prompt(1, 0, make_car_mask(0))])
    ]
    assert [mask is not None for mask in actual] == [True, True, False, True, False, False]


def test_lost_object_count_is_limited(follower, monkeypatch):
    monkeypatch.setattr("carq_cli.propagation.engine.MAX_LOST_OBJECTS", 1)
    frames, state = (
        [render_street(0), render_street(1, with_car=False), render_scene([])],
        TrackerState(),
    )
    list(
        follower.follow(
            to_decoded_frames(frames),
            [Prompt(1, 0, make_car_mask(0)), Prompt(2, 0, make_person_mask(0))],
            state,
        )
    )
    assert list(state.objects) == [2]


def test_an_empty_prompt_ends_an_object(follower):
    prompts = [Prompt(1, 0, make_car_mask(0)), Prompt(1, 2)]
    frames = follower.follow(to_decoded_frames(map(render_street, range(4))), prompts)
    assert [1 in frame.masks for frame in frames] == [True, True, False, False]


def test_masks_propagate_in_both_directions_and_an_interrupted_run_resumes(
    make_annotator, clip, tmp_path, monkeypatch
):
    prompts = [
        Prompt(4, 2, box=compute_bounding_box(make_car_mask(2))),
        Prompt(9, 4, make_person_mask(4)),
    ]
    annotator, source = make_annotator(prompts, end=0.6), open_source(clip)
    expected = collect_masks(annotator, source)
    assert all(
        is_matching_mask(expected[t].get(4), make_car_mask(t))
        and is_matching_mask(expected[t].get(9), make_person_mask(t))
        for t in range(6)
    )
    assert expected[4][9] == make_person_mask(4)

    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    for _ in range(9):
        with annotator.open_driver(source, tmp_path / "journal") as interrupted:
            assert len(list(islice(interrupted.run_steps(), 1))) == 1
    assert collect_masks(annotator, source, tmp_path / "journal") == expected


def test_frame_between_two_prompts_uses_the_nearer_prompt(make_annotator, clip):
    actual = collect_masks(
        make_annotator([Prompt(1, 0, make_car_mask(0)), Prompt(1, 7, make_person_mask(7))]),
        open_source(clip),
    )
    assert all(
        is_matching_mask(actual[t][1], make_car_mask(t) if t < 4 else make_person_mask(t))
        for t in range(8)
    )


@pytest.mark.parametrize(
    ("frame", "options", "expected"),
    [
        (4, {"stride": 3}, [0, 3, 6]),
        (0, {"start": 0.3, "stride": 2}, [3, 5, 7]),
        (7, {"start": 0.1, "end": 0.4, "stride": 2}, [1, 3]),
    ],
)
def test_prompt_in_an_unselected_frame_is_propagated(
    make_annotator, clip, frame, options, expected
):
    actual = collect_masks(
        make_annotator([Prompt(1, frame, make_car_mask(frame))], **options), open_source(clip)
    )
    assert list(actual) == expected
    assert all(is_matching_mask(actual[t].get(1), make_car_mask(t)) for t in expected)


def test_unseekable_source_is_only_propagated_forward(make_annotator, clip):
    source = open_source(clip)
    source.seekable = False
    actual = collect_masks(
        make_annotator([Prompt(1, 5, make_car_mask(5)), Prompt(2, 30, make_car_mask(0))], stride=2),
        source,
    )
    assert [t for t in actual if actual[t]] == [6]
    assert "before frame 30" in source.incomplete


def test_only_prompt_masks_overlap(follower):
    half = make_rectangle_mask(10, 60, 18, 24)
    prompts = [
        Prompt(1, 0, make_car_mask(0)),
        Prompt(2, 0, half),
        Prompt(3, 0, box=Box(8, 50, 60, 90)),
    ]
    first, second = follower.follow(to_decoded_frames(map(render_street, range(2))), prompts)
    assert (first.masks[1], first.masks[2]) == (make_car_mask(0), half)
    assert are_disjoint([mask for id, mask in first.masks.items() if id != 2])
    assert second.masks
    assert are_disjoint(second.masks.values())


def test_overlaps_go_to_the_fixed_mask_and_then_to_the_smaller():
    large, small = make_rectangle_mask(0, 0, 10, 10), make_rectangle_mask(0, 0, 10, 3)
    assert resolve_overlaps({1: large, 2: small}, ()) == {
        1: make_rectangle_mask(0, 3, 10, 7),
        2: small,
    }
    assert resolve_overlaps({1: large, 2: small}, [1]) == {1: large}


def test_a_file_of_boxes_becomes_masks_with_its_ids(clip, tmp_path, follower, monkeypatch):
    monkeypatch.setattr(follower.predictor, "_attend_to_memory", None)  # Every frame has a prompt.
    rows = [(t + 1, 7, *make_car_mask(t).box) for t in range(8)] + [
        (t + 1, 3, *make_person_mask(t).box) for t in (2, 3)
    ]
    lines = (",".join(map(str, [*row, 1, -1, -1, -1])) for row in sorted(rows))
    (path := tmp_path / "gt.txt").write_text("\n".join(lines))
    annotator = Annotator(Settings(labels=str(path)), "cpu")
    annotator.segmenter.engine = follower
    actual = collect_masks(annotator, open_source(clip))
    assert all(is_matching_mask(actual[t][7], make_car_mask(t)) for t in range(8))
    assert [t for t in actual if 3 in actual[t]] == [2, 3]


def test_prompt_masks_are_marked_as_confirmed(tmp_path, follower):
    clip = write_clip(
        tmp_path / "clip.mp4", [render_scene([(DOG, *make_car_mask(t).box)]) for t in range(3)]
    )
    annotator = Annotator(Settings(objects=("Wolf hound@1:30,70",), start=0.1, end=0.2), "cpu")
    annotator.segmenter.engine = follower
    with annotator.annotate(open_source(clip)) as video:
        [labelled] = video.frames
        assert not labelled.confirmed
        coco_video.write_coco_video(video, tmp_path / "labels.json", print)
    annotator = Annotator(Settings(labels=str(tmp_path / "labels.json")), "cpu")
    annotator.segmenter.engine = follower
    with annotator.annotate(open_source(clip)) as video:
        assert [category.name for category in video.categories] == ["Wolf hound"]
        assert [frame.confirmed for frame in video.frames] == [set(), {1}, set()]
        assert video.frames[1].masks == labelled.masks
        assert all(
            is_matching_mask(frame.masks[1], make_car_mask(frame.index)) for frame in video.frames
        )


def test_a_look_alike_that_enters_elsewhere_does_not_take_the_id(follower):
    leaving = [
        render_scene([(CAR, left, 10, min(24, WIDTH - left), 24)]) for left in range(100, 160, 16)
    ]
    entering = [render_scene([(CAR, left, 64, 24, 24)]) for left in (0, 16, 32)]
    frames = to_decoded_frames([*leaving, render_scene([]), *entering])
    tracked = follower.follow(frames, [Prompt(1, 0, make_rectangle_mask(100, 10, 24, 24))])
    assert [frame.index for frame in tracked if frame.masks] == [0, 1, 2, 3]


def test_identical_objects_keep_their_ids_when_they_cross(follower):
    def get_masks(t):
        return {
            1: make_rectangle_mask(20 + 10 * t, 30, 24, 24),
            2: make_rectangle_mask(116 - 10 * t, 40, 24, 24),
        }

    frames = [render_scene([(CAR, *mask.box) for mask in get_masks(t).values()]) for t in range(10)]
    prompts = [Prompt(id, 0, mask) for id, mask in get_masks(0).items()]
    *_, last = follower.follow(to_decoded_frames(frames), prompts)
    assert all(is_matching_mask(last.masks.get(id), mask) for id, mask in get_masks(9).items())
