"""Builds synthetic videos of colored squares for the editing and review tests."""

from dataclasses import replace

import numpy as np
from PIL import Image

from carq_cli import formats
from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.mask import Mask

HEIGHT, WIDTH = 48, 96
CLASSES = [Category(1, "person"), Category(2, "car"), Category(3, "road", isthing=False)]
CLASSES += [Category(4, "sky", isthing=False)]


def make_box_mask(left, top, width=10, height=10):
    """Return a rectangular mask in a `WIDTH` × `HEIGHT` frame."""
    pixels = np.zeros((HEIGHT, WIDTH), bool)
    pixels[top : top + height, left : left + width] = True
    return Mask.from_array(pixels)


def make_video(frames, classes=None, **fields):
    """Build a video from each frame's masks by id. `classes` maps ids to categories (default 1)."""
    ids = sorted({id for masks in frames for id in masks})
    tracks = {id: Track(id, (classes or {}).get(id, 1), 0.9) for id in ids}
    frames = [Frame(index, masks) for index, masks in enumerate(frames)]
    return Video("scene", WIDTH, HEIGHT, CLASSES, tracks, frames, **fields)


def make_two_track_video(frame_count=20):
    """Build a video in which person 1 moves along the top, and car 2 is static below."""
    return make_video(
        [{1: make_box_mask(2 * t, 4), 2: make_box_mask(40, 30)} for t in range(frame_count)], {2: 2}
    )


def render_footage(video, directory):
    """Return `video` with footage in `directory`, in which each track has its own gray level."""
    directory.mkdir()
    for frame in video.frames:
        pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        for id, mask in frame.masks.items():
            pixels[mask.to_array()] = 40 * id
        Image.fromarray(pixels).save(directory / f"{frame.index:03d}.png")
    frames = [replace(frame, name=f"{frame.index:03d}.png") for frame in video.frames]
    return replace(video, frames=frames, source=directory)


def replace_masks(video, id, masks):
    """Return `video` with track `id` set to `masks`, by frame position. None removes a mask."""
    frames = list(video.frames)
    for position, mask in masks.items():
        updated = {key: m for key, m in {**frames[position].masks, id: mask}.items() if m}
        frames[position] = replace(frames[position], masks=updated)
    return replace(video, frames=frames)


def get_masks(video, id=None):
    """Return each frame's masks by id or, with `id`, that track's mask or None."""
    return [dict(f.masks) if id is None else f.masks.get(id) for f in video.frames]


def save_result(video, directory):
    """Write `video` as a result in `directory`, and return `directory`."""
    formats.write("coco-video", video, directory)
    return directory


def read_video(path):
    """Read the only video at `path`, with all of its frames loaded."""
    (video,) = formats.read(path)
    return replace(video, frames=list(video.frames))
