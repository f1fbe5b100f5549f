"""The reader of DAVIS 2017, whose unsupervised and semi-supervised tasks have separate labels."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from carq_cli.annotations import Track, Video
from carq_cli.datasets.dataset import (
    Dataset,
    attach_images,
    read_sequence_names,
    read_unlabelled_video,
)
from carq_cli.formats import davis


def read_dataset(
    root: Path, split: str, sequences: Collection[str], prompted: bool = False
) -> Dataset | None:
    """Read `sequences` (empty for all) of `split` from `root`. Return None if it is absent.

    `prompted` selects the labels of the semi-supervised task.
    """
    is_labelled = split != "test"
    split_file = root / "ImageSets" / (f"2017/{split}.txt" if is_labelled else "2019/test-dev.txt")
    if not split_file.is_file():
        return None
    label_directory, warnings = root / "Annotations_unsupervised", []
    if prompted and (root / "Annotations").is_dir():
        label_directory = root / "Annotations"
    elif prompted:
        warnings = [f"{root} has no Annotations/, so these are the unsupervised task's objects"]
    elif is_labelled and not label_directory.is_dir():
        return None
    videos, categories = [], [davis.OBJECT_CATEGORY]
    for name in read_sequence_names(split_file, sequences):
        image_directory = root / "JPEGImages" / "480p" / name
        if is_labelled:
            video = _select_scored_objects(davis.read_davis(label_directory / "480p" / name))
            videos.append(attach_images(replace(video, name=name), image_directory))
        else:
            videos.append(read_unlabelled_video(image_directory, categories))
    return Dataset("", "vis", "jf", categories, videos, is_labelled=is_labelled, warnings=warnings)


def _select_scored_objects(video: Video) -> Video:
    """Keep void and the objects up to the largest id in the first frame, as the benchmark does."""
    max_id = max(video.frames[0].masks.keys() - {davis.VOID_ID}, default=0)
    tracks = {id: Track(id, davis.OBJECT_CATEGORY.id) for id in range(1, max_id + 1)}
    tracks |= {id: track for id, track in video.tracks.items() if track.iscrowd}
    frames = [
        replace(frame, masks={id: mask for id, mask in frame.masks.items() if id in tracks})
        for frame in video.frames
    ]
    return replace(video, tracks=tracks, frames=frames)
