"""CPU time and peak memory of every command and API function, on a small and a large input.

    python benchmarks/commands.py results [--frames 300 108000]
    python benchmarks/commands.py footage VIDEO [--frames 4 24]

`results` runs the commands that load no model, on generated results. `footage` runs the others, on
the first frames of VIDEO. `benchmarks/review.py` times `carq review`.
"""

import argparse
import os
import resource
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from long_result import generate_video
from speed import write_looped_clip

import carq_cli as carq
from carq_cli import formats
from carq_cli.prompts import compute_bounding_box

RESULT_COMMANDS = (
    "carq info result",
    "carq export result --to coco-video",
    "carq export result --to coco -o labels.json",
    "carq export result --to mots",
    "carq export result --to mot",
    "carq export result --to cvat-video",
    "carq export result --to csv",
    *(f"carq eval --dataset result --results result --task {t}" for t in ("vis", "mots", "vps")),
    "carq.read('result')",
    "sum(1 for _ in carq.read('result')[0].frames)",
    "carq edit result --rename 1=dog",
    "carq edit result --delete 2",
    "carq edit result --undo",
)
FOOTAGE_COMMANDS = (
    "carq segment clip.mp4 -o default",
    "carq segment clip.mp4 -o fast --fast",
    "carq segment clip.mp4 -o vps --task vps",
    "carq segment clip.mp4 -o object --object thing@0:{box}",
    "carq segment clip.mp4 -o example --example thing@0:{box}",
    "carq.segment('clip.mp4', 'api')",
    "list(carq.track(f.to_ndarray(format='rgb24') for f in av.open('clip.mp4').decode(video=0)))",
    *(f"carq export default --to {to}" for to in ("yolo", "preview", "redacted", "matte")),
    "carq edit object/clip --add other@1:{box}",
    "carq train --task vis --dataset object/clip --steps 20 -o run",
)


def measure_process(
    arguments: Sequence[object], directory: Path | None = None
) -> resource.struct_rusage:
    """Run Python with `arguments` in `directory`, and return its resource usage."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(
        command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{shlex.join(command)} failed")
    return usage


def report_commands(commands: Sequence[str], directories: Sequence[Path], **fields: str) -> None:
    """Print a table row for each shell command or Python expression, run in each directory."""
    for template in commands:
        command = template.format(**fields)
        if command.startswith("carq "):
            arguments = ["-m", "carq_cli", *shlex.split(command)[1:]]
        else:
            arguments = ["-c", f"import av, carq_cli as carq; {command}"]
        usages = (measure_process(arguments, directory) for directory in directories)
        cells = [f"{u.ru_utime + u.ru_stime:.1f} s, {u.ru_maxrss >> 10} MiB" for u in usages]
        print(f"| `{template}` | {' | '.join(cells)} |", flush=True)


def create_inputs(
    root: Path, frame_counts: Sequence[int], write_input: Callable[[Path, int], object]
) -> list[Path]:
    """Return a new directory under `root` for each frame count, filled by `write_input`."""
    directories = [root / str(count) for count in frame_counts]
    for directory, count in zip(directories, frame_counts, strict=True):
        directory.mkdir()
        write_input(directory, count)
    print(f"| Command | {' | '.join(f'{count} frames' for count in frame_counts)} |")
    return directories


def write_result(directory: Path, frame_count: int) -> None:
    """Write a generated result of `frame_count` frames to `directory`/result."""
    video = generate_video(frame_count)
    formats.write("coco-video", video, directory / "result")


def find_largest_box(video: Path, output: Path) -> str:
    """Return the box of the largest object in the first frame of `video`, as in `--object`."""
    clip = write_looped_clip(video, output / "first.mp4", 1)
    # A child's peak memory starts from its parent's, so this process must load no model.
    measure_process(["-m", "carq_cli", "segment", clip, "-o", output])
    masks = carq.read(output / "first")[0].frames[0].masks.values()
    return ",".join(map(str, compute_bounding_box(max(masks, key=lambda mask: mask.area))))


def main(root: Path) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kind", choices=["results", "footage"])
    parser.add_argument("video", type=Path, nargs="?")
    parser.add_argument("--frames", type=int, nargs="+")
    arguments = parser.parse_args()
    if arguments.kind == "results":
        frame_counts = arguments.frames or [300, 108_000]
        report_commands(RESULT_COMMANDS, create_inputs(root, frame_counts, write_result))
        return
    directories = create_inputs(
        root,
        arguments.frames or [4, 24],
        lambda directory, count: write_looped_clip(arguments.video, directory / "clip.mp4", count),
    )
    report_commands(FOOTAGE_COMMANDS, directories, box=find_largest_box(arguments.video, root))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
