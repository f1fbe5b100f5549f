"""Clips with reference masks for scoring mask propagation, and transformed copies of them."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from carq_cli import datasets
from carq_cli.annotations import Box, Category, Frame, Point, Track, Video
from carq_cli.mask import Mask, split_label_map
from carq_cli.media.frames import open_source
from carq_cli.media.source import FrameSource
from carq_cli.ops.matching import match_pairs
from carq_cli.prompts import Prompt
from carq_cli.stream.annotator import Annotator

FOOTAGE_FRAME_COUNT = 120
FOOTAGE_BOXES = {
    "sam2-juggle": [(403, 32, 556, 448), (410, 190, 462, 242)],
    "sam2-dog": [(152, 145, 305, 372), (300, 254, 468, 366)],
    "sam2-cups": [(176, 0, 296, 131), (381, 195, 491, 362), (555, 195, 666, 362)],
    "sports2d-park": [(282, 36, 345, 222)],
    "udacity-highway-1": [(317, 270, 346, 290), (363, 266, 391, 289)],
    "intel-people": [(382, 5, 545, 383)],
    "caliscope-person": [(320, 4, 830, 480)],
}
"""Model-labelled boxes in each clip's first frame."""
FLY_BOXES = {
    "two-flies": [(487, 218, 580, 260), (402, 237, 488, 287)],
    "three-flies": [(437, 521, 540, 597), (463, 581, 507, 664), (393, 584, 464, 667)],
}
"""Model-labelled, in the order of the thorax tracks' ids."""


@dataclass(frozen=True)
class LabelledClip:
    name: str
    images: Sequence[np.ndarray]
    masks: Sequence[dict[int, Mask]]
    """For each image, by id."""

    def get_mask_prompts(self) -> list[Prompt]:
        """Return the first frame's masks as prompts."""
        return [Prompt(id, 0, mask) for id, mask in self.masks[0].items()]

    def to_video(self, masks: Sequence[dict[int, Mask]]) -> Video:
        """Return `masks` of the prompted objects as a video, less the first and last frames."""
        tracks = {id: Track(id, 1) for id in self.masks[0]}
        frames = [
            Frame(index, {id: mask for id, mask in frame.items() if id in tracks})
            for index, frame in enumerate(masks)
        ]
        height, width = self.images[0].shape[:2]
        return Video(self.name, width, height, [Category(1, "object")], tracks, frames[1:-1])


def read_images(path: Path, frame_count: int | None = None) -> list[np.ndarray]:
    """Return the first `frame_count` RGB frames of a video or a directory of images."""
    return [
        decoded_frame.pixels for decoded_frame in islice(open_source(path).pictures(), frame_count)
    ]


def load_davis_clip(root: Path, name: str) -> LabelledClip:
    """Return one sequence of DAVIS 2017 val under the datasets' `root`."""
    [video] = datasets.load("davis", root, "val", [name]).videos
    ids = {id for id, track in video.tracks.items() if not track.iscrowd}
    masks = [{id: m for id, m in frame.masks.items() if id in ids} for frame in video.frames]
    return LabelledClip(name, read_images(video.source), masks)


def get_box_prompts(boxes: Sequence[tuple]) -> list[Prompt]:
    """Return prompts in frame 0, with ids from 1."""
    return [Prompt(id, 0, box=Box(*box)) for id, box in enumerate(boxes, 1)]


def load_thorax_points(path: Path) -> list[dict[int, Point]]:
    """Return each frame's points by id, from 1, from a CSV file of frame, id, x and y."""
    frames = defaultdict(dict)
    with path.open() as file:
        for row in csv.DictReader(file):
            frames[int(row["frame"])][int(row["id"]) + 1] = Point(float(row["x"]), float(row["y"]))
    return [frames[index] for index in sorted(frames)]


def reverse_clip(clip: LabelledClip) -> LabelledClip:
    """Return the clip backwards, from the last frame that shows all of its objects."""
    last = max(i for i, masks in enumerate(clip.masks) if masks.keys() == clip.masks[0].keys())
    return LabelledClip(f"{clip.name} reversed", clip.images[last::-1], clip.masks[last::-1])


