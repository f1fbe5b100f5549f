"""Finds the videos in an export's sources, and loads them on demand to bound memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from carq_cli.annotations import Video
from carq_cli.errors import CarqError
from carq_cli.formats.class_map import ClassMap
from carq_cli.formats.discovery import find_label_paths
from carq_cli.labels import filenames
from carq_cli.storage.files import RECORD_PATH, read_json

_MAX_CACHED_BYTES = 64 << 20


class _RecordJob(msgspec.Struct):
    job: str = ""


def check_results_finished(path: Path, depth: int = 2) -> None:
    """Raise `CarqError` if `path` holds a result that `carq segment` has not finished.

    Such a result has no annotations yet, and would be skipped silently. Subdirectories are searched
    to `depth` levels.
    """
    if not path.is_dir() or (path / "annotations.json").exists():
        return
    if (record := path / RECORD_PATH).is_file() and read_json(record, _RecordJob).job:
        raise CarqError(
            f"{path}: is unfinished; run its `carq segment` command again, "
            "or name the finished results one by one"
        )
    for directory in sorted(path.glob("[!.]*/")) if depth else ():
        check_results_finished(directory, depth - 1)


def find_all_label_paths(paths: Sequence[Path]) -> list[Path]:
    """Return the label files and directories under `paths`, without duplicates."""
    label_paths: dict[Path, Path] = {}
    for path in paths:
        check_results_finished(path)
        for file in find_label_paths(path):
            label_paths.setdefault(file.resolve(), file)
    return list(label_paths.values())


class VideoCollection(Sequence[Video]):
    """The videos that `read_videos` finds in `paths`, each with a unique name.

    The sequence is empty until `scan_videos` is consumed. Large files are read again on access.
    """

    def __init__(
        self, paths: Sequence[Path], read_videos: Callable[[Path], Sequence[Video]]
    ) -> None:
        fits_in_cache = (
            all(map(Path.is_file, paths))
            and sum(f.stat().st_size for f in paths) < _MAX_CACHED_BYTES
        )
        self._paths, self._read_videos = paths, lru_cache(None if fits_in_cache else 1)(read_videos)
        self._entries: list[tuple[Path, int, str]] = []
        self.class_map: ClassMap | None = None
        """Applied to each video on access. It can depend on the scan, so it is set afterwards."""

    def scan_videos(self) -> Iterator[Video]:
        """Read every path once, yielding its videos and adding them to the sequence."""
        used_names: set[str] = set()
        for file in self._paths:
            if not (videos := self._read_videos(file)):
                raise CarqError(f"{file}: holds no videos")
            for position, video in enumerate(videos):
                name = filenames.reserve_unique_name(
                    video.name,
                    used_names,
                    lambda n: filenames.sanitize_path_component(n).casefold(),
                )
                self._entries.append((file, position, name))
                yield replace(video, name=name)

    def get_source_path(self, index: int) -> Path:
        """Return the path from which the video at `index` was read."""
        return self._entries[index][0]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        file, position, name = self._entries[index]
        video = replace(self._read_videos(file)[position], name=name)
        return self.class_map.apply_to(video) if self.class_map else video
