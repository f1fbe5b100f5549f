"""Model-label excerpts of real videos for the propagator, as `carq segment --refine` does.

python weights/label_footage.py MODEL FOOTAGE OUTPUT_DIRECTORY

MODEL detects the objects and SAM 2.1 propagates their masks. Each excerpt becomes a result in
OUTPUT_DIRECTORY. The script resumes when run again.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import carq_cli


class Excerpt(NamedTuple):
    """Every `stride`-th frame of a video from `start` to `end` seconds, labelled for `classes`."""

    file_name: str
    start: float
    end: float
    stride: int
    classes: str


EXCERPTS = (
    Excerpt("sam2-dog.mp4", 0, 4.8, 3, "person,dog"),
    Excerpt("udacity-highway-1.mp4", 3, 8.8, 4, "car,truck"),
    Excerpt("sports2d-park.mp4", 1.6, 7, 4, "person"),
    Excerpt("intel-people.mp4", 9.2, 12.4, 1, "person"),
)


def main(model: str, footage_directory: Path, output_directory: Path) -> None:
    for excerpt in EXCERPTS:
        [outcome] = carq_cli.segment(
            footage_directory / excerpt.file_name,
            output_directory,
            preview=False,
            model=model,
            refine=True,
            classes=excerpt.classes.split(","),
            start=excerpt.start,
            end=excerpt.end,
            stride=excerpt.stride,
        )
        if outcome.error:
            sys.exit(f"{excerpt.file_name}: {outcome.error}")
        print(excerpt.file_name, outcome.status, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
