"""COCO's dialects, YOLO, MOT, LabelMe and label PNGs, as their tools write them."""

import base64
import io
from dataclasses import replace

import datumaro
import numpy as np
import pytest
from formats_helpers import (
    get_frame_masks,
    make_rectangle_mask,
    make_street_video,
    save_frames,
    write_file,
    write_image,
)
from PIL import Image
from pycocotools.coco import COCO

from carq_cli import datasets, formats
from carq_cli.annotations import Box, Frame, Point
from carq_cli.errors import CarqError, UsageError
from carq_cli.evaluation.results import read_results
from carq_cli.evaluation.scoring import score
from carq_cli.formats import coco, detect, panoptic
from carq_cli.labels.constraints import require_masks

SQUARE, OUTLINE = make_rectangle_mask(2, 3, 6, 4), [2, 3, 8, 3, 8, 7, 2, 7]


def write_label_map(path, pixels):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_coco_instances(
    path, names, *annotations, categories=({"id": 1, "name": "crate"},), **extra_fields
):
    """Each of `names` is a file name, or an image's fields. Each annotation is a square."""
    images = [
        {"id": id, "width": 32, "height": 24, **(n if isinstance(n, dict) else {"file_name": n})}
        for id, n in enumerate(names)
    ]
    entries = [
        {"image_id": 0, "category_id": 1, "segmentation": [OUTLINE]} | a for a in annotations
    ]
    return write_file(
        path, {"images": images, "annotations": entries, "categories": categories, **extra_fields}
    )


def test_coco_nulls_flat_polygons_boxes_and_keypoints_are_read(tmp_path):
    path = write_coco_instances(
        tmp_path / "a.json",
        ["a.jpg"],
        {"iscrowd": None, "score": None, "bbox": None, "id": None},
        {"segmentation": OUTLINE},
        {"segmentation": [[]], "bbox": [1, 2, 3, 4]},
        {"segmentation": None, "keypoints": [5, 6, 2, 0, 0, 0]},
    )
    (video,) = formats.read(path)
    (frame,) = video.frames
    assert frame.masks == {1: SQUARE, 2: SQUARE}
    assert (frame.boxes, frame.points) == ({3: Box(1, 2, 4, 6)}, {4: (Point(5, 6),)})
    with pytest.raises(CarqError, match=r"for crate; .*carq segment VIDEO --labels .*a\.json"):
        require_masks(video, path)
    for name in "coco", "cvat", "cvat-video":
        formats.write(name, video, tmp_path)
        (reloaded,) = formats.read(tmp_path / formats.WRITERS[name].output_name)[0].frames
        assert (reloaded.masks, reloaded.boxes, reloaded.points) == (
            frame.masks,
            frame.boxes,
            frame.points,
        )


@pytest.mark.parametrize(
    "name",
    [
        "..\\..\\media\\a b.png",
        "/data/upload/3/a b.png",
        "s3://bucket/a%20b.png",
        "/data/local-files/?d=set%2Fa%20b.png",
        "images/a b.png",
    ],
)
def test_label_studio_paths_resolve_inside_the_dataset(name, tmp_path):
    write_image(tmp_path / "media/a b.png")
    image_path = write_image(tmp_path / "x/set/images/a b.png")
    unsized = [{"file_name": n, "width": None, "height": None} for n in (name, "skipped.png")]
    write_coco_instances(tmp_path / "x/set/result.json", unsized, {})
    (video,) = formats.read(tmp_path / "x/set")
    assert (video.source / video.frames[0].name, get_frame_masks(video)) == (
        image_path,
        [{1: SQUARE}],
    )


@pytest.mark.parametrize("name", ["private/a.png", "../private/a.png", "{}/private/a.png"])
def test_image_paths_outside_the_dataset_are_not_followed(name, tmp_path):
    write_image(tmp_path / "private/a.png")
    images = [{"file_name": name.format(tmp_path), "video_id": 1}]
    videos = [{"id": 1, "name": "../private", "source": str(tmp_path / "private")}]
    path = write_coco_instances(tmp_path / "set/a.json", images, {}, videos=videos)
    assert formats.read(path)[0].source is None


