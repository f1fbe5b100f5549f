"""The files that carq 0.2.0 stored open without loss, through the CLI and documented names."""

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from carq_cli import editing, formats
from carq_cli.batch import segment
from carq_cli.results.history import EditHistory

TOY_MODEL = "models/toy.safetensors"
JOURNAL_OPTIONS = {"model": TOY_MODEL, "task": "vps", "preview": False}
OBJECTIVES = ["clips", "frames", "propagation"]


def read_json(path):
    return json.loads(Path(path).read_text())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_visible_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if "/." not in path.as_posix()}


def assert_contains(actual, expected):
    """Assert that two JSON values are equal, except for keys that only `actual` has."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"format_version"}:
            assert_contains(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_similar_tracks(actual_path, expected_path):
    """Assert equal ids, classes and frames. Scores and masks may differ by rounding."""
    actual, expected = read_json(actual_path), read_json(expected_path)
    assert_contains(actual["categories"], expected["categories"])
    assert expected["annotations"]
    for track, expected_track in zip(actual["annotations"], expected["annotations"], strict=True):
        assert track["id"] == expected_track["id"]
        assert track["category_id"] == expected_track["category_id"]
        assert track["score"] == pytest.approx(expected_track["score"], abs=0.01)
        masks = zip(track["segmentations"], expected_track["segmentations"], strict=True)
        for mask, expected_mask in masks:
            assert (mask is None) == (expected_mask is None)
            assert mask is None or coco_mask.iou([mask], [expected_mask], [0]) > 0.9


def test_result_is_read_and_written_without_loss(carq):
    assert carq("export", "results/walk", "--to", "coco-video", "-o", "copy.json").status == 0
    assert_contains(read_json("copy.json"), read_json("results/walk/annotations.json"))


def test_moved_result_finds_its_source_video():
    (video,) = formats.read(Path("results/walk"))
    assert video.source.samefile("walk.mp4")


def test_finished_result_is_skipped_and_gains_a_format():
    options = {"model": TOY_MODEL, "task": "vps", "precision": "fp32"}
    before = read_visible_files("results")
    (outcome,) = segment("walk.mp4", "results", formats=["mots"], **options)
    assert (outcome.status, outcome.frames, outcome.stuff) == ("skipped", 12, ["wall"])
    assert outcome.classes == {"person": 1, "car": 1, "dog": 1}
    (outcome,) = segment("walk.mp4", "results", formats=["cvat"], **options)
    assert "cvat.xml" in outcome.files
    assert before.items() <= read_visible_files("results").items()


def test_result_with_other_settings_is_not_replaced():
    (outcome,) = segment("walk.mp4", "results", model=TOY_MODEL, task="vps")
    assert outcome.status == "failed" and "--precision" in outcome.error


@pytest.mark.parametrize(("directory", "is_edited"), [("results", False), ("edited", True)])
def test_overwrite_backs_up_only_an_edited_result(directory, is_edited):
    before = Path(directory, "walk/annotations.json").read_bytes()
    (outcome,) = segment("walk.mp4", directory, model=TOY_MODEL, end=0.1, overwrite=True)
    assert outcome.status == "done"
    backups = Path(directory).glob("walk/edited-*/annotations.json")
    assert [path.read_bytes() for path in backups] == [before] * is_edited


def test_every_edit_is_redone_and_undone(carq):
    with editing.Result("edited/walk") as result:
        assert result.undoable == ["rename", "split", "add"]
        assert result.redoable == ["merge", "delete"]
    moves = [("--redo", 4), ("--redo", 5), *(("--undo", count) for count in (4, 3, 2, 1, 0))]
    for option, edit_count in [*moves, *(("--redo", count) for count in (1, 2, 3))]:
        assert carq("edit", "edited/walk", option).status == 0
        expected = read_json(f"expected/edit-{edit_count}.json")
        assert_contains(read_json("edited/walk/annotations.json"), expected)


def test_edit_migrates_a_result_to_versions_that_0_2_0_refuses():
    """0.2.0 reads up to version 2 of annotations and version 1 of the history."""

    def read_versions():
        with closing(sqlite3.connect(history.path)) as database:
            (history_version,) = database.execute("PRAGMA user_version").fetchone()
        return read_json(history.annotations_path)["format_version"], history_version

    history = EditHistory(Path("edited/walk/annotations.json"))
    assert history.find_move("request") is None and read_versions() == (2, 1)
    result = editing.Result("edited/walk")
    result.apply("set", lambda video: editing.set_attribute(video, 1, "hat", "red"), "request")
    assert history.find_move("request").step.label == "set" and read_versions() == (3, 2)
    assert result.undoable == ["rename", "split", "add", "set"]


def test_unfinished_result_resumes_from_its_journal():
    progress = []
    (outcome,) = segment(
        "occlusion.mp4", "unfinished", on_progress=progress.append, **JOURNAL_OPTIONS
    )
    assert (outcome.status, outcome.notes) == ("done", [])
    assert 11 <= progress[0].done < outcome.frames
    expected_path = "expected/occlusion/annotations.json"
    assert_similar_tracks(outcome.output / "annotations.json", expected_path)


def list_key_paths(value, prefix=""):
    """Yield the path of every string key in nested dictionaries and lists."""
    if isinstance(value, dict):
        for key, item in value.items():
            path = f"{prefix}/{key}" if isinstance(key, str) else prefix
            yield path
            yield from list_key_paths(item, path)
    elif isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, prefix)


def read_journal_schema():
    """Return the journal's version, and the key paths in its state."""
    with closing(sqlite3.connect("unfinished/occlusion/.carq/journal.sqlite")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        (state,) = database.execute("SELECT value FROM state").fetchone()
    return version, set(list_key_paths(msgspec.msgpack.decode(state)))


def test_journal_keys_change_only_with_its_version():
    """Decoding ignores unknown keys, so a renamed field would silently take its default."""

    def interrupt_before_writing(progress):
        if progress.writing:
            raise KeyboardInterrupt

    stored_version, stored_keys = read_journal_schema()
    with pytest.raises(KeyboardInterrupt):
        segment(
            "occlusion.mp4", "unfinished", on_progress=interrupt_before_writing, **JOURNAL_OPTIONS
        )
    version, keys = read_journal_schema()
    assert version > stored_version or stored_keys <= keys


@pytest.mark.parametrize(
    "path",
    [
        "results/walk/panoptic.json",
        "results/walk/mots.txt",
        *(f"exports/{name}" for name in ("coco-video", "coco", "panoptic", "cvat", "mots")),
    ],
)
def test_exported_masks_are_read_exactly(path):
    (video,) = formats.read(Path(path))
    tracks = read_json("results/walk/annotations.json")["annotations"]
    frames = [frame for frame in video.frames if frame.masks]
    assert [frame.index for frame in frames] == list(range(0, 12, 4 if "exports" in path else 1))
    for frame in frames:
        for track in tracks[:3]:  # MOTS text omits the fourth, which is stuff.
            expected = coco_mask.decode(track["segmentations"][frame.index])
            assert any(np.array_equal(mask.to_array(), expected) for mask in frame.masks.values())


@pytest.mark.parametrize(
    "name", ["coco-video", "coco", "panoptic", "cvat", "cvat-video", "mots", "yolo", "davis"]
)
def test_export_manifest_allows_replacing_only_unchanged_files(carq, name):
    # A manifest identifies its source by a hash of the absolute path.
    source = Path("results/walk/annotations.json").resolve()
    source_hash = hashlib.sha256(bytes(source)).hexdigest()[:32]
    directory = Path("exports", name)
    (manifest,) = directory.glob(".*.carq")
    manifest.write_text(manifest.read_text().replace("SOURCE_PATH_HASH", source_hash))
    arguments = "export", "results/walk", "--to", name, "--classes", "car", "-o", directory
    before = read_visible_files(directory)
    for path, content in before.items():
        path.write_bytes(content + b"\n")
    assert carq(*arguments, "--stride", 6).status == 1
    for path, content in before.items():
        path.write_bytes(content)
    assert carq(*arguments, "--stride", 6).status == 0
    after = read_visible_files(directory)
    assert after != before
    assert not any(path.stem.endswith("0004") for path in after)


@pytest.mark.parametrize(
    ("name", "model", "source", "threshold"),
    [
        ("toy", TOY_MODEL, "walk.mp4", 0.8),
        ("propagation", "runs/propagation", "walk.mp4", 0.8),
        ("fine-tuned", "models/fine-tuned.safetensors", "still.png", 0.1),
    ],
)
def test_checkpoint_gives_the_same_predictions(name, model, source, threshold):
    (outcome,) = segment(source, model=model, threshold=threshold, precision="fp32", preview=False)
    assert_similar_tracks(outcome.output / "annotations.json", f"expected/{name}.json")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_finished_run_is_usable_and_not_trained_again(carq, objective):
    directory = Path("runs", objective)
    model = directory / "model.safetensors"
    before = model.stat().st_mtime_ns
    run = carq("train", "--task", "vis", "--config", f"{objective}.json", "-o", directory, "--json")
    assert run.status == 0 and json.loads(run.out)["step"] == 4
    assert model.stat().st_mtime_ns == before
    (outcome,) = segment("still.png", model=str(directory), precision="fp32", preview=False)
    assert outcome.status == "done"


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_unfinished_run_resumes_to_the_same_losses(carq, objective):
    directory = Path("runs", f"{objective}-unfinished")
    log_path = directory / "log.jsonl"
    # A restart would give the same losses, but would also replace this entry.
    first_entry, *entries = read_json_lines(log_path)
    first_entry["losses"] = dict.fromkeys(first_entry["losses"], 123.0)
    log_path.write_text("".join(f"{json.dumps(entry)}\n" for entry in [first_entry, *entries]))

    run = carq("train", "--task", "vis", "--config", directory / "recipe.json", "-o", directory)
    assert run.status == 0, run.err
    actual, expected = read_json_lines(log_path), read_json_lines(f"runs/{objective}/log.jsonl")
    assert actual[0] == first_entry
    for entry, expected_entry in zip(actual[1:], expected[1:], strict=True):
        assert entry["losses"] == pytest.approx(expected_entry["losses"], rel=0.01, abs=1e-4)
    assert (directory / "model.safetensors").exists()
