"""The readers of KITTI-MOTS, MOTS20 and MOT15."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from carq_cli.annotations import Box, Category, Frame, Track, Video
from carq_cli.datasets.dataset import (
    Dataset,
    build_unlabelled_video,
    is_selected,
    list_frame_images,
)
from carq_cli.errors import CarqError
from carq_cli.formats import mot, mots
from carq_cli.formats.tables import read_table
from carq_cli.formats.tables.table import BoxRow
from carq_cli.labels.image_labels import UNTRACKED

CAR, PEDESTRIAN = Category(mots.CAR_CLASS, "car"), Category(mots.PEDESTRIAN_CLASS, "pedestrian")
KITTI_VAL = {2, 6, 7, 8, 10, 13, 14, 16, 18}
KITTI_SPLITS = {"val": KITTI_VAL, "train": set(range(21)) - KITTI_VAL, "test": set(range(29))}


def read_kitti(root: Path, split: str, sequences: Collection[str]) -> Dataset | None:
    """Read `sequences` (empty for all) of a KITTI-MOTS `split`. Return None if `root` has none."""
    names = [f"{number:04d}" for number in sorted(KITTI_SPLITS[split])]
    videos, categories, is_labelled = [], [CAR, PEDESTRIAN], split != "test"
    for name in (name for name in names if is_selected(name, sequences)):
        directory = root / ("training" if is_labelled else "testing") / "image_02" / name
        images, text_path = list_frame_images(directory), root / "instances_txt" / f"{name}.txt"
        unlabelled = build_unlabelled_video(name, images, categories) if images else None
        frame_count, size = _get_length_and_size(unlabelled)
        if not is_labelled:
            videos += [unlabelled] if unlabelled else []
        elif text_path.is_file() or (root / "instances" / name).is_dir():
            if text_path.is_file():
                labels = mots.read_mots(text_path, 0, frame_count, size)
            else:
                labels = mots.read_png(root / "instances" / name, size)
            video = unlabelled or replace(labels, source=directory, open_ended=text_path.is_file())
            videos.append(_attach_labels(video, labels, categories))
    if not videos:
        return None
    warnings = []
    if not sequences and len(videos) < len(names):
        warnings = [f"only {len(videos)} of the {len(names)} {split} sequences are in {root}"]
    return Dataset(
        "", "mots", "tracking", categories, videos, is_labelled=is_labelled, warnings=warnings
    )


def read_mots20(root: Path, split: str, sequences: Collection[str]) -> Dataset | None:
    """Read `sequences` (empty for all) of a MOTS20 `split`. Return None if `root` has none."""
    videos, categories = [], [PEDESTRIAN]
    for video, label_path in _list_challenge_sequences(root, split, sequences, categories):
        if label_path:
            labels = mots.read_mots(label_path, 1, *_get_length_and_size(video))
            video = _attach_labels(video, labels, categories)
        videos.append(video)
    if not videos:
        return None
    is_labelled = split != "test"
    return Dataset(
        "", "mots", "tracking", categories, videos, is_labelled=is_labelled, first_frame_number=1
    )


def read_mot15(root: Path, split: str, sequences: Collection[str]) -> Dataset | None:
    """Read `sequences` (empty for all) of a MOT15 `split`. Return None if `root` has none."""
    videos = []
    for video, label_path in _list_challenge_sequences(root, split, sequences, [mot.PEDESTRIAN]):
        if label_path:
            rows = read_table(label_path, len(video.frames)).rows
            rows = [row for row in rows if row.score and not row.is_ignored]
            video = replace_tracks_with_boxes(video, rows)
        videos.append(video)
    if not videos:
        return None
    return Dataset("", "mots", "boxes", [mot.PEDESTRIAN], videos, is_labelled=split != "test")


def replace_tracks_with_boxes(video: Video, rows: Sequence[BoxRow]) -> Video:
    """Return `video` with the boxes of `rows`, all of its first class, instead of its tracks.

    Frames that only `rows` have are added, and each row without a track id is its own track.
    """
    boxes: dict[int, dict[int, Box]] = defaultdict(dict)
    unused_ids = count(max((row.track_id for row in rows), default=0) + 1)
    for row in rows:
        track_id = next(unused_ids) if row.track_id == UNTRACKED else row.track_id
        boxes[row.frame_index][track_id] = row.box
    tracks = {id: Track(id, video.categories[0].id) for ids in boxes.values() for id in ids}
    by_index = {index: Frame(index, {}) for index in boxes} | {f.index: f for f in video.frames}
    frames = [replace(by_index[i], masks={}, boxes=boxes[i]) for i in sorted(by_index)]
    return replace(video, tracks=tracks, frames=frames)


def remove_ignore_class(video: Video, categories: Sequence[Category]) -> Video:
    """Return `video` with `categories`, which omit the class of the MOTS ignore region.

    The region becomes a crowd track of the first class. It applies to predictions of every class.
    """
    tracks = {
        id: replace(track, category_id=categories[0].id) if track.iscrowd else track
        for id, track in video.tracks.items()
    }
    return replace(video, categories=categories, tracks=tracks)


def _get_length_and_size(video: Video | None) -> tuple[int | None, tuple[int, int] | None]:
    """Return the frame count and (width, height) of `video`, or (None, None) if it is None."""
    return (len(video.frames), (video.width, video.height)) if video else (None, None)


def _attach_labels(video: Video, labels: Video, categories: Sequence[Category]) -> Video:
    """Return the frames of `video` with the masks and tracks of `labels`.

    The ignore region becomes a crowd of the first of `categories`. Raises CarqError if the frame
    counts differ.
    """
    if len(labels.frames) != len(video.frames):
        raise CarqError(
            f"{video.source}: has {len(video.frames)} frames, but {len(labels.frames)} are labelled"
        )
    pairs = zip(video.frames, labels.frames, strict=True)
    frames = [replace(frame, masks=labelled.masks) for frame, labelled in pairs]
    return remove_ignore_class(replace(video, tracks=labels.tracks, frames=frames), categories)


def _list_challenge_sequences(
    root: Path, split: str, sequences: Collection[str], categories: Sequence[Category]
) -> list[tuple[Video, Path | None]]:
    """Return each selected MOTChallenge sequence as an unlabelled video, with its gt.txt path.

    The path is None in the test split, which has no labels.
    """
    entries = []
    all_names = sorted(path.name for path in (root / split).glob("[!.]*") if path.is_dir())
    for name in (name for name in all_names if is_selected(name, sequences)):
        directory = root / split / name
        images = list_frame_images(directory / "img1")
        if (directory / "seqinfo.ini").is_file() or not images:
            length, width, height = mot.read_seqinfo(directory / "seqinfo.ini")
            # If images are missing, pairing by position would match labels to the wrong images.
            suffix = images[0].suffix if images else ".jpg"
            names = [f"{number:06d}{suffix}" for number in range(1, length + 1)]
            names = [image.name for image in images] if len(images) == length else names
            frames = [Frame(index, {}, name=name) for index, name in enumerate(names)]
            video = Video(name, width, height, categories, {}, frames, directory / "img1")
        else:
            video = build_unlabelled_video(name, images, categories)
        entries.append((video, None if split == "test" else directory / "gt" / "gt.txt"))
    return entries
