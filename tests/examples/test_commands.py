"""`--example`, `--examples` and `--find`, with fake networks."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
from batch_helpers import read_annotations_json
from fake_examples import SIDE, render_objects, write_frames

import carq_cli
from carq_cli import batch, editing
from carq_cli.batch.worker import Worker
from carq_cli.errors import CarqError
from carq_cli.segmenters.examples import detector

pytestmark = pytest.mark.usefixtures("fake_models")

ANT, BEE = "ant@0:10,10,30,30", "bee@0:120,60,140,80"
FRAME_COUNT, ENTRY_INDEX = 20, 4


def list_objects(index):
    """Return two ants that touch, a bee, rust, and from `ENTRY_INDEX` on a third ant."""
    objects = [
        ("ant", 1, 10 + index, 10),
        ("ant", 2, 30 + index, 10),
        ("bee", 3, 120, 60),
        ("rust", 4, 120, 10),
    ]
    return objects + [("ant", 5, 20, 60)] * (index >= ENTRY_INDEX)


@pytest.fixture
def nest(fake_models):
    return write_frames(Path("nest"), map(list_objects, range(FRAME_COUNT)))


def describe_tracks(directory):
    """Return each track's class, first frame index, first left and top, and frame count, sorted."""
    [video] = carq_cli.read(directory)
    names = {category.id: category.name for category in video.categories}
    rows = []
    for id, track in video.tracks.items():
        masks = {frame.index: frame.masks[id] for frame in video.frames if id in frame.masks}
        assert {mask.area for mask in masks.values()} == {SIDE**2}
        rows.append((names[track.category_id], min(masks), *masks[min(masks)].box[:2], len(masks)))
    return sorted(rows)


ANT_TRACKS = [("ant", 0, 10, 10, 20), ("ant", 0, 30, 10, 20), ("ant", ENTRY_INDEX, 20, 60, 16)]
RUST_TRACK, BEE_TRACK = ("ant", 0, 120, 10, 20), ("bee", 0, 120, 60, 20)


def test_one_example_finds_touching_and_late_objects_in_every_input(carq, nest, monkeypatch):
    calls, encode = [], detector.encode_examples
    monkeypatch.setattr(detector, "encode_examples", lambda *a: calls.append(a) or encode(*a))
    other = write_frames(Path("other"), [[("ant", 1, 70, 40)]] * 4)
    empty = write_frames(Path("empty"), [[("bee", 1, 10, 10)]] * 4)
    assert carq("segment", nest, other, empty, "--example", ANT, "--no-preview").status == 0
    assert describe_tracks("carq-out/nest") == sorted([*ANT_TRACKS, RUST_TRACK])
    assert describe_tracks("carq-out/other") == [("ant", 0, 70, 40, 4)]
    assert describe_tracks("carq-out/empty") == []
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"example": ANT, "threshold": 0.9}, ANT_TRACKS),
        ({"example": [ANT, BEE]}, [*ANT_TRACKS, RUST_TRACK, BEE_TRACK]),
        ({"example": [ANT, "rust@0:130,20"], "classes": "ant"}, ANT_TRACKS),
    ],
)
def test_threshold_and_classes_select_the_objects(nest, options, expected):
    [outcome] = carq_cli.segment(nest, preview=False, **options)
    assert describe_tracks(outcome.output) == sorted(expected)


def test_example_is_found_even_if_it_is_visible_only_between_searches():
    scenes = [[("ant", 1, 10, 10)] * (1 <= index <= 4) for index in range(6)]
    [outcome] = carq_cli.segment(
        write_frames(Path("brief"), scenes), example="ant@1:20,20", preview=False
    )
    assert describe_tracks(outcome.output) == [("ant", 1, 10, 10, 4)]


def test_track_that_spreads_over_something_else_is_stopped():
    # The fake tracker follows the object's number, which a large bee takes over.
    ant, bee = [("ant", 1, 10, 10)], [("bee", 1, x, y) for x in (10, 30) for y in (10, 30)]
    source = write_frames(Path("drift"), [ant] * 28 + [bee] * 20)
    [outcome] = carq_cli.segment(source, example=ANT, preview=False)
    [video] = carq_cli.read(outcome.output)
    assert all(frame.masks for frame in video.frames[:28])
    assert not any(frame.masks for frame in video.frames[-8:])


def test_deleted_object_is_a_negative_example_and_changes_the_fingerprint(carq, nest):
    carq_cli.segment(nest, "first", example=ANT, preview=False)
    arguments = "segment", nest, "--examples", "first/nest", "--no-preview", "--json"
    assert [json.loads(carq(*arguments).out)["status"] for _ in range(2)] == ["done", "skipped"]
    assert RUST_TRACK in describe_tracks("carq-out/nest")

    [video] = carq_cli.read("first/nest")
    [rust_id] = [id for id, mask in video.frames[0].masks.items() if mask.box[0] == 120]
    assert carq("edit", "first/nest", "--delete", rust_id).status == 0
    run = carq(*arguments)
    assert run.status == 1 and "made with other examples" in run.out
    assert carq(*arguments, "--overwrite").status == 0
    assert describe_tracks("carq-out/nest") == ANT_TRACKS


def test_examples_are_not_overwritten_by_their_own_run(nest):
    carq_cli.segment(nest, example=ANT, preview=False)
    before = read_annotations_json("carq-out/nest")
    [outcome] = carq_cli.segment(nest, examples="carq-out/nest", overwrite=True)
    assert "among the results that would be replaced" in outcome.error
    assert read_annotations_json("carq-out/nest") == before


