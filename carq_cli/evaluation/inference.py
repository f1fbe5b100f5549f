"""Inference on a dataset's videos, through the same code path as `carq segment`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from carq_cli.annotations import Category, Task, Video
from carq_cli.classes import map_classes, normalize_class_name
from carq_cli.datasets import Dataset, synthetic
from carq_cli.datasets.dataset import get_first_frame_path
from carq_cli.errors import CarqError
from carq_cli.media.frames import open_annotated_source
from carq_cli.segmenters.classes import MOTS_CLASSES
from carq_cli.settings import Settings
from carq_cli.sources.pairing import align_with_source
from carq_cli.sources.provenance import explain_missing_source
from carq_cli.storage.files import read_json

if TYPE_CHECKING:
    from carq_cli.stream.annotator import Annotator


class _RecipeTask(msgspec.Struct):
    task: Task


def build_settings(
    dataset: Dataset, model_categories: Sequence[Category] | None, settings: Settings | None = None
) -> Settings:
    """Return `settings` adjusted to the protocol of `dataset` for a model with `model_categories`.

    `model_categories` is None for an open-vocabulary model, which gets the dataset's class names.
    """
    uses_ap_protocol = dataset.is_benchmark and dataset.metric == "ap"
    settings = replace(settings or Settings(dataset.task), benchmark=uses_ap_protocol)
    things = [category for category in dataset.categories if category.isthing]
    if model_categories is None:
        return replace(settings, classes=settings.classes or tuple(c.name for c in things))
    names = (normalize_class_name(category.name) for category in things)
    if settings.task == "mots" and any(name not in MOTS_CLASSES for name in names):
        mapping = map_classes(tuple(model_categories), tuple(things))
        return replace(settings, classes=tuple(c.name for c in model_categories if c.id in mapping))
    return settings


def infer_model_task(model: str) -> Task | None:
    """Return the task that `model` was trained for, from its recipe or its classes, or None."""
    from carq_cli.checkpoints.load import read_model_categories

    if (recipe_path := Path(model, "recipe.json")).is_file():
        return read_json(recipe_path, _RecipeTask).task
    task_by_categories = {value: task for task, value in synthetic.CATEGORIES_BY_TASK.items()}
    return task_by_categories.get(tuple(read_model_categories(model) or ()))


def check_frames_exist(dataset: Dataset) -> None:
    """Raise CarqError if a video of `dataset` lacks its first frame, before inference starts."""
    for video in dataset.videos:
        path = get_first_frame_path(video)
        if path is None or not path.exists():
            cause = f"{path} does not exist" if path else explain_missing_source(video)
            remedy = "Give their directory with --root"
            if dataset.is_benchmark:
                remedy = "Copy or link them there"
            raise CarqError(
                f"{video.name}: the model needs its frames, but {cause}. {remedy}, choose other "
                "videos with --sequences, or score existing predictions with --results"
            )


def orient_to_frames(dataset: Dataset) -> Dataset:
    """Return `dataset` with its labels in the orientation of the decoded frames.

    Labels from other tools may ignore the rotation metadata of an image or a video.
    """
    check_frames_exist(dataset)
    return replace(dataset, videos=[align_with_source(video) for video in dataset.videos])


def predict_videos(
    dataset: Dataset, annotator: "Annotator", on_progress: Callable[[int], object] | None = None
) -> Iterator[Video]:
    """Yield the prediction of `annotator` for each video of `dataset`, in order.

    `on_progress` is called with the number of frames done, summed over the videos.
    """
    check_frames_exist(dataset)
    previous_frame_count = 0

    def report_progress(frame_count: int) -> None:
        """Call `on_progress`, if given, with `frame_count` plus the earlier videos' frames."""
        if on_progress:
            on_progress(previous_frame_count + frame_count)

    for truth in dataset.videos:
        with annotator.annotate(open_annotated_source(truth), progress=report_progress) as video:
            predicted = replace(video, name=truth.name, frames=list(video.frames))
        previous_frame_count += len(truth.frames)
        yield predicted
