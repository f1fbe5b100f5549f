"""Drafts: no navigation loses them, and their clicks and boxes can be changed."""

from browser import drag_box, to_window_coordinates
from editing_helpers import get_masks, make_box_mask, read_video
from page_helpers import (
    click_pixel,
    drag_through,
    draw_rectangle,
    expect_draft,
    expect_frame,
    expect_rows,
    expect_save_state,
    go_to_frame,
    press_keys,
    read_canvas_pixel,
    select_row,
    wait_until_saved,
)
from playwright.sync_api import expect


def list_points(prompt):
    return [(int(x), int(y), inside) for x, y, inside in prompt.points]


def test_draft_survives_stepping_reloading_doubts_and_discarding(page, result_directory):
    click_pixel(page, 85, 15)
    page.keyboard.type("kite")
    expect_draft(page, "100 pixels in frame 0")
    press_keys(page, "Escape", "ArrowRight")
    expect_frame(page, 1)
    expect_draft(page, "100 pixels in frame 0")

    page.reload()
    expect_draft(page, "100 pixels in frame 0")
    expect(page.locator(".doubt").first).to_be_visible()
    press_keys(page, "n")
    expect(page.locator("#object")).to_be_visible()
    expect_save_state(page, "1 unsaved mask")

    page.locator("#saved").click()
    expect_frame(page, 0)
    press_keys(page, "Escape")
    wait_until_saved(page)
    press_keys(page, "Control+z", "Shift+Enter")
    expect_rows(page, "person 1", "car 2", "person 4", "kite 5")
    assert get_masks(read_video(result_directory), 5) == [make_box_mask(80, 10)] + [None] * 19


def test_click_in_another_frame_keeps_the_first_draft(page):
    click_pixel(page, 85, 15)
    go_to_frame(page, 15)
    click_pixel(page, 85, 30)
    expect_draft(page, "100 pixels in frame 15")
    expect_save_state(page, "2 unsaved masks")
    select_row(page, "person 1")
    expect_frame(page, 0)
    click_pixel(page, 82, 12)
    expect_draft(page, "100 pixels in frame 0")


def test_clicks_and_boxes_are_moved_and_removed(page, follower):
    def expect_prompt(action, box, points):
        with page.expect_response(
            lambda r: "/predict" in r.url and "hover" not in r.request.post_data
        ):
            action()
        prompt = follower.drawn_prompts[-1]
        assert (prompt.box and tuple(map(int, prompt.box)), list_points(prompt)) == (box, points)

    expect_prompt(lambda: drag_box(page, 76, 6, 92, 24), (76, 6, 92, 24), [])
    expect_prompt(lambda: drag_through(page, (92, 24), (94, 30)), (76, 6, 94, 30), [])
    expect_prompt(lambda: drag_through(page, (76, 18), (77, 20)), (77, 8, 95, 32), [])
    box = 77, 8, 95, 32
    expect_prompt(lambda: click_pixel(page, 85, 15), box, [(85, 15, True)])
    expect_prompt(lambda: drag_through(page, (85, 15), (83, 12)), box, [(83, 12, True)])
    expect_prompt(lambda: click_pixel(page, 77, 8, button="right"), None, [(83, 12, True)])
    click_pixel(page, 83, 12, button="right")
    expect_draft(page, "Nothing is drawn yet")
    press_keys(page, "Control+z")
    expect_draft(page, "100 pixels in frame 0")
    press_keys(page, "Control+Shift+z")
    expect_draft(page, "Nothing is drawn yet")


def test_click_coordinates_are_correct_when_zoomed(page, follower):
    x, y = to_window_coordinates(page, 85, 15)
    page.mouse.move(x, y)
    initial_zoom = page.locator("#zoom").inner_text()
    page.mouse.wheel(0, -120)
    expect(page.locator("#zoom")).not_to_have_text(initial_zoom)
    page.mouse.click(x, y)
    click_pixel(page, 70, 12, button="right")
    expect_draft(page, "100 pixels in frame 0")
    assert list_points(follower.drawn_prompts[-1]) == [(85, 15, True), (70, 12, False)]


def test_preview_follows_the_pointer_and_saves_nothing(page):
    with page.expect_response("**/predict?*") as prediction:
        page.mouse.move(*to_window_coordinates(page, 85, 15))
    prediction.value.finished()
    read_canvas_pixel(page, 0, 0)
    assert read_canvas_pixel(page, 81, 11, "overlay")[3] > 0
    assert read_canvas_pixel(page, 78, 11, "overlay")[3] == 0
    page.mouse.move(*to_window_coordinates(page, 45, 35))
    assert read_canvas_pixel(page, 81, 11, "overlay")[3] == 0
    wait_until_saved(page)


def test_typing_a_class_runs_no_shortcut(page):
    press_keys(page, "+")
    read_canvas_pixel(page, 48, 24)
    zoom = page.locator("#zoom").inner_text()
    page.keyboard.type("aH0")
    page.keyboard.down("Shift")
    drag_through(page, (70, 24), (50, 24))
    page.keyboard.up("Shift")
    page.keyboard.type("h[n")
    expect(page.locator("#draft-class")).to_have_value("H0h[n")
    expect(page.locator("#masks")).to_have_attribute("aria-pressed", "false")
    expect(page.locator("#zoom")).to_have_text(zoom)


def test_painting_before_sam_has_answered_keeps_the_saved_clicks(page, result_directory):
    page.route("**/predict?*", lambda route: route.abort())
    click_pixel(page, 85, 15)
    page.keyboard.type("kite")
    press_keys(page, "Shift+Enter", "p")
    draw_rectangle(page, 60, 10, 65, 15)
    press_keys(page, "Shift+Enter")
    page.unroute("**/predict?*")
    wait_until_saved(page)
    assert read_video(result_directory).frames[0].masks[5].area == 100 + 25


def test_draft_follows_its_object_through_a_split_a_swap_and_a_merge(page, result_directory):
    go_to_frame(page, 15)
    select_row(page, "car 2")
    press_keys(page, "p")
    draw_rectangle(page, 60, 10, 65, 15)
    select_row(page, "car 2")
    go_to_frame(page, 12)
    press_keys(page, "s")
    expect_rows(page, "person 1", "car 2", "person 4", "car 5")
    page.keyboard.type("y4\n")
    select_row(page, "person 1")
    page.keyboard.type("m4\n")
    expect_save_state(page, "1 unsaved mask")
    page.locator("#saved").click()
    expect(page.locator("#draft-title")).to_have_text("Fix person 1")
    press_keys(page, "Shift+Enter")
    wait_until_saved(page)
    masks = read_video(result_directory).frames[15].masks
    assert {id: mask.area for id, mask in masks.items()} == {1: 100 + 25, 5: 100}
