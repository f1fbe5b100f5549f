"""Programs written from the 0.2.0 manual still work. Do not rename what this file uses of carq."""

import inspect
import pkgutil
from pathlib import Path

import numpy as np
import pytest

from carq_cli import datasets, editing, evaluation, formats
from carq_cli.annotations import Box, Category, Frame, Track, Video
from carq_cli.batch import Outcome, Progress, segment, stream
from carq_cli.errors import CarqError
from carq_cli.formats.export import export
from carq_cli.formats.filters import Filters
from carq_cli.mask import Mask
from carq_cli.media.frames import open_source
from carq_cli.prompts import Prompt
from carq_cli.segmenters.memory import Follower
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

TOY_MODEL = "models/toy.safetensors"
PERSON_BOX = Box(10, 8, 26, 40)  # In frame 0 of walk.mp4.


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("merge", "video keep others"),
        ("split", "video id frame"),
        ("delete", "video id first last"),
        ("confirm", "video id frame"),
        ("add", "video name prompt spreader"),
        ("fix", "video prompt spreader"),
        ("refine", "video spreader"),
        ("read_labels", "path video"),
        ("combine", "video automatic"),
        ("summarise", "video"),
        ("doubts", "video"),
        ("start", "input output"),
        ("Result", "path"),
    ],
)
def test_editing_function_keeps_its_parameter_names(name, parameters):
    expected = parameters.split()
    signature = inspect.signature(pkgutil.resolve_name(f"carq_cli.editing:{name}"))
    assert list(signature.parameters)[: len(expected)] == expected


def test_segment_and_stream_accept_every_documented_keyword():
    progress, outcomes, warnings = [], [], []
    options = {
        **{"task": "mots", "model": TOY_MODEL, "objects": (), "labels": None, "refine": False},
        **{"fast": True, "classes": ("person",), "threshold": 0.5, "size": 96, "start": 0.04},
        **{"end": 0.4, "stride": 2, "precision": "fp32", "device": "cpu", "overwrite": True},
        **{"formats": ["cvat"], "preview": False, "on_warning": warnings.append},
        **{"on_progress": progress.append, "on_outcome": outcomes.append},
    }
    (outcome,) = segment("walk.mp4", "out", ray=None, **options)
    assert isinstance(outcome, Outcome) and outcomes == [outcome]
    assert (outcome.input, outcome.output) == (Path("walk.mp4"), Path("out/walk"))
    assert (outcome.status, outcome.frames, outcome.error) == ("done", 5, None)
    assert (outcome.classes, outcome.stuff) == ({"person": 1}, [])
    assert "cvat.xml" in outcome.files and outcome.notes
    last = progress[-1]
    assert isinstance(last, Progress) and last.writing
    assert (last.input, last.done, last.total) == (Path("walk.mp4"), 5, 5)

    first_line, *_, last_line = stream("walk.mp4", **options)
    assert first_line["frame"] == 1 and len(first_line["objects"][0]["bbox"]) == 4
    assert list(last_line["ids"].values()) == [1]
    with pytest.raises(CarqError):
        segment("walk.mp4", "new", model="./missing.safetensors")


def test_annotations_are_built_written_read_and_exported():
    pixels = np.pad(np.ones((4, 6), bool), ((3, 25), (2, 56)))
    frames = [Frame(index, {1: Mask.from_array(pixels)}, name=f"{index}.png") for index in range(6)]
    source = Path("data/clip").resolve()
    video = Video("clip", 64, 32, [Category(7, "coin")], {1: Track(1, 7)}, frames, source)
    formats.write("coco-video", video, Path("coins"))

    (video,) = formats.read(Path("coins"))
    assert [(category.id, category.name) for category in video.categories] == [(7, "coin")]
    assert video.tracks[1].category_id == 7
    frame = video.frames[5]
    assert (frame.index, frame.time, tuple(frame.masks[1].box)) == (5, None, (2, 3, 6, 4))
    assert np.array_equal(frame.masks[1].to_array(), pixels)

    export([Path("coins")], "yolo", Path("dataset"), Filters(stride=1), val=0.2)
    assert list(Path("dataset/labels/val").iterdir())


def test_annotator_annotates_and_is_evaluated():
    annotator = Annotator(Settings(task="vps", model=TOY_MODEL))
    with annotator.annotate(open_source(Path("walk.mp4"))) as video:
        assert (len(video.tracks), len(video.frames)) == (4, 12)

    dataset = datasets.load("results/walk", Path("walk.mp4"), sequences=["walk"])
    report = evaluation.score(dataset, evaluation.read_results(dataset, Path("results")))
    assert report.scores["VPQ"] == report.per_class["car"]["VPQ"] == pytest.approx(100)
    assert evaluation.evaluate(dataset, annotator).scores["VPQ"] > 80


def test_edits_without_a_model():
    square = Mask.from_array(np.pad(np.ones((5, 5), bool), ((44, 47), (140, 15))))
    with editing.Result("results/walk") as result:
        original = result.video
        prompt = Prompt(0, frame=3, mask=square)
        change = result.apply("add", lambda video: editing.add(video, "kite", prompt, None))
        assert result.summaries[change.created[0]].runs == [(3, 3)]
        assert all(doubt.frame >= 0 and doubt.text for doubt in result.doubts())
        result.undo()
        assert (result.undoable, result.redoable) == ([], ["add"])
        result.redo()
        result.refresh()
        assert len(result.video.tracks) == 5

    video = editing.split(editing.rename(original, 2, "camel"), 2, 6)
    assert [doubt for doubt in editing.doubts(video) if doubt.kind == "break"] == []
    video = editing.confirm(editing.delete(editing.merge(video, 2, 5), 2, 4, 5), 2, 0)
    video = editing.fix(video, Prompt(2, frame=4, mask=square), None)
    assert editing.summarise(video)[2].runs == [(0, 4), (6, 11)]

    empty = editing.Result(editing.start(Path("walk.mp4"), Path("new"))).video
    assert not empty.tracks and len(editing.combine(empty, original).tracks) == 4
    labels = editing.read_labels(Path("exports/coco-video"), empty)
    assert len(editing.apply_labels(empty, labels, None).tracks) == 4


def test_prompts_are_segmented_with_sam():
    image = next(open_source(Path("walk.mp4")).pictures())
    prompt, follower = Prompt(id=1, frame=0, box=PERSON_BOX), Follower()
    (frame,) = follower.follow([image], [prompt])
    assert frame.index == 0 and frame.scores[1] > 0.5
    for mask in (frame.masks[1], follower.draw(image, prompt)[0]):
        assert mask.box == pytest.approx((10, 8, 16, 32), abs=3)

    progress = []
    spreader = editing.Spreader(
        on_progress=lambda done, total: progress.append((done, total)), device="cpu"
    )
    settings = Settings(objects=("walker@0:10,8,26,40",), labels=None, end=0.06)
    with Annotator(settings).annotate(open_source(Path("walk.mp4"))) as video:
        assert len(editing.refine(video, spreader).tracks) == 1
    assert progress
