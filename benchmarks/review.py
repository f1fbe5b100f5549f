"""How quickly `carq review` answers, from an event in Chromium to the canvas being painted.

python benchmarks/review.py [clip] [hour] [--work DIR]

The footage is examples/clip.mp4 at 854×480 and 30 fps, with noise and a key frame in 250.
`clip` times clicks, brush strokes, steps and playback on 20 s of it with 10 objects in each frame.
`hour` times opening, renaming and merging on an hour of it with 5,000 tracks of 100 frames each.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from browser import drag_box, launch_chromium, to_window_coordinates
from playwright.sync_api import Browser, Page

from carq_cli import formats
from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.mask import Mask

WIDTH, HEIGHT, FRAME_RATE, TRACK_LENGTH = 854, 480, 30, 100
CLIP = Path(__file__).parents[1] / "examples" / "clip.mp4"

# Resolves `latency` to the milliseconds from the next press to the paint after a text appears.
LATENCY_SCRIPT = """([selector, attribute, text]) => {
    let startTime;
    const start = (event) => (startTime ??= event.timeStamp);
    for (const type of ["keydown", "pointerup"]) addEventListener(type, start, true);
    const target = document.querySelector(selector);
    window.latency = new Promise((resolve) => {
        new MutationObserver((_, observer) => {
            const now = attribute ? target.getAttribute(attribute) : target.textContent;
            if (!startTime || !now.match(text)) return;
            observer.disconnect();
            requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - startTime)));
        }).observe(target, { attributes: true, childList: true, subtree: true });
    });
}"""
# Resolves `latency` to the milliseconds from the next pointer movement to the following paint.
STROKE_SCRIPT = """() => {
    window.latency = new Promise((resolve) => {
        const measure = ({ timeStamp }) =>
            requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - timeStamp)));
        addEventListener("pointermove", measure, { capture: true, once: true });
    });
}"""
PLAYBACK_SCRIPT = """(seconds) => new Promise((resolve) => {
    const [canvas, seen] = [document.getElementById("image"), new Set()];
    new MutationObserver(() => seen.add(Number(canvas.dataset.frame)))
        .observe(canvas, { attributes: true });
    setTimeout(() => resolve([...seen]), 1000 * seconds);
})"""


def write_footage(work_directory: Path, seconds: int) -> Path:
    """Return a video of `seconds` in `work_directory`, writing it if absent."""

    def run_ffmpeg(*arguments: object) -> None:
        subprocess.run(["ffmpeg", "-v", "error", "-stream_loop", *map(str, arguments)], check=True)

    segment_path, video_path = work_directory / "piece.mp4", work_directory / f"{seconds}.mp4"
    if not segment_path.exists():
        filters = f"scale={WIDTH}:{HEIGHT},fps={FRAME_RATE},noise=alls=6:allf=t"
        encoding = ["-preset", "veryfast", "-b:v", "1M", "-sc_threshold", 0]
        run_ffmpeg(-1, "-i", CLIP, "-t", 10, "-vf", filters, *encoding, segment_path)
    if not video_path.exists():
        run_ffmpeg(seconds // 10 - 1, "-i", segment_path, "-c", "copy", video_path)
    return video_path


@cache
def draw_ellipse(column: int, step: int) -> Mask:
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    center = 50 + 80 * column, 100 + 2 * step + 8 * column
    cv2.ellipse(pixels, center, (35, 80), step / 10, 0, 360, [1], -1)
    return Mask.from_array(pixels)


def write_result(source: Path, count: int, starts: list[int], directory: Path) -> Path:
    """Write a result of `count` frames for `source`, with a track from each frame in `starts`."""
    frames = [Frame(index, {}, index / FRAME_RATE) for index in range(count)]
    for id, start in enumerate(starts, 1):
        for step in range(TRACK_LENGTH):
            frames[start + step].masks[id] = draw_ellipse(id % 10, step)
    tracks = {id: Track(id, 1, 0.9) for id in range(1, len(starts) + 1)}
    video = Video(source.stem, WIDTH, HEIGHT, [Category(1, "person")], tracks, frames, source)
    formats.write("coco-video", video, directory)
    return directory


@contextmanager
def open_review_page(browser: Browser, directory: Path) -> Iterator[Page]:
    """Start `carq review` on `directory`, and yield its page once the first frame is shown."""
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.set_default_timeout(300_000)
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "carq_cli", "review", directory, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, page:
        try:
            page.goto(server.stdout.readline())
            page.locator("#image[data-frame]").wait_for()
            page.locator(".label").first.wait_for()
            print(f"from the command to the first frame: {time.perf_counter() - start_time:.1f} s")
            yield page
        finally:
            server.terminate()


def measure_latency(
    page: Page, action: Callable[[], None], selector: str, text: str, attribute: str = ""
) -> float:
    """Return the ms from `action` to the paint after the element `selector` matches `text`."""
    page.evaluate(LATENCY_SCRIPT, [selector, attribute, text])
    action()
    return page.evaluate("latency")


def print_latencies(label: str, times: list[float]) -> None:
    print(f"{label}: median {median(times):.0f} ms, max {max(times):.0f} ms of {len(times)}")


def time_key_press(page: Page, key: str, frame: int) -> float:
    """Press `key`, and return the ms until `frame` is painted."""
    return measure_latency(
        page, partial(page.keyboard.press, key), "#image", f"^{frame}$", "data-frame"
    )


def time_jump(page: Page, frame: int) -> float:
    """Enter the number `frame`, and return the ms until that frame is painted."""
    page.locator("#frame").fill(str(frame))
    return time_key_press(page, "Enter", frame)


def time_click(page: Page, x: int, y: int) -> float:
    """Click the frame's pixel (`x`, `y`), and return the ms until its mask is painted."""
    return measure_latency(
        page,
        partial(page.mouse.click, *to_window_coordinates(page, x, y)),
        "#draft-status",
        "pixels",
    )


