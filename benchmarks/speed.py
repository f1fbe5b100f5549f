"""Time the whole `carq segment` command, start-up included, and the peer models.

    python benchmarks/speed.py INPUT [ROW...] [--frames N] [--avx2]

INPUT is a video or a directory of frames. It is played forwards and backwards to N frames, at its
own size and rate. The last column is each row's speed over that of the first peer. The
peers need `pip install transformers trackers ultralytics`.

--avx2 limits PyTorch, oneDNN and MKL to AVX2. ONNX Runtime has no such setting, so on a CPU with
AVX-512, carq's int8 trunk is still faster than it would be on a CPU without.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import cv2

from carq_cli.media.frame_range import get_playback_time
from carq_cli.media.frames import open_source

MODES = {
    "default": ["--no-preview"],
    "fast": ["--no-preview", "--fast"],
    "preview": [],
    "refine": ["--no-preview", "--refine"],
}
PEERS = "yolo11n", "yolo11m", "mask2former", "detr-ocsort-sam"
MAX_BUFFERED_FRAMES = 1000
AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def write_clip(path: Path, frames, width: int, height: int, rate: int = 10) -> Path:
    """Encode the RGB `frames` to `path` as H.264, at `width` × `height` and `rate` fps."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "18"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        for pixels in frames:
            resized = cv2.resize(pixels, (width, height))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(resized, "rgb24")))
        container.mux(stream.encode())
    return path


def write_looped_clip(footage: Path, path: Path, length: int) -> Path:
    """Write `footage` to `path`, played forwards and backwards for `length` frames."""
    source = open_source(footage)
    decoded_frames = list(islice(source.pictures(), min(length, MAX_BUFFERED_FRAMES)))
    first, last = (
        get_playback_time(p.index, p.time) for p in (decoded_frames[0], decoded_frames[-1])
    )
    rate = round((len(decoded_frames) - 1) / (last - first)) if last > first else 25
    frames = (
        p.pixels for p in islice(cycle(chain(decoded_frames, reversed(decoded_frames))), length)
    )
    return write_clip(path, frames, source.width // 2 * 2, source.height // 2 * 2, rate)


def time_command(*arguments: object) -> float:
    """Run this checkout's `carq` with `arguments`, and return the wall-clock seconds."""
    start_time = time.perf_counter()
    command = [sys.executable, "-P", "-m", "carq_cli", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    return time.perf_counter() - start_time


def time_peer(name: str, clip: Path) -> float:
    """Return the seconds per frame of the peer model `name` on the first frames of `clip`."""
    import peers

    frames = [decoded_frame.pixels for decoded_frame in islice(open_source(clip).pictures(), 60)]
    return {
        "yolo11n": partial(peers.time_yolo, "n", frames),
        "yolo11m": partial(peers.time_yolo, "m", frames[:10]),
        "mask2former": partial(peers.time_mask2former, frames[:2]),
        "detr-ocsort-sam": partial(peers.time_pipeline, frames[::15]),
    }[name]()


def save_random_r50(path: Path) -> Path:
    """Save the paper's ResNet-50 model to `path`, with random weights like its peer's."""
    from carq_cli.annotations import Category
    from carq_cli.checkpoints.store import build_network, save_checkpoint
    from carq_cli.model.config import ModelConfig

    categories = tuple(Category(id, str(id)) for id in range(80))
    save_checkpoint(build_network(ModelConfig(categories=categories)), path)
    return path


def main(work_directory: Path) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("input", type=Path)
    rows = [*MODES, "r50", *PEERS]
    parser.add_argument("rows", nargs="*", default=["default", "fast", "yolo11n"], help=str(rows))
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--avx2", action="store_true")
    args = parser.parse_args()
    if args.avx2:  # PyTorch is not imported yet.
        os.environ.update(AVX2_ENVIRONMENT)
    if unknown := set(args.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    clip = write_looped_clip(args.input, work_directory / "clip.mp4", args.frames)
    warm_up = write_looped_clip(args.input, work_directory / "warm-up.mp4", 1)

    def time_segment(options: list) -> float:
        with TemporaryDirectory() as output:
            time_command("segment", warm_up, "-o", output, "--quiet", *options)
            total = time_command("segment", clip, "-o", output, "--quiet", *options)
        return total / args.frames

    print("| Run | ms per frame | Frames/s | Against the peer |")
    print("| --- | --- | --- | --- |")
    peer_seconds = None
    for name in sorted(args.rows, key=lambda row: row not in PEERS):
        if name in PEERS:
            seconds = time_peer(name, clip)
            peer_seconds = peer_seconds or seconds
        elif name == "r50":
            seconds = time_segment(
                ["--no-preview", "--model", save_random_r50(work_directory / "r50.safetensors")]
            )
        else:
            seconds = time_segment(MODES[name])
        ratio = f"{peer_seconds / seconds:.1f}×" if peer_seconds else ""
        print(f"| {name} | {1000 * seconds:.1f} | {1 / seconds:.1f} | {ratio} |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        main(Path(directory))
