"""The Python API at the top of the package."""

import gc
import subprocess
import sys
import tracemalloc
from dataclasses import fields
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pytest
from footage import (
    DOG,
    HEIGHT,
    PERSON,
    STATELESS_CONFIG,
    WIDTH,
    InMemorySource,
    build_toy_network,
    generate_moving_frames,
    render_scene,
    write_clip,
)

import carq_cli as carq
from carq_cli.checkpoints.store import save_checkpoint
from carq_cli.segmenters.queries.backtracking import MAX_HISTORY_FRAMES
from carq_cli.settings import Settings, SettingsKeywords
from carq_cli.stream.annotator import Annotator

IMAGE = render_scene([(PERSON, 9, 30, 16, 32)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The path of a toy model that skips frames between keyframes, like the default model."""
    path = tmp_path_factory.mktemp("api") / "toy.safetensors"
    save_checkpoint(build_toy_network(**STATELESS_CONFIG), path)
    return path


def test_import_loads_neither_numpy_nor_torch():
    code = "import sys, carq_cli; sys.exit(bool({'numpy', 'torch'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_exported_name_resolves():
    assert [getattr(carq, name).__name__ for name in carq.__all__] == carq.__all__
    assert set(carq.__all__) <= set(dir(carq)) and not hasattr(carq, "segmnet")


def test_keyword_types_cover_every_setting():
    assert SettingsKeywords.__optional_keys__ == {field.name for field in fields(Settings)}


@pytest.mark.parametrize("path_type", [str, Path])
def test_segment_read_and_export_accept_strings_and_paths(model, tmp_path, monkeypatch, path_type):
    monkeypatch.chdir(tmp_path)
    clip = write_clip(path_type("walk.mp4"), generate_moving_frames(4))
    options = {"model": path_type(model), "classes": ["dog", "person"], "preview": False}
    (outcome,) = carq.segment(clip, path_type("out"), formats="mot", **options)
    assert outcome.classes == {"person": 1, "dog": 1} and "mot.txt" in outcome.files
    written = carq.export(path_type("out"), "cvat", path_type("a.xml"), classes="dog", stride=2)
    (video,) = carq.read(path_type(written), clip)
    assert [frame.index for frame in video.frames if frame.masks] == [0, 2]
    assert [c.name for c in video.get_used_categories(video.tracks.values())] == ["dog"]


@pytest.mark.parametrize("fast", [False, True])
def test_tracked_masks_equal_the_annotators(model, fast):
    arrays = list(generate_moving_frames(11))
    frames = list(carq.track(arrays, model=model, fast=fast, frame_rate=30))
    assert [(frame.index, frame.time) for frame in frames] == [(i, i / 30) for i in range(11)]
    with Annotator(Settings(model=str(model), fast=fast)).annotate(
        InMemorySource(arrays, 30)
    ) as video:
        assert [frame.masks for frame in frames] == [frame.masks for frame in video.frames]
    assert sorted(frames[0].classes.values()) == ["car", "dog", "person"]
    assert all(frame.classes == frames[0].classes for frame in frames)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"classes": "dog"}, ["dog"]),
        ({"threshold": 0.97}, ["person"]),
        ({"task": "vps"}, ["car", "dog", "person", "wall"]),
    ],
)
def test_settings_select_the_tracked_objects(model, settings, expected):
    frames = list(carq.track(generate_moving_frames(3), model=model, **settings))
    assert [sorted(frame.classes.values()) for frame in frames] == [expected] * 3
    assert all(frame.masks.keys() == frame.classes.keys() for frame in frames)


def test_time_range_ends_an_endless_input(model):
    frames = carq.track(cycle([IMAGE]), model=model, frame_rate=10, start=0.1, end=0.6, stride=2)
    assert [frame.index for frame in frames] == [1, 3, 5]


@pytest.mark.parametrize("frames_after", [8, 24])
def test_returning_object_keeps_its_id(model, frames_after):
    """The tracker links it to its lost track at the end of the input, or after probation."""
    returned = render_scene([(PERSON, 34, 30, 16, 32)])
    arrays = [IMAGE] * 8 + [render_scene([])] * 25 + [returned] * frames_after
    tracked_ids = [list(frame.masks) for frame in carq.track(arrays, model=model)]
    assert tracked_ids == [[1]] * 8 + [[]] * 25 + [[1]] * frames_after


def test_endless_input_is_read_lazily_in_constant_memory(model):
    read_count = 0

    def generate_arrays():
        nonlocal read_count
        for array in cycle([IMAGE]):
            read_count += 1
            yield array

    def measure_memory_after(frame_count):
        for frame in islice(frames, frame_count):
            assert read_count <= frame.index + 8
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    frames = carq.track(generate_arrays(), model=model, fast=True)
    assert read_count == 0
    measure_memory_after(24)
    tracemalloc.start()
    try:
        baseline = measure_memory_after(MAX_HISTORY_FRAMES + 8)
        assert measure_memory_after(96) - baseline < 96 * 500
    finally:
        tracemalloc.stop()


def test_reused_buffer_gives_the_same_frames(model):
    def fill_buffer():
        buffer = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        for array in generate_moving_frames(8):
            buffer[:] = array[..., ::-1]
            yield buffer[..., ::-1]

    expected = list(carq.track(generate_moving_frames(8), model=model, fast=True))
    assert list(carq.track(fill_buffer(), model=model, fast=True)) == expected


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (IMAGE / 255, "has dtype float64, not uint8"),
        (IMAGE[..., 0], r"has shape \(96, 160\), not RGB"),
        (IMAGE.transpose(2, 0, 1), r"has shape \(3, 96, 160\)"),
        (IMAGE[:0], r"has shape \(0, 160, 3\)"),
        (IMAGE[:50], "is 160×50, but the frames before it are 160×96"),
        (None, "is not an array"),
    ],
)
def test_invalid_array_raises_after_the_valid_frames(model, array, message):
    frames = carq.track([IMAGE, IMAGE, array], model=model, fast=True)
    assert [frame.index for frame in islice(frames, 2)] == [0, 1]
    with pytest.raises(carq.CarqError, match=f"frame 2 {message}"):
        next(frames)


def test_invalid_arguments_raise_before_the_model_loads():
    assert list(carq.track([], model="./missing")) == []
    for arrays, message in [(IMAGE, r"as \[image\]"), ("walk.mp4", r"use segment\(\)")]:
        with pytest.raises(carq.CarqError, match=message):
            next(carq.track(arrays, model="./missing"))
    with pytest.raises(carq.CarqError, match="frame_rate"):
        carq.track([IMAGE], frame_rate=0)


def test_prompted_object_is_tracked_from_its_frame():
    arrays = [render_scene([(DOG, 40 + 2 * index, 20, 40, 40)]) for index in range(3)]
    frames = list(carq.track(arrays, objects="box@1:42,20,82,60"))
    assert [frame.classes for frame in frames] == [{}, {1: "box"}, {1: "box"}]
    assert frames[2].masks[1].box == pytest.approx((44, 20, 40, 40), abs=3)


@pytest.mark.parametrize("has_journal", [False, True])
def test_annotator_result_stays_valid_after_its_context(model, tmp_path, has_journal):
    journal, source = tmp_path / "journal", InMemorySource([IMAGE] * 3)
    annotator = Annotator(Settings(model=str(model)))
    with annotator.annotate(source, journal if has_journal else None) as video:
        expected = list(video.frames)
    journal.unlink(missing_ok=True)
    frames = iter(video.frames)
    del video
    gc.collect()
    assert list(frames) == expected and expected[2].masks
