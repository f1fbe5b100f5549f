"""CPU time per frame of the default mode around a network that costs nothing, as a GPU runs it.

    python benchmarks/pipeline.py VIDEO RECORDING.pkl [--frames 100] [--recorded-frames 20]

The first frames of VIDEO are scaled to 854×480, and the detector's outputs on them are recorded
once. They are then played forwards and backwards, every frame a keyframe, in batches of eight.
Times are each thread's own CPU time, so other processes barely affect them. They omit the time
that the network's threads take to launch kernels.
"""

import argparse
import pickle
import resource
import sys
import time
from collections import Counter
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import cv2
import torch
from speed import write_clip

from carq_cli.checkpoints.load import accelerate_propagator
from carq_cli.media.frames import open_source
from carq_cli.model.features import Features
from carq_cli.model.preprocessing import to_input_tensor
from carq_cli.segmenters.queries import runner
from carq_cli.segmenters.queries.encoder import (
    GPU_BATCH_SIZE,
    MAX_FLOW_THREAD_COUNT,
    KeyframeEncoder,
)
from carq_cli.segmenters.queries.keyframes import EVERY_FRAME_SCHEDULER
from carq_cli.segmenters.queries.zoom_window import ZoomDetector
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator
from carq_cli.tracking.tracker import Tracker

WIDTH, HEIGHT, FRAME_RATE = 854, 480, 30
RUNNER_STAGES = {
    "remove duplicates": (runner, "remove_duplicate_detections"),
    "camera motion": (runner.optical_flow, "estimate_motion"),
    "tracker": (Tracker, "update_tracks"),
    "fusion and encoding": (runner, "fuse_masks"),
}
seconds_by_stage = Counter()


@torch.inference_mode()
def record_outputs(config, frames):
    """Return the outputs of the full-frame and zoom passes for each of the RGB `frames`."""
    network, outputs = config.network, []
    size = network.compute_input_size(HEIGHT, WIDTH)
    zoom_detector = ZoomDetector(config.detector, size, network.encode_images)
    for pixels in frames:
        features = network.encode_images(to_input_tensor(pixels, size)[None])
        output = config.detector(features)
        outputs.append((output, zoom_detector(pixels, features, output)))
    return outputs


def time_calls(stage, function):
    """Return `function`, with the CPU time of its calls added to `seconds_by_stage[stage]`."""

    def call_function(*arguments):
        start_time = time.thread_time()
        result = function(*arguments)
        seconds_by_stage[stage] += time.thread_time() - start_time
        return result

    return call_function


def install_replay(outputs):
    """Replace the network with `outputs`, which has an item for each frame, and time the stages."""
    prepare_groups, encode_ahead = KeyframeEncoder.prepare_groups, KeyframeEncoder.encode_ahead

    def prepare_on_threads(encoder, groups, thumbnail, thread_count):
        return prepare_groups(encoder, groups, thumbnail, MAX_FLOW_THREAD_COUNT)

    def replay_encoder(encoder, groups, *arguments):
        encoder.batch_size, encoder.detector = GPU_BATCH_SIZE, None
        encoder.encode_images = lambda images: Features((torch.empty(len(images), 0),))
        read_group = time_calls("Reader thread", lambda: next(groups, None))
        for encoded in encode_ahead(encoder, iter(read_group, None), *arguments):
            output, zoom = outputs[encoded.group.frames[-1].decoded_frame.index]
            yield encoded._replace(detector_output=output, zoom_result=zoom)

    patch.object(KeyframeEncoder, "prepare_groups", prepare_on_threads).start()
    patch.object(KeyframeEncoder, "encode_ahead", replay_encoder).start()
    stages = RUNNER_STAGES | {
        "Network threads": (KeyframeEncoder, "__call__"),
        "Flow threads": (KeyframeEncoder, "_prepare_group"),
    }
    for stage, (owner, name) in stages.items():
        patch.object(owner, name, time_calls(stage, getattr(owner, name))).start()


def get_peak_mebibytes():
    """Return this process's peak resident memory."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def main(work_directory: Path) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--recorded-frames", type=int, default=20)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    annotator = Annotator(Settings(), "cpu", threads=1)
    config = annotator.segmenter.config
    config.scheduler = EVERY_FRAME_SCHEDULER
    config.scales_input = config.smooths_masks = False
    config.tracker = Tracker(accelerate_propagator(config.tracker.propagator), config.threshold)
    decoded_frames = islice(open_source(args.video).pictures(), args.recorded_frames)
    frames = [cv2.resize(x.pixels, (WIDTH, HEIGHT)) for x in decoded_frames]
    if not args.recording.exists():
        args.recording.write_bytes(pickle.dumps(record_outputs(config, frames)))
    outputs = pickle.loads(args.recording.read_bytes())
    period = [*range(len(outputs)), *reversed(range(len(outputs)))]
    order = [period[index % len(period)] for index in range(args.frames)]
    clip = write_clip(
        work_directory / "clip.mp4", (frames[k] for k in order), WIDTH, HEIGHT, FRAME_RATE
    )
    install_replay([outputs[k] for k in order])

    start_time = time.thread_time()
    with annotator.annotate(open_source(clip), work_directory / "journal") as video:
        seconds_by_stage["Main thread"] = time.thread_time() - start_time
        mask_count = sum(len(frame.masks) for frame in video.frames)
    print(f"{mask_count / args.frames:.1f} masks per frame, peak {get_peak_mebibytes():.0f} MiB\n")
    print("| Stage | CPU ms per frame |\n| --- | --- |")
    for stage in "Network threads", "Reader thread", "Flow threads", "Main thread", *RUNNER_STAGES:
        label = f"Main thread: {stage}" if stage in RUNNER_STAGES else stage
        print(f"| {label} | {1000 * seconds_by_stage[stage] / args.frames:.1f} |")


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        main(Path(directory))