def test_roboflow_splits_are_read_without_the_dummy_class(tmp_path):
    categories = [
        {"id": 0, "name": "crate", "supercategory": "none"},
        {"id": 1, "name": "crate", "supercategory": "crate"},
    ]
    for split in "train", "valid", "test":
        write_image(tmp_path / split / f"{split}.jpg")
        path = tmp_path / split / "_annotations.coco.json"
        write_coco_instances(path, [f"{split}.jpg"], {}, categories=categories)
    for split, directory in ("train", "train"), ("val", "valid"):
        dataset = datasets.load(str(tmp_path), split=split)
        assert [(v.name, v.source.name) for v in dataset.videos] == [(directory, directory)]
        assert (dataset.split, [c.id for c in dataset.categories]) == (split, [1])
    assert datasets.load(str(tmp_path / "train")).split is None


def test_cocovid_images_are_grouped_by_video_id(tmp_path):
    images = [
        {"file_name": f"{video}/{frame}.jpg", "video_id": video, "frame_id": frame}
        for video, frame in [(1, 1), (1, 0), (2, 0)]
    ]
    entries = ({"image_id": image, "instance_id": id} for image, id in [(0, 5), (1, 5), (2, 6)])
    videos = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
    path = write_coco_instances(tmp_path / "a.json", images, *entries, videos=videos)
    a, b = formats.read(path)
    assert [(f.name, f.masks) for f in a.frames] == [(f"1/{i}.jpg", {5: SQUARE}) for i in (0, 1)]
    assert (b.name, list(b.tracks)) == ("b", [6])
    assert datasets.load(str(path)).videos_by_id[0].frames[0].name == "1/1.jpg"


@pytest.mark.parametrize("attributes", [{"occluded": False}, {}])
def test_datumaro_masks_with_track_ids_form_a_video(attributes, tmp_path):
    attributes = {**attributes, "track_id": 4}
    items = [
        datumaro.DatasetItem(
            f"frame_{index:06d}",
            media=datumaro.Image.from_numpy(np.zeros((24, 32, 3))),
            annotations=[datumaro.Mask(SQUARE.to_array(), label=0, attributes=attributes)]
            * (index % 2 == 0),
        )
        for index in range(6)
    ]
    dataset = datumaro.Dataset.from_iterable(items, categories=["crate"])
    dataset.export(str(tmp_path), "coco", save_media=True)
    (video,) = formats.read(tmp_path)
    assert {f.index: f.masks for f in video.frames} == {i: {4: SQUARE} for i in (0, 2, 4)}
    assert not video.tracks[4].iscrowd and (video.source / video.frames[1].name).is_file()


def test_external_coco_crowd_flag_is_kept(tmp_path):
    path = write_coco_instances(
        tmp_path / "a.json", ["a.jpg"], {"iscrowd": 1, "segmentation": SQUARE.rle}
    )
    assert formats.read(path)[0].tracks[1].iscrowd


@pytest.mark.parametrize("write_set", [coco.write_coco_set, panoptic.write_panoptic_set])
def test_multi_video_file_round_trips(write_set, tmp_path):
    videos = [
        replace(
            v, name=name, frames=[replace(f, name=f"{name}{f.index}.jpg") for f in v.frames[1:]]
        )
        for name, v in [("a", make_street_video(3)), ("b", make_street_video(2))]
    ]
    for frame in (frame for video in videos for frame in video.frames):
        write_image(tmp_path / "images" / frame.name)
    write_set(iter(videos), tmp_path / "set.json", print)
    if write_set is coco.write_coco_set:
        assert len(COCO(tmp_path / "set.json").imgs) == 3
    reloaded = formats.read(tmp_path / "set.json")
    assert [(v.name, list(v.frames), v.source.name) for v in reloaded] == [
        (v.name, v.frames, "images") for v in videos
    ]


