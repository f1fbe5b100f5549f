"""Scoring of predictions, from a model or from files, against a dataset."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from carq_cli.datasets import Dataset
from carq_cli.evaluation import semi_supervised
from carq_cli.evaluation.coco_results import adapt_to_image_results
from carq_cli.evaluation.inference import build_settings, predict_videos
from carq_cli.evaluation.results import read_results
from carq_cli.evaluation.scoring import Report, score

if TYPE_CHECKING:
    from carq_cli.stream.annotator import Annotator

__all__ = [
    "Report",
    "adapt_to_image_results",
    "build_settings",
    "evaluate",
    "predict_videos",
    "read_results",
    "score",
    "semi_supervised",
]


def evaluate(
    dataset: Dataset, annotator: "Annotator", progress: Callable[[int], None] | None = None
) -> Report:
    """Run `annotator` on each video of `dataset`, and score its predictions.

    Create `annotator` with `build_settings` to follow the dataset's protocol. `progress` is called
    with the total number of frames done.
    """
    return score(dataset, predict_videos(dataset, annotator, progress))
