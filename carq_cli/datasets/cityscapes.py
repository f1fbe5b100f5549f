"""The reader of Cityscapes-VPS, in the layout that its preparation scripts write."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from carq_cli.annotations import Category, Frame, Video
from carq_cli.datasets.dataset import (
    Dataset,
    build_unlabelled_video,
    is_selected,
    list_frame_images,
)
from carq_cli.formats import panoptic, schema
from carq_cli.labels.builders import LazyFrames, get_entry
from carq_cli.storage.files import read_json, wrap_read_errors

STUFF = "road,sidewalk,building,wall,fence,pole,traffic light,traffic sign,vegetation,terrain,sky"
THINGS = "person,rider,car,truck,bus,train,motorcycle,bicycle"
CATEGORIES = [
    Category(id, name, name in THINGS.split(","))
    for id, name in enumerate(f"{STUFF},{THINGS}".split(","))
]
LABEL_STRIDE = 5
"""The last of every five frames is labelled."""
_FRAME_NAME_PATTERN = re.compile(r"([a-z-]+_\d{6})_(\d{6})")

_FrameKey = tuple[str, int] | str


class _AnnotationEntry(msgspec.Struct):
    image_id: schema.Id


class _ImageIndex(msgspec.Struct):
    """The fields of the ground-truth JSON that give each annotation's image file."""

    images: list[schema.ImageEntry]
    annotations: list[_AnnotationEntry]


def get_clip_name(image_id: str) -> str:
    """Return the clip number with which `image_id` starts, such as "0005"."""
    return image_id.split("_")[0]


def get_image_id(name: str) -> str:
    """Return the image file's `name` without its directory, `_leftImg8bit` suffix or extension."""
    return re.sub(r"(_(new|left)Img8bit)?\.\w+$", "", Path(name).name)


def read_dataset(root: Path, split: str, sequences: Collection[str]) -> Dataset | None:
    """Read `sequences` (empty for all) of `split` from `root`. Return None if it is absent."""
    path, directory = root / f"panoptic_gt_{split}_city_vps.json", root / split
    images_by_clip: dict[str, list[Path]] = defaultdict(list)
    if path.is_file():
        videos = panoptic.read_panoptic(path, directory / "panoptic_video", get_clip_name)
        index = read_json(path, _ImageIndex)
        file_names = {image.id: image.file_name for image in index.images}
        with wrap_read_errors(path):
            for entry in index.annotations:
                name = get_entry(file_names, entry.image_id, "image")
                images_by_clip[get_clip_name(str(entry.image_id))].append(directory / "img" / name)
    elif split == "test":
        for file in list_frame_images(directory / "img"):
            images_by_clip[get_clip_name(file.name)].append(file)
        videos = [
            build_unlabelled_video(name, files, CATEGORIES)
            for name, files in images_by_clip.items()
        ]
    if not images_by_clip:
        return None
    all_images = list_frame_images(directory / "img_all")
    names_by_key = {_parse_frame_key(file.name): file.name for file in all_images}
    return Dataset(
        "",
        "vps",
        "panoptic",
        videos[0].categories,
        [
            _insert_unlabelled_frames(video, directory, images_by_clip[video.name], names_by_key)
            for video in videos
            if is_selected(video.name, sequences)
        ],
        is_labelled=path.is_file(),
        get_clip_name=get_clip_name,
    )


def _parse_frame_key(name: str, offset: int = 0) -> _FrameKey:
    """Return the drive and the frame number in the image's `name`, minus `offset` frames.

    A `name` without a drive and frame number gives a string of `name` and `offset` instead.
    """
    match = _FRAME_NAME_PATTERN.search(name)
    return (match[1], int(match[2]) - offset) if match else f"{name} {offset}"


def _insert_unlabelled_frames(
    video: Video,
    directory: Path,
    labelled_images: Sequence[Path],
    names_by_key: Mapping[_FrameKey, str],
) -> Video:
    """Add the frames in img_all/ to `video`, so that a tracker gets the full frame rate."""
    # The frame index, the image's name and the position in `video.frames`, if labelled.
    entries: list[tuple[int, str, int | None]] = []
    for position, image in enumerate(labelled_images):
        index = (position + 1) * LABEL_STRIDE - 1
        for offset in range(LABEL_STRIDE - 1, 0, -1):
            if name := names_by_key.get(_parse_frame_key(image.name, offset)):
                entries.append((index - offset, f"img_all/{name}", None))
        entries.append((index, f"img/{image.name}", position))

    def load_frame(entry_index: int) -> Frame:
        """Return the frame of `entries[entry_index]`, with masks only if it is labelled."""
        index, name, position = entries[entry_index]
        masks = {} if position is None else video.frames[position].masks
        return Frame(index, masks, name=name, labelled=position is not None)

    return replace(video, source=directory, frames=LazyFrames(len(entries), load_frame))