ROW = "1 " + " ".join(str(value / (24 if i % 2 else 32)) for i, value in enumerate(OUTLINE))


@pytest.mark.parametrize("layout", ["{content}/{split}", "{split}/{content}"])
def test_yolo_directory_layouts_are_read(layout, tmp_path):
    write_file(tmp_path / "data.yaml", "path: /elsewhere\ntrain: ../x\nnames: [no, 007]\nkpt: ~\n")
    for split, name, text in [
        ("train", "a.b", f"{ROW}\r\n0 0.5 0.5 0.25 0.5 0.9\n"),
        ("train", "empty", ""),
        ("train", "negative", None),
        ("valid", "c", ROW),
    ]:
        write_image(tmp_path / layout.format(content="images", split=split) / f"{name}.png")
        if text is not None:
            write_file(
                tmp_path / layout.format(content="labels", split=split) / f"{name}.txt", text
            )
    for path in tmp_path, tmp_path / "data.yaml":
        a, empty, negative = datasets.load(str(path), split="train").videos
        assert [category.name for category in a.categories] == ["no", "007"]
        assert (a.frames[0].masks, a.frames[0].boxes) == ({1: SQUARE}, {2: Box(12, 6, 20, 18)})
        assert (a.source / a.frames[0].name).is_file() and get_frame_masks(
            empty
        ) == get_frame_masks(negative) == [{}]
        assert [video.name for video in datasets.load(str(path)).videos] == ["c"]


@pytest.mark.parametrize(("name", "text"), [("data.YAML", "names: [a, b]"), ("OBJ.NAMES", "a\nb")])
def test_yolo_config_name_is_case_insensitive(name, text, tmp_path):
    write_file(tmp_path / name, text)
    write_image(tmp_path / "images/x.png")
    write_file(tmp_path / "labels/x.txt", ROW)
    for path in tmp_path, tmp_path / "labels":
        assert [category.name for category in formats.read(path)[0].categories] == ["a", "b"]


def test_cvat_yolo_export_keeps_ids_and_requires_footage(tmp_path):
    write_file(tmp_path / "set/data.yaml", "names:\n  1: crate\ntrain: train.txt\n")
    for index in 1, 3:
        write_file(tmp_path / f"set/labels/train/frame_{index:06d}.txt", f"{ROW} 8")
    with pytest.raises(CarqError, match="--footage"):
        formats.read(tmp_path / "set")
    video = detect.read_footage_labels(tmp_path / "set", save_frames(tmp_path / "frames"))
    assert {f.name: f.masks for f in video.frames} == {"1.png": {8: SQUARE}, "3.png": {8: SQUARE}}


@pytest.mark.parametrize(
    ("row", "message"),
    [("0 10 10 5 5", "fractions"), ("2 .5 .5 .1 .1", "no class 2"), ("0 .5 .5", "expected")],
)
def test_invalid_yolo_rows_are_rejected(row, message, tmp_path):
    write_file(tmp_path / "classes.txt", "a\nb\n")
    write_image(tmp_path / "x.jpg")
    write_file(tmp_path / "x.txt", row)
    with pytest.raises(CarqError, match=rf"x\.txt: line 1: .*{message}"):
        formats.read(tmp_path)


def test_mot_ground_truth_and_detections_are_read(tmp_path):
    write_file(tmp_path / "s/seqinfo.ini", "[Sequence]\nseqLength=9\nimWidth=32\nimHeight=24\n")
    write_file(
        tmp_path / "s/gt/gt.txt", "1,7,3,4,6,4,1,1,1\n3,7,3,4,6,4,1,1,1\n3,9,1,1,2,2,0,3,0.5\n"
    )
    (video,) = formats.read(tmp_path / "s")
    assert [f.boxes.get(7) for f in video.frames] == [Box(2, 3, 8, 7), None, Box(2, 3, 8, 7)]
    assert [c.name for c in video.categories] == ["pedestrian", "car"] and video.tracks[9].iscrowd
    path = write_file(tmp_path / "s/det/det.txt", "1,-1,3,4,6,4,.5,-1,-1,-1\n" * 2)
    (video,) = detect.read_videos(path, class_name="ant")
    assert (video.categories[0].name, [t.score for t in video.tracks.values()]) == (
        "ant",
        [0.5] * 2,
    )
    with pytest.raises(CarqError, match="--footage PATH or, to get masks"):
        formats.read(write_file(tmp_path / "a.txt", "1,1,3,4,6,4"))


