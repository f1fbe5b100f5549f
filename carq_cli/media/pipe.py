"""Standard input or a FIFO as a frame source, which yields each frame once, on arrival."""

import io
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter

from carq_cli.errors import CarqError
from carq_cli.media.container import open_video
from carq_cli.media.decoding import (
    decode_packets,
    demux_packets,
    format_damage_message,
    read_first_frame,
)
from carq_cli.media.display import DisplayTransform
from carq_cli.media.frame_range import select_frames
from carq_cli.media.limits import check_frame_size
from carq_cli.media.source import DecodedFrame
from carq_cli.media.timing import StreamTiming
from carq_cli.storage.files import wrap_read_errors

STDIN = Path("-")


def is_pipe(path: Path) -> bool:
    """Return whether `path` is `-`, /dev/stdin or a FIFO."""
    return path in (STDIN, Path("/dev/stdin")) or path.is_fifo()


class PipeReader(io.FileIO):
    """An unbuffered reader, whose `read` returns the available bytes without waiting for more."""

    def __init__(self, path: Path) -> None:
        """Open the FIFO at `path`, or standard input for `-`, which must not be a terminal."""
        if path == STDIN and sys.stdin.isatty():
            raise CarqError("-: pipe a video in, as in: ffmpeg ... -f matroska - | carq segment -")
        with wrap_read_errors(path):
            super().__init__(os.dup(sys.stdin.fileno()) if path == STDIN else path)
        self.path, self.is_stopped = path, False

    def stop_reading(self) -> None:
        """Make all further reads return end of file.

        This is safe in a signal handler: the interrupted read is retried, and then ends.
        """
        self.is_stopped = True
        if not self.closed:
            with Path(os.devnull).open("rb") as null_device:
                os.dup2(null_device.fileno(), self.fileno())


class PipeSource:
    """A `FrameSource` that can be iterated only once."""

    seekable = False
    path: Path | None = None

    def __init__(self, reader: PipeReader) -> None:
        """Block until `reader` delivers the first frame, which sets the size."""
        path = reader.path
        # A shell's `<(command)` is a number under /dev/fd.
        self.name = "stdin" if path == STDIN or path.is_relative_to("/dev/fd") else path.stem
        self.incomplete: str | None = None
        self._reader, self._last_time = reader, 0.0
        frames = self._decode_frames(path)
        self._frames = chain([next(frames)], frames)
        self.width, self.height = self._display.width, self._display.height
        check_frame_size(path, self.width, self.height)

    def count_frames(self, start: float = 0.0, end: float | None = None, stride: int = 1) -> None:
        """Return None, since the length of a pipe is unknown."""
        return None

    def pictures(
        self, start: float = 0.0, end: float | None = None, stride: int = 1, after: int = -1
    ) -> Iterator[DecodedFrame]:
        """Yield the selected frames as they arrive, as in `FrameSource.pictures`."""
        scaler = VideoReformatter()
        for index, time, frame in select_frames(self._frames, start, end, stride, after):
            yield DecodedFrame(index, self._display.to_rgb(frame, scaler), time)

    def _decode_frames(self, path: Path) -> Iterator[tuple[int, float, av.VideoFrame]]:
        """Yield (index, time in seconds, frame) from the pipe until it ends or is stopped.

        The first frame sets `_display`. Damage or a stop sets `incomplete`. `path` is named in
        errors.
        """
        with self._reader, open_video(path, self._reader) as file:
            frames = decode_packets(
                file.stream, demux_packets(file, self._record_damage), self._record_damage
            )
            try:
                first_frame = read_first_frame(path, frames)
            except CarqError:
                if file.container.format.name.startswith("mov"):
                    raise CarqError(
                        f"{path}: this MP4 has its index at the end, and a pipe cannot seek; "
                        "give the file's name, or pipe it as matroska, mpegts or nut"
                    ) from None
                raise
            self._display = DisplayTransform(first_frame, file.stream)
            timing = StreamTiming(file, first_frame)
            clock = timing.create_clock()
            for index, frame in enumerate(chain([first_frame], frames)):
                if index and self._reader.is_stopped:
                    break
                self._last_time = clock.to_seconds(getattr(frame, timing.timestamp_field))
                yield index, self._last_time, frame
        if self._reader.is_stopped:
            self.incomplete = f"stopped near {self._last_time:.1f} s"

    def _record_damage(self) -> None:
        """Set `incomplete` to report damage at the last frame's time, unless it is already set."""
        self.incomplete = self.incomplete or format_damage_message(self._last_time)
