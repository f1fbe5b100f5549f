"""Many results as one training set."""

import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import yaml
from formats_helpers import load_json, make_rectangle_mask, make_street_video
from media_helpers import run_ffmpeg
from PIL import Image
from pycocotools.coco import COCO

from carq_cli import datasets, formats
from carq_cli.annotations import Box, Category, Frame, Track
from carq_cli.errors import CarqError
from carq_cli.formats.coco_video import writer
from carq_cli.formats.coco_video.frame_decoding import VideoPart
from carq_cli.formats.export import export
from carq_cli.formats.filters import Filters


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_result(name, class_name="person", length=4, directory=None, confirmed=(), unlabelled=()):
    """Write a result of a moving square, class 1 of two, to `out/<directory or name>`."""
    footage = Path("footage", directory or name)
    footage.mkdir(parents=True)
    frames = []
    for index in range(length):
        mask = make_rectangle_mask(index % 20, 8, 8, 8)
        pixels = mask.to_array() * np.uint8(200) + np.uint8(len(list(footage.parent.iterdir())))
        Image.fromarray(pixels).save(footage / f"{index}.png")
        frame = Frame(index, {1: mask}, index / 2, f"{index}.png", index not in unlabelled)
        frames.append(replace(frame, confirmed=frozenset({1} if index in confirmed else ())))
    categories = [Category(1, class_name), Category(2, "unused")]
    video = replace(make_street_video(), name=name, categories=categories, tracks={1: Track(1, 1)})
    video = replace(video, frames=frames, source=footage)
    return formats.write("coco-video", video, Path("out", directory or name))[0].parent


def list_stems(directory):
    return sorted(file.stem for file in Path(directory).iterdir())


def list_frame_indices(directory):
    return sorted(int(stem.rpartition("_")[2]) for stem in list_stems(directory))


def read_yolo_classes(directory):
    """Return the class name of the first object in each label file, by stem."""
    names = yaml.safe_load(Path(directory, "data.yaml").read_text())["names"]
    files = Path(directory).glob("labels/*/*.txt")
    return {file.stem: names[int(file.read_text().split()[0])] for file in files}


def test_pycocotools_opens_the_set_with_its_images():
    results = [
        write_result("walk"),
        write_result("walk", "dog", directory="b"),
        write_result("run", "Person"),
    ]
    assert export(results, "coco", Path("set")) == Path("set")
    coco = COCO("set/coco.json")
    assert sorted(c["name"].lower() for c in coco.cats.values()) == ["dog", "person"]
    assert len(coco.imgs) == len(coco.anns) == len(list_stems("set/images")) == 12
    assert len({entry["track_id"] for entry in coco.anns.values()}) == 3
    for entry in coco.anns.values():
        name = coco.imgs[entry["image_id"]]["file_name"]
        pixels = np.asarray(Image.open(Path("set/images", name)))
        assert (coco.annToMask(entry) == (pixels > 100)).all()
        assert (coco.cats[entry["category_id"]]["name"] == "dog") == name.startswith("walk-2")


@pytest.mark.parametrize("to", formats.TRAINING_SET_FORMATS)
@pytest.mark.parametrize("count", [1, 5])
def test_a_set_can_be_moved_and_loaded_with_its_split(to, count):
    for index in range(count):
        write_result(f"clip{index}", length=11 if count == 1 else 2)
    export(Path("out"), to, Path("set"), val=0.2)
    shutil.rmtree("footage")
    shutil.move("set", "moved")
    for split_name, length in ("train", 8), ("val", 2):
        videos = datasets.load("moved", split=split_name).videos
        files = [video.source / frame.name for video in videos for frame in video.frames]
        assert len(files) == length and all(file.is_file() for file in files)


def test_val_splits_by_video_whatever_the_order():
    results = [write_result(f"clip{index}", length=2) for index in range(6)]
    export(results, "yolo", Path("a"), val=0.33)
    export(results[::-1], "yolo", Path("b"), val=0.33)
    train, val = (
        {stem[:5] for stem in list_stems(f"a/images/{split_name}")}
        for split_name in ("train", "val")
    )
    assert (len(train), len(val), train & val) == (4, 2, set())
    assert list_stems("a/images/val") == list_stems("b/images/val") == list_stems("a/labels/val")


def test_one_video_is_split_in_time_around_its_corrections():
    export(write_result("walk", length=44), "yolo", Path("a"), val=0.25)
    assert (list_frame_indices("a/images/train"), list_frame_indices("a/images/val")) == (
        [*range(30)],
        [*range(34, 44)],
    )
    export(write_result("run", length=44, confirmed=[30]), "yolo", Path("b"), val=0.25)
    assert (list_frame_indices("b/images/train")[-1], list_frame_indices("b/images/val")[0]) == (
        30,
        35,
    )


