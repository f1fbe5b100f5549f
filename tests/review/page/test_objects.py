"""The object list, the display options, and edits of tracks, classes and attributes."""

from dataclasses import replace

import numpy as np
import pytest
from editing_helpers import get_masks, read_video, save_result
from page_helpers import (
    click_button,
    click_pixel,
    expect_frame,
    expect_notice,
    expect_rows,
    go_to_frame,
    open_tab,
    press_keys,
    read_canvas_pixel,
    select_row,
    wait_until_saved,
)
from playwright.sync_api import expect

from carq_cli.annotations import Category


def is_tinted(page, x, y):
    return np.ptp(read_canvas_pixel(page, x, y)[:3]) > 20


def type_attribute(page, key, value):
    page.keyboard.type(f"u{key}")
    press_keys(page, "Tab")
    page.keyboard.type(value)


def test_displayed_frames_and_masks_are_pixel_exact(page):
    for keys, frame in [("End", 19), ("Shift+ArrowLeft", 9), ("ArrowLeft", 8), ("Home", 0)]:
        press_keys(page, keys)
        expect_frame(page, frame)
        assert is_tinted(page, 2 * frame, 9)
        assert not is_tinted(page, 2 * frame + 10, 9)
        assert read_canvas_pixel(page, 85, 10 + frame)[:3] == pytest.approx([120] * 3, abs=12)
        assert read_canvas_pixel(page, 85, 9 + frame)[:3] == pytest.approx([0] * 3, abs=12)
    press_keys(page, "Space")
    expect_frame(page, 19)
    page.locator("#ruler").click(position={"x": 5, "y": 10})
    expect_frame(page, 0)


def test_hidden_object_is_not_painted_and_locked_object_is_not_edited(page, result_directory):
    before = read_video(result_directory)
    open_tab(page, "Objects")
    click_button(page, "Hide person 1")
    click_button(page, "Lock car 2")
    page.reload()
    expect_frame(page, 0)
    assert not is_tinted(page, 5, 9)
    assert is_tinted(page, 45, 35)
    press_keys(page, "Control+a")
    expect(page.locator("#idle")).to_be_visible()

    select_row(page, "car 2")
    press_keys(page, "Delete", "x", "b")
    click_pixel(page, 60, 35)
    expect_notice(page, "locked")
    wait_until_saved(page)
    assert read_video(result_directory) == before
    press_keys(page, "Shift+L", "Delete")
    expect_rows(page, "person 1", "person 4")


def test_edit_of_several_objects_is_one_step_in_the_history(page, result_directory):
    before = read_video(result_directory)
    open_tab(page, "Objects")
    page.locator(".frame-object", has_text="car 2").click()
    page.keyboard.down("Shift")
    click_pixel(page, 5, 9)
    page.keyboard.up("Shift")
    expect(page.locator("#object-title")).to_have_text("2 objects")
    page.keyboard.type("rdog\n")
    expect_rows(page, "dog 1", "dog 2", "person 4")
    press_keys(page, "Delete")
    expect_rows(page, "person 4")
    wait_until_saved(page)

    open_tab(page, "History")
    expect(page.locator(".step")).to_have_count(3)
    page.locator(".step").last.click()
    expect(page.locator(".step[aria-current=true]")).to_have_text("Before any edit")
    assert get_masks(read_video(result_directory)) == get_masks(before)
    page.locator(".step", has_text="Renamed").click()
    expect_rows(page, "dog 1", "dog 2", "person 4")


def test_arrow_keys_only_propose_the_object_to_merge(page, result_directory, ground_truth):
    select_row(page, "person 1")
    press_keys(page, "m", "ArrowDown", "ArrowDown")
    expect(page.locator("#other-id")).to_have_value("4")
    wait_until_saved(page)
    expect_rows(page, "person 1", "car 2", "person 4")
    press_keys(page, "Enter")
    wait_until_saved(page)
    assert get_masks(read_video(result_directory), 1) == get_masks(ground_truth, 1)


def test_swap_exchanges_two_ids_from_the_current_frame_on(page, result_directory):
    first, second = (get_masks(read_video(result_directory), id) for id in (2, 4))
    go_to_frame(page, 15)
    click_pixel(page, 45, 35)
    press_keys(page, "y")
    click_pixel(page, 35, 9)
    wait_until_saved(page)
    video = read_video(result_directory)
    assert get_masks(video, 2) == first[:15] + second[15:]
    assert get_masks(video, 4) == second[:15] + first[15:]


def test_attributes_are_set_on_a_track_a_range_and_a_frame(page, result_directory):
    dialog = page.get_by_role("dialog")
    select_row(page, "car 2")
    type_attribute(page, "make", "volvo")
    press_keys(page, "Enter")
    press_keys(page, "o")
    type_attribute(page, "parked", "yes")
    dialog.get_by_label("First frame").fill("3")
    dialog.get_by_label("Last frame").fill("7")
    press_keys(page, "Enter")
    wait_until_saved(page)
    track = read_video(result_directory).tracks[2]
    assert track.attributes == {"make": "volvo"}
    assert track.attribute_ranges == (("occluded", 0, 0, "true"), ("parked", 3, 7, "yes"))

    click_button(page, "Remove parked = yes")
    press_keys(page, "o")
    expect(page.locator(".chip")).to_have_text(["make = volvo"])


def test_class_list_and_display_options(page, result_directory):
    open_tab(page, "Classes")
    page.get_by_label("New class").fill("kite")
    press_keys(page, "Enter")
    page.get_by_label("Name of person").fill("walker")
    press_keys(page, "Enter")
    click_button(page, "Remove sky")
    page.get_by_label("Colour of car").fill("#ff0000")
    wait_until_saved(page)
    colors = {category.name: category.color for category in read_video(result_directory).categories}
    assert colors == {"walker": None, "car": "#ff0000", "road": None, "kite": None}

    click_button(page, "Display options")
    page.get_by_label("Opacity").fill("1")
    page.reload()
    expect_frame(page, 0)
    assert read_canvas_pixel(page, 45, 35) == [255, 0, 0, 255]
    click_button(page, "Display options")
    page.get_by_label("Opacity").fill("0")
    assert not is_tinted(page, 45, 35)
    assert is_tinted(page, 39.5, 35)
    page.get_by_label("Outlines").uncheck()
    assert not is_tinted(page, 39.5, 35)


def test_names_are_not_parsed_as_html(ground_truth, tmp_path, start_server, open_page):
    name = "<img src=x onerror=alert(1)><b>&amp;猫"
    video = replace(ground_truth, name=name, categories=[Category(1, name), Category(2, "car")])
    page = open_page(start_server(save_result(video, tmp_path / "result")).url)
    click_pixel(page, 45, 35)
    page.keyboard.type(f"r{name}\n")
    expect_notice(page, f"Renamed object 2 to {name}")
    expect_rows(page, *(f"{name} {id}" for id in (1, 2, 3)))
    expect(page.locator("h1")).to_have_text(name)
    type_attribute(page, "note", name)
    press_keys(page, "Enter")
    expect(page.locator(".chip")).to_contain_text(name)
    for tab, panel in ("Objects", "#objects"), ("History", "#history"):
        open_tab(page, tab)
        expect(page.locator(panel)).to_contain_text(name)
    press_keys(page, "e")
    expect(page.locator("#export-classes")).to_have_text(name)
    assert page.locator("img[src=x]").count() == 0
