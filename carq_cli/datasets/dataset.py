"""The `Dataset` type, and the helpers that the readers of datasets share."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from carq_cli.annotations import Category, Frame, Task, Video
from carq_cli.errors import CarqError
from carq_cli.labels.builders import map_frames
from carq_cli.labels.filenames import reserve_unique_name
from carq_cli.media.images import IMAGE_SUFFIXES, list_files, read_image_size
from carq_cli.sources.pairing import ImageDirectory
from carq_cli.storage.files import read_text

Metric = Literal["ap", "panoptic", "tracking", "boxes", "jf"]
METRIC_BY_TASK: dict[Task, Metric] = {"vis": "ap", "vps": "panoptic", "mots": "tracking"}


@dataclass(frozen=True)
class Dataset:
    """The ground truth of one split, and the parameters of its evaluation protocol."""

    name: str
    task: Task
    metric: Metric
    categories: Sequence[Category]
    videos: Sequence[Video]
    """The ground truth. Video names are unique."""
    split: str | None = None
    """None for a user's labels that are not divided into splits."""
    is_labelled: bool = True
    """False if the benchmark withholds the labels of this split."""
    warnings: Sequence[str] = ()
    """Messages about conditions that affect the scores."""
    is_benchmark: bool = False
    """Whether a benchmark's protocol applies: complete videos, and a limit on predictions."""

    videos_by_id: Mapping[int | str, Video] = field(default_factory=dict)
    """Every video or image of a COCO file, selected or not, by the id that results refer to."""
    first_frame_number: int = 0
    """The number of the first frame in MOTS text files."""
    distractor_classes: Mapping[str, Collection[int]] = field(default_factory=dict)
    """Under MOT17's protocol, by video name: the classes whose matches are not false positives."""
    vpq_windows: Sequence[int] = (1, 2, 3, 4)
    """VPQ's window lengths, in labelled frames."""
    scoring_height: int | None = None
    """The height in pixels to which masks are resized before scoring."""
    get_clip_name: Callable[[str], str] | None = None
    """Maps an image id in a flat list of panoptic results to its video's name."""


def is_selected(name: str, sequences: Collection[str]) -> bool:
    """Return whether `name` is in `sequences`. An empty `sequences` selects every name."""
    return not sequences or name in sequences


def read_sequence_names(path: Path, sequences: Collection[str]) -> list[str]:
    """Return the distinct names in the split file `path` that `sequences` selects."""
    return [name for name in dict.fromkeys(read_text(path).split()) if is_selected(name, sequences)]


def list_frame_images(directory: Path) -> list[Path]:
    """Return the image files in `directory` in order, or an empty list if it does not exist."""
    return list_files(directory, IMAGE_SUFFIXES) if directory.is_dir() else []


def get_stem(name: str | None) -> str:
    """Return a frame's file `name` without its directory and extension, or "" for None."""
    return PurePosixPath(name or "").stem


def get_first_frame_path(video: Video) -> Path | None:
    """Return the absolute path of the file that holds the first frame of `video`.

    This is the source directory if the frame has no name, and None if `video` has no source.
    """
    path = video.source
    if path and path.is_dir() and video.frames:
        path /= video.frames[0].name or ""
    return path and path.parent.resolve() / path.name


def build_unlabelled_video(
    name: str, images: Sequence[Path], categories: Sequence[Category]
) -> Video:
    """Return a video with one empty frame for each of `images`, which share a directory."""
    frames = [Frame(index, {}, name=image.name) for index, image in enumerate(images)]
    return Video(name, *read_image_size(images[0]), categories, {}, frames, images[0].parent)


def read_unlabelled_video(directory: Path, categories: Sequence[Category]) -> Video:
    """Return a video, named after `directory`, with one empty frame for each image in it."""
    if not (images := list_frame_images(directory)):
        raise CarqError(f"{directory}: holds no frames")
    return build_unlabelled_video(directory.name, images, categories)


def attach_images(video: Video, directory: Path) -> Video:
    """Set the source of `video` to `directory`, and name each frame after the image of its stem."""
    images = ImageDirectory(directory)

    def rename_frame(frame: Frame) -> Frame:
        """Return `frame` named after the image with its stem, or `<stem>.jpg` if there is none."""
        name = f"{get_stem(frame.name)}.jpg"
        return replace(frame, name=images.find_image(name) or name)

    return replace(video, source=directory, frames=map_frames(video.frames, rename_frame))


def deduplicate_video_names(videos: Iterable[Video]) -> list[Video]:
    """Return `videos` with `-2`, `-3` and so on appended to repeated names."""
    used_names: set[str] = set()
    return [replace(video, name=reserve_unique_name(video.name, used_names)) for video in videos]
