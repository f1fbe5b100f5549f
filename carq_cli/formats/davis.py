"""DAVIS: one palette PNG per frame, whose palette indices are the object ids."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.errors import WarningCallback
from carq_cli.formats import png
from carq_cli.labels import filenames
from carq_cli.labels.constraints import OverlapResolver, compact_ids, select_thing_tracks

VOID_ID = 255
OBJECT_CATEGORY = Category(1, "object")
MAX_BENCHMARK_OBJECTS = 20
STEM_PATTERN = "{:05d}"


def read_davis(directory: Path, size: tuple[int, int] | None = None) -> Video:
    """Read the sequence in `directory`, whose PNGs must have `size` (width, height) if it is
    given."""
    return from_label_maps(directory, *png.read_directory(directory, size))


def from_label_maps(directory: Path, size: tuple[int, int], frames: Sequence[Frame]) -> Video:
    """Build a video named after `directory` from decoded `frames`. `VOID_ID` is a crowd track."""
    tracks = {
        key: Track(key, OBJECT_CATEGORY.id, iscrowd=key == VOID_ID)
        for key in png.collect_ids(frames)
    }
    return Video(directory.resolve().name, *size, [OBJECT_CATEGORY], tracks, frames)


def write_davis(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write the labelled frames of `video` as PNGs in `path`/<video name>/.

    Stuff is dropped, crowds become `VOID_ID`, and only the 254 objects with the highest scores are
    kept. If an id exceeds `MAX_BENCHMARK_OBJECTS`, all are renumbered from 1.
    """
    tracks = select_thing_tracks(video, on_warning)
    objects = sorted((k for k in tracks if not tracks[k].iscrowd), key=lambda k: -tracks[k].score)
    if len(objects) >= VOID_ID:
        on_warning(
            f"holds {VOID_ID - 1} objects, so the {len(objects) - VOID_ID + 1} lowest scores "
            "are dropped"
        )
    if len(objects) > MAX_BENCHMARK_OBJECTS:
        on_warning(f"the DAVIS benchmark refuses more than {MAX_BENCHMARK_OBJECTS} objects")
    ids = compact_ids(objects[: VOID_ID - 1], MAX_BENCHMARK_OBJECTS)
    if any(key != index for key, index in ids.items()):
        on_warning("numbers the tracks again from 1")
    ids |= {key: VOID_ID for key, track in tracks.items() if track.iscrowd}
    owners = OverlapResolver({key: tracks[key] for key in ids}, on_warning)
    directory = path / filenames.get_directory_name(video)
    directory.mkdir(parents=True)
    for frame, stem in filenames.iter_frames_with_stems(video, STEM_PATTERN):
        masks = ((ids[key], mask) for key, mask in owners(frame).items())
        png.save_label_map(directory / f"{stem}.png", video, np.uint8, masks)
