"""The registry of output formats, and `read` and `write` for any format.

Each format has its own module, which is imported on first use.
"""

from dataclasses import dataclass
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from carq_cli.errors import UsageError, WarningCallback, ignore_warning
from carq_cli.storage.staging import create_staging_directory, publish_files

if TYPE_CHECKING:
    from carq_cli.annotations import Video


@dataclass(frozen=True)
class WriterSpec:
    """An output format: the function that writes it, and what it needs and keeps."""

    function: str
    """`module.function` in this package. It takes a video, a path and a `WarningCallback`."""
    output_name: str
    """The name of the output file or, if it has no suffix, of the output directory."""
    dropped_data: str = ""
    """What the format cannot store for any video, as text for a warning."""
    needs_footage: bool = False
    references_footage: bool = False
    """Whether the output stores the footage's name and digest."""
    keeps_boxes: bool = False
    """Whether it stores objects that have a box and no mask."""
    shares_directory: bool = False
    """Whether several videos can be written to one directory."""
    is_rendering: bool = False
    """Whether the output is the footage's pixels, from which no labels can be read back."""


WRITERS = {
    "coco-video": WriterSpec(
        "coco_video.write_coco_video", "annotations.json", references_footage=True, keeps_boxes=True
    ),
    "panoptic": WriterSpec("panoptic.write_panoptic", "panoptic.json", references_footage=True),
    "mots": WriterSpec("mots.write_mots", "mots.txt", "scores and times"),
    "mots-png": WriterSpec("mots.write_png", "mots-png", "scores and times"),
    "coco": WriterSpec("coco.write_coco", "coco.json", references_footage=True, keeps_boxes=True),
    "cvat": WriterSpec(
        "cvat.image_writer.write_cvat_images", "cvat.xml", references_footage=True, keeps_boxes=True
    ),
    "cvat-video": WriterSpec(
        "cvat.video_writer.write_cvat_video",
        "cvat-video.xml",
        "holes, scores and times; masks become polygons",
        keeps_boxes=True,
    ),
    "yolo": WriterSpec(
        "training_set.write_yolo",
        "yolo",
        "track ids, holes, scores and times; masks become polygons",
        needs_footage=True,
        shares_directory=True,
    ),
    "davis": WriterSpec(
        "davis.write_davis", "davis", "classes, scores and times", shares_directory=True
    ),
    "mot": WriterSpec(
        "mot.write_mot",
        "mot.txt",
        "masks and times; only boxes are kept",
        keeps_boxes=True,
    ),
    "csv": WriterSpec("trajectories.write_csv", "tracks.csv", keeps_boxes=True),
    "preview": WriterSpec(
        "preview.write_preview_video", "preview.mp4", needs_footage=True, is_rendering=True
    ),
    "redacted": WriterSpec(
        "redacted.write_redacted",
        "redacted.mp4",
        needs_footage=True,
        keeps_boxes=True,
        is_rendering=True,
    ),
    "matte": WriterSpec("matte.write_matte", "matte.mov", needs_footage=True, is_rendering=True),
}
TRAINING_SET_FORMATS = ("coco", "yolo", "panoptic")
"""The formats that combine several videos into one training set."""
FOOTAGE_COPY_FORMATS = ("redacted", "matte")
"""The formats that write a video for a video, and images for images, despite `output_name`."""


def get_writer_spec(name: str) -> WriterSpec:
    """Return the format called `name`, or raise `UsageError` listing the valid names."""
    if name not in WRITERS:
        raise UsageError(f"there is no format {name!r}; choose from {', '.join(WRITERS)}")
    return WRITERS[name]


def warn_dropped_data(name: str, on_warning: WarningCallback) -> None:
    """Pass to `on_warning` what the format `name` cannot store, if anything."""
    if dropped_data := get_writer_spec(name).dropped_data:
        on_warning(f"{name}: drops {dropped_data}")


def write_unstaged(name: str, video: "Video", path: Path, on_warning: WarningCallback) -> None:
    """Write `video` in the format `name` directly to `path`, which is not atomic.

    The caller must keep `path` in a staging directory until it is complete.
    """
    module, function = get_writer_spec(name).function.rsplit(".", 1)
    warn_dropped_data(name, on_warning)
    write_format = getattr(import_module(f"{__name__}.{module}"), function)
    write_format(video, path, lambda text: on_warning(f"{name}: {text}"))


def write(
    name: str, video: "Video", directory: Path, on_warning: WarningCallback = ignore_warning
) -> list[Path]:
    """Write `video` in the format `name` into `directory`, and return the files written.

    The files have the format's fixed names and appear only when complete. Files of the same name
    are replaced, and no other is changed. `on_warning` receives a line for each loss of data.
    """
    from carq_cli.sources import provenance

    path = directory / get_writer_spec(name).output_name
    with create_staging_directory(path) as staging_directory:
        write_unstaged(name, video, staging_directory / path.name, on_warning)
        if get_writer_spec(name).references_footage:
            provenance.save_footage_location(video, directory)
        return publish_files(staging_directory, directory)


def read(path: str | PathLike[str], footage: str | PathLike[str] | None = None) -> list["Video"]:
    """Read the videos in `path`: a file, ZIP archive or directory in any supported format.

    `footage` is the video file or image directory that the labels describe.
    """
    from carq_cli.formats import detect

    return detect.read_videos(Path(path), None if footage is None else Path(footage))
