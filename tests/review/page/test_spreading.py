"""Spreads: their ranges, their queue, and stopping them without losing the mask."""

import subprocess
import sys
from threading import Timer

from editing_helpers import get_masks, make_box_mask, read_video
from page_helpers import (
    click_button,
    click_pixel,
    expect_draft,
    expect_notice,
    expect_rows,
    expect_save_state,
    go_to_frame,
    press_keys,
    select_row,
    wait_until_saved,
)
from playwright.sync_api import expect

from carq_cli.editing import combine
from carq_cli.review.models import ModelLoader
from carq_cli.review.server import serve_review

ROWS_WITH_KITE = "person 1", "car 2", "person 4", "kite 5"


def start_paused_spread(page, follower):
    """Add a kite in frame 0, and return once its spread is blocked before frame 12."""
    follower.resume_event.clear()
    click_pixel(page, 85, 15)
    page.keyboard.type("kite\n")
    expect(page.locator(".job")).to_contain_text("11 of 19 frames")


def resume_after_command(page, follower, action):
    with page.expect_response("**/commands?*"):
        action()
    follower.resume_event.set()
    wait_until_saved(page)


def list_kite_frames(result_directory):
    return [frame.index for frame in read_video(result_directory).frames if 5 in frame.masks]


def test_undo_during_a_spread_cancels_only_the_spread(page, follower, result_directory):
    select_row(page, "car 2")
    page.keyboard.type("rvan\n")
    start_paused_spread(page, follower)
    expect_save_state(page, "Working…")
    resume_after_command(page, follower, lambda: press_keys(page, "Control+z"))
    expect_rows(page, "person 1", "van 2", "person 4", "kite 5")
    assert list_kite_frames(result_directory) == [0]


def test_cancel_keeps_the_mask_and_stop_keeps_the_frames(page, follower, result_directory):
    start_paused_spread(page, follower)
    resume_after_command(page, follower, lambda: click_button(page, "Cancel"))
    assert list_kite_frames(result_directory) == [0]

    follower.resume_event.clear()
    press_keys(page, "t")
    expect(page.locator(".job")).to_contain_text("11 of 19 frames")
    resume_after_command(page, follower, lambda: click_button(page, "Stop and keep"))
    assert list_kite_frames(result_directory) in ([*range(12)], [*range(13)])


def test_spreads_queue_and_other_edits_do_not_restart_them(
    page, open_page, follower, result_directory, ground_truth
):
    other = open_page(page.url)
    start_paused_spread(page, follower)
    select_row(page, "car 2")
    press_keys(page, "t")
    expect(other.locator(".job").last).to_contain_text("Queued")
    click_pixel(other, 45, 35)
    other.keyboard.type("rvan\n")
    expect_notice(other, "Renamed")
    subprocess.run(
        [sys.executable, "-m", "carq_cli", "edit", result_directory, "--merge", "1,4"], check=True
    )
    follower.resume_event.set()
    for tab in page, other:
        expect_rows(tab, "person 1", "van 2", "kite 5")
        wait_until_saved(tab)
    video = read_video(result_directory)
    assert get_masks(video, 1) == get_masks(ground_truth, 1)
    assert get_masks(video, 5) == get_masks(ground_truth, 3)
    assert follower.frame_indices.count(11) == 1


def test_spread_over_a_range_and_in_one_direction(page, result_directory):
    go_to_frame(page, 8)
    click_pixel(page, 85, 22)
    page.keyboard.type("kite")
    click_button(page, "Spread one way or over a range")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("First frame").fill("6")
    dialog.get_by_label("Last frame").fill("10")
    press_keys(page, "Enter")
    expect_rows(page, *ROWS_WITH_KITE)
    wait_until_saved(page)
    assert list_kite_frames(result_directory) == [*range(6, 11)]

    go_to_frame(page, 10)
    press_keys(page, "Shift+T")
    dialog.get_by_label("From here").check()
    dialog.get_by_role("button", name="Spread").click()
    wait_until_saved(page)
    assert list_kite_frames(result_directory) == [*range(6, 20)]


def test_find_all_like_this_searches_with_the_selected_object(page, ground_truth, monkeypatch):
    def find_similar(video, id, spreader):
        example_ids.append(id)
        return combine(video, ground_truth)

    example_ids = []
    monkeypatch.setattr("carq_cli.editing.commands.find_similar", find_similar)
    select_row(page, "person 4")
    page.get_by_role("button", name="Find all like this").click()
    expect_notice(page, "Found 1 new object")
    expect_rows(page, "person 1", "car 2", "person 4", "person 5")
    assert example_ids == [4]


def test_double_click_on_spread_presses_nothing_else(page, result_directory):
    go_to_frame(page, 6)
    click_pixel(page, 41, 31)
    press_keys(page, "f")
    click_pixel(page, 46, 36)
    expect_draft(page, "100 pixels in frame 6")
    button = page.get_by_role("button", name="Spread through the video").bounding_box()
    page.mouse.click(button["x"] + 9, button["y"] + 9)
    split_button = page.get_by_role("button", name="Split").bounding_box()
    page.mouse.move(split_button["x"] + 9, split_button["y"] + 9)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    wait_until_saved(page)
    assert get_masks(read_video(result_directory), 2) == [make_box_mask(40, 30)] * 20


def test_spread_and_unsent_edit_continue_at_the_next_start(
    open_page, follower, result_directory, ground_truth
):
    models = ModelLoader("coco", "cpu", follower)
    with serve_review(result_directory, models) as server:
        page = open_page(server.url)
        start_paused_spread(page, follower)
        Timer(0.5, follower.resume_event.set).start()
    select_row(page, "car 2")
    page.keyboard.type("rvan\n")
    expect_save_state(page, "1 edit not saved")
    page.close()
    with serve_review(result_directory, models) as server:
        page = open_page(server.url)
        expect_rows(page, "person 1", "van 2", "person 4", "kite 5")
        wait_until_saved(page)
    assert get_masks(read_video(result_directory), 5) == get_masks(ground_truth, 3)


def test_spread_that_failed_without_an_open_page_is_reported(client, open_page):
    assert client.run_job("Spread", id=1, frame=15)["status"] == "failed"
    expect_notice(open_page(client.url.geturl()), "Spreading object 1 failed: ")
