"""Make labelled clips of a class that the default model does not know: coins, on photographs.

The 48 frames in train/ and the 48 in held-back/ share no coin and no background. All images are
scikit-image's: the coins are the Brooklyn Museum's, with no known copyright restrictions, and the
backgrounds are CC0 or in the public domain.

pip install scikit-image && python examples/make_coins.py DIRECTORY
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from scipy.ndimage import binary_fill_holes
from skimage import data, feature, measure

from carq_cli import formats
from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.mask import Mask

SIZE, CLIP_COUNT, FRAME_COUNT, COINS_PER_CLIP = (640, 360), 12, 4, 3
BACKGROUNDS = {
    "train": [data.astronaut, data.brick, data.coffee, data.grass],
    "held-back": [data.chelsea, data.gravel, data.rocket],
}


def extract_coins() -> list[np.ndarray]:
    """Return the coins of scikit-image's sample image as RGBA crops."""
    gray = data.coins()
    shapes = measure.regionprops(measure.label(binary_fill_holes(feature.canny(gray, 1.2))), gray)
    return [
        np.dstack([shape.image_intensity[..., None] * (1.2, 1, 0.6), 255 * shape.image])
        .clip(0, 255)
        .astype(np.uint8)
        for shape in shapes
        if shape.area > 900 and shape.solidity > 0.9
    ]


def make_clip(
    directory: Path, background: np.ndarray, coins: list[np.ndarray], rng: np.random.Generator
) -> None:
    """Write a labelled clip into `directory`, in which some `coins` move over `background`."""
    directory.mkdir(parents=True, exist_ok=True)
    background = cv2.resize(background, SIZE).reshape(*SIZE[::-1], -1) * np.ones(3, np.uint8)
    chosen = rng.choice(len(coins), COINS_PER_CLIP, replace=False)
    positions = rng.uniform(0.1, 0.8, (COINS_PER_CLIP, 2)) * SIZE
    speeds, scales = rng.uniform(-10, 10, (COINS_PER_CLIP, 3)), rng.uniform(1, 2.5, COINS_PER_CLIP)
    frames = []
    for frame_index in range(FRAME_COUNT):
        pixels, id_map = background.copy(), np.zeros(SIZE[::-1], int)
        for k, coin in enumerate(coins[index] for index in chosen):
            matrix = cv2.getRotationMatrix2D(
                (len(coin) / 2,) * 2, frame_index * speeds[k, 2], scales[k]
            )
            matrix[:, 2] += positions[k] + frame_index * speeds[k, :2]
            warped = cv2.warpAffine(coin, matrix, SIZE)
            inside = warped[..., 3] > 127
            pixels[inside], id_map[inside] = warped[inside, :3], k + 1
        cv2.imwrite(str(directory / f"{frame_index}.jpg"), pixels[..., ::-1])
        masks = {id: Mask.from_array(id_map == id) for id in np.unique(id_map).tolist() if id}
        frames.append(Frame(frame_index, masks, name=f"{frame_index}.jpg"))
    tracks = {id: Track(id, 1) for frame in frames for id in frame.masks}
    video = Video(directory.name, *SIZE, [Category(1, "coin")], tracks, frames, directory.resolve())
    formats.write("coco-video", video, directory)


def main(output_directory: Path) -> None:
    """Write the `train` and `held-back` clips into `output_directory`."""
    rng, coins = np.random.default_rng(0), extract_coins()
    for half, (split, backgrounds) in enumerate(BACKGROUNDS.items()):
        for clip in range(CLIP_COUNT):
            background = backgrounds[clip % len(backgrounds)]()
            make_clip(output_directory / split / f"clip-{clip}", background, coins[half::2], rng)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
