"""The rule that pairs labels with their images or video frames.

Pairing is by name, and by index only where the labels or the footage have no names. An ambiguous
pairing raises CarqError.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from carq_cli.annotations import Frame, Video
from carq_cli.attributes import reindex_attribute_ranges
from carq_cli.errors import CarqError
from carq_cli.labels import filenames, sequences
from carq_cli.media.container import VIDEO_SUFFIXES
from carq_cli.media.frames import open_source
from carq_cli.media.images import IMAGE_SUFFIXES, list_files
from carq_cli.sources import provenance
from carq_cli.sources.orientation import to_display_coordinates

_EXPORT_PREFIX = re.compile(r"^[0-9a-f]{8}__")
"""The prefix that Label Studio adds to an image that it downloads for an export."""
# Label Studio's upload prefix, Roboflow's suffix, and the `_mask` suffix of label PNGs.
_ADDED_AFFIX = re.compile(rf"^[0-9a-f]{{8}}-|{sequences.ROBOFLOW_SUFFIX.pattern}|_mask$")


def _normalize_stem(name: str) -> str:
    """Return the stem of the file `name`, NFC-normalized and case-folded."""
    return unicodedata.normalize("NFC", PurePosixPath(name).stem).casefold()


def _get_candidate_stems(name: str) -> list[str]:
    """Return the stems that the file `name` may have had before a tool renamed it, latest first."""
    stem = _normalize_stem(name)
    uploaded_stem = _EXPORT_PREFIX.sub("", stem)
    return [
        stem,
        uploaded_stem,
        _ADDED_AFFIX.sub("", uploaded_stem),
        unquote(uploaded_stem).casefold(),
    ]


def _has_other_prefix(name: str, other_name: str) -> bool:
    """Return whether both names have an export prefix and these differ, as for different images."""
    prefixes = [_EXPORT_PREFIX.match(_normalize_stem(each)) for each in (name, other_name)]
    return len({prefix[0] for prefix in prefixes if prefix}) == 2


def is_video_file(file: Path) -> bool:
    """Return whether `file` is a regular file with a video suffix."""
    return file.suffix.lower() in VIDEO_SUFFIXES and file.is_file()


def find_video_files(names: Sequence[str], path: Path) -> dict[str, Path]:
    """Return the file of each of the video `names` that has one: `path` itself, or a file in it.

    An exact stem or file name takes precedence over a stem that matches as an image's would.
    Raise CarqError if several files match.
    """
    files = list_files(path, VIDEO_SUFFIXES) if path.is_dir() else [path]
    by_stem: dict[str, list[Path]] = defaultdict(list)
    by_exact_name: dict[str, list[Path]] = defaultdict(list)
    for file in filter(is_video_file, files):
        by_stem[_normalize_stem(file.name)].append(file)
        by_exact_name[file.stem].append(file)
        by_exact_name[file.name].append(file)
    video_files = {}
    for name in names:
        stem_matches = (by_stem[stem] for stem in _get_candidate_stems(f"{name}.mp4"))
        if matches := by_exact_name[name] or next(filter(None, stem_matches), []):
            if len(matches) > 1:
                raise CarqError(f"{path}: {name} could be {matches[0].name} or {matches[1].name}")
            video_files[name] = matches[0]
    return video_files


class ImageDirectory:
    """A cached listing of the images in `path`. PNGs in `label_map_directory` are not images."""

    def __init__(self, path: Path, label_map_directory: Path | None = None) -> None:
        self.path = path
        self._label_map_directory = label_map_directory and label_map_directory.resolve()
        # carq's training sets prefix each frame's name with the name of its directory.
        self._prefix = _normalize_stem(f"{path.resolve().name}_.jpg")
        self._listings: dict[str, tuple[dict[str, int], dict[str, list[str]]]] = {}

    def _list_images(self, subdirectory: str) -> tuple[dict[str, int], dict[str, list[str]]]:
        """Return each image's index by file name, and the file names by stem, in `subdirectory`."""
        if subdirectory not in self._listings:
            path = self.path / subdirectory
            has_label_maps = path.resolve() == self._label_map_directory
            suffixes = IMAGE_SUFFIXES - {".png"} if has_label_maps else IMAGE_SUFFIXES
            files = [file.name for file in list_files(path, suffixes)] if path.is_dir() else []
            stems = defaultdict(list)
            for file in files:
                stems[_normalize_stem(file)].append(file)
            exported: defaultdict[str, list[str]] = defaultdict(list)
            for stem in filter(_EXPORT_PREFIX.match, stems):
                exported[_EXPORT_PREFIX.sub("", stem)] += stems[stem]
            stems = exported | stems
            self._listings[subdirectory] = {file: index for index, file in enumerate(files)}, stems
        return self._listings[subdirectory]

    @property
    def image_indices(self) -> dict[str, int]:
        """The frame index of each image, by file name."""
        return self._list_images("")[0]

    def find_image(self, name: str) -> str | None:
        """Return the relative path of the image that `name` refers to, or None.

        The suffix, case, leading directories and affixes added by tools may differ. Raise CarqError
        if several images match.
        """
        *directories, file = name.split("/")
        candidate_stems = [
            *_get_candidate_stems(file),
            _normalize_stem(file).removeprefix(self._prefix),
        ]
        for depth in range(len(directories) + 1):
            indices, stems = self._list_images("/".join(directories[depth:]))
            matches = (stems[each] for each in candidate_stems if each in stems)
            if found := [file] if file in indices else next(matches, []):
                if _has_other_prefix(file, found[0]):
                    continue
                if len(found) > 1:
                    raise CarqError(f"{self.path}: {name} could be {found[0]} or {found[1]}")
                return "/".join([*directories[depth:], found[0]])
        return None

    def pair_frames(self, video: Video) -> Video:
        """Return `video` with this directory as its source, and its images' names and indices."""
        frames = list(video.frames)
        files = self._match_files(video, frames)
        frames_by_file: dict[str, Frame] = {}
        for frame, file in zip(frames, files, strict=True):
            if (other := frames_by_file.setdefault(file, frame)) is not frame:
                raise CarqError(f"{self.path / file}: both {other.name} and {frame.name} label it")
        frames = [
            replace(frame, name=file, index=self.image_indices.get(file, frame.index))
            for file, frame in frames_by_file.items()
        ]
        return _replace_source(video, self.path, frames)

    def _match_files(self, video: Video, frames: Sequence[Frame]) -> list[str]:
        """Return the image file for each of `frames`: by name, or else by frame number.

        Raise CarqError if a frame has no image.
        """
        label_names = [frame.name or f"frame_{frame.index:06d}" for frame in frames]
        found = [self.find_image(name) for name in label_names]
        if all(found):
            return list(filter(None, found))
        # Match by number only if the names are frame numbers and none of them was found.
        file_names = list(self.image_indices)
        numbers = filenames.parse_frame_numbers(label_names)
        if numbers and file_names and not any(found):
            numbered = {filenames.parse_last_number(file): file for file in file_names}
            is_unique = len(numbered) == len(file_names)
            has_gaps = is_unique and max(numbered) - min(numbered) >= len(file_names)
            is_zero_based = filenames.parse_frame_indices(label_names)
            if is_zero_based and not has_gaps and max(numbers) < len(file_names):
                return [file_names[number] for number in numbers]
            if is_unique and all(number in numbered for number in numbers):
                return [numbered[number] for number in numbers]
        missing = frames[found.index(None)]
        raise CarqError(
            f"{self.path}: none of its {len(file_names)} images is "
            f"{missing.name or f'frame {missing.index}'}, which {video.name} labels"
        )


