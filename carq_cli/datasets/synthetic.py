"""Seeded synthetic videos in which similar shapes cross, pass behind a wall, leave and enter."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from carq_cli.annotations import Category, Frame, Task, Track, Video
from carq_cli.mask import Mask

HEIGHT, WIDTH, FRAME_COUNT = 64, 96, 16
VIDEO_COUNT_BY_SPLIT = {"train": 100_000, "val": 40, "test": 100}
"""A split's position in this table is part of its videos' seeds."""

CAR, PERSON, BALL = Category(1, "car"), Category(2, "person"), Category(3, "ball")
STUFF = Category(4, "sky", False), Category(5, "grass", False), Category(6, "wall", False)
CATEGORIES_BY_TASK: dict[Task, tuple[Category, ...]] = {
    "vis": (CAR, PERSON, BALL),
    "vps": (CAR, PERSON, BALL, *STUFF),
    "mots": (CAR, PERSON),
}
COLORS = {
    "car": (200, 60, 50),
    "person": (60, 60, 190),
    "ball": (215, 195, 50),
    "sky": (160, 200, 225),
    "grass": (60, 140, 70),
    "wall": (125, 115, 110),
}
MAX_COLOR_JITTER = 30
# A superellipse's half width and half height in pixels, and its exponent: 2 gives an ellipse.
SHAPES = {"car": (15, 9, 5), "person": (8, 15, 2), "ball": (11, 11, 2)}


class SyntheticScene:
    """The random layout and motion of one video.

    Segment ids start at 1, with the stuff first. Id k has the class `segment_categories[k - 1]`.
    """

    def __init__(self, task: Task, split: str, video_index: int) -> None:
        self.seed = [list(VIDEO_COUNT_BY_SPLIT).index(split), video_index]
        rng = np.random.default_rng(self.seed)
        thing_categories = [c for c in CATEGORIES_BY_TASK[task] if c.isthing]
        count = rng.integers(2, 5)
        things = [thing_categories[i] for i in rng.integers(len(thing_categories), size=count)]
        things[1] = things[0]
        self.segment_categories = [*STUFF, *things]
        colors = np.array([COLORS[c.name] for c in self.segment_categories])
        self.palette = colors + rng.integers(-MAX_COLOR_JITTER, MAX_COLOR_JITTER + 1, colors.shape)
        self.shapes = np.array([SHAPES[c.name] for c in things], np.float32)
        self.shapes[:, :2] *= rng.uniform(0.85, 1.15, (count, 1))

        self.velocities = np.stack([rng.uniform(1.5, 3.5, count), rng.uniform(-1, 1, count)], 1)
        self.velocities[:, 0] *= rng.choice([-1, 1], count)
        # The centers at the middle frame, where the first two objects, of one class, cross.
        self.midpoints = rng.uniform((0, 12), (WIDTH, HEIGHT - 12), (count, 2))
        self.velocities[1, 0] = -np.copysign(self.velocities[1, 0], self.velocities[0, 0])
        self.midpoints[:2, 0] = rng.uniform(24, WIDTH - 24) + rng.uniform(-12, 12, 2)

        y, x = np.ogrid[:HEIGHT, :WIDTH]
        self.background = 1 + (y > rng.uniform(20, 44) + rng.uniform(-0.15, 0.15) * (x - 48))
        wall_columns = abs(x - rng.uniform(0, WIDTH)) < rng.uniform(4, 9)
        self.wall_mask = wall_columns & (y > rng.uniform(0, 32))

    def render_segment_map(self, frame_index: int) -> np.ndarray:
        """Return the segment id of each pixel at `frame_index`, as [H, W] int16."""
        segment_map = self.background.astype(np.int16)
        y, x = np.ogrid[:HEIGHT, :WIDTH]
        centers = self.midpoints + self.velocities * (frame_index - FRAME_COUNT / 2)
        objects = zip(centers, self.shapes, strict=True)
        for id, ((cx, cy), (a, b, power)) in enumerate(objects, len(STUFF) + 1):
            segment_map[abs((y - cy) / b) ** power < 1 - abs((x - cx) / a) ** power] = id
        segment_map[self.wall_mask] = len(STUFF)
        return segment_map

    def render_frame(self, frame_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the RGB image [H, W, 3] and the segment map [H, W] at `frame_index`."""
        segment_map = self.render_segment_map(frame_index)
        rng = np.random.default_rng([*self.seed, frame_index])
        image = self.palette.take(segment_map - 1, 0) + rng.integers(-10, 11, (HEIGHT, WIDTH, 1))
        return image.clip(0, 255).astype(np.uint8), segment_map


def generate_split(task: Task, split: str) -> Sequence[Video]:
    """Return the ground truth of `split` for `task`.

    Of the train split, which training renders on demand, only the first 100 videos are returned.
    """
    video_count = min(VIDEO_COUNT_BY_SPLIT[split], VIDEO_COUNT_BY_SPLIT["test"])
    return [generate_video(task, split, index) for index in range(video_count)]


@cache
def _get_temporary_directory() -> TemporaryDirectory[str]:
    """Return the process's directory for synthetic frames, creating it on the first call."""
    return TemporaryDirectory(prefix="carq-synthetic-")


@cache
def generate_video(task: Task, split: str, video_index: int) -> Video:
    """Return the ground truth of video `video_index` of `split` for `task`.

    Its frames are written to a temporary directory that is removed when the process exits.
    """
    scene, name = SyntheticScene(task, split, video_index), f"{video_index:04}"
    categories, segment_categories = CATEGORIES_BY_TASK[task], scene.segment_categories
    source = Path(_get_temporary_directory().name, task, split, name)
    source.mkdir(parents=True, exist_ok=True)
    frames, tracks = [], dict[int, Track]()
    for index in range(FRAME_COUNT):
        image, segment_map = scene.render_frame(index)
        ids = np.unique(segment_map).tolist()
        ids = [id for id in ids if segment_categories[id - 1] in categories]
        tracks |= {id: Track(id, segment_categories[id - 1].id) for id in ids}
        masks = {id: Mask.from_array(segment_map == id) for id in ids}
        file_name = f"{index:02}.png"
        frames.append(Frame(index, masks, name=file_name))
        Image.fromarray(image).save(source / file_name, compress_level=0)
    return Video(name, WIDTH, HEIGHT, categories, tracks, frames, source)
