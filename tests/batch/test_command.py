import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from batch_helpers import read_annotations_json, read_result_files
from footage import generate_moving_frames, write_clip
from PIL import Image
from typer.testing import CliRunner

from carq_cli.cli import app
from carq_cli.cli.segment import parse_seconds
from carq_cli.errors import UsageError

RESULT_DIRECTORY = Path("carq-out/walk")


def list_class_names(result):
    names = {category["id"]: category["name"] for category in result["categories"]}
    return sorted(names[track["category_id"]] for track in result["annotations"])


def test_default_command_writes_annotations_and_preview(carq, clip):
    run = carq("walk.mp4")
    assert run.status == 0
    assert sorted(read_result_files(RESULT_DIRECTORY)) == ["annotations.json", "preview.mp4"]
    assert list_class_names(read_annotations_json(RESULT_DIRECTORY)) == ["car", "dog", "person"]
    assert "6/6" in run.err and "frame/s" in run.err
    assert "1 person" in run.out and "carq-out/walk/preview.mp4" in run.out


@pytest.mark.parametrize(
    ("options", "extra_files"),
    [
        ("", []),
        ("--task vps", ["panoptic", "panoptic.json"]),
        ("--task mots", ["mots.txt"]),
        ("--format cvat --format davis", ["cvat.xml", "davis"]),
    ],
)
def test_options_select_the_output_files(carq, clip, options, extra_files):
    run = carq(clip, "--no-preview", "--json", "-o", "elsewhere", *options.split())
    line = json.loads(run.out)
    assert (line["status"], line["output"], line["frames"]) == ("done", "elsewhere/walk", 6)
    assert sorted(line["files"]) == ["annotations.json", *extra_files]
    assert sorted(p.name for p in Path("elsewhere/walk").iterdir()) == [
        ".carq",
        "annotations.json",
        *extra_files,
    ]


@pytest.mark.parametrize(
    ("options", "classes", "indices"),
    [
        (["--classes", "dog, person"], ["dog", "person"], range(6)),
        (["--threshold", "0.97"], ["person"], range(6)),
        (["--task", "mots"], ["car", "person"], range(6)),
        (["--start", "0:00.2"], ["car", "dog", "person"], range(2, 6)),
        (["--end", "0.3"], ["car", "dog", "person"], range(3)),
        (["--start", "0.1", "--stride", "2"], ["car", "dog", "person"], [1, 3, 5]),
    ],
)
def test_options_select_objects_and_frames(carq, clip, options, classes, indices):
    assert carq(clip, *options).status == 0
    result = read_annotations_json(RESULT_DIRECTORY)
    assert list_class_names(result) == classes
    assert result["videos"][0]["frame_indices"] == list(indices)
    assert result["videos"][0]["frame_times"] == [index / 10 for index in indices]


@pytest.mark.parametrize("options", ["--size 48", "--fast"])
def test_options_change_the_masks(carq, clip, options):
    carq(clip, "--no-preview", "-o", "plain")
    assert carq(clip, "--no-preview", *options.split()).status == 0
    assert (
        read_annotations_json(RESULT_DIRECTORY)["annotations"]
        != read_annotations_json("plain/walk")["annotations"]
    )


def test_model_options_are_passed_to_the_annotator(carq, clip, monkeypatch):
    def raise_with_arguments(settings, device, threads, example_set):
        raise UsageError(f"{settings.refine} {settings.precision} {device}")

    monkeypatch.setattr("carq_cli.stream.annotator.Annotator", raise_with_arguments)
    run = carq(clip, "--refine", "--precision", "fp32", "--device", "mps")
    assert run.err == "carq: True fp32 mps\n"


