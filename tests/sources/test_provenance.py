"""Annotations resolve to the footage that matches their digest, and to no other."""

import json
import ntpath
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from formats_helpers import edit_json, make_street_video, save_frames
from PIL import Image

from carq_cli import formats
from carq_cli.errors import CarqError
from carq_cli.formats.export import export
from carq_cli.sources import provenance
from carq_cli.storage import digests

NAMED_FRAMES = [replace(frame, name=f"{frame.index}.png") for frame in make_street_video().frames]


@pytest.fixture
def result_directory(tmp_path):
    frames = save_frames(tmp_path / "private" / "frames")
    model = str(tmp_path / "private" / "run")
    info = {"model": model, "settings": {"model": model, "labels": r"C:\private\a.json"}}
    video = replace(make_street_video(), frames=NAMED_FRAMES, source=frames, info=info)
    formats.write("coco-video", video, tmp_path / "out")
    return tmp_path / "out"


def read_source(path):
    return formats.read(path)[0].source


@pytest.mark.parametrize("name", ["coco-video", "coco", "panoptic", "cvat"])
def test_export_finds_footage_without_storing_its_path(name, result_directory, tmp_path):
    file = tmp_path / "elsewhere" / f"x{Path(formats.WRITERS[name].output_name).suffix}"
    export(result_directory, name, file)
    assert "private" not in file.read_text()
    assert read_source(file) == tmp_path / "private" / "frames"


def test_changed_footage_is_never_paired(result_directory, tmp_path):
    frames = tmp_path / "private" / "frames"
    Image.new("RGB", (32, 24), "red").save(frames / "new.png")
    assert read_source(result_directory) == frames
    shutil.move(frames / "new.png", frames / "2.png")
    for footage in None, frames:
        with pytest.raises(CarqError, match="changed since"):
            export(result_directory, "yolo", tmp_path / "set", footage=footage)


def test_saving_again_does_not_adopt_a_changed_video(tmp_path):
    (clip := tmp_path / "a.mp4").write_bytes(b"before")
    formats.write("coco-video", replace(make_street_video(), source=clip), tmp_path)
    (video,) = formats.read(tmp_path)
    clip.write_bytes(b"after!")
    formats.write("coco-video", video, tmp_path)
    assert (video.source, read_source(tmp_path)) == (clip, None)


def test_renamed_or_moved_footage_is_found(result_directory, tmp_path):
    copy = shutil.move(tmp_path / "private" / "frames", tmp_path / "renamed")
    assert read_source(result_directory) is None
    assert provenance.override_source(formats.read(result_directory)[0], copy).source == copy
    shutil.rmtree(result_directory / ".carq")
    shutil.move(copy, tmp_path / "frames")
    assert read_source(result_directory) == tmp_path / "frames"


@pytest.mark.parametrize("digest", [None, "frames:" + digests.compute_sampled_digest([])])
def test_untrusted_source_path_is_not_followed(digest, result_directory, tmp_path):
    secret = save_frames(tmp_path / "home" / "secret")
    untrusted_fields = {"source": str(secret), "source_digest": digest}
    edit_json(
        result_directory / "annotations.json",
        lambda content: content["videos"][0].update(untrusted_fields),
    )
    (result_directory / ".carq" / "record.json").write_text(f'{{"input": "{secret}"}}')
    with pytest.raises(CarqError, match="footage is needed"):
        export(result_directory, "yolo", tmp_path / "set")


def test_footage_on_another_drive_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *paths: ntpath.relpath("D:/a", "C:/b"))
    frames = save_frames(tmp_path / "d" / "frames")
    formats.write("coco-video", replace(make_street_video(), source=frames), tmp_path / "c")
    assert read_source(tmp_path / "c") == frames


def test_large_file_digest_covers_head_tail_and_length(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MAX_SAMPLED_BYTES", 1 << 14)
    found = set()
    for head, tail in [(b"a", b"a"), (b"b", b"a"), (b"a", b"b"), (b"a", b"aa")]:
        (tmp_path / "clip").write_bytes(head + bytes(1 << 16) + tail)
        found.add(digests.compute_sampled_digest([tmp_path / "clip"]))
    assert len(found) == 4


@pytest.fixture
def released_results(tmp_path):
    """Footage, a result in four formats and a YOLO export, all written by carq 0.1.0."""
    shutil.unpack_archive(Path(__file__).with_name("made-by-0.1.0.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["annotations.json", "coco.json", "panoptic.json", "cvat.xml"])
def test_version_1_is_read_completely(name, released_results):
    (video,) = formats.read(released_results / "out" / "street" / name)
    assert replace(video, frames=list(video.frames)) == replace(
        make_street_video(),
        frames=NAMED_FRAMES,
        source=released_results / "frames",
        incomplete="cut short",
        info={"model": "coco", "settings": {"task": "vps"}},
    )


def test_version_1_footage_is_verified_by_record_digest(released_results):
    export(released_results / "out", "coco", released_results / "set")
    assert len(list((released_results / "set" / "images").iterdir())) == 4
    Image.new("RGB", (32, 24), "red").save(released_results / "frames" / "2.png")
    with pytest.raises(CarqError, match="changed since"):
        export(released_results / "out", "yolo", released_results / "other")


def test_a_version_1_export_keeps_its_files_and_class_numbers(released_results):
    before = {file: file.read_bytes() for file in released_results.glob("yolo/labels/*/*")}
    video = replace(make_street_video(), name="other", source=released_results / "frames")
    formats.write("coco-video", video, released_results / "out" / "other")
    export(released_results / "out" / "other", "yolo", released_results / "yolo")
    assert all(file.read_bytes() == content for file, content in before.items())
    new_labels = (released_results / "yolo/labels/train/other_frame_000001.txt").read_bytes()
    assert new_labels == before[released_results / "yolo/labels/train/street_1.txt"]


def test_version_1_footage_with_decimal_names_is_found(released_results):
    frames, result = released_results / "frames", released_results / "out" / "street"
    names = ["7.1.png", "7.2.png", "7.05.png", "7.15.png"]  # in the order of 0.1.0
    text = (result / "annotations.json").read_text()
    for index, name in enumerate(names):
        (frames / f"{index}.png").rename(frames / name)
        text = text.replace(f'"{index}.png"', f'"{name}"')
    (result / "annotations.json").write_text(text)
    record = json.loads((result / ".carq/record.json").read_text())
    record["input_digest"] = digests.compute_files_digest(frames / name for name in names)
    (result / ".carq/record.json").write_text(json.dumps(record))
    assert formats.read(result / "annotations.json")[0].source == frames