def test_two_results_of_one_footage_stay_on_one_side():
    shutil.copytree(write_result("walk", length=11), "out/again")
    export(Path("out"), "yolo", Path("set"), val=0.2)
    assert (
        max(list_frame_indices("set/images/train")),
        min(list_frame_indices("set/images/val")),
    ) == (7, 9)


def read_val_stems(directory):
    return list_stems(
        Path(directory, yaml.safe_load(Path(directory, "data.yaml").read_text())["val"])
    )


def test_yolo_val_is_never_empty():
    warnings = []
    export(write_result("walk"), "yolo", Path("set"), on_warning=warnings.append)
    assert read_val_stems("set") == [f"walk_{index}" for index in range(4)]
    assert "--val 0.2" in warnings[-1]
    assert len(formats.read(Path("set"))) == 4


def test_adding_a_video_to_a_yolo_set_keeps_its_val():
    export(write_result("walk", length=11), "yolo", Path("set"), val=0.2)
    export(write_result("run"), "yolo", Path("set"))
    assert read_val_stems("set") == ["walk_10", "walk_9"]


def test_a_split_coco_set_has_the_files_that_rf_detr_opens():
    export(write_result("walk", length=11), "coco", Path("set"), val=0.2)
    for split, image_count in ("train", 8), ("valid", 2):
        coco = COCO(f"set/{split}/_annotations.coco.json")
        assert len(coco.imgs) == len(coco.anns) == image_count
        for entry in coco.anns.values():
            path = Path("set", split, coco.imgs[entry["image_id"]]["file_name"])
            assert (coco.annToMask(entry) == (np.asarray(Image.open(path)) > 100)).all()
    assert sum(len(video.frames) for video in formats.read(Path("set"))) == 10


def test_panoptic_categories_have_distinct_colors():
    export([write_result("walk"), write_result("run", "dog")], "panoptic", Path("set"))
    categories = load_json(Path("set/panoptic.json"))["categories"]
    assert [category["color"] for category in categories] == [[0, 128, 0], [128, 128, 0]]


@pytest.mark.parametrize("has_masks", [False, True])
def test_only_boxes_have_the_attributes_that_make_a_cvat_track(has_masks):
    frames = [
        Frame(0, {}, boxes={1: Box(1, 2, 5, 6)}),
        Frame(1, {1: make_rectangle_mask(1, 2, 4, 4)}),
    ]
    formats.write("coco", replace(make_street_video(), frames=frames[: 1 + has_masks]), Path("set"))
    attributes = [entry["attributes"] for entry in load_json(Path("set/coco.json"))["annotations"]]
    expected = [{"track_id": 1}] * 2 if has_masks else [{"track_id": 1, "keyframe": True}]
    assert attributes == expected


@pytest.mark.parametrize("to", ["coco", "yolo", "cvat"])
@pytest.mark.parametrize("rename_count", range(1, 6))
def test_an_export_can_be_rerun_after_a_kill_at_any_rename(to, rename_count, monkeypatch):
    source, replace_path = write_result("walk"), Path.replace
    export(source, to, Path("expected"), Filters(stride=3))
    for stride in 1, 2:
        renames = count(1)

        def replace_and_exit(path, target, renames=renames):
            replace_path(path, target)
            if next(renames) == rename_count:
                raise SystemExit

        with monkeypatch.context() as patch, suppress(SystemExit):
            patch.setattr(Path, "replace", replace_and_exit)
            export(source, to, Path("set"), Filters(stride=stride))
    export(source, to, Path("set"), Filters(stride=3))
    actual, expected = (
        {p.relative_to(root): p.read_bytes() for p in root.rglob("[!.]*.*") if p.is_file()}
        for root in (Path("set"), Path("expected"))
    )
    assert actual == expected and not list(Path("set").glob("*.pending"))


def test_a_stride_keeps_corrections_and_leaves_out_unlabelled_frames():
    source = write_result("walk", length=9, confirmed=[2], unlabelled=[4])
    export(source, "yolo", Path("set"), Filters(stride=4))
    assert (
        list_frame_indices("set/labels/train")
        == list_frame_indices("set/images/train")
        == [0, 2, 5]
    )
    export(source, "coco-video", Path("a.json"))
    assert 4 not in load_json(Path("a.json"))["videos"][0]["frame_indices"]


def test_a_class_need_only_be_in_some_of_the_results():
    export(
        [write_result("walk"), write_result("run", "dog")],
        "yolo",
        Path("set"),
        Filters(("people",)),
    )
    assert yaml.safe_load(Path("set/data.yaml").read_text())["names"] == {0: "person"}
    assert Path("set/labels/train/run_0.txt").read_text() == ""


