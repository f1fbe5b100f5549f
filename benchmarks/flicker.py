"""Measure how often the stuff class of a static pixel changes between consecutive frames.

carq segment FOOTAGE --task vps -o OUT && python benchmarks/flicker.py FOOTAGE OUT/NAME...

A pixel is static if the image around it has barely changed and no thing covers it in either frame.
Void counts as a class. The percentage of non-void pixels is printed too, because a result that is
all void never flickers.
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from carq_cli import formats
from carq_cli.media.frames import open_source

VOID, THING = 0, -1
# A pixel is static if the mean absolute difference in the window around it is within this limit.
MAX_GRAY_DIFFERENCE, WINDOW_SIZE = 6, 9


def iter_class_maps(footage: Path, result: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each frame of `footage` in grayscale, with its class map [H, W] from `result`."""
    video = formats.read(result / "annotations.json")[0]
    stuff = {category.id for category in video.categories if not category.isthing}
    decoded_frames = open_source(footage).pictures()
    for frame in video.frames:
        pixels = next(p.pixels for p in decoded_frames if p.index == frame.index)
        labels = np.full(pixels.shape[:2], VOID, np.int16)
        for id, mask in frame.masks.items():
            category = video.tracks[id].category_id
            labels[mask.to_array() > 0] = category if category in stuff else THING
        yield cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), labels


def measure_flicker(frames: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[float, float]:
    """Return the percentages of static pixels in `frames` that change class, and are not void."""
    counts = np.zeros(3)
    for (previous_image, previous_labels), (image, labels) in pairwise(frames):
        is_static = (
            cv2.blur(cv2.absdiff(previous_image, image), (WINDOW_SIZE, WINDOW_SIZE))
            <= MAX_GRAY_DIFFERENCE
        )
        is_static &= (previous_labels != THING) & (labels != THING)
        counts += [
            np.count_nonzero(is_static & x)
            for x in (previous_labels != labels, labels != VOID, True)
        ]
    return tuple(100 * counts[:2] / counts[2])


if __name__ == "__main__":
    footage, *results = map(Path, sys.argv[1:])
    for result in results:
        changed, labelled = measure_flicker(iter_class_maps(footage, result))
        print(f"{result}: {changed:.2f}% of static pixels change class; {labelled:.1f}% have one")
