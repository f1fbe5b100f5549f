"""Conversion of a video stream's timestamps to seconds."""

from fractions import Fraction

import av

from carq_cli.media.container import VideoContainer
from carq_cli.media.frame_range import DEFAULT_FRAME_RATE


class FrameClock:
    """Converts successive timestamps to strictly increasing seconds from the first frame.

    Timestamps may be missing (raw streams) or restart (concatenated recordings).
    """

    def __init__(self, origin: int, time_base: Fraction, frame_rate: Fraction) -> None:
        self._time_base, self._frame_duration = time_base, 1 / frame_rate
        self._origin_time = origin * time_base
        self._last_time: Fraction | None = None

    def to_seconds(self, timestamp: int | None) -> float:
        """Advance to the next frame, whose `timestamp` is in time base units; return its time."""
        time = None if timestamp is None else timestamp * self._time_base - self._origin_time
        if time is None or (self._last_time is not None and time <= self._last_time):
            expected = (
                Fraction(0) if self._last_time is None else self._last_time + self._frame_duration
            )
            if time is not None and expected - time > 1:
                self._origin_time -= expected - time
            time = expected
        self._last_time = time
        return float(time)


class StreamTiming:
    """The timestamp origin, frame rate and duration (seconds) of a video stream."""

    def __init__(self, file: VideoContainer, first_frame: av.VideoFrame) -> None:
        container, stream = file.container, file.stream
        # AVI stores no presentation times, and FFmpeg's guesses at them are out of order.
        self.timestamp_field = "dts" if container.format.name == "avi" else "pts"
        self.origin: int = getattr(first_frame, self.timestamp_field) or 0
        self._time_base = to_fraction(stream.time_base) or Fraction(1, DEFAULT_FRAME_RATE)
        # A raw stream has only the rate in its own headers. FFmpeg's guess may count fields.
        is_raw_stream = av.format.Flags.no_timestamps in av.format.Flags(container.format.flags)
        header_rate = to_fraction(stream.codec_context.framerate if is_raw_stream else None)
        self._frame_rate = (
            header_rate or to_fraction(stream.guessed_rate) or Fraction(DEFAULT_FRAME_RATE)
        )
        self.average_rate = header_rate or to_fraction(stream.average_rate) or self._frame_rate
        container_duration = (container.duration or 0) / av.time_base
        self.duration = float((stream.duration or 0) * self._time_base) or container_duration

    def create_clock(self) -> FrameClock:
        """Return a clock that is positioned before the first frame."""
        return FrameClock(self.origin, self._time_base, self._frame_rate)


def to_fraction(ratio: av.AVRational | None) -> Fraction:
    """Convert `ratio`, or None to 0. FFmpeg's own ratios round what does not fit in 32 bits."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction()
