"""The export dialog: its directory, classes, stride, overwriting and download."""

from editing_helpers import read_video
from page_helpers import (
    click_button,
    click_pixel,
    expect_notice,
    expect_rows,
    go_to_frame,
    press_keys,
    select_row,
    wait_until_saved,
)


def open_export_dialog(page, format):
    click_button(page, "Export")
    page.get_by_label("Format").select_option(format)
    return page.get_by_role("dialog")


def test_export_writes_the_chosen_classes_and_asks_before_overwriting(page, tmp_path):
    directory = tmp_path / "my labels"
    dialog = open_export_dialog(page, "cvat")
    dialog.get_by_label("Directory", exact=True).fill(str(directory))
    dialog.get_by_label("person").uncheck()
    press_keys(page, "Enter")
    expect_notice(page, "Exported")
    path = directory / "cvat.xml"
    assert len(read_video(path).tracks) == 1

    path.write_text("the user's own file")
    open_export_dialog(page, "cvat").get_by_role("button", name="Export").click()
    page.get_by_role("button", name="Overwrite").wait_for()
    assert "--" not in page.locator(".notice.error").inner_text().replace(str(tmp_path), "")
    assert path.read_text() == "the user's own file"
    click_button(page, "Overwrite")
    wait_until_saved(page)
    assert len(read_video(path).tracks) == 1


def test_download_with_a_stride_after_deleting_a_range(page, tmp_path):
    go_to_frame(page, 3)
    select_row(page, "car 2")
    press_keys(page, "e", "Escape", "w")  # a key directly after a dialog closes is a shortcut
    dialog = open_export_dialog(page, "coco-video")
    dialog.get_by_label("Take one frame in").fill("10")
    with page.expect_download() as download:
        dialog.get_by_role("button", name="Download").click()
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    frames = read_video(path).frames
    assert [(frame.index, set(frame.masks)) for frame in frames] == [(0, {1, 2}), (10, {4})]
    assert not (tmp_path / "carq-export").exists()


def test_class_ids_and_track_ids_are_stable(page, result_directory):
    select_row(page, "person 4")
    page.get_by_label("Class", exact=True).fill("walker")
    click_button(page, "Rename all")
    press_keys(page, "Delete")
    click_pixel(page, 85, 25)
    page.keyboard.type("car")
    press_keys(page, "Shift+Enter")
    expect_rows(page, "walker 1", "car 2", "car 5")
    ids = {category.name: category.id for category in read_video(result_directory).categories}
    assert (ids["walker"], ids["car"]) == (1, 2)
