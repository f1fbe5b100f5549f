"""A directory of results, and photographs of mixed sizes, in one page."""

import numpy as np
from editing_helpers import read_video, save_result
from page_helpers import (
    click_button,
    draw_rectangle,
    expect_draft,
    expect_notice,
    expect_rows,
    expect_save_state,
    press_keys,
    wait_until_saved,
)
from PIL import Image
from playwright.sync_api import expect

from carq_cli import formats


def test_results_are_ordered_by_doubts_and_keep_their_done_marks(
    result_directory, ground_truth, tmp_path, start_server, open_page
):
    save_result(ground_truth, tmp_path / "all/clean")
    save_result(read_video(result_directory), tmp_path / "all/doubtful")
    page = open_page(start_server(tmp_path / "all").url)
    expect(page.locator(".result .name")).to_have_text(["doubtful", "clean"])
    page.locator(".result", has_text="doubtful").click()
    expect_rows(page, "person 1", "car 2", "person 4")
    press_keys(page, "Shift+D")
    expect_rows(page, "person 1", "car 2", "person 3")
    wait_until_saved(page)

    page.reload()
    expect(page.locator("h1")).to_have_text("clean")
    expect(page.locator(".result .name")).to_have_text(["clean", "doubtful"])
    expect(page.locator("#directory-progress")).to_have_text("1 of 2 done")
    click_button(page, "doubtful is done")
    expect(page.locator("#directory-progress")).to_have_text("0 of 2 done")


def test_photographs_of_mixed_sizes_keep_their_own_drafts(tmp_path, start_server, open_page):
    (tmp_path / "photos").mkdir()
    for name, shape in ("IMG_1.jpg", (40, 60, 3)), ("IMG_2.jpg", (90, 50, 3)):
        Image.fromarray(np.full(shape, 90, np.uint8)).save(tmp_path / "photos" / name)
    page = open_page(start_server(tmp_path / "photos").url)
    expect(page.locator(".result .name")).to_have_text(["IMG_1.jpg", "IMG_2.jpg"])
    press_keys(page, "p")
    draw_rectangle(page, 10, 10, 20, 20)
    page.keyboard.type("cup")
    press_keys(page, "Escape", ".")
    expect(page.locator("#video-details")).to_have_text("50×90")
    expect(page.locator("#image")).to_have_attribute("data-frame", "0")
    draw_rectangle(page, 10, 50, 30, 80)
    page.keyboard.type("vase\n")
    expect_save_state(page, "1 unsaved mask")

    page.locator("#saved").click()
    expect(page.locator("h1")).to_have_text("IMG_1.jpg")
    expect_draft(page, "100 pixels in frame 0")
    press_keys(page, "Enter")
    wait_until_saved(page)
    press_keys(page, "e")
    expect(page.locator("#export-classes label")).to_have_text(["cup", "vase"])
    page.get_by_label("Format").select_option("coco-video")
    page.get_by_label("Directory", exact=True).fill(str(tmp_path / "exported"))
    press_keys(page, "Enter")
    expect_notice(page, "Exported")
    masks = [
        mask for v in formats.read(tmp_path / "exported") for mask in v.frames[0].masks.values()
    ]
    assert sorted((m.width, m.height, m.box) for m in masks) == [
        (50, 90, (10, 50, 20, 30)),
        (60, 40, (10, 10, 10, 10)),
    ]


def test_result_that_is_still_loading_is_not_marked_as_done(
    ground_truth, tmp_path, start_server, open_page
):
    for name in "a", "b":
        save_result(ground_truth, tmp_path / "all" / name)
    page = open_page(start_server(tmp_path / "all").url)
    page.route("**/video?*", lambda route: route.abort())
    press_keys(page, "Shift+D", "Shift+D")
    page.unroute("**/video?*")
    expect(page.locator("h1")).to_have_text("b")
    expect(page.locator("#directory-progress")).to_have_text("1 of 2 done")