def test_tracker_class_ids_do_not_get_mot17_names(tmp_path):
    path = write_file(tmp_path / "a.txt", "1,1,3,4,6,4,0.8,2,-1")
    (video,) = detect.read_videos(path, save_frames(tmp_path / "frames"))
    assert (video.categories[0].name, video.tracks[1].score) == ("class 2", 0.8)


@pytest.mark.parametrize(
    "name", ["coco", "panoptic", "cvat", "cvat-video", "mots", "mots-png", "davis", "mot"]
)
@pytest.mark.parametrize("labelled_indices", [[0, 3, 6], [4, 5, 6]])
def test_unlabelled_frames_round_trip(name, labelled_indices, tmp_path):
    frames = [
        f if f.index in labelled_indices else Frame(f.index, {}, labelled=False)
        for f in make_street_video(8).frames
    ]
    formats.write(name, replace(make_street_video(), frames=frames), tmp_path)
    footage = save_frames(tmp_path / "frames", 8)
    (reloaded,) = detect.read_videos(tmp_path / formats.WRITERS[name].output_name, footage)
    assert [frame.index for frame in reloaded.frames] == labelled_indices


def test_single_row_labels_only_its_frame(tmp_path):
    (video,) = formats.read(write_file(tmp_path / "a.txt", f"1999999 1001 1 24 32 {SQUARE.counts}"))
    assert [frame.index for frame in video.frames] == [1999999]


def write_labelme(path, *shapes):
    write_image(path.with_suffix(".png"))
    size = {"imageWidth": 32, "imageHeight": 24, "imagePath": "..\\old name.png"}
    return write_file(path, {"shapes": [{"label": "crate", **shape} for shape in shapes], **size})


def test_labelme_shape_types_are_read(tmp_path):
    Image.new("L", (6, 4), 1).save(png := io.BytesIO(), "PNG")
    mask_shape = {"shape_type": "mask", "mask": base64.b64encode(png.getvalue()).decode()}
    path = write_labelme(
        tmp_path / "a.json",
        {"points": np.reshape(OUTLINE, (-1, 2)).tolist(), "group_id": None},
        {"points": [[2, 3], [7, 6]], **mask_shape},
        {"points": [[16, 12], [16, 17]], "shape_type": "circle"},
        {"points": [[8, 7], [2, 3]], "shape_type": "rectangle"},
        {"points": [[1, 2]], "shape_type": "point"},
    )
    (video,) = formats.read(path)
    (frame,) = video.frames
    assert (frame.masks[1], frame.masks[2], frame.masks[3].box) == (SQUARE, SQUARE, (11, 7, 10, 10))
    assert (frame.boxes, frame.points) == ({4: Box(2, 3, 8, 7)}, {5: (Point(1, 2),)})
    assert video.source / frame.name == tmp_path / "a.png"


@pytest.mark.parametrize(("group", "expected_lengths"), [(3, [2]), (None, [1, 1])])
def test_labelme_groups_join_numbered_frames(group, expected_lengths, tmp_path):
    for name in "f10", "f9":
        shape = {"points": [[0, 0], [4, 4]], "shape_type": "rectangle", "group_id": group}
        write_labelme(tmp_path / f"{name}.json", shape)
    write_image(tmp_path / "f8.png")
    assert [len(video.frames) for video in formats.read(tmp_path)] == expected_lengths
    video = detect.read_footage_labels(tmp_path, tmp_path)
    assert [(frame.index, frame.name) for frame in video.frames] == [(1, "f9.png"), (2, "f10.png")]


