"""Selection of the keyframes, on which the network runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from carq_cli.media.frame_range import get_playback_time
from carq_cli.media.source import DecodedFrame
from carq_cli.ops import optical_flow

# A square region counts as changed if more than this fraction of its pixels changed.
MAX_UNCHANGED_FRACTION = 0.5


@dataclass(frozen=True)
class ThumbnailedFrame:
    """A decoded frame with its grayscale thumbnail."""

    decoded_frame: DecodedFrame
    thumbnail: np.ndarray

    @property
    def time(self) -> float:
        """The frame's time in seconds, at the default frame rate if it has no timestamp."""
        return get_playback_time(self.decoded_frame.index, self.decoded_frame.time)


@dataclass(frozen=True)
class KeyframeScheduler:
    """Limits the interval between keyframes by frame count, time and image change."""

    max_frames: int
    max_seconds: float
    change_window_size: int
    """In thumbnail pixels. A keyframe is due when a square this large has changed in a way that
    optical flow does not explain: an object has appeared, jumped or turned."""
    checks_consistency: bool = False
    """Whether the network also runs on the frames between two inconsistent keyframes."""

    def is_keyframe_due(
        self, keyframe_thumbnail: np.ndarray, keyframe_time: float, group: list[ThumbnailedFrame]
    ) -> bool:
        """Return whether the last frame of `group` must be a keyframe.

        `group` holds the frames since the keyframe at `keyframe_time` seconds.
        """
        frame = group[-1]
        # The next frame would be too late.
        if (
            len(group) == self.max_frames
            or (frame.time - keyframe_time) * (1 + 1 / len(group)) > self.max_seconds
        ):
            return True
        if not self._has_changed_region(keyframe_thumbnail, frame.thumbnail):
            return False
        aligned = optical_flow.warp_by_flow(
            keyframe_thumbnail, optical_flow.compute_flow(frame.thumbnail, keyframe_thumbnail)
        )
        return self._has_changed_region(aligned, frame.thumbnail)

    def _has_changed_region(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Return whether two thumbnails differ in most of any `change_window_size` square."""
        changed = optical_flow.find_changed_pixels(first, second).astype(np.float32)
        return bool(
            cv2.blur(changed, (self.change_window_size, self.change_window_size)).max()
            > MAX_UNCHANGED_FRACTION
        )


EVERY_FRAME_SCHEDULER = KeyframeScheduler(max_frames=1, max_seconds=0, change_window_size=1)
DEFAULT_SCHEDULER = KeyframeScheduler(
    max_frames=3, max_seconds=0.25, change_window_size=15, checks_consistency=True
)
FAST_SCHEDULER = KeyframeScheduler(max_frames=8, max_seconds=0.65, change_window_size=43)


def group_by_keyframe(
    decoded_frames: Iterable[DecodedFrame],
    scheduler: KeyframeScheduler,
    keyframe_thumbnail: np.ndarray | None,
    keyframe_time: float,
) -> Iterator[list[ThumbnailedFrame]]:
    """Split `decoded_frames` into consecutive groups that each end in a keyframe.

    `keyframe_thumbnail` and `keyframe_time` (seconds) describe the keyframe before them. If the
    thumbnail is None, the first frame is a keyframe.
    """
    group: list[ThumbnailedFrame] = []
    for decoded_frame in decoded_frames:
        group.append(
            frame := ThumbnailedFrame(
                decoded_frame, optical_flow.create_thumbnail(decoded_frame.pixels)
            )
        )
        if keyframe_thumbnail is None or scheduler.is_keyframe_due(
            keyframe_thumbnail, keyframe_time, group
        ):
            yield group
            group, keyframe_thumbnail, keyframe_time = [], frame.thumbnail, frame.time
    if group:
        yield group
