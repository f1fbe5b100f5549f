"""Loading of a dataset, given a benchmark's name or the path of an annotation file."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from carq_cli.annotations import Task
from carq_cli.datasets import davis, synthetic, user
from carq_cli.datasets.benchmarks import BENCHMARK_LAYOUTS, SPLITS
from carq_cli.datasets.dataset import METRIC_BY_TASK, Dataset, is_selected
from carq_cli.errors import CarqError, UsageError
from carq_cli.formats.video_collection import check_results_finished

__all__ = ["DATASET_NAMES", "Dataset", "load"]


DATASET_NAMES = (*BENCHMARK_LAYOUTS, "synthetic")


def load(
    name_or_file: str,
    root: Path | None = None,
    split: str = "val",
    sequences: Sequence[str] = (),
    task: Task | None = None,
    prompted: bool = False,
) -> Dataset:
    """Load the ground truth of a dataset. Its frame images need not exist.

    Args:
        name_or_file: One of `DATASET_NAMES`, or the path of annotations in any readable format.
        root: A benchmark's directory, or the directory of an annotation file's frames.
        split: "train", "val" or "test".
        sequences: The video names to load; empty for all. A benchmark's other splits are
            searched for those that are not in `split`.
        task: Selects a synthetic dataset, or overrides the task inferred from a file.
        prompted: Selects the ground truth of DAVIS's semi-supervised task.
    """
    split = "val" if split == "valid" else split
    if split not in SPLITS:
        raise UsageError(f"--split must be train, val or test, not {split}")
    if task is not None and task not in METRIC_BY_TASK:
        raise UsageError("--task must be vis, vps or mots")
    if name_or_file in BENCHMARK_LAYOUTS:
        dataset = _load_benchmark(name_or_file, root, split, sequences, prompted)
    elif name_or_file == "synthetic":
        dataset = _load_synthetic(task or "vis", split)
    elif (path := Path(name_or_file)).exists() or path.suffix or len(path.parts) > 1:
        check_results_finished(path)
        dataset = user.read_dataset(path, root, task, split)
    else:
        raise UsageError(
            f"there is no dataset {name_or_file}; give a file or one of {', '.join(DATASET_NAMES)}"
        )
    videos = [video for video in dataset.videos if is_selected(video.name, sequences)]
    if missing := set(sequences) - {video.name for video in videos}:
        raise CarqError(f"{name_or_file}: has no sequence {', '.join(sorted(missing))}")
    if not videos:
        raise CarqError(f"{name_or_file}: its {split} split has no videos")
    return replace(dataset, videos=videos)


def _load_synthetic(task: Task, split: str) -> Dataset:
    """Generate `split` of the built-in synthetic dataset for `task`."""
    videos, metric = synthetic.generate_split(task, split), METRIC_BY_TASK[task]
    categories = videos[0].categories
    return Dataset("synthetic", task, metric, categories, videos, split, is_benchmark=True)


def _load_benchmark(
    name: str, root: Path | None, split: str, sequences: Sequence[str], prompted: bool
) -> Dataset:
    """Load the benchmark `name` from `root`, or else from $CARQ_DATASETS or ./datasets."""
    layout, warnings = BENCHMARK_LAYOUTS[name], []
    if prompted and name == "davis":
        layout = layout._replace(read_split=partial(davis.read_dataset, prompted=True))
    if split not in layout.splits:
        split, warnings = "train", [f"{name} has no val split, so this is its train split"]
    directories = [root, root / name] if root else [Path("datasets", name)]
    if not root and (datasets_root := os.environ.get("CARQ_DATASETS")):
        directories.insert(0, Path(datasets_root, name))
    for directory in directories:
        read_split = partial(layout.read_split, directory)
        if dataset := _read_splits(read_split, split, layout.splits, sequences):
            warnings += dataset.warnings
            return replace(dataset, name=name, is_benchmark=True, warnings=warnings)
    requested = f"sequence {', '.join(sequences)}" if sequences else f"{split} split"
    searched = " or ".join(map(str, directories))
    error = CarqError(f"{name}: found no {requested} in {searched}. To get it:")
    for line in layout.list_instructions(split, directories[0]):
        error.add_note(line)
    raise error


def _read_splits(
    read_split: Callable[[str, Collection[str]], Dataset | None],
    split: str,
    all_splits: Sequence[str],
    sequences: Sequence[str],
) -> Dataset | None:
    """Read all of `split`, or only `sequences`, searching `split` first and then `all_splits`.

    Returns None if `split` is absent, or if none of `sequences` is found.
    """
    if not sequences:
        dataset = read_split(split, ())
        return dataset and replace(dataset, split=split)
    dataset, missing = None, set(sequences)
    for split_name in dict.fromkeys([split, *all_splits]):
        if not (missing and (subset := read_split(split_name, missing)) and subset.videos):
            continue
        missing -= {video.name for video in subset.videos}
        if dataset is None:
            dataset = replace(subset, split=split_name)
        elif dataset.is_labelled != subset.is_labelled:
            raise UsageError("--sequences mixes labelled and unlabelled sequences")
        else:
            videos = [*dataset.videos, *subset.videos]
            dataset = replace(dataset, videos=videos, split=f"{dataset.split}+{split_name}")
    return dataset
