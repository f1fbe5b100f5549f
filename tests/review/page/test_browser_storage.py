"""Unsent edits and drafts in local storage: across tabs, and when its quota is exceeded."""

from editing_helpers import read_video
from page_helpers import (
    draw_rectangle,
    expect_draft,
    expect_rows,
    expect_save_state,
    fail_commands,
    press_keys,
    select_row,
    wait_until_saved,
)
from playwright.sync_api import expect

FILL_STORAGE_SCRIPT = """(freeLength) => {
    let filler = "";
    for (let length = 1 << 23; length; length >>= 1) {
        try {
            localStorage.setItem("filler", filler + "x".repeat(length));
            filler += "x".repeat(length);
        } catch {}
    }
    localStorage.setItem("filler", filler.slice(freeLength));
}"""


def test_second_tab_saves_the_latest_version_of_a_draft(page, open_page, result_directory):
    press_keys(page, "p")
    draw_rectangle(page, 60, 10, 70, 20)
    page.keyboard.type("kite")
    other = open_page(page.url)
    other.locator("#saved").click()
    expect_draft(other, "100 pixels in frame 0")
    draw_rectangle(page, 60, 30, 70, 40)
    expect_draft(other, "200 pixels in frame 0")
    press_keys(other, "Shift+Enter")
    for tab in other, page:
        wait_until_saved(tab)
    assert read_video(result_directory).frames[0].masks[5].area == 200


def test_open_tab_sends_the_edits_that_a_closed_tab_left(page, open_page):
    other = open_page(page.url)
    other.route("**/commands?*", lambda route: route.abort())
    select_row(other, "car 2")
    other.keyboard.type("rbus\nrvan\n")
    expect_save_state(other, "2 edits not saved")
    other.close()
    expect_rows(page, "person 1", "van 2", "person 4")
    wait_until_saved(page)
    expect_rows(page, "person 1", "van 2", "person 4")


def test_full_storage_keeps_no_entry_without_the_earlier_ones(page):
    page.evaluate(FILL_STORAGE_SCRIPT, 250)
    with fail_commands(page):
        select_row(page, "car 2")
        page.get_by_label("Class", exact=True).fill("van" + "n" * 200)
        press_keys(page, "Enter", "x")
        expect(page.locator("#problem")).to_contain_text("storage is full")
        expect(page.locator("#problem")).to_contain_text("not reachable")
        assert not [key for key in page.evaluate("Object.keys(localStorage)") if ":queue:" in key]
    wait_until_saved(page)
    expect(page.locator("#problem")).to_be_empty()
