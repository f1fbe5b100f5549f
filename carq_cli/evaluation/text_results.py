"""The reader of results in MOTS text or a MOT box table. Neither format lists empty frames."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from carq_cli import formats
from carq_cli.annotations import Category, Frame, Video
from carq_cli.classes import find_categories
from carq_cli.datasets.dataset import Dataset
from carq_cli.datasets.mots import replace_tracks_with_boxes
from carq_cli.errors import CarqError
from carq_cli.evaluation.source_validation import check_result_source
from carq_cli.formats import mot, mots
from carq_cli.formats.tables import read_table
from carq_cli.labels.sparse_frames import compute_stride

TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
_CARQ_FILE_NAMES = {formats.WRITERS[name].output_name for name in ("mots", "mot")}


def read_text_results(dataset: Dataset, truth: Video, path: Path) -> Video:
    """Read the prediction for `truth` from `path`, with the frames that the tracker processed.

    Those frames come from carq's annotations.json beside `path`, or else from the rows' stride.
    """
    length = truth.frames[-1].index + 1 if truth.frames else 0
    frame_count = length if dataset.is_benchmark and not truth.open_ended else None
    if mots.is_mots_text(path):
        # carq's mots.txt numbers frames from 0 for every dataset.
        first_frame_number = 0 if path.name == "mots.txt" else dataset.first_frame_number
        video = mots.read_rows(path, first_frame_number, frame_count, (truth.width, truth.height))
    else:
        video = _read_boxes(dataset, truth, path, frame_count)
    listed = {frame.index: frame for frame in video.frames if frame.masks or frame.boxes}
    json_path = path.with_name(formats.WRITERS["coco-video"].output_name)
    if path.name in _CARQ_FILE_NAMES and json_path.is_file():
        json_video, *_ = formats.read(json_path)
        check_result_source(dataset, truth, json_video, json_path, has_stored_name=True)
        indices = sorted({frame.index for frame in json_video.frames} | listed.keys())
    else:
        name = path.resolve().parent.name if path.name in _CARQ_FILE_NAMES else path.stem
        renamed = replace(video, name=name, source=None, footage=None)
        check_result_source(dataset, truth, renamed, path, has_stored_name=False)
        indices = _select_frames(sorted(listed), (frame.index for frame in truth.frames))
    return replace(video, frames=[listed.get(index) or Frame(index, {}) for index in indices])


def _read_boxes(dataset: Dataset, truth: Video, path: Path, frame_count: int | None) -> Video:
    """Read the box table `path` onto the frames of `truth`, with no confidence threshold."""
    table = read_table(path, frame_count)
    if table.rows and dataset.metric != "boxes":
        raise CarqError(f"{path}: has boxes, but {dataset.name} is scored on masks")
    rows = table.rows
    if dataset.distractor_classes and len({row.class_id for row in rows}) > 1:
        categories = [Category(id, name) for id, name in table.class_names.items()]
        if not (class_ids := {c.id for c in find_categories(mot.PEDESTRIAN.name, categories)}):
            raise CarqError(
                f"{path}: has several classes, but {dataset.name} scores only pedestrians; "
                "remove the rows of the other classes"
            )
        rows = [row for row in rows if row.class_id in class_ids]
    return replace_tracks_with_boxes(replace(truth, categories=dataset.categories), rows)


def _select_frames(listed: Sequence[int], labelled: Iterable[int]) -> list[int]:
    """Return the `listed` frame indices, and the `labelled` ones that lie on their stride."""
    stride, offset = (compute_stride(listed), listed[0]) if len(listed) > 2 else (1, 0)
    return sorted({*listed, *(index for index in labelled if not (index - offset) % stride)})
