"""The system's Chromium under Playwright, for the review page's tests and timings."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    """Yield the system's Chromium, headless and without background network access."""
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        raise RuntimeError("chromium is not on the path")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)) as browser,
    ):
        yield browser


def to_window_coordinates(page: Page, x: float, y: float) -> tuple[float, float]:
    """Return the window position in `page` of the center of the frame's pixel (`x`, `y`)."""
    return tuple(
        page.evaluate(
            """async ([x, y]) => {
                const { getViewTransform } = await import("/page/stage/view.js");
                const { scale, left, top } = getViewTransform();
                const canvas = document.getElementById("image").getBoundingClientRect();
                return [canvas.x + left + x * scale, canvas.y + top + y * scale];
            }""",
            [x + 0.5, y + 0.5],
        )
    )


def drag_box(page: Page, left: float, top: float, right: float, bottom: float) -> None:
    """Drag the mouse in `page` across a box given in the frame's pixel coordinates."""
    page.mouse.move(*to_window_coordinates(page, left, top))
    page.mouse.down()
    page.mouse.move(*to_window_coordinates(page, right, bottom), steps=3)
    page.mouse.up()
