"""Tracing a confirmed track back to the frame in which its object entered.

With few keyframes, an object is first detected several frames after it enters. The detector also
misses an object of which only a part is inside the frame.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import cv2
import numpy as np

from carq_cli.annotations import Frame
from carq_cli.mask import Mask, merge_masks
from carq_cli.ops.mask_fusion import WeightedMask, binarize_masks
from carq_cli.ops.template_matching import find_object_shift
from carq_cli.segmenters import FrameReader
from carq_cli.segmenters.queries.gap_filling import insert_mask, mask_to_logits
from carq_cli.segmenters.queries.interpolation import warp_mask
from carq_cli.segmenters.queries.keyframes import ThumbnailedFrame
from carq_cli.tracking.tracks import Tracklet

MAX_HISTORY_FRAMES = 32
MAX_TRACED_SECONDS = 1.0
"""How long before a detection its mask is traced. Errors accumulate from frame to frame."""


@dataclass
class HistoryEntry:
    """A recent frame. The field names are stored in the journal."""

    index: int
    time: float
    is_keyframe: bool
    jpeg: bytes
    """Its color thumbnail, compressed because each commit of the journal stores it."""

    def decode_thumbnail(self) -> np.ndarray:
        """Return the color thumbnail [h, w, 3]."""
        return np.asarray(cv2.imdecode(np.frombuffer(self.jpeg, np.uint8), cv2.IMREAD_COLOR))


@dataclass
class Backtracker:
    """Adds the masks that a track lacks in recent frames. The field names are stored."""

    history: list[HistoryEntry] = field(default_factory=list)
    """The latest frames of the shot, oldest first."""
    traced_ids: set[int] = field(default_factory=set)
    """The tracks that were traced, and have not been lost since."""

    def record_group(self, group: Sequence[ThumbnailedFrame], is_cut: bool) -> None:
        """Add `group`, which ends in a keyframe. With `is_cut`, keep only that keyframe."""
        for frame in group:
            pixels, size = frame.decoded_frame.pixels, frame.thumbnail.shape[::-1]
            _, jpeg = cv2.imencode(".jpg", cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
            self.history.append(
                HistoryEntry(
                    frame.decoded_frame.index, frame.time, frame is group[-1], jpeg.tobytes()
                )
            )
        del self.history[: -1 if is_cut else -MAX_HISTORY_FRAMES]

    def trace_tracks(
        self,
        frames: Sequence[Frame],
        read_frame: FrameReader,
        tracks: Sequence[Tracklet],
        threshold: float,
    ) -> list[Frame]:
        """Return `frames`, and any earlier ones, with the masks of newly confirmed `tracks` added.

        `frames` include the last recorded keyframe. A track is confirmed at a score of `threshold`,
        and is traced again when it returns after being lost. Traced masks take their pixels from
        stuff and from lost unconfirmed tracks, but not from other objects.
        """
        revised = {frame.index: frame for frame in frames}
        detected_ids = revised[self.history[-1].index].masks.keys()
        self.traced_ids &= detected_ids
        replaceable_ids = {
            id
            for track in tracks
            if track.level < threshold and detected_ids.isdisjoint(track.ids)
            for id in track.ids
        }
        for track in tracks:
            if (
                track.level >= threshold
                and track.id in detected_ids
                and track.id not in self.traced_ids
            ):
                self.traced_ids.add(track.id)
                for frame in self._trace_track(
                    track,
                    lambda index: revised.get(index) or read_frame(index),
                    replaceable_ids,
                ):
                    revised[frame.index] = frame
        return list(revised.values())

    def _trace_track(
        self,
        track: Tracklet,
        read_frame: FrameReader,
        replaceable_ids: Collection[int],
    ) -> Iterator[Frame]:
        """Yield the frames of `history` that get a traced mask of `track`, latest first."""
        frames = {entry.index: read_frame(entry.index) for entry in self.history}
        # `carq.track` cannot read or revise the frames that it has yielded.
        history = [entry for entry in self.history if frames[entry.index]]
        masks = {
            index: merge_masks(parts)
            for index, frame in frames.items()
            if frame and (parts := [frame.masks[id] for id in track.ids if id in frame.masks])
        }
        starts = [k for k, x in enumerate(history) if x.is_keyframe and x.index in masks]
        # Each keyframe with a mask is traced back as far as the previous such keyframe.
        for end, start in pairwise([-1, *starts]):
            entries = history[end + 1 : start + 1][::-1]
            if all(entry.index in masks for entry in entries):
                continue
            for index, mask in _trace_mask(masks[entries[0].index], entries):
                frame = frames[index]
                frame = frame and insert_mask(frame, track.ids, mask, replaceable_ids)
                if not frame:
                    break
                yield frame


def _trace_mask(mask: Mask, entries: Sequence[HistoryEntry]) -> Iterator[tuple[int, Mask]]:
    """Yield the frame index and the object's mask for `entries[1:]`, until it is not found.

    `entries` go back in time, and `mask` is in the first.
    """
    traced, image = WeightedMask(0, mask_to_logits(mask), 1), entries[0].decode_thumbnail()
    for entry in entries[1:]:
        if entries[0].time - entry.time > MAX_TRACED_SECONDS:
            return
        earlier_image = entry.decode_thumbnail()
        if (shift := find_object_shift(traced.patch, image, earlier_image)) is None:
            return
        gray, earlier_gray = (cv2.cvtColor(x, cv2.COLOR_RGB2GRAY) for x in (image, earlier_image))
        traced = warp_mask(traced, gray, earlier_gray, traced.patch.window + np.tile(shift, 2))
        if not (binarized := binarize_masks([traced], mask.height, mask.width)):
            return
        yield entry.index, binarized[0]
        image = earlier_image
