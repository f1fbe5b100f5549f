"""Train the `dinov2` model on COCO and model-labelled footage, and score it on unseen video.

    python benchmarks/generalization.py DATA LABELS WORK [--device D]

DATA holds coco/, footage/, davis/, mot15/ and kitti-mots/. LABELS holds the results that
weights/label_footage.py writes. The run is kept in WORK, and resumes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import labelled_clips as clips
from accuracy import DAVIS_SEQUENCES, round_scores, run_carq_json

from carq_cli import datasets, evaluation
from carq_cli.checkpoints.load import load_network
from carq_cli.media.frames import open_annotated_source
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

TEST_SETS = (
    ("mot15", "TUD-Stadtmitte", 3),
    ("kitti-mots", "0017", 2),
    ("davis", DAVIS_SEQUENCES, 4),
)
"""The dataset, its sequences, and the stride at which they are annotated and scored."""


def link_training_set(root: Path, labels_directory: Path, directory: Path) -> None:
    """Fill `directory` with a subdirectory for each COCO file and each result, with its footage."""
    coco_files = root.glob("coco/annotations/instances_*.json")
    footage_by_labels = dict.fromkeys(coco_files, root / "coco/images") | {
        path: root / "footage" / f"{path.parent.name}.mp4"
        for path in labels_directory.glob("*/annotations.json")
    }
    for index, (path, footage) in enumerate(sorted(footage_by_labels.items())):
        (subdirectory := directory / str(index)).mkdir(parents=True)
        (subdirectory / "annotations.json").write_bytes(path.read_bytes())
        (subdirectory / footage.name).symlink_to(footage.absolute())


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    training_set, run = arguments.work / "coco-and-footage", arguments.work / "runs/general"
    if not training_set.exists():
        link_training_set(arguments.root, arguments.labels, training_set)
    if not (run / "model.safetensors").exists():
        options = "--config", Path(__file__).with_suffix(".toml"), "--device", arguments.device
        run_carq_json("train", "--dataset", training_set, *options, "-o", run)

    network = load_network(str(run))
    for name, sequences, stride in TEST_SETS:
        dataset = datasets.load(name, arguments.root / name, sequences=sequences.split(","))
        settings = Settings(dataset.task, stride=stride)
        settings = evaluation.build_settings(dataset, network.config.categories, settings)
        annotator = Annotator(settings, arguments.device, network)
        videos = [
            clips.annotate_source(annotator, open_annotated_source(x)) for x in dataset.videos
        ]
        truths = [replace(x, frames=list(x.frames)[::stride]) for x in dataset.videos]
        report = evaluation.score(replace(dataset, videos=truths), videos)
        print(name, round_scores(report.scores), flush=True)
        for subset_name, scores in report.per_class.items():
            print("   ", subset_name, round_scores(scores))


if __name__ == "__main__":
    main()
