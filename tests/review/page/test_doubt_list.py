"""The list of doubts: each selects and reveals its object, and goes away when it is resolved."""

from dataclasses import replace

from browser import to_window_coordinates
from editing_helpers import make_box_mask, make_video, read_video, save_result
from page_helpers import expect_frame, expect_rows, press_keys, read_canvas_pixel, select_row
from playwright.sync_api import expect

from carq_cli.editing import doubts, fix
from carq_cli.prompts import Prompt


def test_each_doubt_selects_and_reveals_its_object(page, result_directory):
    expected_doubts = doubts(read_video(result_directory))
    expect(page.locator("#doubt-count")).to_have_text(str(len(expected_doubts)))
    select_row(page, "car 2")
    press_keys(page, "Shift+H", "h")
    stage = page.locator("#image").bounding_box()
    for doubt in expected_doubts:
        press_keys(page, *"0++++", "n")
        expect_frame(page, doubt.frame)
        title = page.locator("#object-title").inner_text()
        assert title.endswith(f" {doubt.id}")
        read_canvas_pixel(page, *doubt.box[:2])
        assert title in page.locator("#image").get_attribute("aria-label")
        for corner in doubt.box[:2], doubt.box[2:]:
            x, y = to_window_coordinates(page, corner[0] - 0.5, corner[1] - 0.5)
            assert 0 <= x - stage["x"] <= stage["width"]
            assert 0 <= y - stage["y"] <= stage["height"]


def test_merging_and_confirming_remove_doubts(page, result_directory):
    page.locator(".doubt", has_text="may be the same object").click()
    press_keys(page, "m", "Enter")
    expect(page.locator(".label")).to_have_count(2)
    expect(page.locator(".doubt", has_text="may be the same object")).to_have_count(0)
    for text in "from 100 to 9 pixels", "from 9 to 100 pixels":
        page.locator(".doubt", has_text=text).click()
        press_keys(page, "c")
    expect(page.locator("#doubt-summary")).to_have_text("Nothing looks doubtful")
    assert doubts(read_video(result_directory)) == []


def test_merged_object_is_the_first_doubt_until_its_absence_is_confirmed(
    ground_truth, start_server, open_page, tmp_path
):
    apart = {1: make_box_mask(20, 15), 2: make_box_mask(32, 15)}
    frames = [apart] * 5 + [{1: make_box_mask(20, 15, 22)}] * 15
    video = fix(make_video(frames, source=ground_truth.source), Prompt(2, 0, apart[2]), None)
    page = open_page(start_server(save_result(video, tmp_path / "merged")).url)
    expect(page.locator(".doubt").first).to_contain_text("track 2 may have merged with track 1")
    press_keys(page, "n")
    expect_frame(page, 5)
    press_keys(page, "c")
    expect(page.locator(".doubt", has_text="track 2")).to_have_count(0)
    expect_rows(page, "person 1", "person 2")


def test_thousands_of_tracks_and_doubts_render_only_visible_rows(
    ground_truth, tmp_path, start_server, open_page
):
    frames = [
        {1 + 100 * t + i: make_box_mask(i % 96, 2 * t + i // 96, 1, 1) for i in range(100)}
        for t in range(20)
    ]
    video = make_video(frames, source=ground_truth.source)
    video.tracks.update({id: replace(track, score=0.2) for id, track in video.tracks.items()})
    expected_doubts = doubts(video)
    assert len(expected_doubts) > 1000
    page = open_page(start_server(save_result(video, tmp_path / "many")).url)
    expect(page.locator("#doubt-count")).to_have_text(f"{len(expected_doubts):,}")
    page.locator("#doubt-list").evaluate("(list) => list.scrollTo(0, list.scrollHeight)")
    expect(page.locator(".doubt").last).to_contain_text(expected_doubts[-1].text)

    page.keyboard.type("/1234\n")
    expect_frame(page, 12)
    expect(page.locator(".track-row[aria-current=true]")).to_have_text("person 1234")
    assert page.locator(".list-row").count() < 20
