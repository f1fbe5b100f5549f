from dataclasses import replace

import pytest
from editing_helpers import (
    get_masks,
    make_box_mask,
    make_two_track_video,
    make_video,
    render_footage,
    replace_masks,
)

from carq_cli.annotations import Box, Category, Frame, Point, Track
from carq_cli.editing import (
    Spreader,
    add,
    apply_labels,
    combine,
    confirm,
    delete,
    fix,
    refine,
    summarise,
)
from carq_cli.errors import CarqError
from carq_cli.mask import are_disjoint, merge_masks
from carq_cli.prompts import Prompt

WRONG_MASK = make_box_mask(80, 30)


def make_click_prompt(id, frame):
    """Return a click on the moving person in `frame`."""
    return Prompt(id, frame, points=(Point(2 * frame + 5, 9),))


def corrupt_masks(ground_truth, positions):
    """Return `ground_truth` with a wrong mask for track 1 at `positions`."""
    return replace_masks(ground_truth, 1, dict.fromkeys(positions, WRONG_MASK))


def test_add_propagates_both_ways_and_through_occlusion(tmp_path, spreader):
    ground_truth = render_footage(
        replace_masks(make_two_track_video(), 1, {13: None, 14: None}), tmp_path / "frames"
    )
    added = add(delete(ground_truth, 1), "camel", make_click_prompt(0, 8), spreader)
    assert get_masks(added, 3) == get_masks(ground_truth, 1)
    assert get_masks(added, 2) == get_masks(ground_truth, 2)
    assert (summarise(added)[3].name, summarise(added)[3].confirmed) == ("camel", [8])


def test_propagation_stops_after_lost_timeout(tmp_path, spreader, follower):
    ground_truth = render_footage(
        replace_masks(make_two_track_video(), 1, dict.fromkeys(range(3, 20))), tmp_path / "frames"
    )
    slow = replace(
        ground_truth, frames=[replace(f, time=10.0 * f.index) for f in ground_truth.frames]
    )
    add(delete(slow, 1), "camel", make_click_prompt(0, 0), spreader)
    assert follower.frame_indices == [0, 1, 2, 3, 4, 5]


def test_fix_propagates_until_it_converges_with_old_masks(ground_truth, spreader, follower):
    fixed = fix(corrupt_masks(ground_truth, [0, 8, 9, 10, 11]), make_click_prompt(1, 9), spreader)
    assert get_masks(fixed) == get_masks(corrupt_masks(ground_truth, [0]))
    assert set(follower.frame_indices) == set(range(5, 15))


def test_fine_correction_raises_the_convergence_iou(ground_truth, spreader):
    inexact = replace_masks(ground_truth, 1, {t: make_box_mask(2 * t, 4, 10, 9) for t in range(20)})
    assert get_masks(fix(inexact, make_click_prompt(1, 9), spreader)) == get_masks(ground_truth)
    coarse = fix(replace_masks(inexact, 1, {9: WRONG_MASK}), make_click_prompt(1, 9), spreader)
    assert get_masks(coarse) == get_masks(replace_masks(inexact, 1, {9: make_box_mask(18, 4)}))


def test_fix_stops_at_a_confirmed_frame(ground_truth, spreader):
    video = delete(confirm(corrupt_masks(ground_truth, range(20)), 1, 5), 1, 14, 15)
    masks = get_masks(fix(video, make_click_prompt(1, 9), spreader), 1)
    assert (
        masks == [WRONG_MASK] * 6 + get_masks(ground_truth, 1)[6:14] + [None] * 2 + [WRONG_MASK] * 4
    )


def test_fix_inside_a_deleted_range_restores_it(ground_truth, spreader):
    assert get_masks(
        fix(delete(ground_truth, 1, 5, 12), make_click_prompt(1, 9), spreader)
    ) == get_masks(ground_truth)


def test_fix_removes_drifted_masks_while_the_object_is_occluded(tmp_path, spreader):
    ground_truth = render_footage(
        replace_masks(make_two_track_video(), 1, {10: None, 11: None}), tmp_path / "frames"
    )
    assert get_masks(
        fix(corrupt_masks(ground_truth, range(8, 14)), make_click_prompt(1, 8), spreader)
    ) == get_masks(ground_truth)


