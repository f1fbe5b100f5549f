"""The reader of YouTube-VIS 2019, YouTube-VIS 2021 and OVIS."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from carq_cli.datasets.dataset import Dataset, deduplicate_video_names, is_selected
from carq_cli.formats import coco_video


def read_dataset(root: Path, split: str, sequences: Collection[str]) -> Dataset | None:
    """Read `sequences` (empty for all) of `split` from `root`. Return None if it is absent.

    Users often rearrange these datasets, so each is accepted in the layout of any of the three.
    """
    split = "valid" if split == "val" else split
    file_names = [
        f"annotations_{split}_withgt.json",  # OVIS's annotations_valid.json has no labels.
        f"{split}.json",
        f"{split}/instances.json",
        f"annotations_{split}.json",
    ]
    path = next((root / name for name in file_names if (root / name).is_file()), None)
    if path is None:
        return None
    # Extracting valid.zip into a directory of its own name gives valid/valid/.
    subdirectories = (root / split / name for name in ("JPEGImages", split))
    source = next(filter(Path.is_dir, subdirectories), root / split)
    videos_by_id = coco_video.read_videos_by_id(path)
    videos = deduplicate_video_names(replace(v, source=source) for v in videos_by_id.values())
    return Dataset(
        "",
        "vis",
        "ap",
        videos[0].categories if videos else (),
        [video for video in videos if is_selected(video.name, sequences)],
        is_labelled=any(video.tracks for video in videos),
        videos_by_id=dict(zip(videos_by_id, videos, strict=True)),
    )
