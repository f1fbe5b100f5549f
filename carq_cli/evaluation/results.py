"""Lookup of each video's predictions in existing result files, from carq or another tool."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from carq_cli.annotations import Video
from carq_cli.datasets.dataset import Dataset, deduplicate_video_names, get_first_frame_path
from carq_cli.errors import CarqError
from carq_cli.evaluation.coco_results import read_coco_results
from carq_cli.evaluation.source_validation import check_result_source
from carq_cli.evaluation.text_results import TEXT_SUFFIXES, read_text_results
from carq_cli.formats import detect
from carq_cli.formats.discovery import find_label_paths
from carq_cli.labels.filenames import get_directory_name

VideoLoader = Callable[[], Video]
_SUBMISSION_FILE_NAMES = ("pred.json", "results.json")


def read_results(dataset: Dataset, path: Path) -> Iterator[Video]:
    """Return the prediction for each video of `dataset`, in order, from a file or directory `path`.

    Raise CarqError at once if a video has no results. The iterator loads the videos lazily.
    """
    if not path.exists():
        raise CarqError(f"{path}: no such file or directory")
    path = next((path / name for name in _SUBMISSION_FILE_NAMES if (path / name).is_file()), path)
    loaders = _match_by_file_name(dataset, path) if path.is_dir() else {}
    if len(loaders) < len(dataset.videos):
        loaders = _match_by_content(dataset, path) | loaders
    if missing := [video.name for video in dataset.videos if video.name not in loaders]:
        remainder = f" and {len(missing) - 5} more" * (len(missing) > 5)
        hint = "; to score only some videos, name them with --sequences"
        raise CarqError(
            f"{path}: has no results for {', '.join(missing[:5])}{remainder}"
            + hint * (len(dataset.videos) > 1)
        )
    return (loaders[video.name]() for video in dataset.videos)


def _match_by_file_name(dataset: Dataset, directory: Path) -> dict[str, VideoLoader]:
    """Return a loader for each video that has a file or subdirectory of its name in `directory`."""
    loaders: dict[str, VideoLoader] = {}
    for truth in dataset.videos:
        for suffix in (".txt", ".json", "", ".csv", ".tsv"):
            if (path := directory / f"{get_directory_name(truth)}{suffix}").exists():
                loaders.setdefault(truth.name, partial(_read_video_results, dataset, truth, path))
    return loaders


def _match_by_content(dataset: Dataset, path: Path) -> dict[str, VideoLoader]:
    """Return a loader for each video that a result in `path` refers to, by frame path or by name.

    If both `path` and `dataset` hold one video, they match unless the result names another video.
    """
    try:
        files = find_label_paths(path)
    except CarqError:
        return {}
    is_single = len(dataset.videos) == len(files) == 1 and path in (files[0], files[0].parent)
    single_truth = dataset.videos[0] if is_single else None
    by_name = {video.name: video for video in dataset.videos}
    by_frame_path: dict[Path | None, Video] = {
        frame_path: video for video in dataset.videos if (frame_path := get_first_frame_path(video))
    }
    if len(by_frame_path) != len(by_name):  # A path that videos share identifies none of them.
        by_frame_path = {}
    loaders: dict[str, VideoLoader] = {}
    for file in files:
        if file.suffix.lower() in TEXT_SUFFIXES:
            directory_name = file.resolve().parent.name
            if truth := by_name.get(file.stem) or by_name.get(directory_name) or single_truth:
                loaders[truth.name] = partial(read_text_results, dataset, truth, file)
            continue
        videos = _read_result_file(dataset, file)
        fallback = single_truth if len(videos) == 1 else None
        for name, video in videos.items():
            truth = by_frame_path.get(get_first_frame_path(video)) or by_name.get(name) or fallback
            if truth and truth.name in loaders:
                raise CarqError(f"{path}: has two results for {truth.name}; give the one to score")
            if truth:
                loaders[truth.name] = partial(
                    check_result_source, dataset, truth, video, file, file.is_file()
                )
    return loaders


def _read_result_file(dataset: Dataset, file: Path) -> Mapping[str, Video]:
    """Return the videos in `file`, by name."""
    videos = read_coco_results(dataset, file) if file.suffix.lower() == ".json" else None
    videos = detect.read_videos(file) if videos is None else videos
    return {video.name: video for video in deduplicate_video_names(videos)}


def _read_video_results(dataset: Dataset, truth: Video, path: Path) -> Video:
    """Read the prediction for `truth` from the file or directory `path`, named after `truth`."""
    file, *other_files = find_label_paths(path)
    if file.suffix.lower() in TEXT_SUFFIXES and not other_files:
        return read_text_results(dataset, truth, file)
    videos = _read_result_file(dataset, file)
    if other_files or not (len(videos) == 1 or truth.name in videos):
        raise CarqError(f"{path}: expected only the results of {truth.name}")
    # The name of `path` overrides the stored name. The stored source is still checked.
    video = replace(videos.get(truth.name) or next(iter(videos.values())), name=truth.name)
    return check_result_source(dataset, truth, video, file, has_stored_name=False)
