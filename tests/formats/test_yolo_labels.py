"""The row layouts of YOLO's tasks, its negatives, and Ultralytics' output for videos."""

from pathlib import Path

import pytest
from formats_helpers import write_file, write_image
from media_helpers import run_ffmpeg

from carq_cli import formats
from carq_cli.annotations import Box
from carq_cli.errors import CarqError
from carq_cli.formats import detect

BOX_ROW, BOX = "0.5 0.5 0.25 0.5", Box(12, 6, 20, 18)
SQUARE_ROW = "0.25 0.25 0.5 0.25 0.5 0.5 0.25 0.5"
L_SHAPE_ROW = ".5 .625 .375 .625 .375 .375 .4375 .375 .4375 .5 .5 .5"
DIAMOND_ROW = "0.5 0.25 0.6875 0.5 0.5 0.75 0.3125 0.5"


def write_dataset(root, rows, settings=""):
    write_file(root / "data.yaml", f"names: [nut]\n{settings}")
    for index, row in enumerate(rows):
        write_image(root / f"images/{index}.jpg")
        if row is not None:
            write_file(root / f"labels/{index}.txt", row)
    return root


def list_objects(videos):
    """Return each object as its track id (None if it has none), score and box."""
    objects = []
    for video in videos:
        for frame in video.frames:
            boxes = {id: Box.from_xywh(*mask.box) for id, mask in frame.masks.items()}
            for id, box in (boxes | frame.boxes).items():
                track = video.tracks[id]
                objects.append((None if track.anonymous else id, track.score, box))
    return objects


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        ([f"0 1 {BOX_ROW}"] * 2, "", [(1, 1, BOX)] * 2),
        ([f"0 7 {BOX_ROW}", f"0 -1 {BOX_ROW}"], "", [(7, 1, BOX), (None, 1, BOX)]),
        ([f"0 {BOX_ROW} 0.75 1"] * 2, "", [(1, 0.75, BOX)] * 2),
        ([f"0 {BOX_ROW} 1", f"0 {BOX_ROW} 0.5 3"], "", [(None, 1, BOX), (3, 0.5, BOX)]),
        ([f"0 {BOX_ROW} 1", f"0 {BOX_ROW} 0.5"], "", [(None, 1, BOX), (None, 0.5, BOX)]),
        ([f"0 {L_SHAPE_ROW}"], "", [(None, 1, Box(12, 9, 16, 15))]),
        ([f"0 {BOX_ROW} 4.0"], "", [(4, 1, BOX)]),
        ([f"0 {SQUARE_ROW} 0.5 2"], "", [(2, 0.5, Box(8, 6, 16, 12))]),
        ([f"0 {BOX_ROW} .5 .4 2 .75 3"], "kpt_shape: [1, 3]", [(3, 0.75, BOX)]),
        ([f"0 {DIAMOND_ROW} 0.5"], "task: obb", [(None, 0.5, Box(10, 6, 22, 18))]),
        (["0 0 .5 1 .5 1 1 0 1"], "task: segment", [(None, 1, Box(0, 12, 32, 24))]),
        (["0 .25 .5 .75 .5 .75 1 .25 1"], "task: segment", [(None, 1, Box(8, 12, 24, 24))]),
    ],
)
def test_row_layouts_are_read(rows, settings, expected, tmp_path):
    assert list_objects(formats.read(write_dataset(tmp_path, rows, settings))) == expected


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (f"0 {BOX_ROW} .55 .4 1", "", "kpt_shape"),
        (f"0 {BOX_ROW} .55 .4 2 .9 .9 2", "", "kpt_shape"),
        (f"0 {BOX_ROW} .55 .4 .45 .6", "", "kpt_shape"),
        (f"0 {BOX_ROW} .55 .4 .93 .45 .6 .88 .5 .5 .7 .91", "", "kpt_shape"),
        (f"0 {BOX_ROW} .55 .4", "kpt_shape: [2, 3]", "needs 10"),
        (f"0 {DIAMOND_ROW}", "", "task: obb"),
        (f"0 {DIAMOND_ROW} 0.9 2", "", "task: obb"),
        (f"0 {BOX_ROW} 1 0.9", "", "id conf"),
        (f"0 {SQUARE_ROW} 0.9 1", "", "track id or a coordinate"),
        (f"0 {BOX_ROW} 2\n0 {BOX_ROW} 2", "", "second box"),
        (f"0 {BOX_ROW} 87.5", "", "score 87.5"),
        (f"nut {BOX_ROW}", "", "expected `class x y w h`"),
    ],
)
def test_ambiguous_rows_are_refused(row, settings, message, tmp_path):
    with pytest.raises(CarqError, match=message):
        formats.read(write_dataset(tmp_path, [row], settings))