@pytest.mark.parametrize(
    ("values", "dtype", "ids"),
    [
        ([0, 255, 0], np.uint8, [1]),
        ([0, 65535, 0], np.uint16, [1]),
        ([0, 2, 300], np.uint16, [2, 300]),
        ([0, 128, 255], np.uint8, [128, 255]),
        ([(0, 0, 0), (255, 255, 255), (0, 0, 0)], np.uint8, [1]),
        ([(0, 0, 0), (0, 128, 0), (128, 128, 0)], np.uint8, [2, 3]),
        ([(0, 0, 0), (9, 200, 1), (9, 2, 77)], np.uint8, [1, 2]),
        ([(9, 9, 9, 0), (0, 0, 0, 255), (0, 0, 0, 0)], np.uint8, [1]),
    ],
)
def test_label_png_values_map_to_ids(values, dtype, ids, tmp_path):
    other = make_rectangle_mask(20, 10, 5, 5)
    write_label_map(
        tmp_path / "0.png", np.array(values, dtype)[SQUARE.to_array() + 2 * other.to_array()]
    )
    (video,) = detect.read_videos(tmp_path, class_name="cell")
    assert get_frame_masks(video) == [dict(zip(ids, [SQUARE, other], strict=False))]
    assert video.categories[0].name == "cell" and video.source is None
    assert not any(track.iscrowd for track in video.tracks.values())


def test_labels_txt_names_the_classes_of_pngs(tmp_path):
    tmp_path /= "labels"  # also the name of YOLO's label directory
    write_label_map(tmp_path / "0.png", np.array([[0, 1, 2, 255]], np.uint8))
    write_file(tmp_path / "labels.txt", "cell\n")
    assert [c.name for c in formats.read(tmp_path)[0].categories] == ["cell"]
    write_file(tmp_path / "labels.txt", "_background_\ncat\ndog\n")
    (video,) = formats.read(tmp_path)
    assert [(c.id, c.name) for c in video.categories] == [(1, "cat"), (2, "dog")]
    assert video.tracks[2].category_id == 2 and video.tracks[255].iscrowd
    with pytest.raises(UsageError, match="classes of its own"):
        detect.read_videos(tmp_path, class_name="cell")


def test_a_smoothed_mask_is_refused(tmp_path):
    disc = np.hypot(*(np.indices((24, 32)) - 11.3))
    write_label_map(tmp_path / "0.png", (255 * (9 - disc).clip(0, 1)).astype(np.uint8))
    with pytest.raises(CarqError, match="soft edges"):
        formats.read(tmp_path)


def test_two_label_files_in_one_directory_are_rejected(tmp_path):
    for name in "old", "new":
        write_coco_instances(tmp_path / f"{name}.json", ["a.jpg"], {})
    with pytest.raises(CarqError, match=r"both new\.json and old\.json"):
        formats.read(tmp_path)


def test_polygon_far_outside_the_frame_is_rejected(tmp_path):
    path = write_coco_instances(
        tmp_path / "a.json", ["a.jpg"], {"segmentation": [[0, 0, 9e5, 0, 9e5, 9]]}
    )
    with pytest.raises(CarqError, match="far outside"):
        formats.read(path)


def test_a_mots20_sequence_counts_from_1_and_so_do_its_results(tmp_path):
    save_frames(tmp_path / "s/img1", 2)
    rows = "".join(
        f"{frame} 2001 2 24 32 {make_rectangle_mask(9 * frame, 1, 4, 4).counts}\n"
        for frame in (1, 2)
    )
    dataset = datasets.load(str(write_file(tmp_path / "s/gt/gt.txt", rows)))
    assert [frame.name for frame in dataset.videos[0].frames] == ["0.png", "1.png"]
    assert (
        score(dataset, read_results(dataset, write_file(tmp_path / "s.txt", rows))).scores["HOTA"]
        == 100
    )