def test_propagation_stops_after_a_jump_to_another_object(tmp_path, spreader, follower):
    # From frame 12 on the car has the person's color, and the person is not rendered.
    rendered_masks = [
        {1: make_box_mask(40, 30)} if t >= 12 else m
        for t, m in enumerate(get_masks(make_two_track_video()))
    ]
    footage = render_footage(make_video(rendered_masks), tmp_path / "frames")
    frames = [
        replace(f, masks=m)
        for f, m in zip(footage.frames, get_masks(make_two_track_video()), strict=True)
    ]
    ground_truth = replace(footage, frames=frames)
    assert get_masks(
        fix(corrupt_masks(ground_truth, range(8, 12)), make_click_prompt(1, 9), spreader)
    ) == get_masks(ground_truth)
    assert max(follower.frame_indices) == 14


def test_fix_repairs_an_id_swap(ground_truth, spreader):
    person, car = (dict(list(enumerate(get_masks(ground_truth, id)))[10:]) for id in (1, 2))
    video = fix(
        replace_masks(replace_masks(ground_truth, 1, car), 2, person),
        make_click_prompt(1, 15),
        spreader,
    )
    video = fix(video, Prompt(2, 15, points=(Point(45, 35),)), spreader)
    assert get_masks(video) == get_masks(ground_truth)


def test_propagation_takes_no_pixels_from_a_confirmed_mask(ground_truth, spreader):
    hat = make_box_mask(20, 4, 10, 3)
    video = add(delete(ground_truth, 1), "hat", Prompt(0, 10, hat), None)
    masks = add(video, "camel", make_click_prompt(0, 2), spreader).frames[10].masks
    assert (masks[3], masks[4]) == (hat, make_box_mask(20, 7, 10, 7))


def test_click_on_a_missed_part_extends_the_mask(tmp_path, spreader):
    body, leg = make_box_mask(10, 4, 20, 20), make_box_mask(12, 24, 4, 10)
    video = delete(render_footage(make_video([{1: body, 2: leg}]), tmp_path / "frames"), 2)
    fixed = fix(video, Prompt(1, 0, points=(Point(13, 30),)), spreader)
    assert get_masks(fixed, 1) == [merge_masks([body, leg])]


def test_progress_callback_receives_counts_and_can_cancel(ground_truth, follower):
    progress_reports = []

    def cancel_at_third_frame(done, total):
        progress_reports.append((done, total))
        if done == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        add(
            delete(ground_truth, 1),
            "camel",
            make_click_prompt(0, 5),
            Spreader(follower, cancel_at_third_frame),
        )
    assert progress_reports == [(0, 19), (1, 19), (2, 19), (3, 19)]


@pytest.mark.parametrize(
    ("prompt", "expected_message"),
    [
        (Prompt(1, 20, points=(Point(1, 1),)), "frame 20 is not in the result"),
        (Prompt(1, 0, points=(Point(96, 1),)), "outside"),
        (Prompt(1, 0, box=Box(100, 0, 120, 10)), "outside"),
        (Prompt(1, 0, points=(Point(90, 1),)), "found nothing"),
    ],
)
def test_invalid_prompt_raises(ground_truth, spreader, prompt, expected_message):
    with pytest.raises(CarqError, match=expected_message):
        fix(ground_truth, prompt, spreader)


def test_refine_redraws_unconfirmed_masks_and_keeps_presence(ground_truth, spreader):
    inexact = replace_masks(
        ground_truth, 1, {t: make_box_mask(2 * t + 1, 5) for t in range(20)} | {12: None}
    )
    inexact = confirm(inexact, 1, 3)
    refined = refine(inexact, spreader)
    assert get_masks(refined) == get_masks(
        replace_masks(ground_truth, 1, {3: make_box_mask(7, 5), 12: None})
    )
    assert refined.tracks == inexact.tracks


def make_labels(ground_truth, *frames, **fields):
    return replace(ground_truth, frames=list(frames), **fields)


def test_labelled_mask_is_copied_exactly_and_propagated(ground_truth, spreader):
    edited = make_box_mask(18, 4, 10, 9)
    video = apply_labels(
        corrupt_masks(ground_truth, range(7, 12)),
        make_labels(ground_truth, Frame(9, {1: edited})),
        spreader,
    )
    assert get_masks(video) == get_masks(replace_masks(ground_truth, 1, {9: edited}))
    assert summarise(video)[1].confirmed == [9]


def test_empty_label_frames_do_not_clear_masks(ground_truth, spreader):
    frames = [Frame(t, ground_truth.frames[t].masks if t == 9 else {}) for t in range(20)]
    video = apply_labels(
        corrupt_masks(ground_truth, [9]), make_labels(ground_truth, *frames), spreader
    )
    assert get_masks(video) == get_masks(ground_truth)


