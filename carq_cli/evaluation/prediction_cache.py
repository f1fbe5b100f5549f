"""Saving of a model's predictions during evaluation, so that they can be scored again."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from carq_cli import formats
from carq_cli.annotations import Video
from carq_cli.datasets import Dataset
from carq_cli.errors import CarqError
from carq_cli.formats.discovery import find_label_paths
from carq_cli.labels.filenames import get_directory_name
from carq_cli.storage.files import EDITS_DIRECTORY, RECORD_PATH


def check_output_directory(dataset: Dataset, output_directory: Path, overwrite: bool) -> None:
    """Raise CarqError if predictions in `output_directory` would replace or shadow other data.

    `overwrite` permits replacing earlier predictions, but never the ground truth of `dataset` or a
    result of `carq segment` or `carq edit`.
    """
    label_paths = [] if dataset.is_benchmark else find_label_paths(Path(dataset.name))
    truth_paths = {path.resolve() for path in label_paths}
    truth_directories = {path.parent for path in truth_paths}
    for path in (_get_output_path(video, output_directory) for video in dataset.videos):
        if path.resolve() in truth_paths or path.parent.resolve() in truth_directories:
            raise CarqError(f"{path.parent}: holds the ground truth; give another -o")
        if any((path.parent / name).exists() for name in (RECORD_PATH, EDITS_DIRECTORY)):
            raise CarqError(f"{path.parent}: is a result of segment or edit; give another -o")
        if path.exists() and not overwrite:
            raise CarqError(f"{path}: exists; give another -o, or --overwrite")


def _get_output_path(video: Video, output_directory: Path) -> Path:
    """Return the path of the COCO video JSON file for `video` under `output_directory`."""
    return output_directory / get_directory_name(video) / formats.WRITERS["coco-video"].output_name


def save_predictions(predictions: Iterable[Video], output_directory: Path) -> Iterator[Video]:
    """Write each of `predictions` to a subdirectory of `output_directory`, then yield it."""
    for video in predictions:
        formats.write("coco-video", video, _get_output_path(video, output_directory).parent)
        yield video
