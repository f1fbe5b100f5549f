"""Decodes the frames of one `videos` entry from its tracks' per-frame lists."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, chain, compress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from carq_cli.annotations import Frame
from carq_cli.formats import schema
from carq_cli.formats.coco_video.entries import TrackEntry
from carq_cli.labels.builders import get_entry, prefix_errors
from carq_cli.mask import Mask
from carq_cli.storage.files import wrap_read_errors

_SEGMENTATIONS_DECODER = msgspec.json.Decoder(list[schema.Segmentation], strict=False)
_SCORES_DECODER = msgspec.json.Decoder(list[schema.Score | None] | None, strict=False)
_MAX_CACHED_PARTS = 8


class _SkippedRle(msgspec.Struct, gc=False):
    """A mask whose fields are not decoded."""


_PRESENCE_DECODER = msgspec.json.Decoder(list[_SkippedRle | list | None])


class FrameColumns(NamedTuple):
    """Each frame's `index`, `time`, `name` and `labelled`."""

    indices: list[int]
    times: list[float | None]
    names: list[str | None]
    labelled: list[bool]


@dataclass
class VideoPart:
    """One `videos` entry: a value for each frame in every sequence, and its undecoded tracks."""

    height: int
    width: int
    indices: Sequence[int]
    times: Sequence[float | None]
    names: Sequence[str | None]
    labelled: Sequence[bool]
    track_entries: list[tuple[int, str, TrackEntry]] = field(default_factory=list)
    """Each track's id, its location in the file for error messages, and its entry."""

    def decode_frames(self) -> list[Frame]:
        """Decode and validate every frame of the part."""
        fields: list[dict[str, Any]] = [{"masks": {}, "scores": {}} for _ in self.indices]
        by_index = dict(zip(self.indices, fields, strict=True))
        for track_id, location, entry in self.track_entries:
            for position, mask in self._decode_masks(location, entry):
                fields[position]["masks"][track_id] = mask
            with prefix_errors(location):
                if scores := _SCORES_DECODER.decode(entry.scores):
                    for position, score in enumerate(self._check_frame_count(scores, "scores")):
                        if score is not None:
                            fields[position]["scores"][track_id] = score
                self._add_sparse_fields(track_id, entry, by_index)
        columns = zip(self.indices, self.times, self.names, self.labelled, fields, strict=True)
        return [
            Frame(i, time=t, name=n, labelled=x, **frame_fields)
            for i, t, n, x, frame_fields in columns
        ]

    def list_visible_positions(self, location: str, entry: TrackEntry) -> list[int]:
        """Return the positions at which `entry` has a mask, a box or points. No mask is decoded."""
        with prefix_errors(location):
            present: list[Any] = _PRESENCE_DECODER.decode(entry.segmentations)
            self._check_frame_count(present, "segmentations")
        if indices := {*entry.given_boxes, *entry.given_points}:
            present = [
                x or index in indices for x, index in zip(present, self.indices, strict=True)
            ]
        return list(compress(range(len(present)), present))

    def _decode_masks(self, location: str, entry: TrackEntry) -> Iterator[tuple[int, Mask]]:
        """Yield the frame position and mask of each segmentation in `entry`."""
        with prefix_errors(location):
            segmentations = self._check_frame_count(
                _SEGMENTATIONS_DECODER.decode(entry.segmentations), "segmentations"
            )
        present = {position: value for position, value in enumerate(segmentations) if value}
        pixel_counts = schema.check_segmentations(present.values())
        size, pixel_count = (self.height, self.width), self.height * self.width
        for position, value in present.items():
            # Fast path for masks validated in the batch: an hour of video has a million.
            counts = value.counts if isinstance(value, schema.Rle) and value.size == size else None
            if isinstance(counts, str) and pixel_counts.get(counts) == pixel_count:
                yield position, Mask(*size, counts)
                continue
            with prefix_errors(f"{location}, frame {position}"):
                mask = schema.to_mask(value, *size, {})
            if mask:
                yield position, mask

    def _add_sparse_fields(
        self, track_id: int, entry: TrackEntry, frames: dict[int, dict[str, Any]]
    ) -> None:
        """Add the confirmations, boxes, points and covered masks of `entry` to `frames`."""
        for index in entry.confirmed_frames:
            frame_fields = get_entry(frames, index, "frame")
            frame_fields["confirmed"] = frame_fields.get("confirmed", frozenset()) | {track_id}
        covered = {
            index: mask
            for index, value in entry.covered.items()
            if (mask := schema.to_mask(value, self.height, self.width, {}))
        }
        sparse_fields: dict[str, dict[int, Any]] = {
            "boxes": entry.given_boxes,
            "points": entry.given_points,
            "covered": covered,
        }
        for field_name, values in sparse_fields.items():
            for index in values:
                get_entry(frames, index, "frame").setdefault(field_name, {})[track_id] = values[
                    index
                ]

    def _check_frame_count(self, values: list[Any], field_name: str) -> list[Any]:
        """Return `values`, or raise `ValueError` unless there is one for each frame."""
        if len(values) != len(self.indices):
            raise ValueError(f"has {len(values)} {field_name} for {len(self.indices)} frames")
        return values


class MultipartFrames(Sequence[Frame]):
    """The frames of a long video. Parts are decoded on access, with an LRU cache."""

    def __init__(self, path: Path, parts: Sequence[VideoPart]) -> None:
        self._path, self._parts = path, parts
        self._starts = [0, *accumulate(len(part.indices) for part in parts)]
        self._decode_part_cached = lru_cache(_MAX_CACHED_PARTS)(self._decode_part)

    def __reduce__(self) -> tuple[Any, ...]:
        return MultipartFrames, (self._path, self._parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Frame]:
        for part_index in range(len(self._parts)):
            yield from self._decode_part(part_index)

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[item] for item in position]
        part_index = bisect_right(self._starts, position) - 1
        return self._decode_part_cached(part_index)[position - self._starts[part_index]]

    def get_columns(self) -> FrameColumns:
        """Return the columns of all frames, without decoding a part."""
        columns = ((part.indices, part.times, part.names, part.labelled) for part in self._parts)
        return FrameColumns(*(list(chain(*column)) for column in zip(*columns, strict=True)))

    def iter_track_parts(self) -> Iterator[tuple[int, list[int], list[int]]]:
        """Yield a track's id, visible positions and confirmed indices for each part that has it."""
        with wrap_read_errors(self._path):
            for start, part in zip(self._starts, self._parts, strict=False):
                for id, location, entry in part.track_entries:
                    positions = [start + p for p in part.list_visible_positions(location, entry)]
                    yield id, positions, sorted(entry.confirmed_frames)

    def _decode_part(self, part_index: int) -> list[Frame]:
        with wrap_read_errors(self._path):
            return self._parts[part_index].decode_frames()


def get_frame_columns(frames: Sequence[Frame]) -> FrameColumns:
    """Return the columns of `frames`. Those of a long video are not decoded."""
    if isinstance(frames, MultipartFrames):
        return frames.get_columns()
    # Frames may be loaded lazily, so they are read once.
    rows = list(map(attrgetter("index", "time", "name", "labelled"), frames))
    return FrameColumns(*([row[column] for row in rows] for column in range(4)))
