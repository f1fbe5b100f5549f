"""The `lost` and `merged` doubts, and the score that a `weak` doubt prints."""

import json
from dataclasses import replace

import pytest
from editing_helpers import make_box_mask, make_video, replace_masks, save_result

from carq_cli.editing import Result, add, combine, confirm, delete, doubts, fix, split
from carq_cli.prompts import Prompt


def list_doubts(video):
    return [(doubt.kind, doubt.frame, doubt.ids) for doubt in doubts(video)]


def make_prompted_video(frames, settings=None):
    """Build what `segment --object` stores: tracks that score 1, and no confirmed mask."""
    video = make_video(frames, info={"settings": settings or {"objects": ["fly@0:25,20"]}})
    tracks = {id: replace(track, score=1.0) for id, track in video.tracks.items()}
    frames = [replace(frame, scores=dict.fromkeys(frame.masks, 0.6)) for frame in video.frames]
    return replace(video, tracks=tracks, frames=frames)


def make_static_video(visible, **options):
    frames = [{1: make_box_mask(20, 15)} if t in visible else {} for t in range(20)]
    return make_prompted_video(frames, **options)


def make_fly_video():
    """From frame 5 on, track 1 also covers the object of track 2."""
    apart = {1: make_box_mask(20, 15), 2: make_box_mask(32, 15), 3: make_box_mask(70, 30)}
    return make_prompted_video([apart] * 5 + [{1: make_box_mask(20, 15, 22), 3: apart[3]}] * 15)


def test_absorbed_object_ranks_first_in_info_and_is_not_called_false(carq, tmp_path):
    # The area of track 3 jumps 20-fold, which is a severe doubt of another kind.
    video = replace_masks(make_fly_video(), 3, {15: make_box_mask(45, 3, 48, 42)})
    save_result(video, tmp_path)
    first, *others = json.loads(carq("info", tmp_path, "--json").out)["doubts"]
    assert (first["kind"], first["frame"], first["ids"]) == ("merged", 5, [2, 1])
    assert "no mask in 15 frames" in first["text"]
    assert {doubt["kind"] for doubt in others} == {"jump"}


def test_object_that_keeps_a_sliver_is_merged():
    video = replace_masks(
        make_fly_video(), 2, dict.fromkeys(range(5, 20), make_box_mask(42, 15, 1))
    )
    assert list_doubts(video) == [("merged", 5, (2, 1))]
    assert "merged" not in {doubt.kind for doubt in doubts(confirm(video, 2, 5))}


def test_object_behind_a_track_that_does_not_grow_is_lost_not_merged():
    frames = [{1: make_box_mask(10 + 2 * t, 10, 20, 20)} for t in range(20)]
    video = make_prompted_video([{2: make_box_mask(40, 15, 4)} | each for each in frames[:6]])
    video = replace(video, frames=[*video.frames, *make_prompted_video(frames).frames[6:]])
    assert list_doubts(video) == [("lost", 6, (2,))]


@pytest.mark.parametrize("settings", [{"objects": ["fly@7:25,20"]}, {"labels": "boxes.json"}])
@pytest.mark.parametrize(
    ("visible", "frame"), [(range(8), 8), (range(6, 20), 5), ([*range(8), *range(16, 20)], 8)]
)
def test_loss_is_listed_until_confirmed_or_fixed(settings, visible, frame):
    video = make_static_video(visible, settings=settings)
    assert list_doubts(video) == [("lost", frame, (1,))]
    assert (doubts(video)[0].id, doubts(video)[0].box) == (1, (20, 15, 30, 25))
    assert list_doubts(confirm(video, 1, frame)) == []
    fixed = fix(video, Prompt(1, frame, make_box_mask(20, 15)), None)
    assert ("lost", frame, (1,)) not in list_doubts(fixed)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("lefts", [range(70, 96, 2), range(5, 81, 15)], ids=["slow", "fast"])
def test_exit_by_the_edge_is_not_a_loss(lefts, direction):
    frames = [{1: make_box_mask(left, 15)} for left in lefts] + [{}] * 5
    assert list_doubts(make_prompted_video(frames[::direction])) == []


def test_static_object_that_touches_the_edge_is_lost():
    video = make_prompted_video([{1: make_box_mask(30, 18, 10, 30)}] * 8 + [{}] * 4)
    assert list_doubts(video) == [("lost", 8, (1,))]


def test_unlabelled_frames_deletions_and_splits_are_not_losses():
    video = make_static_video(range(0, 20, 4))
    frames = [replace(frame, labelled=bool(frame.masks)) for frame in video.frames]
    assert list_doubts(replace(video, frames=frames)) == []
    video = make_static_video(range(20))
    assert list_doubts(delete(delete(video, 1, 15, 19), 1, 0, 3)) == []
    assert list_doubts(split(video, 1, 10)) == []
    jumping = replace_masks(video, 1, dict.fromkeys(range(10, 20), make_box_mask(60, 15)))
    assert list_doubts(split(jumping, 1, 10)) == []


def test_track_that_is_labelled_frame_by_frame_is_not_lost():
    video = make_static_video(range(4, 12))
    frames = [replace(frame, confirmed=frozenset(frame.masks)) for frame in video.frames]
    assert list_doubts(replace(video, frames=frames)) == []


def test_detected_track_is_not_prompted_by_confirming_or_combining():
    detected = make_video([{1: make_box_mask(60, 30)}] * 12 + [{}] * 8)
    assert list_doubts(confirm(detected, 1, 3)) == []
    assert list_doubts(combine(make_static_video(range(20)), detected)) == []


def test_added_track_stays_prompted_when_reopened_and_edited(tmp_path):
    with Result(save_result(make_video([{}] * 20), tmp_path)) as result:
        assert result.doubts() == []
        result.apply("add", lambda v: add(v, "fly", Prompt(0, 0, make_box_mask(20, 15)), None))
        assert [doubt.kind for doubt in result.doubts()] == ["lost"]
    with Result(tmp_path) as result:
        assert [(doubt.kind, doubt.frame) for doubt in result.doubts()] == [("lost", 1)]
        result.apply("confirm", lambda video: confirm(video, 1, 1))
        assert result.doubts() == []
        result.undo()
        assert [doubt.kind for doubt in result.doubts()] == ["lost"]


def test_weak_doubt_prints_the_score_of_the_track_table(carq, tmp_path):
    video = make_static_video(range(3))
    save_result(
        replace(video, info={}, tracks={1: replace(video.tracks[1], score=0.83499)}), tmp_path
    )
    report = json.loads(carq("info", tmp_path, "--json").out)
    assert report["tracks"][0]["score"] == 0.83499
    assert report["doubts"][0]["text"].endswith("mostly with low confidence, and scores 0.83")
    assert carq("info", tmp_path).out.count("0.83") == 2