def test_stuff_is_not_counted_as_objects(carq, clip, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    out = carq(clip, "--task", "vps", "--no-preview").out
    assert "1 person" in out and "stuff: wall" in out and "1 wall" not in out


def test_version_is_printed_and_help_has_examples():
    assert CliRunner().invoke(app, ["--version"]).output == f"carq {version('carq-cli')}\n"
    for name in "", *(command.name for command in app.registered_commands):
        text = CliRunner().invoke(app, [*name.split(), "-h"]).output
        assert f"carq {name}" in text.partition("Examples:")[2], name


def test_quiet_prints_nothing(carq, clip):
    run = carq(clip, "--quiet")
    assert (run.status, run.out, run.err) == (0, "", "")


@pytest.mark.parametrize(
    "options",
    [
        "--task boxes",
        "--format gif",
        "--refine --fast",
        "--start soon",
        "--start 2 --end 1",
        "--stride 0",
        "--classes unicorn",
        "--device abacus",
        "--ray local",
        "-o walk.mp4",
        "-o -",
        "--object dog",
        "--stream other.mp4",
        "- --format yolo",
    ],
)
def test_usage_error_prints_one_line_and_writes_nothing(carq, clip, options):
    run = carq(clip, *options.split())
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert list(Path.cwd().iterdir()) == [clip]


def test_time_options_are_parsed():
    texts = ["90", "90s", "1:30", "0:01:30", "01:00:00.5", ".5", "1:00.1"]
    assert [parse_seconds("--end", text) for text in texts] == [90, 90, 90, 90, 3600.5, 0.5, 60.1]
    for text in ["", "-1", "nan", "1:75", "1,5", "1:2:3:4"]:
        with pytest.raises(UsageError, match="--end takes"):
            parse_seconds("--end", text)


def test_a_bad_input_is_reported_and_other_inputs_run(carq, clip, loaded_models):
    Path("notes.mp4").write_text("not a video")
    assert carq("notes.mp4", "gone.mp4").err.count("\n") == 2
    assert "--start" in carq(clip, "--start", 60).err
    assert not loaded_models and not Path("carq-out").exists()
    run = carq("notes.mp4", clip, "gone.mp4", "--json")
    statuses = [json.loads(line)["status"] for line in run.out.splitlines()]
    assert (run.status, statuses) == (1, ["failed", "done", "failed"])


def test_a_truncated_video_stays_marked_incomplete(carq, clip):
    truncated_path = write_clip(Path("cut.mkv"))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-1500])
    for _ in range(2):
        run = carq(truncated_path, "--json")
        line = json.loads(run.out)
        assert (run.status, line["status"]) == (1, "incomplete") and 0 < line["frames"] < 12
    assert "cut short" in read_annotations_json("carq-out/cut")["videos"][0]["incomplete"]
    assert Path("carq-out/cut/preview.mp4").exists()


def test_every_input_type_is_annotated(carq, clip):
    for directory in "frames", "videos":
        Path(directory).mkdir()
    for index, pixels in enumerate(generate_moving_frames(3)):
        Image.fromarray(pixels).save(f"frames/{index}.png")
    for name in "videos/a.png", "videos/cover.png", "[bold]still é.png":
        Image.new("RGB", (33, 31)).save(name)
    for name in "a.MP4", "b.mov":
        write_clip(Path("videos", name), generate_moving_frames(2))
    run = carq("frames/", "videos", "[bold]still é.png", "videos/b.mov")
    assert run.status == 0 and "[bold]still" in run.out
    lengths = {
        p.name: read_annotations_json(p)["videos"][0]["length"] for p in Path("carq-out").iterdir()
    }
    assert lengths == {"frames": 3, "a": 2, "b": 2, "[bold]still é": 1}
    assert read_annotations_json("carq-out/[bold]still é")["annotations"] == []


def test_the_example_script_skips_finished_work_without_torch(segment, clip, toy_model):
    segment(clip, preview=True)
    Path("empty.mp4").touch()
    Path("torch.py").write_text("raise SystemExit('torch was imported')")
    script = Path(__file__).parents[2] / "examples" / "batch.sh"
    run = subprocess.run(
        [script, ".", "carq-out", "--model", toy_model],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": ".", "PATH": f"{Path(sys.executable).parent}:{os.defpath}"},
    )
    assert run.stdout.splitlines() == ["done: 0", "skipped: 1", "incomplete: 0", "failed: 1"]
    assert run.returncode == 1 and "empty.mp4: the file is empty" in run.stderr
