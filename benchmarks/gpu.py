"""Every GPU figure of mask propagation, beside the published SAM 2.1 tiny, in a few minutes.

    python benchmarks/gpu.py DATA VIDEO

DATA holds davis/ and flies/. VIDEO is timed, and should show ten objects.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import prompts
import psutil
import torch
from labelled_clips import get_box_prompts
from prompt_speed import find_busy_scene, loop_images, report_speed
from sam_peer import PublishedModel

from carq_cli.annotations import Box
from carq_cli.media.source import DecodedFrame
from carq_cli.segmenters.memory import Follower

FRAME_COUNT = 600


def report_memory(follower: Follower, images: Sequence[np.ndarray], boxes: Sequence[Box]) -> None:
    """Print the GPU and host memory in use early and late in a long clip."""
    decoded_frames = (DecodedFrame(*item) for item in enumerate(loop_images(images, FRAME_COUNT)))
    for frame in follower.follow(decoded_frames, get_box_prompts(boxes)):
        if frame.index + 1 in (FRAME_COUNT // 6, FRAME_COUNT):
            gpu, host = torch.cuda.memory_reserved(), psutil.Process().memory_info().rss
            print(f"{frame.index + 1} frames: GPU {gpu >> 20} MiB, host {host >> 20} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("video", type=Path)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    images, boxes = find_busy_scene(arguments.video, "cuda")
    follower = Follower("cuda")
    report_memory(follower, images, boxes[:10])
    report_speed(images, boxes, (3, 10), FRAME_COUNT, "cuda")
    davis = prompts.load_davis_clips(arguments.root)
    prompts.report_mask_scores("davis", davis, follower, PublishedModel("cuda"))
    prompts.report_fly_scores(arguments.root, follower)


if __name__ == "__main__":
    main()
