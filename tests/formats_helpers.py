"""Seeded videos, and file helpers, for the format tests."""

import json

import numpy as np
from PIL import Image

from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.mask import Mask

SPECIAL_CHARACTER_NAME = 'café <a> & "b" [c]: #d\\'
CATEGORIES = [
    Category(1, "person"),
    Category(3, "car"),
    Category(18, SPECIAL_CHARACTER_NAME),
    Category(120, "sky", isthing=False),
]


def make_rectangle_mask(left, top, width, height, size=(24, 32)):
    """Return a filled rectangle in an image of `size` (height, width)."""
    return Mask.from_crop(np.ones((height, width), bool), left, top, *size)


def make_random_video(seed, categories=CATEGORIES, ids=(1, 2, 5, 17), size=None):
    """Return five frames of disjoint masks that have holes, touch the edges and can be absent."""
    rng = np.random.default_rng(seed)
    height, width = size or rng.integers(1, 30, 2).tolist()
    tracks = {
        track_id: Track(track_id, categories[i % len(categories)].id, float(rng.random()))
        for i, track_id in enumerate(ids)
    }
    frames = []
    for position in range(5):
        present_ids = [0, *(track_id for track_id in ids if position == 4 or rng.random() < 0.6)]
        cell_size = rng.integers(1, 6)
        labels = rng.choice(present_ids, (height, width)).repeat(cell_size, 0).repeat(cell_size, 1)
        labels = labels[:height, :width] * (position != 2)
        masks = {
            track_id: Mask.from_array(labels == track_id)
            for track_id in ids
            if (labels == track_id).any()
        }
        frames.append(Frame(position, masks, position / 30))
    visible_tracks = {
        track_id: tracks[track_id]
        for track_id in ids
        if any(track_id in frame.masks for frame in frames)
    }
    return Video(
        "my clip é", width, height, categories, visible_tracks, frames, info={"model": "coco"}
    )


def make_street_video(length=4):
    """Return `length` frames with a person and the sky in each, and a car in the second."""
    tracks = {1: Track(1, 1, 0.9), 2: Track(2, 3, 0.6), 3: Track(3, 120, 0.8)}
    frames = []
    for index in range(length):
        masks = {
            1: make_rectangle_mask(2 + index % 8, 8, 6, 12),
            3: make_rectangle_mask(0, 0, 32, 4),
        }
        if index == 1:
            masks[2] = make_rectangle_mask(20, 10, 10, 6)
        frames.append(Frame(index, masks, index / 10))
    return Video("street", 32, 24, CATEGORIES, tracks, frames)


def save_frames(directory, length=4):
    """Write `length` images for `make_street_video`, each 40 levels brighter than the last."""
    directory.mkdir(parents=True)
    for index in range(length):
        Image.new("RGB", (32, 24), (40 * index % 256,) * 3).save(directory / f"{index}.png")
    return directory


def get_frame_masks(video):
    """Return the masks of each frame of `video`, by track id."""
    return [dict(frame.masks) for frame in video.frames]


def load_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def edit_json(path, mutate):
    """Rewrite the JSON file `path` after `mutate` has changed its content in place."""
    content = load_json(path)
    mutate(content)
    path.write_text(json.dumps(content))


def write_file(path, content):
    """Write text, or else `content` as JSON, and create the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def write_image(path, size=(32, 24)):
    """Write a black image of `size` (width, height), and create the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path)
    return path
