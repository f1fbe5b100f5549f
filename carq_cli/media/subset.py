"""A source of some of another source's frames."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from carq_cli.media.frame_range import get_playback_time, select_frames
from carq_cli.media.source import DecodedFrame, FrameSource


class SubsetSource:
    """The frames of the seekable `source` at the ascending `indices`, renumbered from 0."""

    seekable = True

    def __init__(self, source: FrameSource, indices: Sequence[int]) -> None:
        self._source, self._indices = source, indices
        self._positions = {index: position for position, index in enumerate(indices)}
        self.name, self.path, self.incomplete = source.name, source.path, source.incomplete
        self.width, self.height = source.width, source.height

    def pictures(
        self, start: float = 0.0, end: float | None = None, stride: int = 1, after: int = -1
    ) -> Iterator[DecodedFrame]:
        """Yield frames as in `FrameSource.pictures`. They keep their times."""
        # A stride counts from the first frame, so only without one can earlier frames be skipped.
        skipped_index = self._indices[after] if after >= 0 and stride == 1 else -1
        frames = (
            (self._positions[frame.index], get_playback_time(frame.index, frame.time), frame)
            for frame in self._source.pictures(after=skipped_index)
            if frame.index in self._positions
        )
        for position, time, frame in select_frames(frames, start, end, stride, after):
            yield replace(frame, index=position, time=time)
