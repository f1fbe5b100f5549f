"""Loading a recipe's dataset and splitting it into training and held-back data."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from carq_cli import datasets
from carq_cli.annotations import Frame, Task, Video
from carq_cli.datasets import Dataset
from carq_cli.errors import CarqError
from carq_cli.labels.constraints import require_masks
from carq_cli.sources.pairing import align_with_source
from carq_cli.training.data.corpus import DatasetCorpus, SyntheticCorpus
from carq_cli.training.data.sampling import Corpus
from carq_cli.training.recipe import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSplits:
    """The training corpus, a digest of its labels, and the data that the model is evaluated on."""

    corpus: Corpus
    fingerprint: str
    validation_dataset: Dataset | None
    """The dataset that the model is scored on."""
    held_back: Corpus | None = None
    """The validation frames for early stopping. None for a named benchmark's split."""
    held_back_fingerprint: str = ""

    @property
    def cache_name(self) -> str:
        """The feature cache's directory name. A run may resume with other held-back data."""
        return self.fingerprint + self.held_back_fingerprint[:16]


def load_splits(recipe: Recipe, cache_directory: Path) -> DataSplits:
    """Load and split the data of `recipe`, extracting video frames into `cache_directory`."""
    root, task = Path(recipe.root) if recipe.root else None, recipe.task
    validation = _load_validation_dataset(recipe, root)
    if recipe.dataset == "synthetic":
        return DataSplits(SyntheticCorpus(task), "synthetic", validation)
    dataset = select_labelled_frames(datasets.load(recipe.dataset, root, "train", task=task), task)
    fingerprint = compute_dataset_digest(dataset, task)
    if recipe.dataset in datasets.DATASET_NAMES:
        return DataSplits(DatasetCorpus(dataset, task, cache_directory), fingerprint, validation)
    ignore_unlabelled = recipe.loss.unlabelled == "ignore"
    if validation is None:
        dataset, validation = split_held_back(dataset, recipe.hold_back)
    corpus = DatasetCorpus(dataset, task, cache_directory, ignore_unlabelled)
    if validation is None or recipe.validation in datasets.DATASET_NAMES:
        log.info("learning from all %d labelled frames", sum(corpus.frame_counts))
        return DataSplits(corpus, fingerprint, validation)
    held_back = DatasetCorpus(
        select_labelled_frames(validation, task),
        task,
        cache_directory,
        ignore_unlabelled,
        corpus.categories,
    )
    log.info(
        "learning from %d frames, holding back %d",
        sum(corpus.frame_counts),
        sum(held_back.frame_counts),
    )
    return DataSplits(
        corpus, fingerprint, validation, held_back, compute_dataset_digest(validation, task)
    )


def _load_validation_dataset(recipe: Recipe, root: Path | None) -> Dataset | None:
    """Load `recipe.validation`, or else the dataset's own labelled validation split, if any.

    A named dataset's split is limited to about as many frames as the run has samples.
    """
    if recipe.validation:
        return datasets.load(recipe.validation, root, "val", task=recipe.task)
    try:
        dataset = datasets.load(recipe.dataset, root, "val", task=recipe.task)
    except CarqError:  # Users often download only the training split.
        return None
    if dataset.is_benchmark and not dataset.is_labelled:
        log.info("%s's validation labels are withheld, so this run is not scored", dataset.name)
    if not (dataset.is_labelled and dataset.split == "val"):
        return None
    if recipe.dataset in datasets.DATASET_NAMES and not recipe.min_epochs:
        return _limit_videos(dataset, recipe.steps * recipe.batch)
    return dataset


def _limit_videos(dataset: Dataset, frame_count: int) -> Dataset:
    """Return `dataset` with the fewest leading videos that have at least `frame_count` frames."""
    totals = np.cumsum([len(video.frames) for video in dataset.videos])
    if (video_count := int(np.searchsorted(totals, frame_count)) + 1) < len(totals):
        log.info(
            "this run is short, so it is scored on %d of %d validation videos; "
            "`carq eval` scores all of them",
            video_count,
            len(totals),
        )
    return replace(dataset, videos=dataset.videos[:video_count])


