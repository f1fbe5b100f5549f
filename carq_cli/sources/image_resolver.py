"""Finds the images that a label file refers to.

Only the user's footage and the conventional directories of the dataset are searched. A path in a
label file never leads outside them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from carq_cli.annotations import Video
from carq_cli.errors import CarqError, WarningCallback, ignore_warning
from carq_cli.labels import filenames
from carq_cli.labels.shapes import Size
from carq_cli.media.images import read_image_size
from carq_cli.sources.orientation import probe_sizes
from carq_cli.sources.pairing import ImageDirectory, is_video_file

# A label directory with one of these names is a sibling of the image directory.
_LABEL_DIRECTORY_NAMES = ("annotations", "gt", "det")


class ImageResolver:
    """Finds the images and the frame size for the label file or directory `labels_path`.

    `footage` is the user's --footage. `on_warning` gets warnings prefixed with `labels_path`. With
    `has_label_maps`, the PNGs in `labels_path` are labels, not images.
    """

    def __init__(
        self,
        labels_path: Path,
        footage: Path | None = None,
        on_warning: WarningCallback = ignore_warning,
        has_label_maps: bool = False,
    ) -> None:
        self.labels_path, self.footage = labels_path, footage
        self._label_map_directory = labels_path if has_label_maps else None
        self.on_warning: WarningCallback = lambda text: on_warning(f"{labels_path}: {text}")
        self._directories: dict[Path, ImageDirectory] = {}
        self._frame_size: Size | None = None
        self._search_paths: dict[Path, list[Path]] = {}
        base_directory = labels_path if labels_path.is_dir() else labels_path.parent
        self._roots = [base_directory]
        if base_directory.resolve().name.lower() in _LABEL_DIRECTORY_NAMES:
            self._roots.append(base_directory.resolve().parent)

    def _list_search_paths(self, root: Path) -> list[Path]:
        """Return `root` and those of its conventional image directories that exist."""
        if root not in self._search_paths:
            # The images of instances_val2017.json are in val2017/.
            subset = self.labels_path.stem.rpartition("_")[2].strip(".")
            names = ["", f"images/{subset}", "images", "img1", f"{subset}/JPEGImages", "JPEGImages"]
            if root / subset != self.labels_path.parent / self.labels_path.stem:
                names.append(subset)
            self._search_paths[root] = [root / name for name in names if (root / name).is_dir()]
        return self._search_paths[root]

    def _open_directory(self, path: Path) -> ImageDirectory:
        """Return the cached `ImageDirectory` for `path`, creating it on first use."""
        if path not in self._directories:
            self._directories[path] = ImageDirectory(path, self._label_map_directory)
        return self._directories[path]

    def _iter_directories(
        self, roots: Sequence[Path], video_name: str = ""
    ) -> Iterator[ImageDirectory]:
        """Yield the search paths of `roots`, each preceded by its subdirectory `video_name`."""
        for root in roots:
            for path in self._list_search_paths(root):
                if video_name and (path / video_name).is_dir():
                    yield self._open_directory(path / video_name)
                yield self._open_directory(path)

    def iter_footage_directories(self, video_name: str = "") -> Iterator[ImageDirectory]:
        """Yield the directories of the user's footage that may hold the images of `video_name`."""
        return self._iter_directories([self.footage] if self.footage else [], video_name)

    def find_footage_directory(self, video_name: str = "") -> ImageDirectory | None:
        """Return the first of `iter_footage_directories(video_name)` that holds images, or None."""
        directories = self.iter_footage_directories(video_name)
        return next((directory for directory in directories if directory.image_indices), None)

    def open_yolo_images(self, label_directory: Path) -> ImageDirectory:
        """Return the image directory that Ultralytics would use for `label_directory`.

        That is its path with the last `labels` replaced by `images`, or else the directory itself.
        """
        parts = label_directory.absolute().parts
        index = max((i for i, part in enumerate(parts) if part == "labels"), default=None)
        path = None if index is None else Path(*parts[:index], "images", *parts[index + 1 :])
        return self._open_directory(path if path and path.is_dir() else label_directory)

    def _find_frame_directory(self) -> ImageDirectory | None:
        """Return the dataset's non-empty images/ or img1/, for unnamed frames, or None."""
        for directory in self._iter_directories(self._roots):
            if directory.path.name in ("images", "img1") and directory.image_indices:
                return directory
        return None

    def find_image_name(self, name: str) -> str | None:
        """Return the name of the dataset's image `name` relative to its directory, or None."""
        directories = self._iter_directories(self._roots)
        return next(filter(None, (directory.find_image(name) for directory in directories)), None)

    def find_image_path(self, name: str) -> Path | None:
        """Return the path of the image `name` in the dataset, or None."""
        return _find_first_image(self._iter_directories(self._roots), name)

    def find_size(self, name: str | None = None, use_stored_size: bool = False) -> Size | None:
        """Return the (width, height) of the image `name`, or else of the footage, or else None.

        `use_stored_size` returns a video's size before its pixel aspect ratio is applied.
        """
        if name:
            directories = [*self.iter_footage_directories(), *self._iter_directories(self._roots)]
            if path := _find_first_image(directories, name):
                return read_image_size(path)
        if self._frame_size is None:
            if self.footage and self.footage.is_file():
                self._frame_size = probe_sizes(self.footage)[use_stored_size]
            elif first := self.find_footage_directory() or (
                None if name else self._find_frame_directory()
            ):
                self._frame_size = read_image_size(first.path / next(iter(first.image_indices)))
        return self._frame_size

    def require_size(self, name: str | None = None, use_stored_size: bool = False) -> Size:
        """Return `find_size(name, use_stored_size)`, or raise ValueError if the size is unknown."""
        if size := self.find_size(name, use_stored_size):
            return size
        raise ValueError("gives no frame size, and its images were not found; pass --footage")

    def attach_source(self, video: Video) -> Video:
        """Return `video` with the dataset's images or video file as its source, if found."""
        name = video.frames[0].name if video.frames else None
        if name is None:
            if video.footage:  # CVAT names a task's video, which may be kept beside its labels.
                file = self._roots[0] / video.footage.name
                return replace(video, source=file) if is_video_file(file) else video
            with suppress(CarqError):  # The images are not needed yet, and may be unrelated.
                if directory := self._find_frame_directory():
                    return directory.pair_frames(video)
            return video
        for directory in self._iter_directories(self._roots, filenames.get_directory_name(video)):
            if (found := directory.find_image(name)) == name:
                return replace(video, source=directory.path)
            if found:
                frames = [
                    replace(frame, name=directory.find_image(frame.name or "") or frame.name)
                    for frame in video.frames
                ]
                return replace(video, source=directory.path, frames=frames)
        return video


def _find_first_image(directories: Iterable[ImageDirectory], name: str) -> Path | None:
    """Return the path of the image `name` in the first of `directories` that has it, or None."""
    for directory in directories:
        if match := directory.find_image(name):
            return directory.path / match
    return None
