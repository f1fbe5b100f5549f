"""Peak memory and time per frame of the whole `carq segment` command, on a short and a long video.

    python benchmarks/memory.py VIDEO [--frames 100 1000] [--model M] [--size PX] [--fast]

VIDEO is played forwards and backwards to each length, so its objects keep entering and leaving.
Any other option goes to `carq segment`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from speed import write_looped_clip


def measure_segment(video: Path, options: list[str]) -> tuple[float, float, int]:
    """Segment `video` with `options`. Return the seconds, peak resident MiB and track count."""
    command = [sys.executable, "-m", "carq_cli", "segment", video, "-o", video.parent / "out"]
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*command, "--json", "--quiet", *options], stdout=subprocess.PIPE
    ) as process:
        line = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("carq segment failed")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start_time, megabytes, sum(json.loads(line)["classes"].values())


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, nargs="+", default=[100, 1000])
    args, options = parser.parse_known_args()
    # A child's peak starts at its parent's, so the frames are held in a process of their own.
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1) as executor:

        def measure_length(name: str, length: int) -> tuple[float, float, int]:
            video = Path(directory, f"{name}.mp4")
            executor.submit(write_looped_clip, args.video, video, length).result()
            return measure_segment(video, options)

        measure_length("warm-up", 1)  # fills the caches of downloads and compiled graphs
        start_up, *_ = measure_length("start-up", 1)
        print(f"Start-up, left out of the time per frame: {start_up:.1f} s\n")
        print("| Frames | Tracks | Peak MiB | Against the first | ms per frame |")
        print("| --- | --- | --- | --- | --- |")
        first_peak = None
        for length in args.frames:
            seconds, peak, tracks = measure_length(str(length), length)
            first_peak = first_peak or peak
            milliseconds = 1000 * (seconds - start_up) / length
            growth = peak / first_peak - 1
            print(f"| {length:,} | {tracks} | {peak:.0f} | {growth:+.1%} | {milliseconds:.1f} |")


if __name__ == "__main__":
    main()
