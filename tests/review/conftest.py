from contextlib import ExitStack
from threading import Event

import pytest
from browser import launch_chromium
from editing_helpers import make_box_mask, make_video, render_footage, replace_masks, save_result
from fake_engine import FakeEngine
from playwright.sync_api import expect
from review_client import Client

from carq_cli.review.models import ModelLoader
from carq_cli.review.server import serve_review

expect.set_options(timeout=30_000)


class PausableEngine(FakeEngine):
    """A fake engine that blocks before frame 12 while `resume_event` is clear."""

    def __init__(self):
        super().__init__()
        self.resume_event, self.paused_event = Event(), Event()
        self.resume_event.set()

    def follow(self, decoded_frames, prompts, tracker):
        for frame in super().follow(decoded_frames, prompts, tracker):
            if frame.index == 12 and not self.resume_event.is_set():
                self.paused_event.set()
                assert self.resume_event.wait(60)
            yield frame


@pytest.fixture
def follower():
    return PausableEngine()


@pytest.fixture
def ground_truth(tmp_path):
    """Person 1 walks along the top, car 2 stands below, and person 3 drifts at the right."""
    frames = [
        {1: make_box_mask(2 * t, 4), 2: make_box_mask(40, 30), 3: make_box_mask(80, 10 + t)}
        for t in range(20)
    ]
    return render_footage(make_video(frames, {2: 2}), tmp_path / "scene")


@pytest.fixture
def result_directory(ground_truth, tmp_path):
    """A result that lacks track 3, splits 1 into 4 at frame 10, and crops 2 in frames 5-7."""
    frames = [{1 if f.index < 10 else 4: f.masks[1], 2: f.masks[2]} for f in ground_truth.frames]
    video = make_video(frames, {2: 2}, source=ground_truth.source)
    video = replace_masks(video, 2, dict.fromkeys([5, 6, 7], make_box_mask(40, 30, 3, 3)))
    return save_result(video, tmp_path / "result")


@pytest.fixture
def start_server(follower, tmp_path, monkeypatch):
    """A function that serves a path until the test ends."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield lambda path, detector="coco": stack.enter_context(
            serve_review(path, ModelLoader(detector, "cpu", follower))
        )
        follower.resume_event.set()


@pytest.fixture
def client(result_directory, start_server):
    return Client(start_server(result_directory).url)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as launched:
        yield launched


@pytest.fixture
def open_page(browser):
    """A function that opens a URL in a tab. Script errors and external requests fail the test."""
    errors = []

    def open_tab(url):
        page, origin = context.new_page(), "/".join(url.split("/")[:3]) + "/"
        page.on("pageerror", errors.append)
        page.on("console", lambda m: "Content Security" in m.text and errors.append(m.text))
        page.on("request", lambda r: r.url.startswith(origin) or errors.append(r.url))
        page.goto(url)
        expect(page.locator("#image[data-frame]")).to_be_visible()
        return page

    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        yield open_tab
    assert errors == []


@pytest.fixture
def page(result_directory, start_server, open_page):
    return open_page(start_server(result_directory).url)
