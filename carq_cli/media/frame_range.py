"""Frame selection by --start, --end and --stride."""

from collections.abc import Iterable, Iterator

DEFAULT_FRAME_RATE = 25
"""The frames per second assumed for frames without timestamps, as in FFmpeg."""


def get_playback_time(index: int, time: float | None) -> float:
    """Return `time` in seconds or, if it is None, that of frame `index` at the default rate."""
    return index / DEFAULT_FRAME_RATE if time is None else time


def select_frames[T](
    frames: Iterable[tuple[int, float | None, T]],
    start: float,
    end: float | None,
    stride: int,
    after: int,
) -> Iterator[tuple[int, float | None, T]]:
    """Filter (index, time, payload) tuples by the arguments of `FrameSource.pictures`."""
    first_index = None
    for index, time, payload in frames:
        if end is not None and get_playback_time(index, time) >= end:
            return
        if get_playback_time(index, time) >= start:
            first_index = index if first_index is None else first_index
            if index > after and (index - first_index) % stride == 0:
                yield index, time, payload
