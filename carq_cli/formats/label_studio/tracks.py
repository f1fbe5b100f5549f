"""Interpolates the keyframes of a `videorectangle` over the frames of its video."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from carq_cli.formats.label_studio.regions import Geometry, Keyframe, convert_rectangle
from carq_cli.labels.shapes import Shape, Size

_TIME_TOLERANCE_SECONDS = 2e-3
"""Containers round frame times to milliseconds."""


class Timeline:
    """Maps Label Studio's frame numbers to frame indices.

    Label Studio counts frames at the rate in its configuration, 24 by default, whatever the
    video's rate. Unless the frame counts agree, frames are therefore matched by time.
    """

    def __init__(self, geometry: Geometry, frame_times: Sequence[float | None]) -> None:
        self._times = [time for time in frame_times if time is not None]
        self._rate, self._footage_length = _get_frame_rate(geometry), len(frame_times)
        stated_count = geometry.frames_count
        if stated_count and abs(stated_count - len(frame_times)) <= 1:
            self._rate, stated_count = None, None
        elif len(self._times) < 2:
            if stated_count:
                raise ValueError(
                    f"`framesCount` is {stated_count}, but the footage has {len(frame_times)} "
                    "frames; pass the video file as --footage"
                )
            self._rate = None
        self.frame_count = len(frame_times)
        """How many frames of the footage the task covers."""
        if stated_count and self._rate:
            self.frame_count = bisect_right(
                self._times, stated_count / self._rate - _TIME_TOLERANCE_SECONDS
            )
        elif stated_count:
            self.frame_count = min(stated_count, len(frame_times))

    def get_index(self, frame_number: int) -> int:
        """Return the frame index in the footage for Label Studio's 1-based `frame_number`.

        Raise ValueError if it is more than one frame past the end of the footage.
        """
        index = max(frame_number - 1, 0)
        if self._rate:
            time = index / self._rate + _TIME_TOLERANCE_SECONDS
            end_time = 2 * self._times[-1] - self._times[-2]
            index = max(bisect_right(self._times, time) - 1, 0)
            index += 2 * (time > end_time + 1 / self._rate)
        # Label Studio rounds its frame count up, so it may show the last frame twice.
        if index > self._footage_length:
            raise ValueError(f"frame {frame_number} is after the end of the footage")
        return min(index, self._footage_length - 1)


def _get_frame_rate(geometry: Geometry) -> float | None:
    """Return Label Studio's frames per second: the last manual keyframe's number over its `time`.

    Without such a keyframe, it is `frames_count` over `duration`, or None if either is missing.
    """
    timed = [(key.frame, key.time) for key in geometry.sequence if key.time and not key.auto]
    frame_number, time = max(timed, default=(geometry.frames_count, geometry.duration))
    return frame_number / time if frame_number and time and time > 0 else None


def interpolate_track(
    keyframes: Sequence[Keyframe], timeline: Timeline, size: Size
) -> Iterator[tuple[int, Shape | None]]:
    """Yield (frame index, box) for `keyframes`, interpolated linearly, in an image of `size`.

    An enabled last keyframe lasts to the end of `timeline`.
    """
    manual_keyframes = sorted((key for key in keyframes if not key.auto), key=lambda key: key.frame)
    by_index = list({timeline.get_index(key.frame): key for key in manual_keyframes}.items())
    for position, (start, key) in enumerate(by_index):
        is_last = position + 1 == len(by_index)
        end, target = (timeline.frame_count, key) if is_last else by_index[position + 1]
        first, last = (np.array([k.x, k.y, k.width, k.height, k.rotation]) for k in (key, target))
        change = last - first
        change[4] = (change[4] + 180) % 360 - 180
        yield start, convert_rectangle(first, size)
        for index in range(start + 1, end) if key.enabled else ():
            yield index, convert_rectangle(first + change * (index - start) / (end - start), size)
