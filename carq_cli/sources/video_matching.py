"""Matches the videos of a label file with the footage that the user passes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from carq_cli.annotations import Video
from carq_cli.errors import CarqError
from carq_cli.labels import filenames, image_labels
from carq_cli.sources import pairing, provenance
from carq_cli.sources.image_resolver import ImageResolver
from carq_cli.storage.files import wrap_read_errors


def pair_videos(videos: Sequence[Video], footage: Path, resolver: ImageResolver) -> list[Video]:
    """Pair each of `videos` with `footage`, or with its own entry if that is a directory of videos.

    Stills are first joined into one video if `footage` is a file.
    """
    if footage.is_file() and len(videos) > 1 and all(map(_is_still, videos)):
        with wrap_read_errors(resolver.labels_path):
            videos = [image_labels.join_stills(footage.stem, videos)]
    paired = []
    videos_by_source: dict[tuple[Path | None, str | None], Video] = {}
    for video in videos:
        paired_video = _pair_video(video, footage, resolver)
        if _is_still(video) and _is_still(paired_video):  # A still keeps its frame index.
            frames = [replace(paired_video.frames[0], index=video.frames[0].index)]
            paired_video = replace(paired_video, tracks=video.tracks, frames=frames)
        paired.append(paired_video)
        source_key = paired_video.source, _get_first_frame_name(paired_video)
        if (other := videos_by_source.setdefault(source_key, video)) is not video:
            raise CarqError(
                f"{resolver.labels_path}: {other.name} and {video.name} cannot both be {footage}; "
                "pass a directory that holds each under its own name"
            )
    return paired


def select_video(videos: Sequence[Video], footage: Path, resolver: ImageResolver) -> Video:
    """Return the one of `videos` that labels `footage`, paired with it.

    Stills of its frames count as one video. Raise CarqError if the choice is ambiguous.
    """
    resolved_path = footage.resolve()
    name = resolved_path.name if footage.is_dir() else footage.stem

    def is_named(video: Video) -> bool:
        """Return whether the source, name or first frame name of `video` refers to `footage`."""
        first = PurePosixPath(_get_first_frame_name(video) or "")
        return (
            (video.source is not None and video.source.resolve() == resolved_path)
            or (video.footage is not None and video.footage.name == footage.name)
            or video.name in (name, footage.name)
            or first.parent.name == name
            or first.name.startswith(f"{name}_frame_")
        )

    if not (chosen := list(filter(is_named, videos)) or videos):
        raise CarqError(f"{resolver.labels_path}: holds no videos or images")
    if len(chosen) > 1 and all(map(_is_still, chosen)):
        if footage.is_dir():
            directory = next(resolver.iter_footage_directories())
            chosen = [
                video
                for video in chosen
                if directory.find_image(_get_first_frame_name(video) or "")
            ] or chosen
        with wrap_read_errors(resolver.labels_path):
            chosen = [image_labels.join_stills(name, chosen)]
    if len(chosen) > 1:
        raise CarqError(
            f"{resolver.labels_path}: cannot determine whether {chosen[0].name} or "
            f"{chosen[1].name} is {footage}; name the footage like its labels"
        )
    return _pair_video(chosen[0], footage, resolver)


def _get_first_frame_name(video: Video) -> str | None:
    return video.frames[0].name if video.frames else None


def _is_still(video: Video) -> bool:
    """Return whether `video` has exactly one frame, and that frame has an image name."""
    return len(video.frames) == 1 and _get_first_frame_name(video) is not None


def _pair_video(video: Video, footage: Path, resolver: ImageResolver) -> Video:
    """Pair `video` with `footage`: by digest, image name, video name or index, in that order."""
    if video.footage and video.footage.digest:
        video = provenance.override_source(video, footage)
        if video.footage:  # The digest matches.
            return video
        return pairing.pair_with_footage(video, video.source or footage)
    if footage.is_file():
        return pairing.pair_with_footage(video, footage)
    name, video_name = _get_first_frame_name(video), filenames.get_directory_name(video)
    directories = list(resolver.iter_footage_directories(video_name))
    directory = next((each for each in directories if name and each.find_image(name)), None)
    if directory is None:
        if file := _find_video_file(video, footage):
            return pairing.pair_with_footage(video, file)
        directory = resolver.find_footage_directory(video_name) or directories[0]
    return pairing.align_with_source(directory.pair_frames(video))


def _find_video_file(video: Video, directory: Path) -> Path | None:
    """Return the file in `directory` that is named like `video` or its footage, or None."""
    if video.footage and (directory / video.footage.name).is_file():
        return directory / video.footage.name
    return pairing.find_video_files([video.name], directory).get(video.name)
