"""Writes a copy of the footage in which the annotated objects are blurred."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path

from carq_cli.annotations import Frame, Video
from carq_cli.classes import find_categories
from carq_cli.errors import CarqError, UsageError, WarningCallback
from carq_cli.formats import footage_copies
from carq_cli.formats.filters import Filters, select_labelled_frames
from carq_cli.labels import filenames
from carq_cli.labels.builders import map_frames
from carq_cli.media.container import open_video
from carq_cli.media.frame_range import DEFAULT_FRAME_RATE, get_playback_time
from carq_cli.media.frames import open_annotated_source, open_source, read_missing_times
from carq_cli.media.images import IMAGE_SUFFIXES, list_files, read_directory_frame, read_image
from carq_cli.media.video import VideoSource
from carq_cli.sources.provenance import require_source
from carq_cli.visualization.encoding import (
    Encoder,
    TimedImage,
    save_image,
    write_video,
)
from carq_cli.visualization.redaction import blur_image, blur_regions, iter_regions
from carq_cli.visualization.soundtrack import Soundtrack

_ENCODER = Encoder("libx264", "yuv420p", {"preset": "veryfast", "crf": "18", "bf": "0"})


def remove_unsafe_filters(filters: Filters, on_warning: WarningCallback) -> Filters:
    """Return only the `classes` of `filters`: the others would leave their objects unblurred."""
    safe_filters = Filters(filters.classes)
    for field in fields(filters):
        if getattr(filters, field.name) != getattr(safe_filters, field.name):
            option = field.name.replace("_", "-")
            on_warning(
                f"redacted: --{option} has no effect; every object of the classes is blurred"
            )
    return safe_filters


def check_classes_annotated(video: Video, class_names: Sequence[str]) -> None:
    """Raise `UsageError` if `video` lacks one of `class_names` because it was not searched for."""
    settings = video.info.get("settings")
    run_classes = settings.get("classes") if isinstance(settings, dict) else None
    searched = {c for name in run_classes or () for c in find_categories(name, video.categories)}
    searched = searched or set(video.categories)
    searched.update(video.get_used_categories(video.tracks.values()))
    for name in class_names:
        if searched.isdisjoint(find_categories(name, video.categories)):
            raise UsageError(
                f"{video.name}: was not annotated for the class {name!r}, so it cannot be blurred"
            )


def write_redacted(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write the footage of `video` to `path`, with its objects and unannotated frames blurred."""
    path = footage_copies.resolve_path("redacted", video, path)
    if video.info.get("by_hand") or not video.categories:
        video = replace(video, frames=map_frames(video.frames, _unlabel_if_untouched))
    elif not video.tracks:
        on_warning(f"{video.name} has no objects to blur")
    write = _write_video if footage_copies.is_video_footage(video) else _write_images
    if unannotated_count := write(video, path, on_warning):
        on_warning(
            f"{video.name}: frames that were not annotated are blurred whole ({unannotated_count})"
        )


def _unlabel_if_untouched(frame: Frame) -> Frame:
    """Mark `frame` as unlabelled if it has no mask or confirmation: no model has searched it."""
    return replace(frame, labelled=bool(frame.masks or frame.confirmed))


def _write_video(video: Video, path: Path, on_warning: WarningCallback) -> int:
    """Write the redacted video file to `path`. Return how many frames were not annotated."""
    source_path, unannotated_count = require_source(video), 0
    source, video = open_source(source_path), select_labelled_frames(video)
    if (source.width, source.height) != (video.width, video.height):
        raise CarqError(
            f"{source_path}: is {source.width}×{source.height}, "
            f"but its annotations are for {video.width}×{video.height}"
        )

    def redact_frames() -> Iterator[TimedImage]:
        """Yield each frame of `source`, redacted. A missing annotated frame is an error."""
        nonlocal unannotated_count
        annotations = zip(video.frames, iter_regions(video, read_missing_times(video)), strict=True)
        frame, regions = next(annotations, (None, []))
        for decoded_frame in source.pictures():
            image = decoded_frame.pixels
            if frame and frame.index < decoded_frame.index:
                break
            if frame and frame.index == decoded_frame.index:
                blur_regions(image, regions)
                frame, regions = next(annotations, (None, []))
            else:
                image = blur_image(image)
                unannotated_count += 1
            yield get_playback_time(decoded_frame.index, decoded_frame.time), image
        if frame:
            raise CarqError(f"{source_path}: has no frame {frame.index}, which is annotated")

    if isinstance(source, VideoSource):
        timing = source.timing
        with open_video(source_path) as file:
            # AVI's decoding timestamps are later than presentation by the decoder's delay.
            origin = timing.origin if timing.timestamp_field == "pts" else file.stream.start_time
            soundtrack = Soundtrack(file, origin or 0, on_warning)
            frame_duration = float(1 / timing.average_rate)
            write_video(
                redact_frames(), path, _ENCODER, frame_duration, timing.duration, soundtrack
            )
    else:
        write_video(redact_frames(), path, _ENCODER, 1 / DEFAULT_FRAME_RATE)
    if source.incomplete and not video.incomplete:
        on_warning(f"{source_path} is {source.incomplete}")
    return unannotated_count


def _write_images(video: Video, path: Path, on_warning: WarningCallback) -> int:
    """Write the redacted image, or directory of images, to `path`.

    Return how many images were not annotated.
    """
    source_path, is_directory = require_source(video), footage_copies.has_image_directory(video)
    unannotated_names = {filenames.get_image_name(video, f) for f in video.frames if not f.labelled}
    # A result covers its whole directory. A dataset's directory may hold other videos too.
    if is_directory and "settings" in video.info:
        unannotated_names.update(file.name for file in list_files(source_path, IMAGE_SUFFIXES))
    video = select_labelled_frames(video)
    for frame, decoded_frame, regions in zip(
        video.frames, open_annotated_source(video).pictures(), iter_regions(video, {}), strict=True
    ):
        name = filenames.get_image_name(video, frame)
        unannotated_names.discard(name)
        blur_regions(decoded_frame.pixels, regions)
        save_image(decoded_frame.pixels, path / name if is_directory else path)
    for name in sorted(unannotated_names):
        file = source_path / name if source_path.is_dir() else source_path
        try:
            image = read_image(file) if file == source_path else read_directory_frame(file)
        except CarqError as error:
            on_warning(f"omits {error}")
        else:
            save_image(blur_image(image), path / name if is_directory else path)
    return len(unannotated_names)
