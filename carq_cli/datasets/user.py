"""The reader of a user's annotations as a dataset, in any format that carq reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from carq_cli.annotations import Task, Video
from carq_cli.datasets.box_protocol import apply_mot17_protocol
from carq_cli.datasets.dataset import METRIC_BY_TASK, Dataset, Metric, deduplicate_video_names
from carq_cli.datasets.mots import remove_ignore_class
from carq_cli.errors import CarqError
from carq_cli.formats import coco, detect, mots, schema
from carq_cli.formats.detect import LabelFile
from carq_cli.labels.image_labels import unify_categories


class _IdEntry(msgspec.Struct):
    id: schema.Id | None = None


class _IdIndex(msgspec.Struct):
    """The video and image ids of a COCO file."""

    videos: list[_IdEntry] | None = None
    images: list[_IdEntry] | None = None


def read_dataset(path: Path, root: Path | None, task: Task | None, split: str = "val") -> Dataset:
    """Read the annotations at `path`: only `split` if they are divided into splits.

    `root` is the directory of their frames. If `task` is None, it is inferred from the annotations.
    """
    warnings: list[str] = []
    label_files = list(detect.iter_label_files(path, root, warnings.append))
    selected_split = _select_split(path, label_files, split, warnings)
    for file in label_files:
        file.videos = [v for v in file.videos if selected_split in (None, v.info.get("split"))]
    label_files = [file for file in label_files if file.videos]
    if not label_files:
        raise CarqError(f"{path}: holds no videos or images")
    # A list of results refers to the file's own category ids, so `videos_by_id` keeps those.
    unmerged = deduplicate_video_names(v for file in label_files for v in _prepare_videos(file))
    videos, first_file = unify_categories(unmerged), label_files[0]
    metric: Metric | None = None
    if first_file.format == "mot":
        task, metric = "mots", "boxes"
    elif _is_mots(first_file):
        task = task or "mots"
    elif first_file.format == "png" and task is None:
        metric = "jf"
    task = task or _infer_task(videos[0])
    is_mots_text = first_file.format == "mots"
    needs_ids = len(label_files) == 1 and split != "train"
    dataset = Dataset(
        str(path),
        task,
        metric or METRIC_BY_TASK[task],
        videos[0].categories,
        videos,
        split=selected_split,
        first_frame_number=mots.get_first_frame_number(first_file.path) if is_mots_text else 0,
        warnings=list(dict.fromkeys(warnings)),
        videos_by_id=_index_videos_by_id(first_file, unmerged) if needs_ids else {},
    )
    return apply_mot17_protocol(dataset) if metric == "boxes" else dataset


def _select_split(
    path: Path, label_files: Sequence[LabelFile], split: str, warnings: list[str]
) -> str | None:
    """Return the split to read, or None if `label_files` are not divided into splits.

    A missing val split falls back to test, and test to val, with a message appended to `warnings`.
    A missing train split raises CarqError.
    """
    splits = {video.info.get("split") for file in label_files for video in file.videos}
    if len(splits) < 2 or None in splits:
        return None
    if split in splits:
        return split
    if split == "train":
        raise CarqError(f"{path}: has no train split; give the file of the split to use")
    fallback = "test" if split == "val" else "val"
    warnings.append(f"{path} has no {split} split, so this is its {fallback} split")
    return fallback


def _is_mots(file: LabelFile) -> bool:
    """Return whether `file` is MOTS text, or PNG label maps whose track ids are MOTS ids."""
    ids = file.videos[0].tracks
    return file.format == "mots" or (file.format == "png" and mots.are_mots_ids(ids) and bool(ids))


def _prepare_videos(file: LabelFile) -> list[Video]:
    """Return the videos of `file`, paired with their frames and without the MOTS ignore class."""
    videos = file.pair_videos()
    if file.path.name == "mots.txt":
        videos = [replace(video, name=file.path.resolve().parent.name) for video in videos]
    if not _is_mots(file):
        return videos
    return [
        remove_ignore_class(video, [c for c in video.categories if c.id != mots.IGNORE_CLASS])
        for video in videos
    ]


def _infer_task(video: Video) -> Task:
    """Return the task in the stored settings of `video`, or else "vps" if it has stuff classes."""
    settings = video.info.get("settings")
    for task in METRIC_BY_TASK:
        if isinstance(settings, dict) and settings.get("task") == task:
            return task
    return "vis" if all(category.isthing for category in video.categories) else "vps"


def _index_videos_by_id(file: LabelFile, videos: Sequence[Video]) -> Mapping[schema.Id, Video]:
    """Return the videos or images of a COCO `file`, by the ids that a list of results refers to.

    The mapping is empty for other formats, and if the ids cannot be paired with `videos`.
    """
    if file.format not in ("coco", "coco-video", "panoptic"):
        return {}
    index = schema.load_document(file.path, _IdIndex)
    entries = (index.images if file.format == "coco" else index.videos or index.images) or []
    if len(entries) == len(videos):
        return {e.id: video for e, video in zip(entries, videos, strict=True) if e.id is not None}
    if file.format != "coco":
        return {}
    images = coco.read_stills(file.path)
    return dict(zip(images, deduplicate_video_names(images.values()), strict=True))