def test_corrected_copy_applies_deletions_and_classes_without_a_model(ground_truth):
    extra = replace_masks(
        replace(ground_truth, tracks=ground_truth.tracks | {5: Track(5, 1)}), 5, {4: WRONG_MASK}
    )
    copy = replace(
        replace_masks(ground_truth, 1, {6: None}), tracks=extra.tracks | {2: Track(2, 1)}
    )
    copy = confirm(copy, 5, 4)
    video = apply_labels(extra, copy, None)
    assert get_masks(video) == get_masks(copy)
    assert {id: (s.name, s.confirmed) for id, s in summarise(video).items()} == {
        1: ("person", [6]),
        2: ("person", []),
    }


def test_label_with_a_colliding_id_becomes_a_new_track(ground_truth, spreader):
    camel = {"categories": [Category(1, "camel")], "tracks": {2: Track(2, 1)}}
    labels = make_labels(ground_truth, Frame(9, {}, boxes={2: Box(18, 4, 28, 14)}), **camel)
    video = apply_labels(delete(ground_truth, 1), labels, spreader)
    assert {id: s.name for id, s in summarise(video).items()} == {2: "car", 3: "camel"}
    assert (get_masks(video, 2), get_masks(video, 3)) == (
        get_masks(ground_truth, 2),
        get_masks(ground_truth, 1),
    )


def test_anonymous_labels_match_overlapping_tracks(ground_truth):
    tracks = {1: Track(1, 2, anonymous=True), 2: Track(2, 1, anonymous=True)}
    labels = make_labels(
        ground_truth, Frame(9, {1: make_box_mask(41, 30), 2: make_box_mask(19, 4)}), tracks=tracks
    )
    video = apply_labels(ground_truth, labels, None)
    assert video.frames[9].masks == {1: make_box_mask(19, 4), 2: make_box_mask(41, 30)}
    assert [(s.name, s.score) for s in summarise(video).values()] == [("person", 1), ("car", 1)]


def test_confirming_label_sets_the_track_score_to_one(ground_truth):
    video = apply_labels(
        ground_truth, make_labels(ground_truth, confirm(ground_truth, 1, 9).frames[9]), None
    )
    assert [(s.confirmed, s.score) for s in summarise(video).values()] == [([9], 1), ([], 0.9)]


def test_labels_keep_a_track_that_has_only_boxes_in_other_frames(ground_truth):
    frames = [
        replace(ground_truth.frames[0], boxes={5: Box(80, 30, 90, 40)}),
        *ground_truth.frames[1:],
    ]
    boxed = replace(ground_truth, tracks=ground_truth.tracks | {5: Track(5, 1)}, frames=frames)
    video = apply_labels(boxed, make_labels(ground_truth, ground_truth.frames[9]), None)
    assert 5 in video.tracks and video.frames[0] == frames[0]


def test_ignore_region_does_not_become_a_track(ground_truth):
    tracks = {1: Track(1, 1), 9: Track(9, 1, iscrowd=True)}
    labels = make_labels(
        ground_truth,
        Frame(9, {1: make_box_mask(18, 4), 9: make_box_mask(30, 20, 40, 28)}),
        tracks=tracks,
    )
    assert list(apply_labels(delete(ground_truth, 2), labels, None).tracks) == [1]


def test_masks_closer_to_another_correction_use_the_anchored_iou(ground_truth, spreader):
    inexact = confirm(
        replace_masks(ground_truth, 1, {t: make_box_mask(2 * t + 1, 5) for t in range(20)}), 1, 0
    )
    masks = get_masks(fix(inexact, Prompt(1, 19, box=Box(38, 4, 48, 14)), spreader), 1)
    assert masks == get_masks(inexact, 1)[:10] + get_masks(ground_truth, 1)[10:]


def test_combine_adds_tracks_beneath_existing_ones(ground_truth, spreader):
    blank = replace(
        ground_truth,
        categories=[],
        tracks={},
        frames=[replace(f, masks={}) for f in ground_truth.frames],
    )
    assert get_masks(combine(blank, ground_truth)) == get_masks(ground_truth)
    edited = add(blank, "camel", make_click_prompt(0, 3), spreader)
    video = combine(edited, ground_truth)
    assert {id: s.name for id, s in summarise(video).items()} == {1: "camel", 2: "car"}
    assert get_masks(video) == get_masks(ground_truth)
    assert all(are_disjoint(frame.masks.values()) for frame in video.frames)
