"""Writes the label files and data.yaml of a YOLO segmentation dataset."""

from collections.abc import Collection, Sequence
from pathlib import Path

import yaml

from carq_cli.annotations import Category, Video
from carq_cli.errors import WarningCallback
from carq_cli.labels.constraints import drop_crowd_tracks
from carq_cli.labels.polygons import mask_to_polygon


def write_labels(video: Video, directory: Path, on_warning: WarningCallback) -> list[Path]:
    """Write a file of polygons for each frame of `video` to `directory`, and return the files.

    Each is named after its frame. A class index is a position in `video.categories`.
    """
    tracks = drop_crowd_tracks(video.tracks, on_warning)
    class_indices = {
        category.id: class_index for class_index, category in enumerate(video.categories)
    }
    directory.mkdir(parents=True, exist_ok=True)
    files = []
    for frame in video.frames:
        files.append(directory / f"{Path(frame.name or '').stem}.txt")
        with files[-1].open("w", newline="\n") as file:
            for track_id in sorted(frame.masks.keys() & tracks.keys()):
                points = (
                    (mask_to_polygon(frame.masks[track_id]) / (video.width, video.height))
                    .ravel()
                    .tolist()
                )
                row = " %.6f" * len(points) % tuple(points)
                file.write(f"{class_indices[tracks[track_id].category_id]}{row}\n")
    return files


def write_yaml(categories: Sequence[Category], directory: Path, splits: Collection[str]) -> None:
    """Write `directory`/data.yaml, which lists `categories` and the image paths of `splits`.

    It has no `path` key, so YOLO resolves paths from the file and the dataset can be moved.
    Ultralytics rejects an empty `val`, so it points to the training images if `splits` lacks it.
    """
    (directory / "images" / "train").mkdir(parents=True, exist_ok=True)
    split_paths = dict.fromkeys(["train", "val"], "images/train")
    split_paths |= {split: f"images/{split}" for split in sorted(splits)}
    names = {class_index: category.name for class_index, category in enumerate(categories)}
    text = yaml.safe_dump(
        {**split_paths, "task": "segment", "names": names}, allow_unicode=True, sort_keys=False
    )
    (directory / "data.yaml").write_text(text, encoding="utf-8")
