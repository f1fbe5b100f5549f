"""The schema of a COCO-video file. Per-frame lists stay raw JSON until their frames are read."""

from itertools import pairwise
from statistics import fmean
from typing import Any

import msgspec

from carq_cli.annotations import AttributeRange, Box, DeletedTrack, Point, Track
from carq_cli.formats import schema
from carq_cli.formats.schema import Id, Index, Score
from carq_cli.labels.builders import get_entry

_OCCLUSION_RATES = {"no_occlusion": 0.0, "slight_occlusion": 0.25, "severe_occlusion": 0.75}


class DeletedTrackEntry(msgspec.Struct):
    """One value of a video's `deleted_tracks`."""

    category_id: int
    first: Index
    last: Index
    masks: dict[Index, schema.Rle]

    def to_deleted_track(self, height: int, width: int) -> DeletedTrack:
        """Return the entry with its masks validated for a frame of `height` × `width`."""
        masks = {
            index: mask
            for index, value in self.masks.items()
            if (mask := schema.to_mask(value, height, width, {}))
        }
        return DeletedTrack(self.category_id, self.first, self.last, masks)


class VideoEntry(schema.VideoHeader):
    """One entry of `videos`: a whole video, or one part of a long video."""

    id: Id
    part_of: Id | None = None
    """The id of a long video's first part."""
    length: int | None = None
    file_names: list[str] | None = None
    frame_indices: list[Index] | None = None
    frame_times: list[float | None] | None = None
    frame_names: list[str | None] | None = None
    frame_labelled: list[bool] | None = None
    deleted_tracks: dict[Index, DeletedTrackEntry] = msgspec.field(default_factory=dict)

    def count_frames(self) -> int:
        """Return the frame count. Raise `ValueError` unless `length` and the frame lists agree."""
        columns = self.file_names, self.frame_indices, self.frame_times, self.frame_names
        lengths = {len(c) for c in (*columns, self.frame_labelled) if c is not None}
        stated_lengths = [length for length in lengths | {self.length} if length is not None]
        if len(stated_lengths) != 1:
            raise ValueError("`length` and the lists of frames are missing or disagree")
        return stated_lengths[0]


class AttributeRangeEntry(msgspec.Struct):
    """One entry of a track's `attribute_ranges`."""

    key: str
    first: Index
    last: Index
    value: str


class TrackEntry(msgspec.Struct):
    """One entry of `annotations`: a track, or its frames within one part of a long video."""

    video_id: Id
    category_id: int
    segmentations: msgspec.Raw
    id: int = 0
    track_id: int | None = None
    score: Score = 1.0
    iscrowd: schema.Flag = False
    scores: msgspec.Raw = msgspec.Raw(b"null")
    runner_up: tuple[int, Score] | None = None
    links: tuple[tuple[Index, Score], ...] = ()
    occlusion: list[str | None] | None = None
    occlusion_rate: Score | None = None
    attributes: Any = None
    attribute_ranges: list[AttributeRangeEntry] = []
    layer: int = 0
    # The remaining fields are sparse, so they are keyed by frame index.
    confirmed_frames: list[Index] = []
    given_boxes: dict[Index, Box] = {}
    given_points: dict[Index, tuple[Point, ...]] = {}
    covered: dict[Index, schema.Rle] = {}

    def to_track(self, id: int) -> Track:
        """Return the entry's track-level fields as a `Track` with the given `id`."""
        occlusion_rate = self.occlusion_rate
        if self.occlusion is not None:  # OVIS rates a track by the more occluded half of its frames
            levels = [
                get_entry(_OCCLUSION_RATES, x, "occlusion level") for x in self.occlusion if x
            ]
            occlusion_rate = fmean(sorted(levels)[len(levels) // 2 :] or [0])
        return Track(
            id,
            self.category_id,
            self.score,
            bool(self.iscrowd),
            self.runner_up,
            self.links,
            occlusion_rate,
            layer=self.layer,
            attributes=schema.to_attributes(self.attributes),
            attribute_ranges=self._sort_attribute_ranges(),
        )

    def _sort_attribute_ranges(self) -> tuple[AttributeRange, ...]:
        """Return `attribute_ranges` sorted. Raise `ValueError` if any is reversed or overlaps."""
        ranges = sorted(
            AttributeRange(r.key, r.first, r.last, r.value) for r in self.attribute_ranges
        )
        for key, first, last, _ in ranges:
            if first > last:
                raise ValueError(f"the range {first}-{last} of the attribute {key!r} is reversed")
        for previous, item in pairwise(ranges):
            if previous.key == item.key and previous.last >= item.first:
                raise ValueError(f"the attribute {item.key!r} has two values in frame {item.first}")
        return tuple(ranges)


class CocoVideoFile(msgspec.Struct):
    """A COCO-video file."""

    videos: list[VideoEntry]
    categories: list[schema.CategoryEntry]
    annotations: list[TrackEntry] | None = None
    info: Any = None
