"""Videos and frame order, as inferred from file names."""

import random

import pytest
from formats_helpers import write_file, write_image

from carq_cli import formats
from carq_cli.errors import CarqError
from carq_cli.labels.sequences import split_sequences
from carq_cli.media.frames import open_source
from carq_cli.media.ordering import argsort_stems

TRIANGLE = [2, 3, 8, 3, 8, 7]


@pytest.mark.parametrize(
    "expected",
    [
        "f1 F2 f10",
        "17.05 17.1 17.15 17.2 18 18.5",
        "t9.5s t10.0s t10.25s t10.5s",
        "0.05 0.10 0.2",
        "take1.2 take1.9 take1.10 take1.11",
        "2024.1.9 2024.1.15 2024.2.1",
    ],
)
def test_stems_sort_by_numeric_value(expected):
    stems = expected.split()[::-1]
    assert [stems[index] for index in argsort_stems(stems)] == expected.split()


@pytest.mark.parametrize(
    "expected",
    [
        "barn_frame_000000 barn_frame_000001 | field_frame_000000 field_frame_000001",
        "cam1_9 cam1_10 | cam2_9 cam2_10 | cam3_9 cam3_10",
        "001_cam1 002_cam1 | 001_cam2 002_cam2",
        "1_left 2_left | 1_right 2_right",
        "clip1_frame_0 | clip2_frame_0",
        "a/1 a/2 | b/1 b/2",
        "1700000000.8 1700000000.95 1700000001.0",
        "1700000000_800000 1700000000_900000 1700000001_000000",
        "20240101_120059_800 20240101_120059_900 20240101_120100_000",
        "2024-01-01_12-00-30 2024-01-01_12-00-50 2024-01-01_12-01-10",
        "VID_20240101_120059_1 VID_20240101_120059_2 | VID_20240101_130000_1",
        "2024-01-01-12h00m59s900 2024-01-01-12h01m00s300 2024-01-01-12h01m00s800",
        "frame1_t0.04 frame2_t0.08 frame10_t0.4",
        "9f8e7d6c-f1 12345678-f2 0a1b2c3d__f3",
        "20240101-1 20240101-2 | 20240102-1 20240102-2",
        "003234408d_1 003234408d_2 | 0043f083b5_1 0043f083b5_2",
        "v-1_jpg.rf.9f v-2_jpg.rf.0a3",
        "f1 f2 | cover",
    ],
)
def test_names_are_grouped_into_sequences(expected):
    sequences = [[f"{stem}.jpg" for stem in part.split()] for part in expected.split("|")]
    names = [name for sequence in sequences for name in sequence]
    random.Random(0).shuffle(names)
    actual = [[names[index] for index in each.indices] for each in split_sequences(names)]
    assert sorted(actual) == sorted(sequences)


def write_coco(directory, names, **image_fields):
    images = [
        {"id": id, "file_name": name, "width": 32, "height": 24, **image_fields}
        for id, name in enumerate(names)
    ]
    annotations = [
        {"image_id": id, "category_id": 1, "segmentation": [TRIANGLE], "track_id": 1}
        for id in range(len(names))
    ]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]}
    return write_file(directory / "labels.json", content)


def write_labelme(directory, names):
    shape = {"label": "a", "points": [[2, 3], [8, 3], [8, 7]], "group_id": 1}
    for name in names:
        write_file((directory / name).with_suffix(".json"), {"shapes": [shape], "imagePath": name})
    return directory


def write_yolo(directory, names):
    write_file(directory / "classes.txt", "a")
    for name in names:
        write_file((directory / name).with_suffix(".txt"), "0 .5 .5 .25 .5 1")
    return directory


def write_cvat(directory, names):
    box = '<box label="a" group_id="1" xtl="2" ytl="3" xbr="8" ybr="7"/>'
    images = (f'<image id="{i}" name="{name}">{box}</image>' for i, name in enumerate(names))
    return write_file(directory / "labels.xml", f"<annotations>{''.join(images)}</annotations>")


@pytest.mark.parametrize("write_labels", [write_coco, write_labelme, write_yolo, write_cvat])
def test_two_clips_in_one_directory_are_two_videos(write_labels, tmp_path):
    names = [f"{clip}_frame_{index:06d}.jpg" for clip in ("hill", "pond") for index in range(2)]
    for name in names:
        write_image(tmp_path / name)
    videos = formats.read(write_labels(tmp_path, names))
    assert [(video.name, list(video.tracks)) for video in videos] == [("hill", [1]), ("pond", [1])]
    frames = [(frame.index, frame.name) for video in videos for frame in video.frames]
    assert frames == list(zip([0, 1, 0, 1], names, strict=True))


@pytest.mark.parametrize("write_labels", [write_coco, write_labelme, write_yolo])
def test_labels_and_directories_have_the_same_timestamp_order(write_labels, tmp_path):
    names = [f"1650000000{time}.jpg" for time in ("0.05", "0.1", "0.15", "1.0", "1.1")]
    for name in names:
        write_image(tmp_path / name)
    (video,) = formats.read(write_labels(tmp_path, names[::-1]))
    assert [frame.name for frame in video.frames] == names and len(video.tracks) == 1
    assert [image.name for image in open_source(tmp_path).pictures()] == names


def test_coco_video_id_needs_no_list_of_videos(tmp_path):
    (video,) = formats.read(write_coco(tmp_path, ["a1.jpg", "b2.jpg"], video_id=7))
    assert (video.name, len(video.frames)) == ("7", 2)


@pytest.mark.parametrize(
    "names", [["a.jpg", "a.jpg"], ["/x/a.jpg", "/y/a.jpg"], ["a.png", "a.jpg"]]
)
def test_two_coco_entries_for_one_image_are_refused(names, tmp_path):
    write_image(tmp_path / "a.jpg")
    with pytest.raises(CarqError, match=r"labels\.json: .* a\.jpg"):
        formats.read(write_coco(tmp_path, names))
