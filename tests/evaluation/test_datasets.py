"""Loading of the benchmarks' layouts and of users' annotations as datasets."""

import json
import shutil

import dataset_layouts
import numpy as np
import pytest
from dataset_layouts import FRAME_COUNT, LAYOUT_WRITERS, draw_label_map, get_boxes, write_file

from carq_cli import datasets, formats
from carq_cli.errors import CarqError, UsageError
from carq_cli.media.frames import open_annotated_source


def list_objects(video, frame):
    names = {category.id: category.name.casefold() for category in video.categories}
    tracks = {id: video.tracks[id] for id in frame.masks if not video.tracks[id].iscrowd}
    return sorted((frame.masks[id].box, names[track.category_id]) for id, track in tracks.items())


@pytest.mark.parametrize(
    ("name", "write", "task", "videos", "classes"),
    [
        ("ovis", None, "vis", ["a1", "b2"], ["vehical", "person"]),
        ("ytvis2019", None, "vis", ["a1", "b2"], ["sedan", "person"]),
        ("ytvis2021", None, "vis", ["a1", "b2"], ["car", "person"]),
        ("cityscapes-vps", None, "vps", ["0005", "0006"], ["wall", "car", "person"]),
        ("vipseg", None, "vps", ["1_a", "2_b"], ["wall", "car", "person"]),
        (
            "vipseg",
            dataset_layouts.write_vipseg_720p,
            "vps",
            ["1_a", "2_b"],
            ["wall", "car", "person"],
        ),
        ("kitti-mots", None, "mots", ["0002", "0006"], ["car", "pedestrian"]),
        ("mots20", None, "mots", ["MOTS20-02", "MOTS20-05"], ["pedestrian"]),
        ("davis", None, "vis", ["bear", "cows"], ["object", "object"]),
    ],
)
def test_each_layout_pairs_masks_with_frames(tmp_path, name, write, task, videos, classes):
    (write or LAYOUT_WRITERS[name])(tmp_path)
    dataset = datasets.load(name, tmp_path)
    assert (dataset.name, dataset.task, dataset.is_labelled) == (name, task, True)
    assert [video.name for video in dataset.videos] == videos
    for video in dataset.videos:
        assert [frame.index for frame in video.frames] == list(range(FRAME_COUNT))
        actual = list_objects(video, video.frames[4])
        assert [name for _, name in actual] == classes
        assert actual[-1][0] == get_boxes(4)[1]
        decoded_frame = list(open_annotated_source(video).pictures())[4]
        assert np.abs(decoded_frame.pixels.astype(int) - dataset_layouts.draw_image(4)).mean() < 2


def test_mot15_drops_ignored_boxes(tmp_path):
    dataset_layouts.write_mot15(tmp_path)
    frames = datasets.load("mot15", tmp_path).videos[0].frames
    expected = (get_boxes(t)[1] for t in range(FRAME_COUNT))
    assert [f.boxes for f in frames] == [{1: (x, y, x + w, y + h)} for x, y, w, h in expected]


def test_cityscapes_labels_every_fifth_frame_and_img_all_is_optional(tmp_path):
    dataset_layouts.write_cityscapes_vps(tmp_path)
    frames = datasets.load("cityscapes-vps", tmp_path).videos[0].frames
    assert [frame.index for frame in frames if frame.labelled] == [4, 9]
    shutil.rmtree(tmp_path / "val" / "img_all")
    assert list(datasets.load("cityscapes-vps", tmp_path).videos[0].frames) == frames[4::5]


def test_davis_drops_ids_above_the_first_frame_maximum(tmp_path):
    dataset_layouts.write_davis(tmp_path)
    write_file(
        tmp_path / "Annotations_unsupervised/480p/bear/00003.png", draw_label_map(3, (3, 2, 255))
    )
    video = datasets.load("davis", tmp_path).videos[0]
    assert {id: track.iscrowd for id, track in video.tracks.items()} == {1: 0, 2: 0, 255: 1}
    assert list(video.frames[3].masks) == [2, 255]