def test_boxes_with_their_images_are_examples(nest):
    write_frames(Path("photos"), [[("bee", 1, 40, 40)]])
    coco = {
        "images": [{"id": 1, "file_name": "000.png", "width": 160, "height": 96}],
        "categories": [{"id": 7, "name": "bee"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 7, "bbox": [40, 40, 20, 20]}],
    }
    Path("photos/labels.json").write_text(json.dumps(coco))
    [outcome] = carq_cli.segment(nest, examples=Path("photos/labels.json"), preview=False)
    assert describe_tracks(outcome.output) == [BEE_TRACK]
    Path("photos/000.png").unlink()
    with pytest.raises(CarqError, match="photos"):
        carq_cli.segment(nest, examples="photos/labels.json")


def test_same_spec_in_another_first_input_invalidates_a_result(nest):
    other = write_frames(Path("other"), [[("bee", 1, 10, 10)]])
    carq_cli.segment(nest, example=ANT, preview=False)
    _, outcome = carq_cli.segment([other, nest], example=ANT, preview=False)
    assert "made with other examples" in outcome.error


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--example", "ant@0:500,20"], "outside the frame, which is 160×96"),
        (["--example", "ant@20:20,20"], "ends before frame 20"),
        (["--example", "ant@0:70,60,90,80"], "found no object there"),
        (["--example", "ant@0:20,20/1:not20,20"], "each frame needs a box or a click"),
        (["--example", "ant"], "write NAME@FRAME"),
        (["--example", ANT, "--classes", "bee"], "no example has the class 'bee'"),
        (["--example", ANT, "--object", ANT], "cannot be combined"),
        (["--examples", "missing.json"], "missing.json"),
    ],
)
def test_bad_example_is_refused_before_the_batch_starts(carq, nest, options, cause):
    run = carq("segment", nest, write_frames(Path("other"), [[]]), *options)
    assert run.status in (1, 2) and run.err.count(cause) == 1
    assert not Path("carq-out").exists()


def test_interrupted_run_resumes_to_the_same_result(nest, monkeypatch):
    def interrupt_run(progress):
        if progress.done == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        carq_cli.segment(nest, example=ANT, preview=False, on_progress=interrupt_run)
    reports = []
    carq_cli.segment(nest, example=ANT, preview=False, on_progress=reports.append)
    carq_cli.segment(nest, "whole", example=ANT, preview=False)
    assert reports[0].done == 8
    resumed, whole = (read_annotations_json(f"{name}/nest") for name in ("carq-out", "whole"))
    assert resumed["annotations"] == whole["annotations"]


def test_cluster_worker_needs_only_the_pickled_job(nest, monkeypatch):
    def run_remotely(job, items, address):
        shutil.rmtree(nest)
        yield from map(Worker(pickle.loads(pickle.dumps(job))).process_item, items[::-1])

    monkeypatch.setattr("carq_cli.batch.cluster.run_on_cluster", run_remotely)
    other = write_frames(Path("other"), [[("ant", 1, 70, 40)]])
    _, outcome = carq_cli.segment([nest, other], example=ANT, ray="auto", preview=False)
    assert describe_tracks(outcome.output) == [("ant", 0, 70, 40, 1)]


def test_stream_names_each_frames_objects(nest):
    first, *_ = batch.stream(nest, example=BEE, preview=False)
    assert [(x["class"], x["bbox"]) for x in first["objects"]] == [("bee", [120, 60, 20, 20])]


def test_arrays_are_buffered_up_to_the_examples_frame():
    arrays = [render_objects(list_objects(index)) for index in range(4)]
    frames = list(carq_cli.track(iter(arrays), example="bee@2:130,70"))
    assert [list(frame.classes.values()) for frame in frames] == [["bee"]] * 4
    for options, cause in ({"stride": 3}, "skips its frame"), ({"end": 0.05}, "ends before"):
        with pytest.raises(CarqError, match=cause):
            list(carq_cli.track(iter(arrays), example="bee@2:130,70", **options))


def test_find_adds_the_other_objects_once_and_keeps_the_existing_ones(carq, nest):
    carq_cli.segment(nest, example=BEE, preview=False)
    assert carq("edit", "carq-out/nest", "--add", ANT, "--find", 2).status == 0
    assert describe_tracks("carq-out/nest") == sorted([*ANT_TRACKS, RUST_TRACK, BEE_TRACK])
    assert "nothing changed" in carq("edit", "carq-out/nest", "--find", 2).out
    assert carq("edit", "carq-out/nest", "--find", 99).status == 1


def test_find_follows_the_results_stride_and_reports_progress(nest):
    [outcome] = carq_cli.segment(nest, example=BEE, stride=3, preview=False)
    reports = []
    with editing.Result(outcome.output) as result:
        prompt = carq_cli.prompts.parse_prompt_spec("", ANT)[1]
        video = editing.add(result.video, "ant", prompt, editing.Spreader())
        spreader = editing.Spreader(on_progress=lambda *counts: reports.append(counts))
        result.apply("find", lambda _: editing.find_similar(video, 2, spreader))
    assert ("ant", 6, 20, 60, 5) in describe_tracks(outcome.output)
    assert reports[0] == (0, 7) and reports[-1] == (7, 7)
