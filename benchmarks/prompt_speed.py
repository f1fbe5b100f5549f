"""Milliseconds per frame of `carq segment --object` at 854×480, beside the published SAM 2.1.

    python benchmarks/prompt_speed.py VIDEO [--frames N] [--objects 1 3 10] [--device D]

The objects are the largest that the default mode finds at a busy moment of VIDEO. carq's time is
the whole command's with its preview, less start-up. The peer's is the bare network's.
For a CPU without AVX-512, set ONEDNN_MAX_CPU_ISA=AVX2, MKL_ENABLE_INSTRUCTIONS=AVX2 and
ATEN_CPU_CAPABILITY=avx2.
"""

import argparse
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from labelled_clips import get_box_prompts
from sam_peer import PublishedModel
from speed import time_command, write_clip

from carq_cli.annotations import Box
from carq_cli.media.frames import open_source
from carq_cli.prompts import compute_bounding_box
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

WIDTH, HEIGHT = 854, 480
SCENE_FRAMES = 40
SHORT_CLIP_FRACTION = 0.1


def find_busy_scene(video: Path, device: str) -> tuple[list[np.ndarray], list[Box]]:
    """Return the frames of a moment with many objects, and their first boxes, largest first."""
    source, annotator, masks = open_source(video), Annotator(Settings(threshold=0.4), device), {}
    starts = range(0, max(source.count_frames() - SCENE_FRAMES, 1), SCENE_FRAMES)
    with TemporaryDirectory() as directory:
        for decoded_frame in islice(source.pictures(stride=SCENE_FRAMES), len(starts)):
            path = Path(directory, f"{decoded_frame.index}.png")
            cv2.imwrite(str(path), cv2.resize(decoded_frame.pixels[..., ::-1], (WIDTH, HEIGHT)))
            with annotator.annotate(open_source(path)) as result:
                masks[decoded_frame.index] = list(result.frames[0].masks.values())
    start = max(masks, key=lambda index: len(masks[index]))
    decoded_frames = islice(source.pictures(after=start - 1), SCENE_FRAMES)
    images = [cv2.resize(decoded_frame.pixels, (WIDTH, HEIGHT)) for decoded_frame in decoded_frames]
    return images, [
        compute_bounding_box(mask) for mask in sorted(masks[start], key=lambda mask: -mask.area)
    ]


def loop_images(images: Sequence[np.ndarray], frame_count: int) -> list[np.ndarray]:
    """Return `frame_count` images, by playing `images` forwards and backwards."""
    return list(islice(cycle([*images, *images[-2:0:-1]]), frame_count))


def report_speed(
    images: Sequence[np.ndarray],
    boxes: Sequence[Box],
    object_counts: Sequence[int],
    frame_count: int,
    device: str,
) -> None:
    """Print a table row for each object count. Start-up is measured on a short clip."""
    peer, counts = PublishedModel(device), (round(SHORT_CLIP_FRACTION * frame_count), frame_count)
    print("| Objects | carq, ms per frame | Start-up, s | Sam2VideoModel | Ratio |")
    with TemporaryDirectory() as directory:
        paths = [
            write_clip(Path(directory, f"{count}.mp4"), loop_images(images, count), WIDTH, HEIGHT)
            for count in counts
        ]
        for selected in (boxes[:count] for count in object_counts):
            options = [f"--object=thing@0:{','.join(map(str, box))}" for box in selected]
            options += ["-o", Path(directory, "out"), "--overwrite", "--quiet", "--device", device]
            durations = [time_command("segment", path, *options) for path in paths]
            frame_seconds, start_seconds = np.polyfit(counts, durations, 1)
            repeats = 1 if device == "cpu" else 20
            peer_seconds = peer.time_frame(images[0], get_box_prompts(selected), repeats)
            print(
                f"| {len(selected)} | {1000 * frame_seconds:.1f} | {start_seconds:.1f} "
                f"| {1000 * peer_seconds:.1f} | {peer_seconds / frame_seconds:.1f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--objects", type=int, nargs="+", default=[1, 3, 10])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    images, boxes = find_busy_scene(arguments.video, arguments.device)
    report_speed(images, boxes, arguments.objects, arguments.frames, arguments.device)


if __name__ == "__main__":
    main()