def discard_draft(page: Page) -> None:
    """Discard the mask being drawn. The first Escape may only leave its class field."""
    for _ in range(2):
        page.keyboard.press("Escape")


def time_clicks(page: Page) -> None:
    """Print the latencies of first and further clicks in `page`."""
    page.keyboard.press("a")
    print(f"a click as the page opens, with model loading: {time_click(page, 500, 300):.0f} ms")
    uncached, prefetched, later = [], [], []
    for number, frame in enumerate(range(20, 260, 30)):
        discard_draft(page)
        time_jump(page, frame)
        page.keyboard.press("a")
        page.wait_for_timeout(1500 * (number % 2))
        (prefetched if number % 2 else uncached).append(time_click(page, 150 + 70 * number, 300))
        later += [
            time_click(page, 150 + 70 * number + 9 * index, 300 - 20 * index) for index in (1, 2, 3)
        ]
    discard_draft(page)
    print_latencies("a click at once on a new frame", uncached)
    print_latencies("a click on a frame that has been shown for 1.5 s", prefetched)
    print_latencies("further clicks", later)
    measure_latency(page, partial(drag_box, page, 440, 150, 520, 260), "#draft-status", "pixels")
    magnified = [time_click(page, 470 + 3 * index, 190 + 9 * index) for index in range(5)]
    print_latencies("further clicks in a small box, which the model magnifies", magnified)
    discard_draft(page)


def time_brush(page: Page) -> None:
    """Print the latency of each 10-pixel segment of a brush stroke in `page`."""
    points = [to_window_coordinates(page, 100 + 10 * step, 200 + step % 2) for step in range(41)]
    page.keyboard.press("b")
    page.mouse.move(*points[0])
    page.mouse.down()
    times = []
    for point in points[1:]:
        page.evaluate(STROKE_SCRIPT)
        page.mouse.move(*point)
        times.append(page.evaluate("latency"))
    page.mouse.up()
    page.locator("#draft-status", has_text="pixels").wait_for()
    print_latencies("a segment of a brush stroke", times)
    discard_draft(page)
    page.keyboard.press("v")


def time_moves(page: Page, start: int) -> None:
    """Time navigation near the key frame `start`, so that steps back cross a GOP boundary."""
    time_jump(page, start + 10)
    page.wait_for_timeout(1000)
    print_latencies(
        "a step back", [time_key_press(page, "ArrowLeft", start + 9 - i) for i in range(80)]
    )
    time_jump(page, start + 20)
    page.wait_for_timeout(1000)
    print_latencies(
        "a step on", [time_key_press(page, "ArrowRight", start + 21 + i) for i in range(40)]
    )
    print_latencies(
        "a jump", [time_jump(page, start + offset) for offset in (-290, 200, -150, 130)]
    )
    page.keyboard.press("Space")
    seen = page.evaluate(PLAYBACK_SCRIPT, 5)
    page.keyboard.press("Space")
    passed = max(seen) - min(seen)
    print(f"5 s of playback at {FRAME_RATE} fps: went {passed} frames on, painting {len(seen) - 1}")


def time_edits(page: Page) -> None:
    """Print the latencies of renaming and merging tracks in `page`, until each is saved."""
    renames, merges = [], []
    enter = partial(page.keyboard.press, "Enter")
    for id in range(10, 5000, 1000):
        page.keyboard.type(f"/person {id}\nrdog")
        renames.append(measure_latency(page, enter, "#saved", "^Saved"))
        page.keyboard.type(f"m{id + 500}")
        merges.append(measure_latency(page, enter, "#saved", "^Saved"))
    print_latencies("a rename", renames)
    print_latencies("a merge", merges)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["clip", "hour"])
    parser.add_argument("--work", type=Path, help="Keep the footage here for the next run.")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory, launch_chromium() as browser:
        (work_directory := options.work or Path(temporary_directory)).mkdir(exist_ok=True)
        if "clip" in options.parts:
            print("20 s, 10 objects in each frame")
            starts = [start for start in range(0, 20 * FRAME_RATE, TRACK_LENGTH) for _ in range(10)]
            directory = write_result(
                write_footage(work_directory, 20),
                20 * FRAME_RATE,
                starts,
                Path(temporary_directory, "clip"),
            )
            with open_review_page(browser, directory) as page:
                time_clicks(page)
                time_brush(page)
                time_moves(page, 300)
        if "hour" in options.parts:
            print("An hour, 5,000 tracks")
            starts = np.linspace(0, 3600 * FRAME_RATE - TRACK_LENGTH, 5000).astype(int).tolist()
            directory = write_result(
                write_footage(work_directory, 3600),
                3600 * FRAME_RATE,
                starts,
                Path(temporary_directory, "hour"),
            )
            with open_review_page(browser, directory) as page:
                time_edits(page)
                time_moves(page, 54000)


if __name__ == "__main__":
    main()
