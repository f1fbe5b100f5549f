"""`--example`, `--examples` and `--find` with the real networks, on small photographs."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import carq_cli
from carq_cli.media.frames import open_source

CLIP = Path(__file__).parents[2] / "examples/clip.mp4"
HELMET = "helmet@0:65,60,106,90"
HELMET_CENTERS = [86, 138]
"""The x of a helmet and of its mirror image."""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """The paths of an image with two helmets, and of one with none."""
    directory = tmp_path_factory.mktemp("images")
    frames = {
        frame.index: cv2.resize(frame.pixels, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
        for frame in open_source(CLIP).pictures()
    }
    half = frames[18][:, :112]
    Image.fromarray(np.hstack([half, half[:, ::-1]])).save(directory / "pair.png")
    Image.fromarray(frames[0]).save(directory / "other.png")
    return directory / "pair.png", directory / "other.png"


@pytest.fixture
def one_helmet(images, tmp_path):
    """A result in which only the left helmet is annotated."""
    [outcome] = carq_cli.segment(images[0], tmp_path / "one", objects=HELMET, preview=False)
    return outcome.output


def list_centers(directory):
    """Return the x of the center of each mask's box in the only frame of a result, sorted."""
    [video] = carq_cli.read(directory)
    [frame] = video.frames
    return sorted(mask.box[0] + mask.box[2] / 2 for mask in frame.masks.values())


def test_example_finds_both_helmets_and_nothing_in_another_scene(carq, images, tmp_path):
    assert carq("segment", *images, "--example", HELMET, "--no-preview", "-o", tmp_path).status == 0
    assert list_centers(tmp_path / "pair") == pytest.approx(HELMET_CENTERS, abs=6)
    assert list_centers(tmp_path / "other") == []


def test_examples_of_a_result_find_both_helmets(carq, images, one_helmet, tmp_path):
    run = carq("segment", images[0], "--examples", one_helmet, "--no-preview", "-o", tmp_path)
    assert run.status == 0
    assert list_centers(tmp_path / "pair") == pytest.approx(HELMET_CENTERS, abs=6)


def test_find_adds_the_second_helmet(carq, one_helmet):
    assert carq("edit", one_helmet, "--find", 1).status == 0
    assert list_centers(one_helmet) == pytest.approx(HELMET_CENTERS, abs=6)
