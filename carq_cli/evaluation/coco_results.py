"""Readers of COCO-style JSON results, which refer to the ground truth's video and class ids."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.datasets.dataset import Dataset, get_stem
from carq_cli.errors import CarqError
from carq_cli.formats import coco_video, panoptic, schema
from carq_cli.labels.builders import get_entry, prefix_errors
from carq_cli.media.images import list_files
from carq_cli.storage.files import check_relative_path, wrap_read_errors


class _ImageResult(msgspec.Struct):
    """One entry of a COCO list of results for images."""

    image_id: schema.Id
    category_id: int
    segmentation: schema.Segmentation
    score: schema.Score = 1.0
    file_name: str | None = None


def read_coco_results(dataset: Dataset, path: Path) -> Sequence[Video] | None:
    """Read the list of results or the panoptic results in `path`, using the ids of `dataset`.

    Return None for a self-contained annotation file, which `formats.read` reads.
    """
    document = schema.probe_document(path)
    if isinstance(document, list):
        if not dataset.videos_by_id:
            raise CarqError(f"{path}: a list of results needs a dataset in COCO's JSON")
        if document and document[0].video_id is None:
            return _read_image_results(dataset, path)
        return list(coco_video.read_results(path, dataset.videos_by_id).values())
    if document.video or not document.is_panoptic:
        return None
    entries = document.annotations or []
    return _read_panoptic_results(dataset, path, entries, has_categories=bool(document.categories))


def adapt_to_image_results(dataset: Dataset, path: Path) -> Dataset:
    """Return `dataset` with one video for each image, if `path` is a list of results for images.

    Such a list has no tracks, so images that the dataset groups into videos are scored separately.
    """
    images = list(dataset.videos_by_id.values())
    has_image_ids = images and all(len(image.frames) == 1 for image in images)
    has_videos = any(len(video.frames) != 1 for video in dataset.videos)
    if not (has_image_ids and has_videos and path.suffix.lower() == ".json"):
        return dataset
    is_result_list = isinstance(schema.probe_document(path), list)
    return replace(dataset, videos=images) if is_result_list else dataset


def _get_listed_categories(dataset: Dataset) -> Sequence[Category]:
    """Return the ground-truth file's categories, before those of one name were merged."""
    return next((video.categories for video in dataset.videos_by_id.values()), dataset.categories)


def _read_image_results(dataset: Dataset, path: Path) -> list[Video]:
    """Read a COCO list of results for images, as one video for each image of `dataset`."""
    categories = {category.id: category for category in _get_listed_categories(dataset)}
    tracks: dict[schema.Id, dict] = defaultdict(dict)
    masks: dict[schema.Id, dict] = defaultdict(dict)
    entries = schema.load_document(path, list[_ImageResult])
    checked = schema.check_segmentations(entry.segmentation for entry in entries)
    resolve_image_id = _build_image_id_resolver(dataset)
    for id, entry in enumerate(entries, 1):
        with wrap_read_errors(path), prefix_errors(f"the result at position {id - 1}"):
            image_id = resolve_image_id(entry)
            image = get_entry(dataset.videos_by_id, image_id, "image")
            get_entry(categories, entry.category_id, "category")
            tracks[image_id][id] = Track(id, entry.category_id, entry.score)
            if mask := schema.to_mask(entry.segmentation, image.height, image.width, checked):
                masks[image_id][id] = mask
    return [
        replace(image, tracks=tracks[id], frames=[Frame(f.index, masks[id]) for f in image.frames])
        for id, image in dataset.videos_by_id.items()
    ]


def _build_image_id_resolver(dataset: Dataset) -> Callable[[_ImageResult], schema.Id]:
    """Return a function that gives the id in `dataset` of a result's image.

    Ultralytics derives `image_id` from the file name. So `file_name` takes precedence, and a string
    id that `dataset` lacks is treated as a file stem.
    """
    names_by_stem: dict[str, dict[schema.Id, str]] = defaultdict(dict)
    for id, image in dataset.videos_by_id.items():
        name = (image.frames[0].name if image.frames else None) or image.name
        names_by_stem[get_stem(name)][id] = name

    def resolve_image_id(entry: _ImageResult) -> schema.Id:
        """Return the dataset's image id for `entry`. Raise if its name is unknown or ambiguous."""
        name = (entry.file_name or "").replace("\\", "/")
        if not name and (isinstance(entry.image_id, int) or entry.image_id in dataset.videos_by_id):
            return entry.image_id
        candidates = get_entry(names_by_stem, get_stem(name) or entry.image_id, "image named")
        exact_ids = [id for id, path in candidates.items() if f"/{name}".endswith(f"/{path}")]
        first, *others = exact_ids or candidates
        if others and entry.image_id not in (first, *others):
            raise ValueError(f"several images are named {name or entry.image_id!r}")
        return entry.image_id if others else first

    return resolve_image_id


def _read_panoptic_results(
    dataset: Dataset, path: Path, entries: list[schema.AnyEntry], has_categories: bool
) -> list[Video]:
    """Read panoptic results. `entries` that name no PNG file are paired with the files in order."""
    directory = path.with_suffix("")
    directory = directory if directory.is_dir() else path.with_name("pan_pred")

    def list_png_files(video_name: str = "") -> list[str]:
        """List the PNG files in `directory / video_name`, in order, relative to `directory`."""
        paths = list_files(directory / video_name, frozenset({".png"}))
        return [file.relative_to(directory).as_posix() for file in paths]

    with wrap_read_errors(path):
        if entries[0].annotations:
            video_names = (check_relative_path(str(entry.video_id)) for entry in entries)
            files = [file for name in video_names for file in list_png_files(name)]
        elif all(entry.file_name for entry in entries):
            files = [entry.file_name or "" for entry in entries]
        else:
            files = list_png_files()
    if not files:
        raise CarqError(f"{directory}: holds no PNG files")
    stems = {
        get_stem(file) if entry.image_id is None else str(entry.image_id): get_stem(file)
        for entry, file in zip(entries, files, strict=False)
    }
    names_by_id = {str(id): video.name for id, video in dataset.videos_by_id.items()}

    def get_clip_name(image_id: str) -> str:
        """Return the name of the dataset's video that holds the image `image_id`."""
        if dataset.get_clip_name:
            return dataset.get_clip_name(stems.get(image_id, image_id))
        first, *others = dataset.videos
        if not others and len(first.frames) > 1:
            return first.name
        return names_by_id.get(image_id) or stems.get(image_id, image_id)

    categories = () if has_categories else _get_listed_categories(dataset)
    return panoptic.read_panoptic(path, directory, get_clip_name, categories, files)
