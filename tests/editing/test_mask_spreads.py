import pytest
from editing_helpers import get_masks, make_box_mask, read_video, replace_masks, save_result

from carq_cli.editing import Result, Spreader, confirm, delete, fix, spread_mask
from carq_cli.errors import CarqError
from carq_cli.prompts import Prompt

WRONG_MASK = make_box_mask(80, 30)


def keep_only(ground_truth, positions, mask=None):
    """Return `ground_truth` with `mask` for track 1 at every position not in `positions`."""
    return replace_masks(ground_truth, 1, {t: mask for t in range(20) if t not in positions})


@pytest.mark.parametrize(
    ("first", "last", "expected_positions"),
    [(None, None, range(20)), (9, None, range(9, 20)), (None, 9, range(10)), (7, 12, range(7, 13))],
)
def test_spread_keeps_to_its_bounds(ground_truth, spreader, first, last, expected_positions):
    video = spread_mask(keep_only(ground_truth, [9]), 1, 9, spreader, first, last)
    assert get_masks(video) == get_masks(keep_only(ground_truth, expected_positions))


def test_bounded_spread_passes_matching_and_confirmed_frames(ground_truth, spreader):
    video = confirm(keep_only(ground_truth, range(8), WRONG_MASK), 1, 10)
    assert get_masks(spread_mask(video, 1, 0, spreader)) == get_masks(video)
    expected = replace_masks(ground_truth, 1, {10: WRONG_MASK})
    assert get_masks(spread_mask(video, 1, 0, spreader, last=19)) == get_masks(expected)


def test_spread_fills_a_deleted_range_only_from_inside_or_with_a_bound(ground_truth, spreader):
    video = delete(ground_truth, 1, 10, 15)
    assert get_masks(spread_mask(video, 1, 9, spreader)) == get_masks(video)
    assert get_masks(spread_mask(video, 1, 9, spreader, first=9)) == get_masks(ground_truth)
    painted = fix(video, Prompt(1, 12, ground_truth.frames[12].masks[1]), None)
    assert get_masks(spread_mask(painted, 1, 12, spreader)) == get_masks(ground_truth)


def test_stopped_spread_keeps_the_frames_done(ground_truth, follower):
    spreader = Spreader(follower, lambda done, total: done == 3 and spreader.stop())
    video = spread_mask(keep_only(ground_truth, [9]), 1, 9, spreader)
    assert get_masks(video) == get_masks(keep_only(ground_truth, range(9, 13)))


def test_concurrent_edits_do_not_restart_a_spread(ground_truth, follower, tmp_path):
    original = keep_only(ground_truth, [0])
    result = Result(save_result(original, tmp_path / "result"), footage=ground_truth.source)

    def edit_meanwhile(done, total):
        if done == 10:
            result.apply("delete", lambda video: delete(video, 2, 3, 5))
            result.apply("paint", lambda video: fix(video, Prompt(1, 15, WRONG_MASK), None))

    spreader = Spreader(follower, edit_meanwhile)
    result.apply("spread", lambda video: spread_mask(video, 1, 0, spreader, last=19))
    assert follower.frame_indices == list(range(20))
    expected = delete(replace_masks(ground_truth, 1, {15: WRONG_MASK}), 2, 3, 5)
    assert get_masks(read_video(result.path)) == get_masks(expected)
    result.undo()
    assert get_masks(result.video, 1) == get_masks(replace_masks(original, 1, {15: WRONG_MASK}), 1)
    history = [(entry.label, entry.is_undone) for entry in result.list_history()]
    assert history == [("delete", False), ("paint", False), ("spread", True)]


def test_spread_option_takes_an_open_range(carq, ground_truth, follower, tmp_path, monkeypatch):
    monkeypatch.setattr(Spreader, "_follower", follower)
    directory = save_result(keep_only(ground_truth, [9]), tmp_path / "result")
    run = carq("edit", directory, "--spread", "1@9:9-", "--footage", ground_truth.source)
    assert run.out == "track 1: person, frames 9-19, 10 of its masks changed\n"


@pytest.mark.parametrize(
    ("frame", "first", "expected_message"), [(3, None, "no mask in frame 3"), (9, 10, "contain")]
)
def test_invalid_spread_raises(ground_truth, spreader, frame, first, expected_message):
    with pytest.raises(CarqError, match=expected_message):
        spread_mask(keep_only(ground_truth, [9]), 1, frame, spreader, first)
