"""Drives the review page in Chromium, as a user does."""

from contextlib import contextmanager

from browser import to_window_coordinates
from playwright.sync_api import expect

COMMANDS_URL = "**/commands?*"


def click_pixel(page, x, y, **options):
    page.mouse.click(*to_window_coordinates(page, x, y), **options)


def drag_through(page, *pixels, button="left"):
    """Drag the mouse through the centers of the frame's `pixels`, each (x, y)."""
    first, *others = (to_window_coordinates(page, *pixel) for pixel in pixels)
    page.mouse.move(*first)
    page.mouse.down(button=button)
    for position in others:
        page.mouse.move(*position)
    page.mouse.up(button=button)


def draw_rectangle(page, left, top, right, bottom, button="left"):
    """Draw a polygon whose corners are pixel corners, with the polygon tool already chosen."""
    corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    for index, (x, y) in enumerate(corners):
        click_pixel(page, x - 0.5, y - 0.5, button="left" if index else button)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def select_row(page, title, **options):
    page.locator(".label", has_text=title).click(**options)


def expect_frame(page, frame):
    expect(page.locator("#image")).to_have_attribute("data-frame", str(frame))


def go_to_frame(page, frame):
    page.get_by_label("Frame", exact=True).fill(str(frame))
    press_keys(page, "Enter")
    expect_frame(page, frame)


def expect_rows(page, *titles):
    expect(page.locator(".label")).to_have_text(list(titles))


def expect_notice(page, text):
    expect(page.locator("#notices")).to_contain_text(text)


def expect_draft(page, text):
    expect(page.locator("#draft-status")).to_be_visible()
    expect(page.locator("#draft-status")).to_have_text(text)


def expect_save_state(page, text):
    expect(page.locator("#saved")).to_have_text(text)


def wait_until_saved(page):
    expect_save_state(page, "Saved")


@contextmanager
def fail_commands(page):
    """Make every command's request fail before it reaches the server."""
    page.route(COMMANDS_URL, lambda route: route.abort())
    yield
    page.unroute(COMMANDS_URL)


def read_canvas_pixel(page, x, y, canvas_id="image"):
    """Return the RGBA value at frame pixel (`x`, `y`) after the canvas's next repaint."""
    return page.evaluate(
        """async ([id, x, y]) => {
            await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
            const canvas = document.getElementById(id);
            const { left, top } = canvas.getBoundingClientRect();
            return [...canvas.getContext("2d").getImageData(x - left, y - top, 1, 1).data];
        }""",
        [canvas_id, *to_window_coordinates(page, x, y)],
    )