@pytest.mark.parametrize("to", ["yolo", "davis", "cvat"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_exporting_one_video_again_leaves_the_others_files(to, overwrite):
    first, _ = write_result("a"), write_result("b", "dog")
    export(Path("out"), to, Path("set"))
    other_files = [p for p in Path("set").rglob("[!.]*.*") if "/b" in p.as_posix()]
    other_files[-1].write_bytes(other_files[-1].read_bytes() + b" ")
    before = {file: file.read_bytes() for file in other_files}
    export(first, to, Path("set"), Filters(stride=2), overwrite=overwrite)
    assert {file: file.read_bytes() for file in other_files} == before
    assert to != "cvat" or Path("set/a/cvat.xml").exists()


def test_videos_added_to_a_yolo_directory_keep_their_classes():
    first, second = write_result("a", "zebra", length=2), write_result("b", "dog", length=2)
    export(first, "yolo", Path("set"))
    export(second, "yolo", Path("set"))
    export(first, "yolo", Path("set"), Filters(stride=2))
    assert read_yolo_classes("set") == {"a_0": "zebra", "b_0": "dog", "b_1": "dog"}


def test_a_new_split_leaves_nothing_of_the_old_one():
    source = write_result("walk", length=11)
    export(source, "coco", Path("set"), val=0.2)
    export(source, "coco", Path("set"))
    assert sorted(file.name for file in Path("set").glob("[!.]*")) == ["coco.json", "images"]


def test_formats_in_one_directory_share_their_images():
    source = write_result("walk")
    export(source, "coco")
    export(source, "panoptic")
    export(source, "coco", filters=Filters(stride=4))
    assert len(list_stems("carq-export/walk/images")) == 4


def test_a_set_lacks_all_of_its_images_or_none():
    first, _ = write_result("a"), write_result("b")
    shutil.rmtree("footage/a")
    with pytest.raises(CarqError, match="a: the footage is needed"):
        export(Path("out"), "coco", Path("set"))
    warnings = []
    assert export(first, "coco", Path("set"), on_warning=warnings.append).is_file()
    assert "has no images" in warnings[0]


def test_exif_tags_are_not_exported():
    exif = Image.Exif()
    exif[271] = "my camera"
    for name, tags in ("tagged", exif), ("plain", b""):
        Image.new("RGB", (32, 24), "red").save(f"{name}.jpg", exif=tags)
        video = replace(make_street_video(1), name=name, source=Path(f"{name}.jpg"))
        formats.write("coco-video", video, Path("out/photos", name))
    export(Path("out"), "yolo", Path("set"))
    assert Path("set/images/train/plain.jpg").read_bytes() == Path("plain.jpg").read_bytes()
    assert b"my camera" not in Path("set/images/train/tagged.jpg").read_bytes()


def test_an_unfinished_result_is_rejected():
    write_result("a")
    Path("out/b/.carq").mkdir(parents=True)
    Path("out/b/.carq/record.json").write_text('{"version": 1, "job": "1"}')
    with pytest.raises(CarqError, match="b: is unfinished"):
        export(Path("out"), "coco", Path("set"))


def test_a_strided_video_has_the_images_of_the_whole_one():
    source = "-f lavfi -i testsrc2=size=32x24:rate=10 -frames:v 90 -g 12 -bf 2"
    run_ffmpeg(*source.split(), "clip.mp4")
    formats.write(
        "coco-video", replace(make_street_video(90), source=Path("clip.mp4")), Path("out")
    )
    export(Path("out"), "coco", Path("whole"))
    export(Path("out"), "coco", Path("thin"), Filters(stride=41))
    assert list_frame_indices("thin/images") == [0, 41, 82]
    for file in Path("thin/images").iterdir():
        assert file.read_bytes() == Path("whole/images", file.name).read_bytes()


@pytest.mark.parametrize(("stride", "passes"), [(1, 2), (3, 1)])
@pytest.mark.parametrize("name", formats.TRAINING_SET_FORMATS)
def test_a_long_videos_masks_are_decoded_a_bounded_number_of_times(
    name, stride, passes, monkeypatch
):
    monkeypatch.setattr(writer, "MAX_SINGLE_PART_FRAMES", 2)
    monkeypatch.setattr(writer, "FRAMES_PER_PART", 2)
    directory = write_result("walk", length=40)
    decoded_starts, decode_frames = [], VideoPart.decode_frames
    monkeypatch.setattr(
        VideoPart,
        "decode_frames",
        lambda part: decoded_starts.append(part.indices[0]) or decode_frames(part),
    )
    export(directory, name, Path("set"), Filters(stride=stride))
    assert decoded_starts.count(20) == passes + 1  # The footage digest reads frame names.
