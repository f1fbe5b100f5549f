"""Score published results with carq and with TrackEval, and compare the scores and times.

    python benchmarks/metrics.py DATA

DATA holds kitti-mots/, mots20/ and davis/ as downloaded, and results/ with Track R-CNN's in
kitti-mots-track-rcnn/ and mots20-track-rcnn/ and RVOS's in davis-rvos/. Times include reading the
files, not importing. The exit status is 1 if a score differs by more than 0.01.
"""

import argparse
import contextlib
import io
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import trackeval

from carq_cli import datasets, evaluation

RESULT_DIRECTORIES = {
    "kitti-mots": "kitti-mots-track-rcnn",
    "mots20": "mots20-track-rcnn",
    "davis": "davis-rvos",
}
TRACKEVAL_NAMES = {
    **{name: name for name in ("HOTA", "DetA", "AssA", "IDF1", "J&F")},
    **{"sMOTA": "sMOTSA", "MOTA": "MOTSA", "IDSW": "IDS", "J-Mean": "J", "F-Mean": "F"},
}


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return `function(*arguments)`, and its minimum CPU seconds over up to five runs."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 3:
        start = time.process_time()
        result = function(*arguments)
        times.append(time.process_time() - start)
    return result, min(times)


def score_with_carq(name: str, root: Path, results: Path) -> tuple[datasets.Dataset, dict]:
    """Return the dataset `name` in `root`, and carq's scores of `results` by class."""
    dataset = datasets.load(name, root)
    report = evaluation.score(dataset, evaluation.read_results(dataset, results))
    return dataset, dict(report.per_class) or {"general": report.scores}


def score_with_trackeval(dataset: datasets.Dataset, root: Path, results: Path) -> dict:
    """Return TrackEval's scores of `results` by class, for `dataset` in `root`."""
    config = {
        "GT_FOLDER": str(root),
        "TRACKERS_FOLDER": str(results.parent),
        "TRACKERS_TO_EVAL": [results.name],
        "TRACKER_SUB_FOLDER": "",
        "SEQ_INFO": {video.name: len(video.frames) for video in dataset.videos},
    }
    metrics = [trackeval.metrics.HOTA(), trackeval.metrics.CLEAR(), trackeval.metrics.Identity()]
    if dataset.name == "kitti-mots":
        layout = {"GT_LOC_FORMAT": "{gt_folder}/instances_txt/{seq}.txt"}
        reader = trackeval.datasets.KittiMOTS(config | layout)
    elif dataset.name == "mots20":
        layout = {"GT_FOLDER": str(root / "train"), "SKIP_SPLIT_FOL": True}
        reader = trackeval.datasets.MOTSChallenge(config | layout)
    else:
        layout = {"GT_FOLDER": str(root / "Annotations_unsupervised" / "480p")}
        reader, metrics = trackeval.datasets.DAVIS(config | layout), [trackeval.metrics.JAndF()]
    names, classes = [metric.get_name() for metric in metrics], reader.class_list
    sequences = {
        sequence: trackeval.eval.eval_sequence(
            sequence, reader, results.name, classes, metrics, names
        )
        for sequence in reader.seq_list
    }
    scores: dict[str, dict[str, float]] = {name: {} for name in classes}
    for name, class_scores in scores.items():
        for metric, key in zip(metrics, names, strict=True):
            pooled = metric.combine_sequences(
                {s: result[name][key] for s, result in sequences.items()}
            )
            for field in pooled.keys() & TRACKEVAL_NAMES.keys():
                class_scores[TRACKEVAL_NAMES[field]] = np.mean(pooled[field]) * (
                    1 if field == "IDSW" else 100
                )
    return scores


def compare_scores(data: Path) -> float:
    """Print a row for each result in `data`, and return the largest difference in any score."""
    print("| Results | carq's scores | Largest difference | carq, s | TrackEval, s | Ratio |")
    print("| --- " * 6 + "|")
    max_difference = 0.0
    for name, directory in RESULT_DIRECTORIES.items():
        paths = data / name, data / "results" / directory
        (dataset, actual), carq_time = time_call(score_with_carq, name, *paths)
        with contextlib.redirect_stdout(io.StringIO()):
            expected, trackeval_time = time_call(score_with_trackeval, dataset, *paths)
        difference = max(
            abs(actual[c][key] - value) for c in expected for key, value in expected[c].items()
        )
        scores = "; ".join(
            f"{c}: "
            + ", ".join(f"{k} {round(v, 3)}" for k, v in actual[c].items() if k in expected[c])
            for c in expected
        ).removeprefix("general: ")
        times = f"{carq_time:.2f} | {trackeval_time:.2f} | {carq_time / trackeval_time:.2f}"
        print(f"| {directory} | {scores} | {difference:.0e} | {times} |", flush=True)
        max_difference = max(max_difference, difference)
    return max_difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    cv2.setNumThreads(1)
    sys.exit(int(compare_scores(data) > 0.01))


if __name__ == "__main__":
    main()
