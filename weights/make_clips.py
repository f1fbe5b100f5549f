"""Generate labelled clips in which objects cut out of COCO images move and occlude each other.

python weights/make_clips.py COCO OUT_DIRECTORY [CLIP_COUNT]
"""

import json
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as rle

from carq_cli import formats
from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.mask import Mask

WIDTH, HEIGHT, FRAME_COUNT = 640, 384, 36
# Groups of COCO category ids, and the probability that a clip uses each.
GROUP_PROBABILITIES = {(1,): 0.6, (3, 4, 6, 8): 0.22, tuple(range(16, 26)): 0.18}
OCCLUDER_ID = 255


@dataclass
class CocoImage:
    """An image file and its COCO annotations."""

    path: Path
    objects: list[dict]

    def read_pixels(self) -> np.ndarray:
        """Return the image as BGR [H, W, 3]."""
        return cv2.imread(str(self.path), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)


def decode_polygons(entry: dict, height: int, width: int) -> np.ndarray:
    """Return the binary mask [height, width] of the COCO annotation `entry`."""
    return rle.decode(rle.merge(rle.frPyObjects(entry["segmentation"], height, width)))


def read_coco_images(coco_directory: Path) -> list[CocoImage]:
    """Read the images and instance annotations of `coco_directory`."""
    images = []
    for path in sorted(coco_directory.glob("annotations/instances_*.json")):
        content, objects = json.loads(path.read_text()), defaultdict(list)
        for entry in content["annotations"]:
            objects[entry["image_id"]].append(entry)
        images += [
            CocoImage(coco_directory / "images" / i["file_name"], objects[i["id"]])
            for i in content["images"]
        ]
    return images


def extract_cutouts(images: list[CocoImage], category_ids: tuple[int, ...]) -> list[np.ndarray]:
    """Return the large, complete objects of `category_ids` in `images`, as BGRA crops."""
    cutouts = []
    for image in images:
        for entry in image.objects:
            left, top, width, height = map(int, entry["bbox"])
            is_complete = not entry["iscrowd"] and len(entry["segmentation"]) == 1
            has_typical_shape = (
                height > 1.7 * width if category_ids == (1,) else entry["area"] > width * height / 2
            )
            if (
                entry["category_id"] in category_ids
                and is_complete
                and has_typical_shape
                and entry["area"] > 1200
            ):
                pixels = image.read_pixels()
                bgra = np.dstack([pixels, 255 * decode_polygons(entry, *pixels.shape[:2])])
                # Skip objects truncated by the bottom edge.
                if top + height < len(pixels) - 3:
                    cutouts.append(bgra[top : top + height, left : left + width].copy())
    return cutouts


def desaturate_cutout(cutout: np.ndarray, amount: float) -> np.ndarray:
    """Reduce the saturation and equalize the brightness of the BGRA `cutout` by `amount` (0 to 1).

    Pedestrians in real videos look more alike than the people in COCO.
    """
    colors = cutout[..., :3].astype(np.float32)
    colors += amount * (colors.mean(2, keepdims=True) - colors)
    colors *= (75 / (colors[cutout[..., 3] > 0].mean() + 1)) ** amount
    return np.dstack([colors.clip(0, 255).astype(np.uint8), cutout[..., 3]])


def generate_smooth_noise(
    rng: np.random.Generator, amplitude: float, period: float = 10
) -> np.ndarray:
    """Return noise [FRAME_COUNT] of about `amplitude`, varying over about `period` frames."""
    steps = np.arange(FRAME_COUNT)[:, None] / period * rng.uniform(0.3, 1.5, 3)
    return amplitude * np.sin(steps + rng.uniform(0, 7, 3)).sum(1) / 1.2


