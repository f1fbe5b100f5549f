"""Fine-tune a new class on six frames of a DAVIS sequence. Measure time, recall and false tracks.

CARQ_DATASETS=DATA python benchmarks/fine_tuning.py OUT [--sequence camel] [--stride N] [OPTION...]

Training uses every fifth of the first 30 frames. The later frames and the other nine sequences are
then annotated with --stride. Other options, such as --keep-classes, go to `carq train`.
The second camel of `camel` has no label, so the frames with two or more objects are counted.
"""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from accuracy import DAVIS_SEQUENCES, run_carq_json

from carq_cli import datasets, formats
from carq_cli.annotations import Category, Track
from carq_cli.mask import compute_mask_iou
from carq_cli.media.frames import open_annotated_source
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

TRAINING_FRAMES, FIRST_TEST_FRAME = slice(0, 30, 5), 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sequence", default="camel")
    parser.add_argument("--stride", type=int, default=5)
    options, train_options = parser.parse_known_args()
    name, run = options.sequence, options.out / "run"
    videos = {
        v.name: v for v in datasets.load("davis", sequences=DAVIS_SEQUENCES.split(",")).videos
    }

    frames = [videos[name].frames[t] for t in range(FIRST_TEST_FRAME)[TRAINING_FRAMES]]
    labels = replace(
        videos[name],
        categories=[Category(1, name)],
        tracks={1: Track(1, 1)},
        frames=[replace(f, masks={1: f.masks[1]} if 1 in f.masks else {}) for f in frames],
    )
    formats.write("coco-video", labels, options.out / "labels")
    data = "--dataset", options.out / "labels", "--root", labels.source
    before, start = os.times(), time.monotonic()
    summary = run_carq_json(
        "train", "--task", "vis", *data, "-o", run, "--overwrite", *train_options
    )
    wall, cpu = time.monotonic() - start, sum(os.times()[2:4]) - sum(before[2:4])
    print(f"trained in {wall:.0f} s, {cpu:.0f} s of CPU, {summary['step']} steps")
    print("validation:", summary["per_class"])

    annotator = Annotator(Settings(model=str(run)))
    [id] = [category.id for category in annotator.categories if category.name == name]
    for truth in videos.values():
        indices = range(
            FIRST_TEST_FRAME if truth.name == name else 0, len(truth.frames), options.stride
        )
        truth = replace(truth, frames=[truth.frames[t] for t in indices])
        with annotator.annotate(open_annotated_source(truth)) as video:
            ids = {track.id for track in video.tracks.values() if track.category_id == id}
            ious = [
                max(
                    (
                        compute_mask_iou([f.masks[k]], [true.masks[1]]).item()
                        for k in ids & {*f.masks}
                    ),
                    default=0,
                )
                for f, true in zip(video.frames, truth.frames, strict=True)
                if truth.name == name and 1 in true.masks
            ]
            crowded_count = sum(len(ids & {*f.masks}) > 1 for f in video.frames)
        line = f"{truth.name:15} {len(ids)} {name} tracks, {len(video.tracks) - len(ids)} others"
        if ious:
            recalled = sum(x > 0.5 for x in ious)
            line += f"; detected in {recalled} of {len(ious)} later frames"
            line += f", J {100 * fmean(ious):.1f}"
            line += f"; two or more in {crowded_count}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
