from dataclasses import replace

import pytest
from editing_helpers import (
    HEIGHT,
    WIDTH,
    get_masks,
    make_box_mask,
    make_two_track_video,
    make_video,
)

from carq_cli.editing import add, confirm, delete, mask_operations, merge, rename, split, summarise
from carq_cli.errors import CarqError
from carq_cli.mask import are_disjoint, merge_masks, subtract_mask
from carq_cli.prompts import Prompt


def get_class_names(video):
    return {id: track.name for id, track in summarise(video).items()}


def test_rename_accepts_an_id_or_a_class():
    video = make_video(
        [{1: make_box_mask(0, 0), 2: make_box_mask(20, 0), 3: make_box_mask(40, 0)}], {3: 2}
    )
    assert get_class_names(rename(video, 1, "car")) == {1: "car", 2: "person", 3: "car"}
    renamed = rename(video, "person", " caméléon ")
    assert get_class_names(renamed) == {1: "caméléon", 2: "caméléon", 3: "car"}
    assert [c.name for c in renamed.categories] == ["caméléon", "car", "road", "sky"]
    assert get_class_names(rename(video, "person", "person")) == get_class_names(video)


def test_merge_keeps_the_first_id_and_unites_masks():
    a, b = make_box_mask(0, 0), make_box_mask(20, 0)
    merged = merge(make_video([{1: a}, {1: a, 2: b}, {2: b}], {2: 2}), 2, 1)
    assert get_masks(merged) == [{2: a}, {2: merge_masks([a, b])}, {2: b}]
    assert get_class_names(merged) == {2: "car"}


def test_merge_reverses_a_split():
    video = confirm(make_two_track_video(), 1, 15)
    parts = split(video, 1, 12)
    summary = summarise(parts)
    assert (summary[1].runs, summary[3].runs) == ([(0, 11)], [(12, 19)])
    assert (summary[1].confirmed, summary[3].confirmed) == ([], [15])
    assert merge(parts, 1, 3) == video


def test_edits_use_source_frame_indices_in_a_strided_result():
    video = make_two_track_video(6)
    video = replace(video, frames=[replace(f, index=10 + 5 * f.index) for f in video.frames])
    assert summarise(split(video, 1, 22))[3].runs == [(25, 35)]
    assert summarise(delete(video, 1, 14, 26))[1].gaps == [(11, 29)]
    with pytest.raises(CarqError, match="the nearest is 20 or 25"):
        confirm(video, 1, 22)


def test_delete_confirms_absence_and_removes_an_emptied_track():
    summary = summarise(delete(make_two_track_video(), 1, 5, 7))[1]
    assert (summary.gaps, summary.confirmed) == ([(5, 7)], [5, 6, 7])
    assert list(delete(make_two_track_video(), 1, 0, 999).tracks) == [2]


@pytest.mark.parametrize(
    "patch",
    [
        make_box_mask(20, 15),
        make_box_mask(10, 15),
        make_box_mask(10, 15, 30, 4),
        make_box_mask(5, 15, 25, 10),
    ],
    ids=["inside", "at the edge", "crossing", "protruding"],
)
def test_delete_fills_the_hole_in_a_surrounding_track(patch):
    full_mask = make_box_mask(10, 5, 30, 30)
    (mask,) = get_masks(delete(make_video([{1: subtract_mask(full_mask, patch), 2: patch}]), 2), 1)
    assert subtract_mask(full_mask, mask) is None
    assert mask.area <= 1.02 * full_mask.area


def test_delete_does_not_grow_adjacent_tracks():
    left, right = make_box_mask(10, 5, 10, 30), make_box_mask(30, 5, 10, 30)
    video = make_video([{1: left, 2: make_box_mask(20, 5, 10, 30), 3: right}])
    assert get_masks(delete(video, 2)) == [{1: left, 3: right}]


def test_delete_in_a_crowd_unites_only_overlapping_masks(monkeypatch):
    crowd = {id: make_box_mask(4 * id, 40, 3, 3) for id in range(3, 23)}
    full_mask, patch, sizes = make_box_mask(10, 5, 30, 30), make_box_mask(20, 15), []
    monkeypatch.setattr(
        mask_operations, "merge_masks", lambda masks: sizes.append(len(masks)) or merge_masks(masks)
    )
    video = make_video([{1: subtract_mask(full_mask, patch), 2: patch} | crowd])
    assert get_masks(delete(video, 2)) == [{1: full_mask} | crowd]
    assert max(sizes) == 1


def test_delete_fills_the_hole_with_stuff():
    thing, sky, road = (
        make_box_mask(40, 14, 20, 20),
        make_box_mask(0, 0, WIDTH, 24),
        make_box_mask(0, 24, WIDTH, 24),
    )
    masks = {1: thing, 2: subtract_mask(sky, thing), 3: subtract_mask(road, thing)}
    (after,) = get_masks(delete(make_video([masks], {2: 4, 3: 3}), 1))
    assert are_disjoint(after.values())
    assert after[2].area + after[3].area == HEIGHT * WIDTH
    assert abs(after[2].area - sky.area) <= 20


@pytest.mark.parametrize(
    "cover", [make_box_mask(0, 0, 8, 8), make_box_mask(0, 4, 11, 10)], ids=["corner", "all"]
)
def test_deleting_an_added_track_restores_covered_pixels(cover):
    video = make_two_track_video()
    added = add(video, "hat", Prompt(0, 0, cover), None)
    assert added.frames[0].masks[3] == cover
    assert are_disjoint(added.frames[0].masks.values())
    assert delete(added, 3).frames == video.frames


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda v: rename(v, 9, "dog"), "no track 9"),
        (lambda v: rename(v, "horse", "dog"), "it holds car, person"),
        (lambda v: rename(v, 1, " "), "needs a name"),
        (lambda v: merge(v, 1, 1), "different tracks"),
        (lambda v: split(v, 1, 0), "runs from frame 0 to 19"),
        (lambda v: delete(v, 1, 30, 40), "nothing to delete"),
    ],
)
def test_invalid_edit_raises(edit, expected_message):
    with pytest.raises(CarqError, match=expected_message):
        edit(make_two_track_video())
