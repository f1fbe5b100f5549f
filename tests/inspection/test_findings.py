from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from editing_helpers import (
    make_box_mask,
    make_two_track_video,
    make_video,
    read_video,
    replace_masks,
    save_result,
)

from carq_cli.annotations import Frame, Track
from carq_cli.editing import add, confirm, delete, doubts, fix, merge, rename, split
from carq_cli.editing.layer_edits import raise_track
from carq_cli.inspection.mask_statistics import find_overlapping_intervals
from carq_cli.prompts import Prompt


def list_doubts(video):
    return [(doubt.kind, doubt.frame, doubt.ids) for doubt in doubts(video)]


def replace_track(video, id, **fields):
    track = replace(video.tracks.get(id, Track(id, 1)), **fields)
    return replace(video, tracks={**video.tracks, id: track})


def make_full_score_video():
    return replace_track(replace_track(make_two_track_video(40), 1, score=1), 2, score=1)


def make_swapped_video():
    mask_pairs = [(make_box_mask(2 * t, 4), make_box_mask(2 * t, 20)) for t in range(40)]
    video = make_video(
        [dict(enumerate(pair[:: 1 if t < 25 else -1], 1)) for t, pair in enumerate(mask_pairs)]
    )
    return replace_track(replace_track(video, 1, score=1), 2, score=1)


def make_broken_video():
    """The tracker gives the object of track 1 the id 3 from frame 20 on."""
    video = replace_track(make_full_score_video(), 3)
    video = replace_masks(video, 3, {t: video.frames[t].masks[1] for t in range(20, 40)})
    return replace_masks(video, 1, dict.fromkeys(range(20, 40)))


CASES = {
    "jump": (
        replace_masks(
            make_full_score_video(), 2, {t: make_box_mask(40, 20, 30, 20) for t in range(9, 40)}
        ),
        (9, (2,)),
        lambda video: confirm(video, 2, 9),
    ),
    "gap": (
        replace_masks(make_full_score_video(), 1, {7: None, 8: None}),
        (9, (1,)),
        lambda video: confirm(video, 1, 8),
    ),
    "link": (
        replace_track(make_full_score_video(), 1, links=((12, 0.3),)),
        (12, (1,)),
        lambda video: confirm(video, 1, 12),
    ),
    "class": (
        replace_track(make_full_score_video(), 1, runner_up=(2, 0.4)),
        (19, (1,)),
        lambda video: rename(video, 1, "person"),
    ),
    "swap": (
        make_swapped_video(),
        (25, (1, 2)),
        lambda video: merge(merge(split(split(video, 1, 25), 2, 25), 1, 4), 2, 3),
    ),
    "break": (
        make_broken_video(),
        (20, (1, 3)),
        lambda video: merge(video, 1, 3),
    ),
    "duplicate": (
        replace_masks(
            replace_track(make_full_score_video(), 3),
            3,
            {t: make_box_mask(2 * t, 4, 10, 6) for t in range(40)},
        ),
        (0, (1, 3)),
        lambda video: merge(video, 1, 3),
    ),
    "weak": (
        replace_masks(
            replace_track(make_full_score_video(), 3, score=0.6), 3, {5: make_box_mask(80, 30)}
        ),
        (5, (3,)),
        lambda video: delete(video, 3),
    ),
}


@pytest.mark.parametrize("doubt_type", CASES)
def test_each_doubt_type_is_listed_until_resolved(doubt_type):
    video, location, resolve = CASES[doubt_type]
    assert list_doubts(video) == [(doubt_type, *location)]
    assert list_doubts(resolve(video)) == []


@pytest.mark.parametrize("doubt_type", CASES)
def test_each_doubt_locates_its_object_and_is_dismissed_by_confirming_it(doubt_type):
    video = CASES[doubt_type][0]
    (doubt,) = doubts(video)
    assert doubt.id == (3 if doubt_type in ("break", "duplicate") else doubt.ids[0])
    left, top, width, height = video.frames[doubt.frame].masks[doubt.id].box
    assert doubt.box == (left, top, left + width, top + height)
    assert doubts(confirm(video, doubt.id, doubt.frame)) == []


def test_break_is_dismissed_by_confirming_that_the_earlier_track_is_absent():
    assert doubts(confirm(make_broken_video(), 1, 20)) == []


@pytest.mark.parametrize("direction", [1, -1])
def test_end_of_the_video_is_not_the_end_of_a_track(direction):
    frames = [{1: make_box_mask(30, 15)} for _ in range(40)]
    for masks in frames[-3:]:
        masks[2] = make_box_mask(41, 15)
    assert doubts(make_video(frames[::direction])) == []


@pytest.mark.parametrize("frame", [2, 20, 38])
def test_split_raises_no_doubt_and_a_merge_reverts_it(frame, tmp_path):
    video = make_two_track_video(40)
    parts = read_video(save_result(split(video, 1, frame), tmp_path))
    assert doubts(parts) == []
    assert doubts(split(parts, 3, frame + 1)) == []
    assert merge(parts, 1, 3).tracks == video.tracks


def test_unrelated_photographs_raise_only_doubts_about_single_objects():
    video = make_video([{t + 1: make_box_mask(30 + t, 15)} for t in range(12)])
    assert doubts(video) == []
    assert list_doubts(replace_track(video, 5, score=0.5)) == [("weak", 4, (5,))]
    frames = [Frame(t, {}, name=f"{t}.jpg") for t in range(12)]
    empty = replace(video, tracks={}, frames=frames)
    assert doubts(add(empty, "dog", Prompt(0, 5, make_box_mask(30, 15)), None)) == []


def test_a_burst_among_unrelated_photographs_raises_no_break():
    burst = [{id: make_box_mask(11 * id, 30) for id in range(1, 7)}] * 3
    video = make_video(burst + [{id: make_box_mask(30 + id, 15)} for id in range(7, 15)])
    assert "break" in {doubt.kind for doubt in doubts(video)}
    frames = [replace(frame, name=f"{frame.index}.jpg") for frame in video.frames]
    assert doubts(replace(video, frames=frames)) == []


def test_object_that_another_hides_has_no_gap():
    video = make_full_score_video()
    covered = fix(video, Prompt(1, 9, make_box_mask(38, 28, 14, 14)), None)
    covered = raise_track(covered, 1)
    assert 2 not in covered.frames[9].masks
    assert [doubt for doubt in doubts(covered) if doubt.id == 2] == []


def test_gap_with_motion_ranks_above_a_static_gap():
    video = replace_masks(make_full_score_video(), 2, {3: None})
    video = replace_masks(video, 1, dict.fromkeys(range(20, 30)))
    assert list_doubts(video) == [("gap", 30, (1,)), ("gap", 4, (2,))]


def test_stuff_and_empty_results_have_no_doubts():
    assert doubts(make_video([{}, {}])) == []
    assert (
        doubts(make_video([{1: make_box_mask(0, 0)}, {}, {1: make_box_mask(0, 0, 90, 40)}], {1: 3}))
        == []
    )


def test_find_overlapping_intervals_yields_each_pair_once():
    starts, lengths = np.random.default_rng(0).integers(0, [[60], [12]], (2, 50))
    ends = starts + lengths
    actual = [
        pair
        for batch in find_overlapping_intervals(starts, ends)
        for pair in zip(*batch, strict=True)
    ]
    pairs = combinations(range(50), 2)
    assert sorted(actual) == [
        (a, b) for a, b in pairs if starts[a] <= ends[b] and starts[b] <= ends[a]
    ]