def test_sequences_are_found_in_any_split(tmp_path):
    dataset_layouts.write_kitti_mots(tmp_path)
    assert "only 2 of the 9" in datasets.load("kitti-mots", tmp_path).warnings[0]
    assert datasets.load("kitti-mots", tmp_path, sequences=["0017"]).split == "train"
    both = datasets.load("kitti-mots", tmp_path, sequences=["0017", "0002"])
    assert [video.name for video in both.videos] == ["0002", "0017"]
    with pytest.raises(CarqError, match="has no sequence 0099"):
        datasets.load("kitti-mots", tmp_path, sequences=["0002", "0099"])


def test_dataset_directory_search_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CARQ_DATASETS", "store")
    message = r"(?s)store/ovis or datasets/ovis.*annotations_train\.json.*--dataset synthetic"
    with pytest.raises(CarqError, match=message):
        datasets.load("ovis", split="train")
    for parent, root in [("datasets", None), ("store", None), ("given", tmp_path / "given")]:
        dataset_layouts.write_ovis(tmp_path / parent / "ovis")
        source = datasets.load("ovis", root).videos[0].source
        assert source.resolve() == tmp_path / parent / "ovis" / "valid"
    with pytest.raises(UsageError, match="kitti-mots"):
        datasets.load("kitti")


@pytest.mark.parametrize("text", ["", "seqLength=3", "[Sequence]\nseqLength=x", "[Sequence]\n"])
def test_invalid_seqinfo_error_names_the_file(tmp_path, text):
    write_file(tmp_path / "train" / "A" / "seqinfo.ini", text)
    with pytest.raises(CarqError, match=r"A/seqinfo\.ini: [^\n]+$"):
        datasets.load("mots20", tmp_path)


@pytest.mark.parametrize(
    ("format", "metric"),
    [
        ("coco-video", "ap"),
        ("coco", "ap"),
        ("cvat", "ap"),
        ("panoptic", "ap"),
        ("mots", "tracking"),
        ("mots-png", "tracking"),
        ("davis", "jf"),
    ],
)
def test_user_dataset_loads_from_each_format(tmp_path, format, metric):
    dataset_layouts.write_kitti_mots(tmp_path)
    original = datasets.load("kitti-mots", tmp_path).videos[0]
    formats.write(format, original, tmp_path / "own")
    path = tmp_path / "own" / formats.WRITERS[format].output_name
    dataset = datasets.load(str(path), original.source)
    [video] = dataset.videos
    assert dataset.metric == metric
    assert {m.box for m in video.frames[4].masks.values()} == set(get_boxes(4).values())
    assert np.array_equal(
        list(open_annotated_source(video).pictures())[4].pixels, dataset_layouts.draw_image(4)
    )


def test_coco_images_load_as_single_frame_videos_from_a_sibling_directory(tmp_path):
    images = [{"id": id, "file_name": f"{id}/a.png", **dataset_layouts.SIZE} for id in (0, 1)]
    square = {"id": 1, "image_id": 1, "category_id": 0, "segmentation": [[0, 0, 8, 0, 8, 8, 0, 8]]}
    content = {"images": images, "annotations": [square], "categories": [{"id": 0, "name": "tile"}]}
    path = write_file(tmp_path / "annotations" / "instances_val2017.json", content)
    for image in images:
        write_file(tmp_path / "val2017" / image["file_name"], dataset_layouts.draw_image(0))
    dataset = datasets.load(str(path))
    assert [(v.name, v.source.name) for v in dataset.videos] == [
        ("a", "val2017"),
        ("a-2", "val2017"),
    ]
    assert list_objects(dataset.videos_by_id[1], dataset.videos_by_id[1].frames[0]) == [
        ((0, 0, 8, 8), "tile")
    ]


def test_results_with_different_class_ids_share_one_class_list(tmp_path):
    dataset_layouts.write_youtube_vis(
        tmp_path, "own/x/annotations.json", "images", names=("person", "car")
    )
    content = json.loads((tmp_path / "own/x/annotations.json").read_text())
    content["categories"] = [{"id": 1, "name": "cyclist"}, {"id": 2, "name": "person"}]
    write_file(tmp_path / "own/y/annotations.json", content)
    dataset = datasets.load(str(tmp_path / "own"))
    assert [category.name for category in dataset.categories] == ["person", "car", "cyclist"]
    actual = [
        [name for _, name in list_objects(video, video.frames[0])] for video in dataset.videos
    ]
    assert actual == [["car", "person"]] * 2 + [["person", "cyclist"]] * 2
