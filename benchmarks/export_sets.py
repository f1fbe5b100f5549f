"""Time `carq export` making a training set: python benchmarks/export_sets.py [--short]

The whole command, on generated footage with eight objects in view.
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from commands import measure_process
from PIL import Image

from carq_cli import formats
from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.labels.builders import LazyFrames
from carq_cli.mask import Mask

SMALL, HD = (854, 480), (1920, 1080)
POSE_COUNT, OBJECT_COUNT, GRID_SIZE = 4, 8, 3


def generate_video(directory: Path, length: int, size: tuple[int, int]) -> Video:
    """Return `length` frames of wavy discs on a grid, and write frame.jpg to `directory`."""
    width, height = size
    w, h = width // GRID_SIZE, height // GRID_SIZE
    y, x = np.mgrid[-1 : 1 : h * 1j, -1 : 1 : w * 1j]
    corners = {i + 1: (i % GRID_SIZE * w, i // GRID_SIZE * h) for i in range(OBJECT_COUNT)}
    poses = []
    for pose in range(POSE_COUNT):
        disc = np.hypot(x, y) < 0.65 + 0.1 * np.sin(7 * np.arctan2(y, x) + pose)
        poses.append({id: Mask.from_crop(disc, *xy, height, width) for id, xy in corners.items()})
    gradient = np.add.outer(np.arange(height), np.arange(width)) * 255 // (height + width)
    cv2.imwrite(str(directory / "frame.jpg"), gradient.astype(np.uint8))
    tracks = {id: Track(id, 1, 0.9) for id in corners}
    frames = LazyFrames(length, lambda index: Frame(index, poses[index % POSE_COUNT], index / 30))
    return Video("generated", width, height, [Category(1, "person")], tracks, frames, directory)


def write_video_result(directory: Path, length: int, size: tuple[int, int]) -> Path:
    """Write an H.264 video of `length` frames and its result, and return the result's path."""
    directory.mkdir()
    source = f"testsrc2=size={size[0]}x{size[1]}:rate=30"
    options = f"-v error -f lavfi -i {source} -frames:v {length} -preset ultrafast"
    subprocess.run(["ffmpeg", *options.split(), directory / "clip.mp4"], check=True)
    video = replace(generate_video(directory, length, size), source=directory / "clip.mp4")
    formats.write("coco-video", video, directory / "out")
    return directory / "out"


def write_image_results(directory: Path, count: int) -> Path:
    """Write `count` images and a result for each, and return the results' directory."""
    directory.mkdir()
    video = generate_video(directory, 1, SMALL)
    pixels = np.asarray(Image.open(directory / "frame.jpg"))
    for index in range(count):
        Image.fromarray(np.roll(pixels, index, 1)).save(file := directory / f"{index}.jpg")
        result = replace(video, name=file.stem, source=file)
        formats.write("coco-video", result, directory / "out" / file.stem)
    return directory / "out"


def time_exports(label: str, source: Path, *options: str) -> None:
    """Print a table row with the time to export `source` to each training-set format."""
    cells = []
    for format in formats.TRAINING_SET_FORMATS:
        with tempfile.TemporaryDirectory() as output:
            start = time.perf_counter()
            command = "export", source, "--to", format, "-o", output, *options
            usage = measure_process(["-m", "carq_cli", *command])
            cells.append(
                f"{time.perf_counter() - start:.1f} / {usage.ru_utime + usage.ru_stime:.1f}"
            )
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main(scale: int) -> None:
    print(f"| Seconds, wall / CPU | {' | '.join(formats.TRAINING_SET_FORMATS)} |")
    print("| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        directory, length = Path(name), 300 * scale
        time_exports("3 frames, 480p", write_video_result(directory / "tiny", 3, SMALL))
        time_exports(
            f"{length:,} frames, 480p",
            write_video_result(directory / "small", length, SMALL),
            "--val",
            "0.2",
        )
        time_exports(
            f"Every 30th of {length:,}, 1080p",
            write_video_result(directory / "hd", length, HD),
            "--stride",
            "30",
        )
        time_exports(
            f"{length:,} photographs",
            write_image_results(directory / "photos", length),
            "--val",
            "0.2",
        )


if __name__ == "__main__":
    main(1 if "--short" in sys.argv else 10)
