"""The runs with SAM that make_journals.py stopped in carq 0.2.0 resume, and finish correctly."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from footage import CATEGORIES, PERSON, InMemorySource, render_scene

from carq_cli import formats
from carq_cli.annotations import Box
from carq_cli.batch import segment
from carq_cli.mask import Mask, compute_mask_iou
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.segmenters.detected.detector import FrameDetection
from carq_cli.segmenters.detected.segmenter import DetectorSegmenter
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

BOXES = [Box(40 + 3 * t, 30, 68 + 3 * t, 66) for t in range(8)]
FRAMES = [render_scene([(PERSON, *box.xywh)]) for box in BOXES]


@pytest.fixture(autouse=True)
def copy_released_files(tmp_path, monkeypatch):
    """Override the fixture in conftest.py, to run each test in a copy of the stopped runs."""
    with tarfile.open(Path(__file__).with_name("journals-by-0.2.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def steps(monkeypatch):
    """The frame index of each step of the engine, and whether the step has a prompt."""
    steps, track_frame = [], PropagationEngine.track_frame

    def record_step(engine, state, decoded_frame, request):
        steps.append((decoded_frame.index, bool(request.prompts)))
        return track_frame(engine, state, decoded_frame, request)

    monkeypatch.setattr(PropagationEngine, "track_frame", record_step)
    return steps


class LateDetector:
    categories, threshold, fingerprint = CATEGORIES[:1], 0.5, "late"

    def __call__(self, decoded_frame):
        return [FrameDetection(0.9, 1, BOXES[decoded_frame.index])] * (decoded_frame.index >= 3)


def assert_person_is_tracked(video):
    assert list(video.tracks) == [1]
    for frame, pixels in zip(video.frames, FRAMES, strict=True):
        expected = Mask.from_array(np.all(pixels == PERSON, 2))
        assert compute_mask_iou([frame.masks[1]], [expected]).item() > 0.85, frame.index


def resume_segment(directory, **options):
    """Resume the run in `directory`, assert that it does not restart, and return its result."""
    with closing(sqlite3.connect(Path(directory, "person/.carq/journal.sqlite"))) as journal:
        assert journal.execute("PRAGMA user_version").fetchone() == (3,)
    (outcome,) = segment("person.mp4", directory, preview=False, **options)
    assert (outcome.status, outcome.notes) == ("done", [])
    (video,) = formats.read(outcome.output)
    return video


@pytest.mark.parametrize(
    ("stage", "expected_indices"), [("forward", [5, 6, 7, 3, 2, 1, 0]), ("backward", [3, 2, 1, 0])]
)
def test_prompted_run_resumes(steps, stage, expected_indices):
    assert_person_is_tracked(resume_segment(f"object-{stage}", objects="person@3:49,30,77,66"))
    assert [index for index, _ in steps] == expected_indices


@pytest.mark.parametrize("stage", ["draft", "backward", "forward"])
def test_refined_run_resumes(stage):
    progress = []
    options = {"model": "person.safetensors", "refine": True, "on_progress": progress.append}
    assert_person_is_tracked(resume_segment(f"refine-{stage}", **options))
    assert stage == "draft" or progress[0].done > 0


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_detector_run_resumes(steps, stage):
    segmenter = DetectorSegmenter(Settings(), LateDetector(), PropagationEngine("cpu"))
    annotator, journal = Annotator(segmenter=segmenter), Path(f"detector-{stage}/journal.sqlite")
    with annotator.annotate(InMemorySource(FRAMES), journal) as video:
        assert_person_is_tracked(video)
    assert video.tracks[1].score == 0.9
    # The forward pass continues from the stored memory, without a new prompt.
    assert steps[0] == ((5, False) if stage == "forward" else (3, True))