def has_outdated_indices(video: Video) -> bool:
    """Return whether the frame indices of `video` differ from the order of its image directory.

    This happens if images were added, and in 0.2.0's results, which put 0.2 before 0.15.
    """
    if not (video.source and video.source.is_dir()):
        return False
    indices = ImageDirectory(video.source).image_indices
    return any(indices.get(f.name or "", f.index) != f.index for f in video.frames)


def pair_with_footage(video: Video, footage: Path) -> Video:
    """Return `video` with the frame indices, names and displayed pixels of `footage`.

    `footage` is a video file, an image or a directory of images.
    """
    if footage.is_dir():
        return align_with_source(ImageDirectory(footage).pair_frames(video))
    frames = list(video.frames)
    indices = _resolve_frame_indices(video, frames, footage)
    frames = [replace(f, index=i, name=None) for f, i in zip(frames, indices, strict=True)]
    return align_with_source(_replace_source(video, footage, frames))


def align_with_source(video: Video) -> Video:
    """Return `video` in the displayed pixels of its source. Raise CarqError if that is missing."""
    source = provenance.require_source(video)
    if not video.frames or (video.footage and video.footage.digest):
        return video
    if not source.is_dir():
        return to_display_coordinates(video, source)
    name = video.frames[0].name
    return video if name is None else to_display_coordinates(video, source / name)


def _replace_source(video: Video, source: Path, frames: Sequence[Frame]) -> Video:
    """Return `video` with `source`, and with `frames`, its own renumbered, sorted by index."""
    video = reindex_attribute_ranges(video, frames)
    frames = sorted(frames, key=lambda frame: frame.index)
    return replace(video, source=source, footage=None, frames=frames)


def _resolve_frame_indices(video: Video, frames: Sequence[Frame], file: Path) -> Sequence[int]:
    """Return the index in the video `file` of each of `frames`, by frame number if named.

    If any frame is unnamed, the stated indices are kept. Raise CarqError if the names do not
    determine the indices.
    """
    stated_indices = [frame.index for frame in frames]
    label_names = [frame.name or "" for frame in frames]
    if not frames or not all(label_names):
        return stated_indices
    if len(frames) == 1 and file.suffix.lower() in IMAGE_SUFFIXES:
        return [0]
    numbers = filenames.parse_frame_numbers(label_names)
    is_consecutive = stated_indices == list(range(len(frames)))
    is_one_based = numbers == [index + 1 for index in stated_indices]
    if is_one_based and (not is_consecutive or _has_frame_count(file, len(frames))):
        return stated_indices
    if indices := filenames.parse_frame_indices(label_names):
        return indices
    if not is_consecutive and not numbers:
        return stated_indices
    if sequences.is_one_sequence(label_names) and _has_frame_count(file, len(frames)):
        return range(len(frames))
    raise CarqError(
        f"{file}: cannot determine the frame index of {label_names[0]} in {video.name}; pass "
        "the directory of images instead, or name them by their index from 0, as in frame_000000"
    )


def _has_frame_count(file: Path, count: int) -> bool:
    """Return whether `file` has exactly `count` frames."""
    last_frames = open_source(file).pictures(after=count - 2)
    return next(last_frames, None) is not None and next(last_frames, None) is None
