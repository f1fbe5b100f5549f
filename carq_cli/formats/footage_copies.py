"""Checks and names the outputs that take their footage's form: a video or images."""

from collections.abc import Sequence
from pathlib import Path

from carq_cli.annotations import Category, Video
from carq_cli.classes import find_categories
from carq_cli.errors import UsageError
from carq_cli.media.container import VIDEO_SUFFIXES
from carq_cli.media.frames import open_source
from carq_cli.media.images import IMAGE_SUFFIXES, ImageSequenceSource
from carq_cli.sources.provenance import require_source

_VIDEO_SUFFIXES = {"redacted": (".mp4", ".mov"), "matte": (".mov",)}
_IMAGE_SUFFIXES = {"redacted": tuple(sorted(IMAGE_SUFFIXES)), "matte": (".png",)}


def require_objects(
    source_name: str, class_names: Sequence[str], kept: Sequence[Category], used: Sequence[Category]
) -> None:
    """Raise `UsageError` if the filters have `kept` no category, or none for one of `class_names`.

    The message names `source_name` and lists the categories that were `used` before filtering.
    """
    missing_names = [name for name in class_names if not find_categories(name, kept)]
    if missing_names or not kept:
        objects = f"objects of the class {missing_names[0]!r}" if missing_names else "objects"
        used_names = ", ".join(dict.fromkeys(category.name for category in used)) or "nothing"
        raise UsageError(f"{source_name}: there are no {objects} to export; it holds {used_names}")


def is_video_footage(video: Video) -> bool:
    """Return whether the footage of `video` is a video or an animation, and not still images."""
    source = require_source(video)
    return not source.is_dir() and (
        source.suffix.lower() not in IMAGE_SUFFIXES
        or not isinstance(open_source(source), ImageSequenceSource)
    )


def list_suffixes(to: str, video: Video) -> Sequence[str]:
    """Return the suffixes that the format `to` can write for `video`, the default first.

    A directory has the suffix "".
    """
    if is_video_footage(video):
        return _VIDEO_SUFFIXES[to]
    if has_image_directory(video):
        return [""]
    source = require_source(video)
    source_suffix = (
        source / str(video.frames[0].name) if source.is_dir() else source
    ).suffix.lower()
    return sorted(_IMAGE_SUFFIXES[to], key=lambda suffix: suffix != source_suffix)


def has_image_directory(video: Video) -> bool:
    """Return whether the footage of `video` is a directory of images, and not one photograph.

    A photograph in a dataset also has a directory as its source, and is named after its file.
    """
    if not require_source(video).is_dir():
        return False
    return len(video.frames) != 1 or not video.frames[0].name or "settings" in video.info


def resolve_path(to: str, video: Video, path: Path) -> Path:
    """Return `path`, with the default suffix if the format `to` cannot write `video` there."""
    suffixes = list_suffixes(to, video)
    is_valid = path.is_dir() if suffixes == [""] else path.suffix.lower() in suffixes
    return path if is_valid else path.with_suffix(suffixes[0])


def choose_output_name(to: str, videos: Sequence[Video], output: Path | None) -> str:
    """Return the name of the file or, without a suffix, the directory that `videos` are written to.

    Raise `UsageError` if `output` names a kind of video or image that cannot be written.
    """
    suffixes = list_suffixes(to, videos[0]) if len(videos) == 1 else [""]
    suffix = output.suffix.lower() if output and not output.is_dir() else ""
    if suffix not in VIDEO_SUFFIXES | IMAGE_SUFFIXES:
        return to + suffixes[0]
    if suffix not in suffixes:
        file_choice = f" or a {', '.join(suffixes)} file" if suffixes[0] else ""
        raise UsageError(
            f"{output}: for --to {to} of this footage, -o must be a directory{file_choice}"
        )
    return to + suffix
