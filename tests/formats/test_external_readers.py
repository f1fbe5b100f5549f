"""Other tools read what carq writes, with equal masks and ids."""

import json
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import datumaro
import numpy as np
import pytest
import trackeval
import yaml
from editing_helpers import make_two_track_video, render_footage
from formats_helpers import (
    CATEGORIES,
    SPECIAL_CHARACTER_NAME,
    edit_json,
    get_frame_masks,
    load_json,
    make_random_video,
    make_street_video,
    save_frames,
)
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO

from carq_cli import formats
from carq_cli.editing import set_attribute
from carq_cli.mask import Mask

VIDEO = make_random_video(1, size=(21, 27))
NAMES = {c.id: c.name for c in CATEGORIES}


def decode_rle(rle):
    return Mask.from_array(coco.decode(rle))


def import_with_datumaro(path, format):
    """Return each item's annotations in frame order, and the label names."""
    dataset = datumaro.Dataset.import_from(str(path), format)
    labels = [label.name for label in dataset.categories()[datumaro.AnnotationType.label]]
    return [item.annotations for item in sorted(dataset, key=lambda item: item.id)], labels


def assert_same_masks(items, labels, video, get_track_id):
    masks = [[a for a in frame_items if isinstance(a, datumaro.Mask)] for frame_items in items]
    assert [
        {get_track_id(a): Mask.from_array(a.image) for a in frame_items} for frame_items in masks
    ] == get_frame_masks(video)
    for a in (a for frame_items in masks for a in frame_items):
        assert labels[a.label] == NAMES[video.tracks[get_track_id(a)].category_id]


def test_pycocotools_reads_the_masks_boxes_and_areas(tmp_path):
    formats.write("coco-video", VIDEO, tmp_path)
    content = load_json(tmp_path / "annotations.json")
    assert [content["videos"][0][key] for key in ("width", "height", "length")] == [27, 21, 5]
    assert [track["id"] for track in content["annotations"]] == list(VIDEO.tracks)
    for track in content["annotations"]:
        columns = track["segmentations"], track["bboxes"], track["areas"], VIDEO.frames
        for rle, box, area, frame in zip(*columns, strict=True):
            if mask := frame.masks.get(track["id"]):
                assert (decode_rle(rle), box, area) == (
                    mask,
                    list(coco.toBbox(rle)),
                    coco.area(rle),
                )
            else:
                assert (rle, box, area) == (None, None, None)


def test_pycocotools_reads_coco(tmp_path):
    formats.write("coco", VIDEO, tmp_path)
    dataset = COCO(tmp_path / "coco.json")
    assert get_frame_masks(VIDEO) == [
        {a["track_id"]: Mask.from_array(dataset.annToMask(a)) for a in dataset.imgToAnns[image]}
        for image in dataset.imgs
    ]


def test_trackeval_reads_mots(tmp_path):
    video = make_random_video(2, CATEGORIES[:2], size=(21, 27))
    for directory in "gt/label_02", "trackers/carq/data":
        (written,) = formats.write("mots", video, tmp_path / directory)
        written.rename(written.with_name("0000.txt"))
    dataset = trackeval.datasets.KittiMOTS(
        {
            "GT_FOLDER": str(tmp_path / "gt"),
            "TRACKERS_FOLDER": str(tmp_path / "trackers"),
            "SEQ_INFO": {"0000": 5},
            "PRINT_CONFIG": False,
        }
    )
    raw = dataset.get_raw_seq_data("carq", "0000")
    columns = raw["tracker_ids"], raw["tracker_classes"], raw["tracker_dets"], video.frames
    for ids, classes, rles, frame in zip(*columns, strict=True):
        assert {i % 1000: decode_rle(r) for i, r in zip(ids, rles, strict=True)} == frame.masks
        assert list(classes) == [{1: 2, 3: 1}[video.tracks[i % 1000].category_id] for i in ids]


def test_trackeval_reads_the_videos_and_tracks_of_annotations_json(tmp_path):
    (truth,) = formats.write("coco-video", VIDEO, tmp_path / "gt/youtube_vis_val")
    results = tmp_path / "trackers/youtube_vis_val/carq/data"
    results.mkdir(parents=True)
    (results / "results.json").write_text(json.dumps(load_json(truth)["annotations"]))
    # TrackEval takes compressed RLE from trackers only.
    edit_json(truth, lambda content: content["annotations"].clear())
    dataset = trackeval.datasets.YouTubeVIS(
        {
            "GT_FOLDER": f"{tmp_path}/gt/",
            "TRACKERS_FOLDER": f"{tmp_path}/trackers/",
            "SPLIT_TO_EVAL": "val",
            "PRINT_CONFIG": False,
        }
    )
    raw = dataset.get_raw_seq_data("carq", VIDEO.name)
    actual = [{decode_rle(rle) for rle in rles} for rles in raw["tracker_dets"]]
    assert actual == [set(frame_items.values()) for frame_items in get_frame_masks(VIDEO)]


def test_datumaro_reads_cvat(tmp_path):
    formats.write("cvat", VIDEO, tmp_path)
    (tmp_path / "images").mkdir()
    for index in range(5):
        (tmp_path / f"images/frame_{index:06d}").touch()
    assert_same_masks(*import_with_datumaro(tmp_path, "cvat"), VIDEO, lambda a: a.group)


