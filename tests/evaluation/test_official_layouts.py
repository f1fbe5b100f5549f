"""The default model on OVIS and Cityscapes-VPS, with their file names, keys and class lists.

Each video pans over scikit-image's photograph of a cameraman. Its labels are model-drawn polygons.
"""

import json
import zipfile

import cv2
import numpy as np
import pytest
from dataset_layouts import write_file
from pycocotools import mask as coco
from skimage import data

from carq_cli import datasets
from carq_cli.annotations import Category
from carq_cli.checkpoints.load import load_network
from carq_cli.classes import map_classes

SIZE = {"width": 224, "height": 256}
PERSON_OUTLINE = [
    *((103, 32), (128, 42), (135, 65), (160, 68), (162, 90), (130, 100), (118, 125), (100, 145)),
    *((95, 200), (65, 256), (0, 256), (0, 108), (30, 80), (75, 60), (82, 40)),
]
OVIS_CLASSES = (
    "Person Bird Cat Dog Horse Sheep Cow Elephant Bear Zebra Giraffe Poultry Giant_panda Lizard "
    "Parrot Monkey Rabbit Tiger Fish Turtle Bicycle Motorcycle Airplane Boat Vehical"
)
CITYSCAPES_CLASSES = (
    "road,sidewalk,building,wall,fence,pole,traffic light,traffic sign,vegitation,terrain,sky,"
    "person,rider,car,truck,bus,train,motorcycle,bicycle"
)
VEGETATION, TERRAIN, SKY, PERSON, VOID = 8, 9, 10, 11, 255


def render_frame(frame_index):
    """Return the RGB image and the map of Cityscapes class ids at `frame_index`."""
    image = cv2.cvtColor(cv2.resize(data.camera(), (256, 256)), cv2.COLOR_GRAY2RGB)
    classes = np.full((256, 256), SKY, np.uint8)
    classes[95:100], classes[100:118], classes[118:] = VOID, VEGETATION, TERRAIN
    cv2.fillPoly(classes, [np.array(PERSON_OUTLINE)], PERSON)
    columns = slice(frame_index, frame_index + SIZE["width"])
    return image[:, columns].copy(), classes[:, columns]


def write_ovis(root, frame_count=4):
    """Write the val split, and return the contents that its file would have with labels."""
    names = [f"c34989e3/img_{t + 1:07d}.jpg" for t in range(frame_count)]
    masks = []
    for t, name in enumerate(names):
        image, classes = render_frame(t)
        write_file(root / "valid" / name, image)
        masks.append(coco.encode(np.asfortranarray(classes == PERSON)))
    content = {
        "info": {"description": "OVIS"},
        "licenses": [],
        "videos": [{"id": 1, **SIZE, "length": frame_count, "file_names": names, "license": 1}],
        "categories": [
            {"supercategory": "object", "id": id, "name": name}
            for id, name in enumerate(OVIS_CLASSES.split(), 1)
        ],
    }
    write_file(root / "annotations_valid.json", content | {"annotations": None})
    track = {"id": 1, "video_id": 1, "category_id": 1, "iscrowd": 0, "length": frame_count, **SIZE}
    track |= {
        "segmentations": [mask | {"counts": mask["counts"].decode()} for mask in masks],
        "bboxes": coco.toBbox(masks).tolist(),
        "areas": coco.area(masks).tolist(),
        "occlusion": ["no_occlusion"] * frame_count,
    }
    return content | {"annotations": [track]}


def write_cityscapes_vps(root, split, clip):
    """Write one 30-frame clip of `split`, whose 20th frame is named as one of Cityscapes' own."""
    images, annotations = [], []
    for t in range(30):
        (image, classes), stem = render_frame(t), f"frankfurt_000000_{1000 * clip + t:06d}"
        if split != "train":
            write_file(root / split / "img_all" / f"{stem}_leftImg8bit.png", image)
        if t % 5 != 4:
            continue
        id = f"{clip:04d}_{5 * clip + t // 5:04d}_{stem}"
        suffixes = ("leftImg8bit", "gtFine_color") if t == 19 else ("newImg8bit", "final_mask")
        image_name, label_name = (f"{id}_{suffix}.png" for suffix in suffixes)
        segment_ids = np.where(classes == VOID, 0, 70001 * classes.astype(int)).astype("<u4")
        colors = segment_ids[..., None].view(np.uint8)[..., :3].copy()
        write_file(root / split / "img" / image_name, image)
        write_file(root / split / "panoptic_video" / label_name, colors)
        segments = [
            {"id": 70001 * c, "category_id": c, "iscrowd": 0, "area": int((classes == c).sum())}
            for c in (VEGETATION, TERRAIN, SKY, PERSON)
        ]
        images.append({"id": id, "file_name": image_name, **SIZE})
        annotations.append({"image_id": id, "file_name": label_name, "segments_info": segments})
    categories = [
        {"id": id, "name": name, "isthing": int(id >= PERSON), "trainid": id, "color": [id, 0, 0]}
        for id, name in enumerate(CITYSCAPES_CLASSES.split(","))
    ]
    content = {"images": images, "annotations": annotations, "categories": categories}
    write_file(root / f"panoptic_gt_{split}_city_vps.json", content)


def test_ovis_gives_a_submission_and_with_labels_a_score(carq_eval, tmp_path):
    labelled = write_ovis(root := tmp_path / "datasets/ovis")
    run = carq_eval("--dataset", "ovis", "--size", "256")
    assert "withheld" in run.err
    zipfile.ZipFile(run.out.strip()).extractall("submission")
    predictions = json.loads((tmp_path / "submission/results.json").read_text())
    assert [(x["video_id"], x["category_id"]) for x in predictions] == [(1, 1)]

    write_file(root / "annotations_valid_withgt.json", labelled)
    scores = carq_eval("--dataset", "ovis", "--results", "submission", "--json").json
    assert scores["per_class"]["Person"]["AP50"] == pytest.approx(100)


def test_ovis_frames_may_be_in_a_nested_directory(tmp_path):
    write_ovis(tmp_path / "valid")
    (tmp_path / "valid/annotations_valid.json").rename(tmp_path / "annotations_valid.json")
    [video] = datasets.load("ovis", tmp_path).videos
    assert (video.source / video.frames[0].name).is_file()


def test_vps_trains_on_cityscapes_and_is_scored(carq, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CARQ_DATASETS", raising=False)
    missing = carq("train", "--task", "vps")
    assert missing.status == 1 and "--mode train" in missing.err.splitlines()[2]

    for clip, split in enumerate(["train", "val"]):
        write_cityscapes_vps(tmp_path / "datasets/cityscapes-vps", split, clip)
    recipe = "batch = 1\nwarmup = 0\nnetwork.size = 160\nsampling = {sizes = [160], views = 1}"
    write_file(tmp_path / "small.toml", recipe)
    run = carq("train", "--task", "vps", "--steps", "20", "--config", "small.toml", "--json")
    assert run.status == 0, run.err
    per_class = json.loads(run.out)["per_class"]
    assert all(per_class[name]["VPQ"] > 50 for name in ("sky", "terrain", "person")), per_class
    categories = load_network("runs/cityscapes-vps-vps").config.categories
    assert {c.id: c.name for c in categories} == dict(enumerate(CITYSCAPES_CLASSES.split(",")))


def test_trees_map_to_the_misspelled_vegetation_class(tmp_path):
    write_cityscapes_vps(tmp_path, "train", 0)
    categories = tuple(datasets.load("cityscapes-vps", tmp_path, "train").categories)
    assert map_classes((Category(1, "tree", False),), categories) == {1: VEGETATION}
