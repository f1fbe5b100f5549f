"""Distil a result on each fly clip into the `dinov2` model, and track the other clip with it.

    python benchmarks/distillation.py DATA WORK [CLIP...] [--device D] [--timed-frames N]

DATA holds flies/, and each CLIP is one to train on. Labels and runs are kept in WORK, and are not
made twice.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import labelled_clips as clips
from accuracy import run_carq_json

import carq_cli
from carq_cli.annotations import Video
from carq_cli.media.frame_range import DEFAULT_FRAME_RATE
from carq_cli.media.frames import open_source
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator
from examples import format_fly_specs

LABEL_STRIDE = 4


def label_flies(root: Path, name: str, work_directory: Path, device: str) -> Path:
    """Model-label the clip `name` from a box on each fly, and return the result's directory."""
    result = work_directory / "labels" / name
    if not (result / "annotations.json").exists():
        video_path, specs = root / "flies" / f"{name}.mp4", format_fly_specs(name)
        carq_cli.segment(
            video_path, result.parent, objects=specs, stride=LABEL_STRIDE, device=device
        )
    return result


def distil_flies(root: Path, name: str, work_directory: Path, device: str) -> Path:
    """Train the `dinov2` model on the labels of the clip `name`, and return the run's directory."""
    labels, run = label_flies(root, name, work_directory, device), work_directory / "runs" / name
    if not (run / "model.safetensors").exists():
        options = "--task", "vis", "--model", "dinov2", "--device", device
        run_carq_json("train", "--dataset", labels, *options, "-o", run)
    return run


def annotate_and_time(settings: Settings, path: Path, device: str) -> tuple[Video, float]:
    """Annotate the video at `path`. Return the result and the seconds per frame after loading.

    On a CPU, these are CPU-seconds.
    """
    clock = time.process_time if device == "cpu" else time.perf_counter
    annotator, start = Annotator(settings, device), clock()
    video = clips.annotate_source(annotator, open_source(path))
    return video, (clock() - start) / len(video.frames)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", default=[*clips.FLY_BOXES])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--timed-frames", type=int, default=128, help="Of search by example.")
    arguments = parser.parse_args()
    root, device = arguments.root, arguments.device
    for training_name in arguments.names:
        [name] = clips.FLY_BOXES.keys() - {training_name}
        run = distil_flies(root, training_name, arguments.work, device)
        path = root / "flies" / f"{name}.mp4"
        video, seconds = annotate_and_time(Settings(model=str(run)), path, device)
        score = clips.score_thorax_points(video, clips.load_thorax_points(path.with_suffix(".csv")))
        lengths = [sum(id in frame.masks for frame in video.frames) for id in video.tracks]
        print(f"{training_name} to {name}: {score:.1f}% of points, track lengths {lengths}")
        search = Settings(example=tuple(format_fly_specs(name)[:1]))
        search = replace(search, end=arguments.timed_frames / DEFAULT_FRAME_RATE)
        _, search_seconds = annotate_and_time(search, path, device)
        print(
            f"  {seconds:.2f} s per frame, {search_seconds:.2f} s by example, "
            f"ratio {search_seconds / seconds:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
