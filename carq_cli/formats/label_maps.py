"""Reads a directory of label PNGs from any tool, inferring what its values and names mean."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from carq_cli.annotations import Category, Track, Video
from carq_cli.errors import CarqError
from carq_cli.formats import davis, mots, png, png_layouts, voc
from carq_cli.formats.png_layouts import ObjectFile
from carq_cli.labels import filenames, image_labels
from carq_cli.labels.image_labels import ImageLabels
from carq_cli.media.images import open_image
from carq_cli.sources.image_resolver import ImageResolver


def read_label_maps(directory: Path, resolver: ImageResolver) -> list[Video]:
    """Read `directory`, a result of `png_layouts.find_label_directory`."""
    if voc.is_dataset(directory):
        return voc.read_voc(directory, resolver.on_warning)
    if object_files := png_layouts.find_object_files(directory):
        video = _read_object_files(directory, object_files)
    else:
        video = _read_frame_files(directory)
        file_names = [frame.name for frame in video.frames if frame.name]
        has_images = (
            resolver.footage.is_dir() if resolver.footage else resolver.attach_source(video).source
        )
        if not has_images:  # Otherwise pairing checks that each PNG has its own image.
            png_layouts.check_frame_names(directory, file_names)
    return [video]


def _read_object_files(directory: Path, object_files: Sequence[ObjectFile]) -> Video:
    """Read `object_files`, one PNG per object and frame, as one video."""
    size, maps = png.read_files([file.path for file in object_files])
    images_by_name: dict[str, ImageLabels] = {}
    for file, label_map in zip(object_files, maps, strict=True):
        if len(label_map.masks) > 1:
            raise CarqError(
                f"{file.path}: is named after one object, but holds {len(label_map.masks)} "
                f"non-zero values; expected {png_layouts.EXPECTED_LAYOUTS}"
            )
        image = images_by_name.setdefault(file.frame_name, ImageLabels(0, size, file.frame_name))
        for mask in label_map.masks.values():
            image.add_label(Track(file.object_id, davis.OBJECT_CATEGORY.id), mask)
    image_labels.assign_frame_indices([*images_by_name.values()])
    video = image_labels.build_video(
        directory.resolve().name, [*images_by_name.values()], [davis.OBJECT_CATEGORY]
    )
    classes = filenames.read_class_names(directory / "labels.txt")
    return _apply_frame_indices(_apply_class_names(video, classes) if classes else video)


def _read_frame_files(directory: Path) -> Video:
    """Read one PNG per frame in `directory`, as MOTS ids, a binary mask or DAVIS indices."""
    size, frames = png.read_directory(directory)
    with open_image(directory / (frames[0].name or "")) as image:
        is_16_bit, has_palette = image.mode.startswith("I"), image.mode == "P"
    ids, classes = png.collect_ids(frames), filenames.read_class_names(directory / "labels.txt")
    is_binary = ids in ([255], [0xFFFF])
    if is_16_bit and not is_binary and mots.are_mots_ids(ids):
        return _apply_frame_indices(mots.from_label_maps(directory, size, frames))
    if is_binary:
        frames = [replace(f, masks=dict(enumerate(f.masks.values(), 1))) for f in frames]
    video = davis.from_label_maps(directory, size, frames)
    if is_binary:
        video = replace(video, tracks={1: Track(1, davis.OBJECT_CATEGORY.id, anonymous=True)})
    # 255 is void among indices, but an object among widely spaced gray levels or 16-bit ids.
    if 255 in video.tracks and not has_palette and (is_16_bit or ids[-2] > len(ids) + 30):
        video = replace(video, tracks={**video.tracks, 255: Track(255, davis.OBJECT_CATEGORY.id)})
    return _apply_frame_indices(_apply_class_names(video, classes) if classes else video)


def _apply_class_names(video: Video, classes: list[str]) -> Video:
    """Name the classes of `video` from the lines of labels.txt, `classes`.

    A single name applies to every object. Of several, line N names the pixel value N.
    """
    if classes[0].strip("_").lower() == "background":
        classes = classes[1:] or [davis.OBJECT_CATEGORY.name]
    if len(classes) == 1:
        return replace(video, categories=[replace(davis.OBJECT_CATEGORY, name=classes[0])])
    categories = {id: Category(id, name) for id, name in enumerate(classes, 1)}
    tracks = {}
    for id, track in video.tracks.items():
        if not track.iscrowd:
            track = replace(track, category_id=id)
            categories.setdefault(id, Category(id, f"class {id}"))
        tracks[id] = track
    return replace(video, categories=list(categories.values()), tracks=tracks)


def _apply_frame_indices(video: Video) -> Video:
    """Set the frame indices of `video` from numbered file names.

    Names such as CVAT's `frame_000001` denote a frame of a video, not an image, and are removed.
    """
    indices = filenames.parse_frame_indices([frame.name or "" for frame in video.frames])
    frames = list(video.frames)
    for position, index in enumerate(indices or ()):
        name = frames[position].name or ""
        is_video_frame = filenames.VIDEO_FRAME_STEM.fullmatch(PurePosixPath(name).stem)
        frames[position] = replace(
            frames[position], index=index, name=None if is_video_frame else name
        )
    return replace(video, frames=sorted(frames, key=lambda frame: frame.index))
