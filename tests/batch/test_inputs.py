import json
import ntpath
import os
import shutil
from pathlib import Path

from batch_helpers import read_annotations_json
from footage import generate_moving_frames
from PIL import Image
from pycocotools.coco import COCO

from carq_cli.formats.export import export
from carq_cli.storage.files import get_relative_path


def write_photos(*sizes):
    Path("photos").mkdir()
    for number, size in enumerate(sizes):
        Image.fromarray(next(generate_moving_frames())).resize(size).save(f"photos/{number}.png")


def test_images_of_mixed_sizes_are_annotated_separately(carq, clip):
    sizes = [(160, 96), (200, 120), (160, 96)]
    write_photos(*sizes)
    run = carq("photos", "--json")
    assert run.status == 0 and "0.png and 1.png differ in size" in run.err
    for number, line in enumerate(map(json.loads, run.out.splitlines())):
        assert line["output"] == f"carq-out/photos/{number}" and len(line["classes"]) == 3
        (video,) = read_annotations_json(line["output"])["videos"]
        assert (video["width"], video["height"]) == sizes[number]
    Image.new("RGB", (50, 50)).save("photos/3.png")
    statuses = [json.loads(line)["status"] for line in carq("photos", "--json").out.splitlines()]
    assert statuses == ["skipped", "skipped", "skipped", "done"]
    for source in "carq-out/photos", "carq-out":
        export(Path(source), "coco", Path("set"))
        dataset = COCO("set/coco.json")
        assert [(i["width"], i["height"]) for i in dataset.imgs.values()] == [*sizes, (50, 50)]
        assert len(dataset.anns) == 9 and len(list(Path("set/images").rglob("*.*"))) == 4


def test_every_page_of_a_tiff_in_a_directory_is_annotated(segment, clip):
    write_photos((160, 96))
    first, *rest = map(Image.fromarray, generate_moving_frames(3))
    first.save("photos/stack.tif", save_all=True, append_images=rest)
    assert [outcome.frames for outcome in segment("photos", preview=True)] == [1, 3]


def test_results_beside_the_frames_are_not_read_as_input(segment, clip):
    write_photos((160, 96), (160, 96))
    assert [o.status for o in segment("photos", ".", preview=True)] == ["done"]
    assert [o.status for o in segment("photos", ".", preview=True)] == ["skipped"]


def test_subdirectories_are_searched_but_results_are_not(segment, clip):
    for name in "day2/b.mp4", "day3/late/b.mp4", ".trash/c.mp4":
        Path(name).parent.mkdir(parents=True)
        shutil.copy(clip, name)
    write_photos((160, 96), (160, 96))
    Path("day2/loop").symlink_to("..")
    for status in "done", "skipped":
        outcomes = segment(".", preview=True)
        inputs = ["walk.mp4", "day2/b.mp4", "day3/late/b.mp4", "photos"]
        assert [(o.input, o.status) for o in outcomes] == [(Path(x), status) for x in inputs]
        assert len({outcome.output for outcome in outcomes}) == 4


def test_skipped_files_are_reported(carq, clip):
    write_photos((160, 96), (160, 96))
    shutil.copytree("photos", "photos/masks")
    shutil.copy("photos/0.png", "walk.png")
    for name in "a.heic", "b.heic", "labels.json":
        Path(name).touch()
    run = carq(".", "--json", "--no-preview")
    assert [json.loads(line)["input"] for line in run.out.splitlines()] == ["walk.mp4", "photos"]
    for text in "walk.png", "a.heic and 1 more", "photos/masks/0.png and 1 more":
        assert text in run.err
    assert run.status == 0 and "labels.json" not in run.err


def test_input_on_another_drive_has_no_relative_path(segment, clip, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", ntpath.relpath)
        relative_paths = (
            get_relative_path(r"D:\walk.mp4", r"C:\out\walk"),
            get_relative_path(r"C:\walk.mp4", r"C:\out\walk"),
        )
    assert relative_paths == ("", r"..\..\walk.mp4")
    monkeypatch.setattr("carq_cli.batch.output_directory.get_relative_path", lambda *_: "")
    assert [segment(clip)[0].status for _ in range(2)] == ["done", "skipped"]
    # Without a relative path, another input of the same name is not treated as the moved input.
    assert segment(clip.rename("walk.mov"))[0].output != Path("carq-out/walk")
