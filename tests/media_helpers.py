"""Wrappers of the FFmpeg programs, which create test media and serve as a reference decoder."""

import json
import subprocess

import numpy as np


def run_ffmpeg(*args):
    """Run `ffmpeg` with `args`, and return its standard output."""
    command = ["ffmpeg", "-v", "fatal", "-y", *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def create_test_video(path, options="", frames=10, size="96x64"):
    """Encode a 25 fps test pattern to `path` with the FFmpeg `options`, and return `path`."""
    source = f"testsrc2=size={size}:rate=25"
    run_ffmpeg("-f", "lavfi", "-i", source, "-frames:v", frames, *options.split(), path)
    return path


def decode_with_ffmpeg(path, width, height):
    """Return every frame of `path` as FFmpeg displays it: RGB [N, height, width, 3]."""
    raw_options = "-vsync passthrough -f rawvideo -pix_fmt rgb24"
    data = run_ffmpeg("-i", path, "-s", f"{width}x{height}", *raw_options.split(), "-")
    return np.frombuffer(data, np.uint8).reshape(-1, height, width, 3)


def run_ffprobe(path, entries):
    """Return the `entries` of the first video stream of `path`, as parsed JSON."""
    command = ["ffprobe", "-v", "quiet", "-select_streams", "v:0", "-of", "json", "-show_entries"]
    return json.loads(subprocess.check_output([*command, entries, path]))


def probe_frame_times(path):
    """Return the time of each frame of `path`, in seconds from the first."""
    frames = run_ffprobe(path, "frame=best_effort_timestamp_time")["frames"]
    timestamps = np.array([float(frame["best_effort_timestamp_time"]) for frame in frames])
    return timestamps - timestamps[0]


def compute_mean_difference(actual, expected):
    """Return the mean absolute difference of two arrays."""
    return np.abs(np.asarray(actual, float) - expected).mean()
