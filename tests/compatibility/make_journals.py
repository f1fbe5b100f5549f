"""Write journals-by-0.2.0.tar.xz: runs that use SAM, each stopped in one of its passes.

This script runs against a checkout of 0.2.0, so its imports use that release's module names:

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python tests/compatibility/make_journals.py
"""

import shutil
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from footage import CATEGORIES, PERSON, STATELESS, Clip, scene, toy_network, write_clip
from make_fixtures import write_archive

from carq_cli.annotations import Box
from carq_cli.batch import segment
from carq_cli.checkpoints.store import save_checkpoint
from carq_cli.segmenters.detected.detector import Finding
from carq_cli.segmenters.detected.segmenter import DetectorSegmenter
from carq_cli.segmenters.memory import Follower
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator
from carq_cli.stream.journal import Journal

ARCHIVE = Path(__file__).resolve().with_name("journals-by-0.2.0.tar.xz")
BOXES = [Box(40 + 3 * t, 30, 68 + 3 * t, 66) for t in range(8)]
FRAMES = [scene([(PERSON, *box.xywh)]) for box in BOXES]


class LateDetector:
    """Detects the person from frame 3 on, so that the backward pass has frames to fill."""

    categories, threshold, fingerprint = CATEGORIES[:1], 0.5, "late"

    def __call__(self, picture):
        return [Finding(0.9, 1, BOXES[picture.index])] * (picture.index >= 3)


@contextmanager
def copy_after_commits(directory, conditions):
    """Copy `directory` to each name in `conditions` once a committed state meets its condition."""
    commit = Journal.commit

    def commit_and_copy(journal, state):
        commit(journal, state)
        for name, condition in conditions.items():
            if not Path(name).exists() and condition(journal, state):
                shutil.copytree(directory, name)

    with (
        patch.object(Journal, "commit", commit_and_copy),
        patch("carq_cli.stream.driver.COMMIT_SECONDS", 0),
    ):
        yield
    assert all(Path(name).exists() for name in conditions)
    shutil.rmtree(directory)


def has_mask(journal, index):
    return bool((frame := journal.frame(index)) and frame.masks)


def write_prompt_journals():
    conditions = {
        "object-forward": lambda journal, state: has_mask(journal, 4),
        "object-backward": lambda journal, state: has_mask(journal, 2),
    }
    with copy_after_commits("running", conditions):
        segment("person.mp4", "running", objects=["person@3:49,30,77,66"], preview=False)


def write_refine_journals():
    conditions = {
        "refine-draft": lambda journal, state: True,
        "refine-backward": lambda journal, state: state.back.index == 2,
        "refine-forward": lambda journal, state: state.forth.index == 5,
    }
    with copy_after_commits("running", conditions):
        segment("person.mp4", "running", model="person.safetensors", refine=True, preview=False)


def write_detector_journals():
    conditions = {
        "detector-forward": lambda journal, state: has_mask(journal, 4),
        "detector-backward": lambda journal, state: has_mask(journal, 2),
    }
    segmenter = DetectorSegmenter(Settings(), LateDetector(), Follower("cpu"))
    annotator = Annotator(Settings(), "cpu", segmenter=segmenter)
    Path("running").mkdir()
    with (
        copy_after_commits("running", conditions),
        annotator.annotate(Clip(FRAMES), Path("running/journal.sqlite")),
    ):
        pass


if __name__ == "__main__":
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        write_clip("person.mp4", FRAMES, rate=25)
        save_checkpoint(toy_network(**STATELESS), Path("person.safetensors"))
        write_prompt_journals()
        write_refine_journals()
        write_detector_journals()
        write_archive(ARCHIVE)
