"""Writes videos and their images as one training set: COCO, panoptic or YOLO."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from carq_cli import formats
from carq_cli.annotations import Frame, Video
from carq_cli.errors import WarningCallback
from carq_cli.formats import coco, panoptic, roboflow, yolo
from carq_cli.formats.filters import remap_tracks, select_frames
from carq_cli.formats.training_set.images import ImageNameAllocator, save_images
from carq_cli.formats.training_set.metadata import (
    VideoMetadata,
    collect_metadata,
    merge_categories,
    remap_categories,
)
from carq_cli.formats.training_set.split import FrameSelection, split_frames
from carq_cli.labels import filenames
from carq_cli.labels.builders import LazyFrames
from carq_cli.sources import pairing, provenance

FilesCallback = Callable[[int, list[Path]], None]
"""Receives a video's index, and the written files that belong only to that video."""


def write_training_set(
    videos: Sequence[Video],
    to: str,
    directory: Path,
    on_warning: WarningCallback,
    val: float | None = None,
    existing_class_names: Sequence[str] = (),
    on_files: FilesCallback = lambda position, files: None,
    existing_splits: Collection[str] = (),
) -> None:
    """Write `videos` to `directory` as a training set in the format `to`.

    Each video is accessed twice and none is kept in memory. `val` is the fraction of frames for
    validation. `existing_class_names` keep the first class indices, and `existing_splits` are the
    YOLO splits in which earlier exports' images remain.
    """
    metadata = [collect_metadata(video, include_crowds=to != "yolo") for video in videos]
    splits_by_name = split_frames(metadata, val, on_warning)
    is_single_video = len(videos) == len(splits_by_name) == 1 and to != "yolo"
    has_images = _can_export_images(videos, metadata, to, is_single_video, on_warning)
    categories = merge_categories(metadata, existing_class_names)
    name_allocator = ImageNameAllocator(to == "yolo", has_images)

    def prepare_videos(
        selections: Sequence[FrameSelection], image_directory: Path
    ) -> Iterator[Video]:
        """Yield the video of each of `selections`, with the set's categories, names and track ids.

        Its images are saved to `image_directory` first, if the footage is available.
        """
        last_id = 0
        for video_index, positions in selections:
            full_video = videos[video_index]
            video = remap_categories(select_frames(full_video, positions), categories)
            video = pairing.align_with_source(video) if has_images else video
            empty_video = replace(video, frames=metadata[video_index].get_empty_frames(positions))
            if is_single_video:  # Its frames keep the names that a CVAT task gives them.
                files = [
                    filenames.get_image_name(full_video, frame) for frame in empty_video.frames
                ]
            else:
                files = name_allocator.allocate_names(empty_video)
            if has_images:
                save_images(empty_video, [image_directory / file for file in files])
                on_files(video_index, [image_directory / file for file in files])
            if last_id and to != "yolo":
                video = remap_tracks(video, {id: id + last_id for id in video.tracks})
            last_id = max([last_id, *video.tracks])
            yield _rename_frames(video, files) if has_images or not is_single_video else video

    for split_name, selections in splits_by_name.items():
        if to == "yolo":
            split_videos = prepare_videos(selections, directory / "images" / split_name)
            for (video_index, _), video in zip(selections, split_videos, strict=True):
                files = yolo.write_labels(video, directory / "labels" / split_name, on_warning)
                on_files(video_index, files)
            continue
        split_directory = directory / split_name if len(splits_by_name) > 1 else directory
        path = split_directory / formats.get_writer_spec(to).output_name
        path.parent.mkdir(exist_ok=True)
        split_videos = prepare_videos(selections, path.with_name("images"))
        if is_single_video:
            write_video = coco.write_coco if to == "coco" else panoptic.write_panoptic
            write_video(next(split_videos), path, on_warning)
        else:
            write_set = coco.write_coco_set if to == "coco" else panoptic.write_panoptic_set
            write_set(split_videos, path, on_warning)
        if to == "coco" and len(splits_by_name) > 1 and has_images:
            roboflow.write_index(path)
    if to == "yolo":
        split_names = {*splits_by_name, *existing_splits}
        yolo.write_yaml(categories, directory, split_names)
        if "val" not in split_names:
            on_warning("`val` is the training images, so its scores are too high; pass --val 0.2")


def write_yolo(video: Video, directory: Path, on_warning: WarningCallback) -> None:
    """Write `video` to `directory` as a YOLO training set, the only form that YOLO has."""
    write_training_set([video], "yolo", directory, on_warning)


def _can_export_images(
    videos: Sequence[Video],
    metadata: Sequence[VideoMetadata],
    to: str,
    is_single_video: bool,
    on_warning: WarningCallback,
) -> bool:
    """Return True if every video has footage, and False if labels alone can be exported.

    Raise `CarqError` if the format `to` needs images, or if only some would be missing.
    """
    missing_indices = [
        video_index for video_index, item in enumerate(metadata) if not item.has_images
    ]
    if not missing_indices:
        return True
    has_moved_footage = not is_single_video and any(item.digest for item in metadata)
    if to == "yolo" or has_moved_footage or len(missing_indices) < len(metadata):
        provenance.require_source(videos[missing_indices[0]])
    cause = provenance.explain_missing_source(videos[0])
    on_warning(f"has no images, as {cause}; pass --footage PATH for them")
    return False


def _rename_frames(video: Video, image_names: Sequence[str]) -> Video:
    """Return `video` with its frames named `image_names`, and no reference to its footage."""

    def load_frame(position: int) -> Frame:
        return replace(video.frames[position], name=image_names[position])

    info = {key: value for key, value in video.info.items() if key != "split"}
    return replace(
        video, frames=LazyFrames(len(image_names), load_frame), source=None, footage=None, info=info
    )
