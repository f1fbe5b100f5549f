"""Whole workflows in Chromium, with the fake engine, a toy detector and the real SAM."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from browser import drag_box, to_window_coordinates
from editing_helpers import get_masks, read_video
from footage import write_clip
from page_helpers import (
    click_button,
    click_pixel,
    expect_draft,
    expect_frame,
    expect_notice,
    expect_rows,
    go_to_frame,
    press_keys,
    read_canvas_pixel,
    select_row,
    wait_until_saved,
)
from playwright.sync_api import expect

CLIP = Path(__file__).parents[3] / "examples" / "clip.mp4"
MODEL_TIMEOUT_MS = 600_000


def test_add_fix_merge_undo_and_reload(page, result_directory, ground_truth):
    before = read_video(result_directory)
    go_to_frame(page, 6)
    click_pixel(page, 85, 20)
    expect_draft(page, "100 pixels in frame 6")
    assert read_video(result_directory) == before
    page.keyboard.type("kite\n")
    expect_rows(page, "person 1", "car 2", "person 4", "kite 5")
    wait_until_saved(page)
    assert get_masks(read_video(result_directory), 5) == get_masks(ground_truth, 3)

    click_pixel(page, 41, 31)
    page.get_by_role("button", name="Fix").click()
    drag_box(page, 38, 28, 52, 42)
    page.get_by_role("button", name="Spread through the video").click()
    wait_until_saved(page)
    fixed = read_video(result_directory)
    assert get_masks(fixed, 2) == get_masks(ground_truth, 2)
    assert fixed.frames[6].confirmed == {2, 5}

    click_pixel(page, 17, 9)
    press_keys(page, "m", "Shift+ArrowRight")
    expect_frame(page, 16)
    click_pixel(page, 37, 9)
    expect_rows(page, "person 1", "car 2", "kite 5")
    wait_until_saved(page)
    assert get_masks(read_video(result_directory), 1) == get_masks(ground_truth, 1)

    press_keys(page, "Control+z")
    expect_rows(page, "person 1", "car 2", "person 4", "kite 5")
    wait_until_saved(page)
    assert read_video(result_directory) == fixed

    expect(page).to_have_url(re.compile("#16$"))
    page.reload()
    expect_frame(page, 16)
    expect_rows(page, "person 1", "car 2", "person 4", "kite 5")
    page.get_by_role("button", name="Redo").click()
    expect_rows(page, "person 1", "car 2", "kite 5")
    wait_until_saved(page)
    assert get_masks(read_video(result_directory), 1) == get_masks(ground_truth, 1)


def test_finding_objects_again_adds_no_doubles_and_no_deleted_objects(
    tmp_path, toy_model, start_server, open_page
):
    def find_objects():
        click_button(page, "Find objects")
        click_button(page, "Start")
        expect(page.locator("#saved")).to_have_text("Saved", timeout=MODEL_TIMEOUT_MS)
        return get_masks(read_video(tmp_path / "carq-out/walk"))

    page = open_page(start_server(write_clip(tmp_path / "walk.mp4"), str(toy_model)).url)
    expect(page.locator("#idle-title")).to_have_text("Nothing is labelled yet")
    detected = find_objects()
    expect_notice(page, "Found 3 new objects")
    assert all(len(masks) == 3 for masks in detected)
    press_keys(page, "ArrowDown", "Delete")
    assert [set(masks) for masks in find_objects()] == [{2, 3}] * len(detected)


def test_review_command_with_the_real_model(tmp_path, open_page):
    def wait_for_area():
        status = page.locator("#draft-status")
        expect(status).to_contain_text("pixels", timeout=MODEL_TIMEOUT_MS)
        return int(status.inner_text().split()[0].replace(",", ""))

    def read_masks(frame):
        expect(page.locator("#saved")).to_have_text("Saved", timeout=MODEL_TIMEOUT_MS)
        return read_video(tmp_path / "clip").frames[frame].masks

    command = [sys.executable, "-m", "carq_cli", "review", CLIP, "--no-browser", "-o", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        try:
            page = open_page(run.stdout.readline().strip() + "#15")
            with page.expect_response("**/predict?*", timeout=MODEL_TIMEOUT_MS) as preview:
                page.mouse.move(*to_window_coordinates(page, 200, 75))
            preview.value.finished()
            read_canvas_pixel(page, 0, 0)
            assert read_canvas_pixel(page, 200, 75, "overlay")[3] > 0

            drag_box(page, 320, 240, 480, 359)
            click_pixel(page, 410, 320)
            page.keyboard.type("helmet")
            click_button(page, "Spread one way or over a range")
            page.get_by_role("dialog").get_by_label("First frame").fill("15")
            page.get_by_role("dialog").get_by_label("Last frame").fill("16")
            press_keys(page, "Enter")
            helmet = read_masks(15)[1]
            assert helmet.box == pytest.approx((322, 242, 158, 118), abs=15)
            assert 0.7 < helmet.area / (158 * 118) < 0.92  # a dome, not its box
            assert read_masks(16)[1].area == pytest.approx(helmet.area, rel=0.1)
            assert read_masks(14) == read_masks(17) == {}

            # A small object on the person, and then the person beneath it.
            drag_box(page, 208, 245, 262, 298)
            page.keyboard.type("badge")
            press_keys(page, "Shift+Enter")
            badge = read_masks(15)[2]
            drag_box(page, 135, 12, 340, 359)
            page.keyboard.type("person")
            person_area = wait_for_area()
            press_keys(page, "Shift+Enter")
            assert read_masks(15)[2] == badge
            assert person_area > 10 * badge.area

            # Clicks on an existing mask change it locally.
            select_row(page, "person 3")
            press_keys(page, "f")
            click_pixel(page, 260, 30, button="right")
            assert 0.6 * person_area < wait_for_area() < person_area
            click_pixel(page, 190, 230)
            assert 0.6 * person_area < wait_for_area() < 1.1 * person_area
        finally:
            run.terminate()
    assert run.returncode == 143
