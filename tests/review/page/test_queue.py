"""The command queue: edits apply once and in order, across reloads and failed requests."""

from editing_helpers import get_masks, make_box_mask, read_video
from page_helpers import (
    COMMANDS_URL,
    click_pixel,
    expect_draft,
    expect_frame,
    expect_notice,
    expect_rows,
    expect_save_state,
    fail_commands,
    go_to_frame,
    press_keys,
    select_row,
    wait_until_saved,
)
from playwright.sync_api import expect


def list_frames(video, id):
    return [frame.index for frame in video.frames if id in frame.masks]


def test_rapid_key_presses_are_all_applied(page, result_directory):
    go_to_frame(page, 12)
    select_row(page, "car 2")
    press_keys(page, "x", "ArrowRight", "x", "ArrowRight", "c", "ArrowRight", "x", "Control+z", "s")
    page.keyboard.type("rvan\n")
    expect_rows(page, "person 1", "car 2", "person 4", "van 5")
    wait_until_saved(page)
    video = read_video(result_directory)
    assert list_frames(video, 2) == [*range(12), 14]
    assert list_frames(video, 5) == [*range(15, 20)]
    assert video.frames[14].confirmed == {2}


def test_typing_continues_while_a_split_is_acknowledged(page):
    go_to_frame(page, 12)
    select_row(page, "car 2")
    with fail_commands(page):
        page.keyboard.type("srHouse")
    expect(page.locator("#object-title")).to_have_text("car 5")
    page.keyboard.type(" 0\n")
    expect_rows(page, "person 1", "car 2", "person 4", "House 0 5")


def test_offline_edits_survive_a_reload_and_precede_an_export(page, result_directory, tmp_path):
    before = read_video(result_directory)
    go_to_frame(page, 12)
    select_row(page, "car 2")
    with fail_commands(page):
        press_keys(page, "s", "Delete")
        select_row(page, "person 1")
        page.keyboard.type("rdog\n")
        press_keys(page, "e")
        page.get_by_label("Format").select_option("coco-video")
        page.get_by_label("Directory", exact=True).fill(str(tmp_path / "exported"))
        press_keys(page, "Enter")
        expect_save_state(page, "4 edits not saved")
        page.reload()
        expect_save_state(page, "4 edits not saved")
        expect_rows(page, "dog 1", "car 2", "person 4")
        assert read_video(result_directory) == before
    expect_notice(page, "Exported")
    wait_until_saved(page)
    for video in read_video(result_directory), read_video(tmp_path / "exported"):
        assert list_frames(video, 2) == [*range(12)]
        assert len(video.tracks) == 3
        assert "dog" in [category.name for category in video.categories]


def test_command_whose_reply_is_lost_is_applied_once(page, result_directory):
    def drop_reply(route):
        route.fetch()
        route.abort()

    click_pixel(page, 85, 15)
    expect_draft(page, "100 pixels in frame 0")
    page.route(COMMANDS_URL, drop_reply, times=1)
    page.keyboard.type("kite")
    press_keys(page, "Shift+Enter")
    expect_save_state(page, "1 edit not saved")
    wait_until_saved(page)
    assert set(read_video(result_directory).tracks) == {1, 2, 4, 5}


def test_clicks_saved_offline_are_drawn_after_a_reload(page, result_directory, ground_truth):
    page.route("**/predict?*", lambda route: route.abort())
    click_pixel(page, 85, 15)
    page.keyboard.type("kite\n")
    expect_save_state(page, "2 edits not saved")
    page.reload()
    expect_save_state(page, "2 edits not saved")
    page.unroute("**/predict?*")
    wait_until_saved(page)
    assert get_masks(read_video(result_directory), 5) == get_masks(ground_truth, 3)


def test_refused_mask_returns_as_a_draft_and_is_not_spread(page, follower, result_directory):
    reply = {"ok": False, "message": "Refused here", "created": [], "job": None, "revision": 0}
    go_to_frame(page, 6)
    click_pixel(page, 41, 31)
    press_keys(page, "f")
    click_pixel(page, 46, 36)
    expect_draft(page, "100 pixels in frame 6")
    page.route(COMMANDS_URL, lambda route: route.fulfill(json=reply), times=1)
    press_keys(page, "Enter")
    expect_notice(page, "Refused here")
    expect_save_state(page, "1 unsaved mask")
    assert follower.frame_indices == []

    press_keys(page, "End")
    page.locator("#saved").click()
    expect_frame(page, 6)
    press_keys(page, "Shift+Enter")
    wait_until_saved(page)
    assert read_video(result_directory).frames[6].masks[2] == make_box_mask(40, 30)


def test_undo_of_a_refused_edit_keeps_the_earlier_edit(page):
    select_row(page, "car 2")
    page.keyboard.type("rvan\n")
    wait_until_saved(page)
    held_routes = []
    page.route(COMMANDS_URL, lambda route: held_routes.append(route), times=1)
    with page.expect_request(COMMANDS_URL):
        press_keys(page, "x", "Control+z")
    expect_save_state(page, "Saving…")
    held_routes[0].fulfill(json={"ok": False, "message": "Refused here", "created": []})
    wait_until_saved(page)
    expect_rows(page, "person 1", "van 2", "person 4")