class Sprite:
    """A cutout that moves on a ground plane in perspective, and sways, turns and changes color."""

    def __init__(
        self, rng: np.random.Generator, cutout: np.ndarray, size: float, base_speed: float
    ):
        depth = (
            rng.uniform(-1, 0.6)
            + rng.normal(0, 0.25 * base_speed + 0.006) * np.arange(FRAME_COUNT) / 2
        )
        depth = (depth + generate_smooth_noise(rng, 0.03)).clip(-1.6, 1.1)
        self.side = size * np.exp(depth) * rng.uniform(0.85, 1.15)
        self.y = 0.38 * HEIGHT + 1.3 * self.side
        speed = base_speed * (rng.choice([-1, 0, 1], p=[0.42, 0.16, 0.42]) * rng.uniform(0.4, 1.6))
        self.x = np.cumsum(self.side * (speed + generate_smooth_noise(rng, 0.25 * base_speed)))
        self.x += rng.uniform(0.05, 0.95) * WIDTH - self.x[rng.integers(FRAME_COUNT)]
        self.swing = rng.uniform(0, 0.2) * np.sin(np.arange(FRAME_COUNT) * rng.uniform(0.4, 1.8))
        self.width_factor = np.exp(generate_smooth_noise(rng, 0.13, 5))
        self.lean = generate_smooth_noise(rng, 0.05, 4)
        turned = np.arange(FRAME_COUNT) > rng.uniform(0, 3 * FRAME_COUNT)
        self.mirrored = turned ^ (rng.random() < 0.5)
        tint = np.stack([generate_smooth_noise(rng, 0.03) for _ in range(3)], 1) + rng.normal(
            0, 0.06, 3
        )
        self.light = np.exp(
            tint + generate_smooth_noise(rng, 0.14, 6)[:, None] + rng.normal(-0.1, 0.15)
        )
        self.cutout = cutout

    def render_frame(self, t: int, camera: np.ndarray) -> tuple[np.ndarray, int, int]:
        """Return the BGRA pixels, left and top at frame `t`, through `camera` (zoom, x, y)."""
        scale = camera[0] * self.side[t] / np.sqrt(self.cutout[..., 0].size)
        height = max(4, round(scale * len(self.cutout)))
        width = max(4, round(scale * self.cutout.shape[1] * self.width_factor[t]))
        cutout = cv2.resize(self.cutout, (width, height), interpolation=cv2.INTER_AREA)
        y, x = np.mgrid[:height, -width // 2 : width + width // 2].astype(np.float32)
        down = y / height
        x = (x - width / 2) * (-1 if self.mirrored[t] else 1)
        x = x / (1 + 2 * self.swing[t] * down**2) + self.lean[t] * height * (down - 0.5)
        cutout = cv2.remap(cutout, (x + width / 2).astype(np.float32), y, cv2.INTER_LINEAR)
        left, bottom = camera[0] * np.array([self.x[t], self.y[t]]) + camera[1:]
        return (
            cutout * np.float32([*self.light[t], 1 / 255]),
            round(left) - width,
            round(bottom) - height,
        )


def paste_cutout(
    pixels: np.ndarray, id_map: np.ndarray, id: int, cutout: np.ndarray, x: int, y: int
) -> None:
    """Blend `cutout` into `pixels` with its top left at (`x`, `y`), and write `id` into
    `id_map`."""
    cutout = cutout[max(-y, 0) : max(HEIGHT - y, 0), max(-x, 0) : max(WIDTH - x, 0)]
    if cutout.size:
        region = np.s_[max(y, 0) : max(y, 0) + len(cutout), max(x, 0) : max(x, 0) + cutout.shape[1]]
        pixels[region] += cutout[..., 3:] * (cutout[..., :3] - pixels[region])
        id_map[region][cutout[..., 3] > 0.5] = id


def make_clip(
    rng: np.random.Generator,
    background_image: CocoImage,
    cutouts: list[np.ndarray],
    output_directory: Path,
) -> Video:
    """Animate some `cutouts` over `background_image`, and write JPEGs into `output_directory`."""
    background = background_image.read_pixels()
    background_ids = np.zeros(background.shape[:2], np.uint8)
    for id, entry in enumerate(background_image.objects, 20):
        background_ids[decode_polygons(entry, *background_ids.shape) > 0] = id
    base_speed, size = np.exp(rng.uniform(-3.2, -1)), np.exp(rng.uniform(4, 4.9))
    chosen = rng.integers(len(cutouts), size=rng.integers(6, 15))
    # Sometimes use one cutout twice.
    chosen[-1] = chosen[rng.integers(len(chosen)) if rng.random() < 0.4 else -1]
    desaturation = rng.uniform(0, 0.7)
    sprites = [
        Sprite(rng, desaturate_cutout(cutouts[index], desaturation), size, base_speed)
        for index in chosen
    ]
    occluders = [Sprite(rng, cutouts[0], size, 0) for _ in range(rng.integers(3))]
    for occluder in occluders:
        strip = background[:, rng.integers(background.shape[1] - 30) :][:, : rng.integers(8, 90)]
        occluder.cutout = cv2.cvtColor(strip, cv2.COLOR_BGR2BGRA)
        occluder.side = 1.5 * occluder.side

    has_camera_motion = rng.random() < 0.6
    zoom = np.exp(
        has_camera_motion
        * (
            generate_smooth_noise(rng, 0.02)
            + rng.normal(0, 0.008) * np.arange(-18, FRAME_COUNT - 18)
        )
    )
    pan = has_camera_motion * np.stack(
        [generate_smooth_noise(rng, 300 * base_speed + 10), generate_smooth_noise(rng, 6, 2)], 1
    )
    cameras = np.column_stack([zoom, pan + (1 - zoom[:, None]) * (WIDTH / 2, HEIGHT / 2)])
    scale = 1.25 * max(WIDTH / background_ids.shape[1], HEIGHT / len(background_ids))
    corner = ((WIDTH, HEIGHT) - scale * np.array(background_ids.shape[::-1])) / 2

    output_directory.mkdir(parents=True, exist_ok=True)
    frames, blur = [], rng.uniform(0.3, 1)
    for t, camera in enumerate(cameras):
        view = np.column_stack([camera[0] * scale * np.eye(2), camera[0] * corner + camera[1:]])
        pixels, id_map = (
            cv2.warpAffine(x, view, (WIDTH, HEIGHT), flags=flags, borderMode=cv2.BORDER_REPLICATE)
            for x, flags in ((background, cv2.INTER_LINEAR), (background_ids, cv2.INTER_NEAREST))
        )
        pixels = pixels.astype(np.float32)
        layers = [*enumerate(sprites, 1), *((OCCLUDER_ID, occluder) for occluder in occluders)]
        for id, sprite in sorted(layers, key=lambda pair: pair[1].y[t]):
            paste_cutout(pixels, id_map, id, *sprite.render_frame(t, camera))
        pixels = cv2.GaussianBlur(pixels, (0, 0), blur).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(output_directory / f"{t:02}.jpg"), pixels, [cv2.IMWRITE_JPEG_QUALITY, 75])
        ids = np.flatnonzero(np.bincount(id_map.ravel())[:OCCLUDER_ID] > 30)[1:].tolist()
        frames.append(Frame(t, {i: Mask.from_array(id_map == i) for i in ids}, name=f"{t:02}.jpg"))
    tracks = {id: Track(id, 1) for frame in frames for id in frame.masks}
    return Video(
        output_directory.name,
        WIDTH,
        HEIGHT,
        [Category(1, "object")],
        tracks,
        frames,
        output_directory,
    )


def main(coco_directory: Path, output_directory: Path, clip_count: int) -> None:
    """Write `clip_count` clips from the images of `coco_directory` into `output_directory`."""
    images = read_coco_images(coco_directory)
    cutouts = [extract_cutouts(images, category_ids) for category_ids in GROUP_PROBABILITIES]
    # A background's objects are labelled too, so they must be few and small, and not crowds.
    backgrounds = [
        p for p in images if len(p.objects) < 5 and not any(e["iscrowd"] for e in p.objects)
    ]
    backgrounds = [p for p in backgrounds if sum(entry["area"] for entry in p.objects) < 25000]
    for number in range(clip_count):
        rng, directory = np.random.default_rng(number), output_directory / f"{number:03}"
        group_cutouts = cutouts[
            rng.choice(len(GROUP_PROBABILITIES), p=list(GROUP_PROBABILITIES.values()))
        ]
        video = make_clip(
            rng, backgrounds[rng.integers(len(backgrounds))], group_cutouts, directory
        )
        formats.write("coco-video", video, directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 120)
