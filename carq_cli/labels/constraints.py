"""Helpers that fit a video to the limits of an output format, and warn about what is lost."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from shlex import quote

import numpy as np

from carq_cli.annotations import Frame, Track, Video
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.mask import Mask, are_disjoint, paint_masks, split_label_map


def iter_labelled_frames(video: Video) -> Iterator[Frame]:
    """Yield the labelled frames of `video`. An unlabelled one would be written as a negative."""
    return (frame for frame in video.frames if frame.labelled)


def require_masks(video: Video, labels_path: Path | str) -> None:
    """Raise CarqError if `video`, read from `labels_path`, has objects with only a box or
    points."""
    maskless_ids = {k for f in video.frames for k in (*f.boxes, *f.points) if k not in f.masks}
    if classes := video.get_used_categories(
        video.tracks[key] for key in maskless_ids if key in video.tracks
    ):
        class_names = ", ".join(category.name for category in classes)
        raise CarqError(
            f"{labels_path}: masks are needed, and it has only boxes or points for {class_names}; "
            + format_mask_hint(labels_path)
        )


def format_mask_hint(labels_path: Path | str) -> str:
    """Return the error message's advice on computing masks from the prompts in `labels_path`."""
    return f"to get masks, run `carq segment VIDEO --labels {quote(str(labels_path))}`"


def select_thing_tracks(video: Video, on_warning: WarningCallback) -> dict[int, Track]:
    """Return the tracks of `video` that are not stuff, by id. Warn if any is dropped."""
    stuff = {c.id for c in video.categories if not c.isthing}
    kept = {key: t for key, t in video.tracks.items() if t.category_id not in stuff}
    if dropped_count := len(video.tracks) - len(kept):
        on_warning(f"drops stuff regions ({dropped_count})")
    return kept


def drop_crowd_tracks(tracks: Mapping[int, Track], on_warning: WarningCallback) -> dict[int, Track]:
    """Return `tracks` without crowd regions. Warn if any is dropped."""
    kept = {key: track for key, track in tracks.items() if not track.iscrowd}
    if dropped_count := len(tracks) - len(kept):
        on_warning(f"drops crowd regions ({dropped_count})")
    return kept


def compact_ids(ids: Collection[int], max_id: int) -> dict[int, int]:
    """Map each of `ids` to itself if none exceeds `max_id`, and otherwise to its rank from 1."""
    if max(ids, default=0) <= max_id:
        return {key: key for key in ids}
    return {key: rank for rank, key in enumerate(sorted(ids), 1)}


class OverlapResolver:
    """Makes the masks of `tracks` disjoint. Objects win over crowds, then the higher score wins."""

    def __init__(self, tracks: Mapping[int, Track], on_warning: WarningCallback) -> None:
        self._tracks, self._on_warning, self._has_warned = tracks, on_warning, False

    def __call__(self, frame: Frame) -> Mapping[int, Mask]:
        """Return the disjoint masks of `frame` by track id. Warn on the first overlap only."""
        masks = {key: mask for key, mask in frame.masks.items() if key in self._tracks}
        if are_disjoint(masks.values()):
            return masks
        if not self._has_warned:
            self._has_warned = True
            self._on_warning("masks cannot overlap, so shared pixels go to the higher score")
        order = sorted(masks, key=lambda k: (not self._tracks[k].iscrowd, self._tracks[k].score))
        first = masks[order[0]]
        labels = np.zeros((first.height, first.width), np.int32)
        paint_masks(labels, enumerate((masks[key] for key in order), 1))
        return {order[number - 1]: mask for number, mask in split_label_map(labels).items()}
