"""The reader of VIPSeg, in its download layout or the 720p layout that its scripts write."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from carq_cli.annotations import Category, Track, Video
from carq_cli.datasets.dataset import (
    Dataset,
    attach_images,
    is_selected,
    read_sequence_names,
    read_unlabelled_video,
)
from carq_cli.errors import CarqError
from carq_cli.formats import panoptic, png, schema
from carq_cli.storage.files import read_json, wrap_read_errors

CLASS_COUNT = 124
SCORING_HEIGHT = 720
VPQ_WINDOWS = (1, 2, 4, 6, 8)


def read_dataset(root: Path, split: str, sequences: Collection[str]) -> Dataset | None:
    """Read `sequences` (empty for all) of `split` from `root`. Return None if it is absent."""
    for directory in (root, root / "VIPSeg_720P"):
        if (path := directory / f"panoptic_gt_VIPSeg_{split}.json").is_file():
            all_videos = panoptic.read_panoptic(path, directory / "panomasksRGB")
            videos = [
                attach_images(video, directory / "images" / video.name)
                for video in all_videos
                if is_selected(video.name, sequences)
            ]
            categories = all_videos[0].categories if all_videos else ()
            return Dataset("", "vps", "panoptic", categories, videos, vpq_windows=VPQ_WINDOWS)
    if not (split_file := root / f"{split}.txt").is_file():
        return None
    names, is_labelled = read_sequence_names(split_file, sequences), split != "test"
    if is_labelled:
        videos = [_read_labelled_video(root, name) for name in names]
    else:
        videos = [read_unlabelled_video(root / "imgs" / name, ()) for name in names]
    categories, warnings = _read_categories(root / "panoVIPSeg_categories.json", videos)
    return Dataset(
        "",
        "vps",
        "panoptic",
        categories,
        [replace(video, categories=categories) for video in videos],
        is_labelled=is_labelled,
        warnings=warnings,
        vpq_windows=VPQ_WINDOWS,
        scoring_height=SCORING_HEIGHT,
    )


def _read_labelled_video(root: Path, name: str) -> Video:
    """Read label maps whose values are a stuff class, or 100 × a thing class + an instance number.

    Classes start at 1 in the label maps, and at 0 in the result.
    """
    size, frames = png.read_directory(root / "panomasks" / name)
    ids = png.collect_ids(frames)
    tracks = {id: Track(id, (id if id <= CLASS_COUNT else id // 100) - 1) for id in ids}
    if max(tracks, default=0) // 100 > CLASS_COUNT:
        raise CarqError(f"{root / 'panomasks' / name}: {max(tracks)} is not a label of VIPSeg")
    return attach_images(Video(name, *size, (), tracks, frames), root / "imgs" / name)


def _read_categories(path: Path, videos: Sequence[Video]) -> tuple[list[Category], list[str]]:
    """Return the classes in `path` and any warnings. Without the file, infer them from `videos`."""
    if path.is_file():
        entries = read_json(path, list[schema.CategoryEntry])
        with wrap_read_errors(path):
            return list(schema.to_categories(entries).values()), []
    thing_ids = {t.category_id for v in videos for t in v.tracks.values() if t.id > CLASS_COUNT}
    warning = (
        f"{path} does not exist, so classes have no names, and only those with instances in these "
        "videos count as things. The file is in VIPSeg's code repository"
    )
    return [Category(id, f"class {id}", id in thing_ids) for id in range(CLASS_COUNT)], [warning]
