"""Small recipes and datasets for the training tests."""

import json

import numpy as np
from PIL import Image

from carq_cli.mask import Mask
from carq_cli.training.recipe import merge_tables, resolve_recipe

TINY_RECIPE_FIELDS = {
    "network": {
        "encoder": {"depths": [1, 1, 1, 1], "width": 8, "ffn": 8},
        "queries": 8,
        "dim": 8,
        "heads": 1,
        "ffn": 8,
        "blocks": 2,
        "size": 32,
    },
    "loss": {"points": 16},
    "batch": 2,
    "steps": 3,
    "warmup": 0,
    "anneal": 0,
    "validate_every": 0,
}


def make_tiny_recipe(**overrides):
    """Return a recipe whose steps take milliseconds, updated by `overrides`."""
    return resolve_recipe(
        merge_tables(
            {"task": "vis", "dataset": "synthetic", "model": "small"}, TINY_RECIPE_FIELDS, overrides
        )
    )


def make_box_array(left, top, width, height):
    """Return a boolean image [32, 64] that is True inside the box."""
    pixels = np.zeros((32, 64), bool)
    pixels[top : top + height, left : left + width] = True
    return pixels


def write_video_dataset(directory, length=6):
    """Write a COCO-video file of `length` frames into `directory`, and return its path.

    Its class ids are 0 and 7. Frame t has the value t in its corner, a red `ünder <b>` that leaves
    after frame 2, a green `person`, and a blue crowd.
    """
    tracks = [
        (0, 0, [make_box_array(4 * t + 2, 2, 8, 8) if t < 3 else None for t in range(length)]),
        (7, 0, [make_box_array(40 - 2 * t, 12, 10, 10) for t in range(length)]),
        (7, 1, [make_box_array(8, 24, 30, 8)] * length),
    ]
    (directory / "clip").mkdir(parents=True)
    for t in range(length):
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[0, 0] = t
        for channel, (_, _, masks) in enumerate(tracks):
            if masks[t] is not None:
                pixels[masks[t], channel] = 255
        Image.fromarray(pixels).save(directory / f"clip/{t}.png")
    names = [f"clip/{t}.png" for t in range(length)]
    content = {
        "videos": [{"id": 1, "width": 64, "height": 32, "length": length, "file_names": names}],
        "categories": [{"id": 0, "name": "ünder <b>"}, {"id": 7, "name": "person"}],
        "annotations": [
            {
                "id": id,
                "video_id": 1,
                "category_id": category,
                "iscrowd": crowd,
                "segmentations": [None if x is None else Mask.from_array(x).rle for x in masks],
            }
            for id, (category, crowd, masks) in enumerate(tracks, 1)
        ],
    }
    (directory / "videos.json").write_text(json.dumps(content))
    return directory / "videos.json"


def write_panoptic_dataset(directory):
    """Write one COCO panoptic image into `directory`, and return the JSON file's path.

    It has a red thing, two green segments of one stuff class, and void.
    """
    ids = (
        5 * make_box_array(20, 8, 12, 12)
        + 6 * make_box_array(0, 24, 32, 8)
        + 7 * make_box_array(32, 24, 32, 8)
    )
    (directory / "panoptic").mkdir(parents=True)
    zero = np.zeros_like(ids)
    Image.fromarray(np.dstack([ids, zero, zero]).astype(np.uint8)).save(
        directory / "panoptic/a.png"
    )
    pixels = 255 * np.dstack([ids == 5, ids > 5, zero])
    Image.fromarray(pixels.astype(np.uint8)).save(directory / "a.png")
    segments = [{"id": id, "category_id": 1 + (id > 5), "iscrowd": 0} for id in (5, 6, 7)]
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 64, "height": 32}],
        "categories": [
            {"id": 1, "name": "dog", "isthing": 1},
            {"id": 2, "name": "moss", "isthing": 0},
        ],
        "annotations": [{"image_id": 1, "file_name": "a.png", "segments_info": segments}],
    }
    (directory / "panoptic.json").write_text(json.dumps(content))
    return directory / "panoptic.json"
