"""Selects a subset of a video's tracks and frames."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, count
from pathlib import Path

from carq_cli import classes
from carq_cli.annotations import Category, Frame, Video
from carq_cli.errors import UsageError
from carq_cli.formats.coco_video.frame_decoding import get_frame_columns
from carq_cli.labels.builders import LazyFrames, map_frames, remap_track_ids
from carq_cli.labels.constraints import iter_labelled_frames, require_masks


@dataclass(frozen=True)
class Filters:
    """Which tracks and frames an export keeps. The defaults keep all of them."""

    classes: tuple[str, ...] = ()
    min_score: float | None = None
    min_length: int = 0
    """The minimum number of frames in which a track is labelled, before `stride` applies."""
    stride: int = 1
    """Keep every Nth labelled frame, and every frame in which a user drew or confirmed a shape."""
    class_map: Path | None = None
    """A classes.txt or data.yaml that fixes the class names and ids. Without it, `classes` do."""

    def __post_init__(self) -> None:
        if not 0 <= (self.min_score or 0) <= 1:
            raise UsageError("--min-score must be between 0 and 1")
        if self.min_length < 0:
            raise UsageError("--min-length cannot be negative")
        if self.stride < 1:
            raise UsageError("--stride must be at least 1")

    def check_classes(
        self, source_name: str, declared: Sequence[Category], used: Sequence[Category]
    ) -> None:
        """Raise `UsageError` if a requested class is not among the `declared` categories.

        The message names `source_name` and lists the `used` categories.
        """
        for class_name in self.classes:
            if not classes.find_categories(class_name, declared):
                used_names = (
                    ", ".join(dict.fromkeys(category.name for category in used)) or "nothing"
                )
                raise UsageError(
                    f"{source_name}: there is no class {class_name!r}; it holds {used_names}"
                )

    def filter_video(self, video: Video) -> Video:
        """Return `video` with only the selected tracks and frames."""
        video = self._filter_tracks(video)
        return self._apply_stride(video) if self.stride > 1 else video

    def _filter_tracks(self, video: Video) -> Video:
        """Return `video` with the tracks that satisfy `classes`, `min_score` and `min_length`."""
        category_ids = {
            c.id for name in self.classes for c in classes.find_categories(name, video.categories)
        }
        frame_counts: Counter[int] = Counter()
        for frame in video.frames if self.min_length else ():
            frame_counts.update({*frame.masks, *frame.boxes, *frame.points})
        id_map = {
            id: id
            for id, track in video.tracks.items()
            if (track.category_id in category_ids or not self.classes)
            and (self.min_score is None or track.score >= self.min_score)
            and frame_counts[id] >= self.min_length
        }
        return video if len(id_map) == len(video.tracks) else remap_tracks(video, id_map)

    def _apply_stride(self, video: Video) -> Video:
        """Return `video` with every `stride`-th labelled frame, and those with a confirmed mask.

        Frames are selected eagerly: reloading one lazily would decode its whole part of the file.
        """
        labelled = enumerate(iter_labelled_frames(video))
        frames = [
            frame
            for position, frame in labelled
            if not position % self.stride
            or not frame.confirmed.isdisjoint((*frame.masks, *frame.boxes, *frame.points))
        ]
        return replace(video, frames=frames)


def require_masks_lazily(video: Video, labels_path: Path | str) -> Video:
    """Return `video` with frames that raise when read if an object has no mask.

    The error names `labels_path`.
    """

    def check_frame(frame: Frame) -> Frame:
        if frame.boxes or frame.points:
            require_masks(replace(video, frames=[frame]), labels_path)
        return frame

    return replace(video, frames=map_frames(video.frames, check_frame))


def select_labelled_frames(video: Video) -> Video:
    """Return `video` without its unlabelled frames."""
    positions = list(compress(count(), get_frame_columns(video.frames).labelled))
    return video if len(positions) == len(video.frames) else select_frames(video, positions)


def select_frames(video: Video, positions: Sequence[int]) -> Video:
    """Return a lazy view of `video` with only the frames at `positions` in `video.frames`."""
    frames = video.frames
    return replace(video, frames=LazyFrames(len(positions), lambda index: frames[positions[index]]))


def remap_tracks(video: Video, ids: Mapping[int, int]) -> Video:
    """Return `video` with only the tracks in `ids`, a map from old to new track id."""
    tracks = {new: replace(video.tracks[old], id=new) for old, new in ids.items()}
    return replace(
        video, tracks=tracks, frames=map_frames(video.frames, partial(remap_track_ids, id_map=ids))
    )