def stride_clip(clip: LabelledClip) -> LabelledClip:
    """Return every third frame of the clip."""
    return LabelledClip(f"{clip.name} stride 3", clip.images[::3], clip.masks[::3])


def zoom_clip(clip: LabelledClip) -> LabelledClip:
    """Return the clip, zoomed in until its largest object overflows the frame, and out again."""
    size = np.array(clip.images[0].shape[1::-1])
    target = max(clip.masks[0], key=lambda id: clip.masks[0][id].area)
    images, frames, box = [], [], None
    for index, (image, masks) in enumerate(zip(clip.images, clip.masks, strict=True)):
        measured = np.array(masks[target].box, float) if target in masks else box
        box = measured if box is None else 0.6 * box + 0.4 * measured
        progress = np.sin(np.pi * min(1.25 * index / len(clip.images), 1)) ** 2
        scale = np.clip(1.3 * (size / box[2:]).min(), 1, 8) ** progress
        corner = (box[:2] + box[2:] / 2 - size / scale / 2).clip(0, size - size / scale)
        transform = np.column_stack([scale * np.eye(2), -scale * corner])

        def warp_image(pixels, transform=transform):
            return cv2.warpAffine(pixels, transform, size.tolist(), borderMode=cv2.BORDER_REPLICATE)

        images.append(warp_image(image))
        pixels = {
            id: warp_image(255 * m.to_array().astype(np.uint8)) > 127 for id, m in masks.items()
        }
        frames.append({id: Mask.from_array(x) for id, x in pixels.items() if x.any()})
    return LabelledClip(f"{clip.name} zoomed", images, frames)


def generate_shapes_clip(seed: int, object_count: int = 20, frame_count: int = 60) -> LabelledClip:
    """Return identical discs (even seeds) or squares that cross, and bounce off the edges."""
    random, size, radius = np.random.default_rng(seed), np.array([640, 480]), 18
    background = cv2.GaussianBlur(random.integers(90, 150, (480, 640, 3), np.uint8), (0, 0), 2)
    grid = np.stack(np.meshgrid(np.arange(50, 600, 60), np.arange(60, 440, 60)), 2).reshape(-1, 2)
    starts = random.permutation(grid)[:object_count]
    angles, speeds = random.uniform(0, 2 * np.pi, object_count), random.uniform(3, 7, object_count)
    velocities = speeds[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    images, frames, span = [], [], size - 2 * radius
    for index in range(frame_count):
        image, labels = background.copy(), np.zeros(background.shape[:2], np.uint8)
        centers = radius + span - np.abs((starts - radius + index * velocities) % (2 * span) - span)
        for id, center in enumerate(centers.round().astype(int), 1):
            for canvas, color in (image, (225, 60, 40)), (labels, id):
                if seed % 2:
                    corners = (center - radius).tolist(), (center + radius).tolist()
                    cv2.rectangle(canvas, *corners, color, cv2.FILLED)
                else:
                    cv2.circle(canvas, center.tolist(), radius, color, cv2.FILLED)
        images.append(image)
        frames.append(dict(split_label_map(labels)))
    return LabelledClip(f"shapes {seed}", images, frames)


def annotate_source(annotator: Annotator, source: FrameSource) -> Video:
    """Return the annotations of `source`, in memory."""
    with annotator.annotate(source) as video:
        return replace(video, frames=list(video.frames))


def score_thorax_points(video: Video, points: Sequence[dict[int, Point]]) -> float:
    """Return the percentage of `points` in the frames of `video` that lie on their own track.

    Flies and tracks are paired one to one, for the whole video, to maximize it.
    """
    hits = np.zeros((max(map(max, points)), max(video.tracks, default=0)))
    for frame in video.frames:
        for id, mask in frame.masks.items():
            pixels = mask.to_array()
            for fly, (x, y, _) in points[frame.index].items():
                hits[fly - 1, id - 1] += pixels[int(y), int(x)]
    point_count = sum(len(points[frame.index]) for frame in video.frames)
    return 100 * hits[match_pairs(hits)].sum() / point_count