def test_images_without_a_label_file_are_negatives(tmp_path):
    root = write_dataset(tmp_path / "set", [None, f"0 {BOX_ROW} 2", None])
    (video,) = formats.read(root)
    assert [frame.boxes for frame in video.frames] == [{}, {2: BOX}, {}]
    images = (root / "images").rename(tmp_path / "moved")
    assert len(formats.read(root, images)[0].frames) == 3
    assert [frame.index for frame in detect.read_footage_labels(root, images).frames] == [1]


def test_a_subdirectory_of_negatives_belongs_to_its_split(tmp_path):
    write_file(tmp_path / "labels/train/a.txt", f"0 {BOX_ROW}")
    images = [write_image(tmp_path / "images/train" / name) for name in ("a.jpg", "empty/b.jpg")]
    write_image(tmp_path / "images/test/unlabelled.jpg")
    actual = [(v.source / v.frames[0].name, v.info["split"]) for v in formats.read(tmp_path)]
    assert actual == [(image, "train") for image in images]


def test_current_directory_is_a_valid_source(tmp_path, monkeypatch):
    monkeypatch.chdir(write_dataset(tmp_path, [f"0 {BOX_ROW}"] * 2))
    assert list_objects(formats.read(Path(), Path("images"))) == [(None, 1, BOX)] * 2


@pytest.mark.parametrize(
    ("name", "text"), [("data.yaml", "names: [a, '', b]"), ("classes.txt", "a\n\nb\n")]
)
def test_empty_class_name_is_refused(name, text, tmp_path):
    (write_dataset(tmp_path, [f"0 {BOX_ROW}"]) / "data.yaml").unlink()
    write_file(tmp_path / name, text)
    with pytest.raises(CarqError, match=f"{name}: the name of class 1 is empty"):
        formats.read(tmp_path)


def test_ultralytics_video_output_pairs_with_its_video(tmp_path):
    footage = tmp_path / "yard_2.mp4"
    run_ffmpeg("-f", "lavfi", "-i", "color=size=32x24", "-frames:v", "4", footage)
    for frame_number in 2, 3:
        write_file(tmp_path / f"track/labels/yard_2_{frame_number}.txt", f"0 {BOX_ROW} 0.75 1")
    for path in footage, tmp_path:
        (video,) = formats.read(tmp_path / "track", path)
        assert [frame.boxes for frame in video.frames] == [{}, {1: BOX}, {1: BOX}, {}]
        assert (video.source, video.tracks[1].score) == (footage, 0.75)
    write_file(tmp_path / "track/labels/yard_2_5.txt", f"0 {BOX_ROW} 0.75 1")
    with pytest.raises(CarqError, match=r"yard_2_5\.txt: the footage has only 4 frames"):
        formats.read(tmp_path / "track", footage)


@pytest.mark.parametrize("metadata_path", ["yolo/.yolo.carq", ".carq/record.json"])
@pytest.mark.parametrize("row", [DIAMOND_ROW, "0.25 0.25 0.375 0.25 0.25 0.375"])
def test_an_export_of_0_2_0_is_read_as_polygons(row, metadata_path, tmp_path):
    with pytest.raises(CarqError, match="task: segment"):
        formats.read(write_dataset(tmp_path / "yolo", [f"0 {row}"]))
    write_file(tmp_path / metadata_path, "{}")
    (video,) = formats.read(tmp_path / "yolo" / "data.yaml")
    assert len(video.frames[0].masks) == 1