def select_labelled_frames(dataset: Dataset, task: Task) -> Dataset:
    """Return `dataset` with only its labelled frames. Raise if it has no masks for `task`.

    A frame in which an object has only a click is dropped, because its background is unknown.
    """
    videos = []
    for video in dataset.videos if dataset.is_labelled else ():
        if frames := [
            frame
            for frame in video.frames
            if frame.labelled and frame.points.keys() <= frame.masks.keys()
        ]:
            videos.append(replace(video, frames=frames))
    category_ids = {c.id for c in dataset.categories if c.isthing or task == "vps"}
    if not category_ids & _count_masks_by_category(videos).keys():
        for video in dataset.videos:
            require_masks(video, dataset.name)
        raise CarqError(f"{dataset.name}: has no masks to train on for --task {task}")
    if names_without_source := [video.name for video in videos if video.source is None]:
        raise CarqError(
            f"{dataset.name}: the images of {names_without_source[0]} were not found; give --root"
        )
    return replace(dataset, videos=[align_with_source(video) for video in videos])


def _count_masks_by_category(videos: Iterable[Video]) -> Counter[int]:
    """Count the non-crowd masks in `videos` by category id."""
    tracks = (video.tracks[id] for video in videos for f in video.frames for id in f.masks)
    return Counter(track.category_id for track in tracks if not track.iscrowd)


def split_held_back(dataset: Dataset, fraction: float) -> tuple[Dataset, Dataset | None]:
    """Split `dataset` into training data and about `fraction` of held-back frames.

    Whole videos are held back if there are enough, otherwise the end of each video. The second
    result is None if there is too little data.
    """
    videos = dataset.videos
    whole_videos = [
        (index, 0) for index in np.random.default_rng(0).permutation(len(videos)).tolist()
    ]
    video_ends = [
        (index, round((1 - fraction) * len(video.frames))) for index, video in enumerate(videos)
    ]
    frame_budget = fraction * sum(len(video.frames) for video in videos)
    for suffixes in (whole_videos, video_ends) if frame_budget >= 1 else ():
        training, held_back = _take_video_suffixes(videos, suffixes, frame_budget)
        if (
            _count_masks_by_category(held_back)
            and sum(len(video.frames) for video in held_back) >= frame_budget / 2
        ):
            return replace(dataset, videos=training), replace(dataset, videos=held_back)
    return dataset, None


def _take_video_suffixes(
    videos: Sequence[Video], suffixes: list[tuple[int, int]], frame_budget: float
) -> tuple[list[Video], list[Video]]:
    """Remove about `frame_budget` frames from `videos`. Return the remainder and the removed parts.

    `suffixes` lists the candidates as (video index, start position). One that holds the last masks
    of a class is skipped.
    """
    remaining_counts, remaining, taken = _count_masks_by_category(videos), list(videos), []
    for index, start in suffixes:
        suffix = _replace_frames(videos[index], videos[index].frames[start:])
        mask_counts, frame_count = _count_masks_by_category([suffix]), len(suffix.frames)
        if 0 < frame_count <= 1.5 * frame_budget and all(
            remaining_counts[id] > count for id, count in mask_counts.items()
        ):
            remaining_counts = remaining_counts - mask_counts
            frame_budget = frame_budget - frame_count
            remaining[index] = _replace_frames(videos[index], videos[index].frames[:start])
            taken.append(suffix)
    return [video for video in remaining if video.frames], taken


def _replace_frames(video: Video, frames: Sequence[Frame]) -> Video:
    """Return `video` with only `frames` and the tracks that occur in them."""
    ids = {id for frame in frames for id in (*frame.masks, *frame.boxes)}
    return replace(video, frames=frames, tracks={id: video.tracks[id] for id in sorted(ids)})


def compute_dataset_digest(dataset: Dataset, task: Task) -> str:
    """Return the SHA-256 of the labels of `dataset` for `task`.

    Runs store it in `run.json`, so the hashed representation must not change.
    """
    classes = [(c.id, c.name) for c in dataset.categories if c.isthing or task == "vps"]
    digest = hashlib.sha256(repr(classes).encode())
    for video in dataset.videos:
        for frame in video.frames:
            tracks = [(video.tracks[id], mask) for id, mask in frame.masks.items()]
            objects = [(t.id, t.category_id, t.iscrowd, mask.counts) for t, mask in tracks]
            boxes = [tuple(box) for box in frame.boxes.values()]
            digest.update(repr((video.name, frame.index, objects, boxes)).encode())
    return digest.hexdigest()