def test_datumaro_reads_coco(tmp_path):
    (written,) = formats.write("coco", VIDEO, tmp_path / "annotations")
    written.rename(written.with_name("instances_default.json"))
    (tmp_path / "images/default").mkdir(parents=True)
    items, labels = import_with_datumaro(tmp_path, "coco_instances")
    assert_same_masks(items, labels, VIDEO, lambda a: a.attributes["track_id"])
    assert not any("keyframe" in a.attributes for frame_items in items for a in frame_items)


def test_datumaro_reads_panoptic(tmp_path):
    directory = tmp_path / "annotations"
    formats.write("panoptic", VIDEO, directory)
    shutil.move(directory / "panoptic.json", directory / "panoptic_default.json")
    shutil.move(directory / "panoptic", directory / "panoptic_default")
    (tmp_path / "images/default").mkdir(parents=True)
    assert_same_masks(*import_with_datumaro(tmp_path, "coco_panoptic"), VIDEO, lambda a: a.id)


def test_datumaro_reads_mots_png(tmp_path):
    video = make_random_video(3, CATEGORIES[:3], size=(21, 27))
    formats.write("mots-png", video, tmp_path)
    items, labels = import_with_datumaro(tmp_path / "mots-png", "mots")
    assert_same_masks(items, labels, video, lambda a: a.attributes["track_id"])


def test_datumaro_reads_mot(tmp_path):
    formats.write("mot", make_street_video(), tmp_path)
    items, labels = import_with_datumaro(tmp_path / "mot", "mot_seq")
    actual = [(a.attributes["track_id"], labels[a.label], a.get_bbox()) for a in items[1]]
    assert actual == [(1, "person", [4, 9, 6, 12]), (2, "car", [21, 11, 10, 6])]


def rasterize_polygon(points):
    return Mask.from_rle(coco.frPyObjects([list(points)], 24, 32)[0])


def test_datumaro_reads_cvat_video_with_gaps_closed(tmp_path):
    formats.write("cvat-video", make_street_video(), tmp_path)
    items, _ = import_with_datumaro(tmp_path, "cvat")
    assert get_frame_masks(make_street_video()) == [
        {
            a.attributes["track_id"]: rasterize_polygon(a.points)
            for a in frame_items
            if not a.attributes["outside"]
        }
        for frame_items in items
    ]
    car = ElementTree.parse(tmp_path / "cvat-video.xml").find("track[@label='car']")
    shapes = [(p.get("frame"), p.get("outside"), p.get("keyframe")) for p in car]
    assert shapes == [("1", "0", "1"), ("2", "1", "1")]


def test_yolo_pairs_each_frame_with_its_polygons(tmp_path):
    video = make_street_video()
    video = replace(video, frames=video.frames[1::2], source=save_frames(tmp_path / "frames"))
    video = replace(video, tracks={**video.tracks, 2: replace(video.tracks[2], category_id=18)})
    formats.write("yolo", video, tmp_path)
    data = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text(encoding="utf-8"))
    assert data["names"] == {0: "person", 1: SPECIAL_CHARACTER_NAME, 2: "sky"}
    images = sorted((tmp_path / "yolo" / data["train"]).iterdir())
    for image, frame in zip(images, video.frames, strict=True):
        assert np.mean(Image.open(image)) == pytest.approx(40 * frame.index, abs=2)
        rows = (tmp_path / f"yolo/labels/train/{image.stem}.txt").read_text().splitlines()
        points = {row[0]: np.array(row.split()[1:], float).reshape(-1, 2) for row in rows}
        actual = {
            class_index: rasterize_polygon((p * (32, 24)).ravel())
            for class_index, p in points.items()
        }
        assert actual == {{1: "0", 2: "1", 3: "2"}[key]: m for key, m in frame.masks.items()}


def test_davis_is_a_png_with_the_standard_palette(tmp_path):
    formats.write("davis", make_street_video(), tmp_path)
    image = Image.open(tmp_path / "davis/street/00001.png")
    assert (image.mode, image.getpalette()[:9]) == ("P", [0, 0, 0, 128, 0, 0, 0, 128, 0])
    assert np.bincount(np.ravel(image)).tolist() == [24 * 32 - 132, 72, 60]


@pytest.mark.parametrize(("length", "end"), [(3, ("3", "1")), (4, ("3", "0"))])
def test_cvat_video_closes_tracks_if_the_footage_has_more_frames(length, end, tmp_path):
    video = replace(make_street_video(length), source=save_frames(tmp_path / "frames"))
    (path,) = formats.write("cvat-video", video, tmp_path)
    last = ElementTree.parse(path).find("track[@label='person']")[-1]
    assert (last.get("frame"), last.get("outside")) == end


@pytest.mark.parametrize("name", ["cvat", "cvat-video", "coco"])
def test_datumaro_reads_attributes(tmp_path, name):
    video = set_attribute(make_two_track_video(4), 1, "occluded", "true", 1, 2)
    video = set_attribute(set_attribute(video, 1, "note", "a <&> b"), 1, "note", "c", 3, 3)
    path = tmp_path / formats.WRITERS[name].output_name
    formats.write(name, render_footage(video, tmp_path / "images"), tmp_path)
    if name == "coco":
        (tmp_path / "annotations").mkdir()
        (tmp_path / "images" / "default").mkdir()
        path = path.rename(tmp_path / "annotations" / "instances_default.json")
    items, labels = import_with_datumaro(path, "coco_instances" if name == "coco" else "cvat")
    people = [next(a for a in item if labels[a.label] == "person") for item in items]
    assert [a.attributes.get("occluded") is True for a in people] == [False, True, True, False]
    assert [a.attributes["note"] for a in people] == ["a <&> b"] * 3 + ["c"]
