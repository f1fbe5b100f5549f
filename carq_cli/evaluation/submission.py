"""The writer of the zip archives that the benchmarks' evaluation servers accept."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from carq_cli.annotations import Video
from carq_cli.datasets import Dataset
from carq_cli.datasets.cityscapes import get_image_id
from carq_cli.errors import CarqError, ignore_warning
from carq_cli.evaluation.normalization import normalize_pair
from carq_cli.formats import davis, mot, mots, panoptic
from carq_cli.labels.filenames import get_directory_name
from carq_cli.storage.files import read_json, write_atomically
from carq_cli.storage.staging import create_staging_directory


def write_submission(dataset: Dataset, predictions: Iterable[Video], path: Path) -> None:
    """Write `predictions`, one for each video of `dataset`, to the zip archive `path`."""
    videos = (
        replace(video, name=truth.name, frames=list(video.frames))
        for truth, predicted in zip(dataset.videos, predictions, strict=True)
        for video in normalize_pair(dataset, truth, predicted)[1:]
    )
    with create_staging_directory(path) as staging:
        (archive_root := staging / "zip").mkdir()
        if dataset.metric == "ap":
            _write_youtube_vis(dataset, videos, archive_root / "results.json")
        elif dataset.metric == "panoptic":
            _write_panoptic(dataset, videos, archive_root, staging)
        else:
            for video in videos:
                _write_sequence(dataset, video, archive_root, staging)
        with write_atomically(path) as temporary_path:
            archive = shutil.make_archive(str(staging / "archive"), "zip", archive_root)
            Path(archive).replace(temporary_path)


def _write_youtube_vis(dataset: Dataset, videos: Iterator[Video], path: Path) -> None:
    """Write a JSON list with one entry for each track of `videos`."""
    ids = {video.name: id for id, video in dataset.videos_by_id.items()}
    entries = (
        {
            "video_id": ids[video.name],
            "category_id": track.category_id,
            "score": track.score,
            "segmentations": [f.masks[id].rle if id in f.masks else None for f in video.frames],
        }
        for video in videos
        for id, track in video.tracks.items()
    )
    with path.open("wb") as file:
        for index, entry in enumerate(entries):
            file.write((b",\n" if index else b"[") + msgspec.json.encode(entry))
        if not file.tell():
            raise CarqError(
                f"{dataset.name}: no object was detected, and the server rejects an empty list"
            )
        file.write(b"]")


def _write_panoptic(
    dataset: Dataset, videos: Iterator[Video], archive_root: Path, staging: Path
) -> None:
    """Write pred.json and its PNG files.

    Cityscapes-VPS takes a flat list and a nested zip. VIPSeg groups both by video.
    """
    is_flat = dataset.get_clip_name is not None
    png_directory = (staging if is_flat else archive_root) / "pan_pred"
    png_directory.mkdir()
    all_entries: list[object] = []
    for video in videos:
        if is_flat:
            frames = [replace(f, name=f"{get_image_id(f.name or '')}.png") for f in video.frames]
            video = replace(video, frames=frames)
        panoptic.write_panoptic(video, staging / "video.json", ignore_warning)
        entries = read_json(staging / "video.json", dict[str, Any])["annotations"]
        entries = [entry | {"image_id": Path(entry["file_name"]).stem} for entry in entries]
        all_entries += entries if is_flat else [{"video_id": video.name, "annotations": entries}]
        target = png_directory if is_flat else png_directory / get_directory_name(video)
        shutil.copytree(staging / "video", target, dirs_exist_ok=True)
        shutil.rmtree(staging / "video")
    (archive_root / "pred.json").write_bytes(msgspec.json.encode({"annotations": all_entries}))
    if is_flat:
        shutil.make_archive(str(archive_root / "pan_pred"), "zip", png_directory)


def _write_sequence(dataset: Dataset, video: Video, archive_root: Path, staging: Path) -> None:
    """Write `video` as DAVIS label maps, MOTS text or MOT text, according to the metric."""
    text_path = archive_root / f"{video.name}.txt"
    if dataset.metric == "jf":
        davis.write_davis(video, archive_root, ignore_warning)
    elif dataset.metric == "tracking":
        frames = [replace(f, index=f.index + dataset.first_frame_number) for f in video.frames]
        mots.write_mots(replace(video, frames=frames), text_path, ignore_warning)
    else:  # The MOT writer also creates a directory, which must not be in the archive.
        mot.write_mot(video, staging / "mot" / text_path.name, ignore_warning)
        (staging / "mot" / text_path.name).replace(text_path)
