"""`carq export`: its outputs, filters and errors, and which files it replaces."""

import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import av
import pytest
from formats_helpers import get_frame_masks, make_street_video, save_frames

from carq_cli import formats
from carq_cli.labels.builders import LazyFrames
from carq_cli.storage.destination import ExportDestination


@pytest.fixture
def run_export(carq, tmp_path, monkeypatch):
    """Return a function that runs `carq export` beside the result out/street."""
    monkeypatch.chdir(tmp_path)
    video = replace(make_street_video(), source=save_frames(tmp_path / "frames"))
    formats.write("coco-video", video, Path("out/street"))
    return lambda arguments: carq("export", *arguments.split())


def list_visible_files(directory):
    paths = (p for p in Path(directory).rglob("[!.]*.*") if ".carq" not in p.parts)
    return sorted(p.relative_to(directory).as_posix() for p in paths)


@pytest.mark.parametrize(
    "name", [n for n in formats.WRITERS if n not in formats.FOOTAGE_COPY_FORMATS]
)
def test_export_writes_what_segment_writes(name, run_export):
    outcome = run_export(f"out/street --to {name}")
    assert outcome.status == 0
    assert Path(outcome.out.strip()) == Path(
        "carq-export/street", formats.WRITERS[name].output_name
    )
    is_lossless = name in ["coco-video", "coco", "panoptic", "cvat", "csv", "preview"]
    assert ("drops" not in outcome.err) == is_lossless
    files = formats.write(name, formats.read(Path("out/street"))[0], Path("direct"))
    assert sorted(files) == sorted(
        p for p in Path("direct").rglob("*") if p.is_file() and ".carq" not in p.parts
    )
    # An exported set has its own images, and only the classes in use.
    for file in (f for f in files if f.name not in ("coco.json", "panoptic.json")):
        assert Path("carq-export/street", *file.parts[1:]).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [("--classes Person,sky", [1, 3]), ("--min-score 0.85", [1]), ("--min-length 2", [1, 3])],
)
def test_filters_select_tracks(options, expected_ids, run_export):
    assert run_export(f"out/street --to coco-video -o a.json {options}").status == 0
    (video,) = formats.read(Path("a.json"))
    assert list(video.tracks) == expected_ids
    assert get_frame_masks(video) == [
        {k: masks[k] for k in expected_ids} for masks in get_frame_masks(make_street_video())
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("out/street --to gif", 2, "choose from coco-video"),
        ("out/street --to mots --classes dog", 2, "no class 'dog'; it holds person, car, sky"),
        ("out/street --to mots --min-score 50", 2, "between 0 and 1"),
        ("coco --to onnx --frame big", 2, "1920x1080"),
        ("out/street --to mots -o -", 2, "standard output"),
        ("out/street --to mots --val 0.2", 2, "--val is for coco, yolo, panoptic"),
        ("out/street --to yolo --val 20", 2, "between 0 and 1"),
        ("out/street --to yolo --stride 0", 2, "at least 1"),
        ("nothing --to mots", 1, "nothing: no such file"),
        ("frames --to mots", 1, "holds colors, not ids"),
        ("frames/0.png --to mots", 1, "not annotations"),
        ("out/street --to mots -o frames/0.png", 1, "is a file"),
        ("out/street --to coco-video -o out/street --overwrite", 1, "made from it"),
    ],
)
def test_errors_are_one_line_and_leave_nothing(arguments, status, message, run_export):
    before = sorted(Path().rglob("*"))
    outcome = run_export(arguments)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (
        status,
        "",
        1,
    ) and message in outcome.err
    assert sorted(Path().rglob("*")) == before


def test_moved_footage_is_found_with_the_footage_option(run_export):
    Path("disk").mkdir()
    shutil.move("frames", "disk")
    outcome = run_export("out/street --to preview -o a.mp4")
    assert outcome.status == 1 and "--footage" in outcome.err
    for footage_path in "disk", "disk/frames":
        assert run_export(f"out/street --to preview -o a.mp4 --footage {footage_path}").status == 0
        with av.open("a.mp4") as container:
            assert len(list(container.decode(video=0))) == 4


@pytest.mark.parametrize("user_files", [[], ["panoptic/notes.md"]])
def test_a_second_export_leaves_no_stale_frames(user_files, run_export):
    run_export("out/street --to panoptic -o x")
    for name in user_files:
        Path("x", name).write_text("mine")
    assert run_export("out/street --to panoptic -o x --stride 4").status == 0
    assert list_visible_files("x") == [
        "images/frame_000000.jpg",
        "panoptic.json",
        "panoptic/frame_000000.png",
        *user_files,
    ]


@pytest.mark.parametrize("exported_first", [False, True])
def test_a_users_file_is_replaced_only_on_request(exported_first, run_export):
    if exported_first:
        run_export("out/street --to yolo -o x")
    user_file = Path("x/labels/train/street_frame_000002.txt")
    user_file.parent.mkdir(parents=True, exist_ok=True)
    user_file.write_text("mine")
    before = list_visible_files("x")
    outcome = run_export("out/street --to yolo -o x")
    assert (outcome.status, user_file.read_text(), list_visible_files("x")) == (1, "mine", before)
    assert "--overwrite" in outcome.err
    assert run_export("out/street --to yolo -o x --overwrite").status == 0
    assert user_file.read_text().startswith("0 ")


def test_another_videos_export_is_not_replaced(run_export):
    formats.write("coco-video", make_street_video(2), Path("out/other"))
    run_export("out/street --to mots -o x")
    assert "another source" in run_export("out/other --to mots -o x").err


def test_videos_with_one_name_get_separate_outputs(run_export):
    shutil.copytree("out/street", "out/copy")
    assert run_export("out --to mots -o x").status == run_export("out --to davis -o y").status == 0
    assert list_visible_files("x") == ["street-2/mots.txt", "street/mots.txt"]
    assert [video.name for video in formats.read(Path("y"))] == ["street", "street-2"]
    assert run_export("out --to mots -o x.txt").status == 2


def test_a_videos_name_cannot_leave_the_output(run_export):
    formats.write("coco-video", replace(make_street_video(1), name="../../up"), Path("out/street"))
    assert run_export("out/street --to davis -o x/y").status == 0
    assert list_visible_files("x") == ["y/_._.._up", "y/_._.._up/00000.png"]


def test_an_incomplete_result_gives_a_warning(run_export):
    formats.write(
        "coco-video", replace(make_street_video(), incomplete="cut short"), Path("out/street")
    )
    assert "incomplete: cut short" in run_export("out/street --to mot").err


def test_two_exports_cannot_write_one_output(run_export):
    with ExportDestination(Path("x/mots.txt"), Path("out"), overwrite=False).stage_files():
        assert "another export" in run_export("out/street --to mots -o x").err


@pytest.mark.parametrize("name", ["coco-video", "panoptic", "davis", "mots"])
def test_a_failed_write_leaves_the_earlier_files(name, tmp_path):
    files = {
        file: file.read_bytes() for file in formats.write(name, make_street_video(2), tmp_path)
    }

    def load_frame(position):
        if position == 3:
            raise OSError("No space left on device")
        return make_street_video().frames[-position]

    with pytest.raises(OSError, match="No space"):
        formats.write(
            name, replace(make_street_video(), frames=LazyFrames(4, load_frame)), tmp_path
        )
    assert {p: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()} == files


def test_export_does_not_import_torch(run_export):
    command = [sys.executable, *shlex.split("-X importtime -m carq_cli export out --to yolo")]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "pycocotools" in imports and " torch" not in imports
