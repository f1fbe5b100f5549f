"""A video file as a frame source, with seeking."""

import heapq
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from copy import copy
from itertools import chain, dropwhile, islice
from pathlib import Path

import av
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from carq_cli.media.bit_depth import SAMPLED_FRAME_COUNT, select_evenly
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
from carq_cli.media.seek_index import (
    MAX_REORDERED_FRAMES,
    PacketPosition,
    PacketScan,
    SeekIndex,
    SeekPoint,
    demux_from_position,
    scan_packets,
)
from carq_cli.media.source import DecodedFrame
from carq_cli.media.timing import StreamTiming

# In MP4 and Matroska these codecs store one frame in each packet, under its own timestamp. A
# frame's index is then the rank of its timestamp, which is known without decoding.
_FRAME_PER_PACKET_CODECS = {"av1", "h264", "hevc", "mjpeg", "prores", "vp9"}
_ALL_PACKETS = 1 << 62
"""A scanned packet count that prevents further scans."""

IndexedFrame = tuple[int, float, av.VideoFrame | None]
"""Index, time in seconds and frame. The frame is None if damage prevented its decoding."""


class VideoSource:
    """A `FrameSource` for a video file."""

    seekable = True

    def __init__(self, path: Path) -> None:
        self.path: Path | None = path
        self.name = path.stem
        self.incomplete: str | None = None
        self._file, self._last_time = path, 0.0
        self._seek_index, self._scanned_packet_count = SeekIndex(), 0
        with open_video(path) as file:
            container, stream = file.container, file.stream
            # Damage is reported only when `pictures` reaches it.
            first_frame = read_first_frame(path, decode_packets(stream, demux_packets(file)))
            self.timing = StreamTiming(file, first_frame)
            self.display = DisplayTransform(first_frame, stream, _sample_frames(path, self.timing))
            codec = stream.codec_context.codec.canonical_name
            # Two fields may be a packet each, and VP8 has packets that are never shown.
            self._has_countable_packets = not first_frame.interlaced_frame and codec != "vp8"
            self.has_frame_per_packet = (
                container.format.name.startswith(("mov", "matroska"))
                and codec in _FRAME_PER_PACKET_CODECS
                and self._has_countable_packets
            )
        self.width, self.height = self.display.width, self.display.height
        self.stored_size = self.display.stored_size
        check_frame_size(path, self.width, self.height)

    def count_frames(
        self, start: float = 0.0, end: float | None = None, stride: int = 1
    ) -> int | None:
        """Estimate how many frames `pictures` yields. Return None if the duration is unknown."""
        seconds = min(self.timing.duration, end or self.timing.duration) - start
        return -(-round(seconds * self.timing.average_rate) // stride) if seconds > 0 else None

    def pictures(
        self, start: float = 0.0, end: float | None = None, stride: int = 1, after: int = -1
    ) -> Iterator[DecodedFrame]:
        """Yield the RGB frames that the arguments select, as in `FrameSource.pictures`.

        Frames that cannot be decoded are skipped, and damage sets `incomplete`.
        """
        scaler, next_index = VideoReformatter(), after + 1
        if stride > 1 and next_index:  # The stride counts from the first frame at or after `start`.
            with closing(self.decode_frames(0, start)) as frames:
                first_index = next(
                    (index for index, time, _ in frames if time >= start), next_index
                )
            next_index = max(first_index, next_index + (first_index - next_index) % stride)
        with closing(self.decode_frames(next_index, start)) as frames:
            remaining = dropwhile(lambda decoded: decoded[0] < next_index, frames)
            for index, time, frame in select_frames(remaining, start, end, stride, after):
                if frame is not None:
                    yield DecodedFrame(index, self.display.to_rgb(frame, scaler), time)

    def scan_keyframes(self, limit: int | None = None) -> PacketScan:
        """Add the keyframes in the first `limit` packets to the seek index, without decoding.

        Each packet is assumed to hold one frame. Unless `has_frame_per_packet` is true that may be
        wrong, and `reset_seek_index` undoes it.
        """
        timing = self.timing
        with open_video(self._file) as file:
            scan = scan_packets(
                file, timing.origin if timing.timestamp_field == "pts" else None, limit
            )
        for index, position in scan.keyframes.items() if self._has_countable_packets else ():
            time = timing.create_clock().to_seconds(getattr(position, timing.timestamp_field))
            self._seek_index.add_seek_point(SeekPoint(index, time, position, timing.create_clock()))
        self._scanned_packet_count = limit or _ALL_PACKETS
        return scan

    def list_frame_times(self) -> list[tuple[int, float]]:
        """Return each frame's index and time in seconds, without decoding if possible."""
        if (
            self.has_frame_per_packet
            and len((scan := self.scan_keyframes()).timestamps) == scan.frame_count
        ):
            return list(enumerate(map(self.timing.create_clock().to_seconds, scan.timestamps)))
        return [(index, time) for index, time, frame in self.decode_frames(0) if frame]

    def reset_seek_index(self) -> None:
        """Discard the seek index. From now on, index only keyframes that decoding reaches."""
        self._seek_index, self._scanned_packet_count = SeekIndex(), _ALL_PACKETS

    def find_seek_point(self, index: int, time: float = 0.0) -> SeekPoint | None:
        """Return the last seek point at or before frame `index` or `time`, scanning if needed."""
        required_packet_count = (
            max(index, round(time * self.timing.average_rate)) + MAX_REORDERED_FRAMES
        )
        # A damaged keyframe is concealed using earlier frames, and only decoding detects it.
        if (
            self.has_frame_per_packet
            and not self.incomplete
            and required_packet_count > max(self._scanned_packet_count, 2 * MAX_REORDERED_FRAMES)
        ):
            self.scan_keyframes(2 * required_packet_count)
        return self._seek_index.find_seek_point(index, time)

    def decode_frames(self, index: int, time: float = 0.0) -> Generator[IndexedFrame, None, None]:
        """Yield all frames from the seek point for frame `index` or `time` (seconds) on."""
        seek_point, timing = self.find_seek_point(index, time), self.timing
        frame_index, clock = (
            (seek_point.frame_index, copy(seek_point.clock))
            if seek_point
            else (0, timing.create_clock())
        )
        min_pts = seek_point.position.pts or 0 if seek_point else timing.origin
        pending_timestamps: list[int] = []
        lost_timestamps: set[int] = set()
        has_started = seek_point is None

        def register_packet(packet: av.Packet) -> av.Packet:
            """Return `packet`, with its position attached if it is a keyframe.

            If each packet holds one frame, its timestamp is queued to detect a lost frame.
            """
            if position := PacketPosition.from_packet(packet):
                packet.opaque = position
            pts = None if packet.is_discard or not self.has_frame_per_packet else packet.pts
            if pts is not None and pts >= min_pts:
                heapq.heappush(pending_timestamps, pts)
            return packet

        def record_damage() -> None:
            """Set `incomplete` to the first damage that follows the seek point."""
            if has_started:
                self.incomplete = self.incomplete or format_damage_message(self._last_time)

        with open_video(self._file) as file:
            file.stream.codec_context.copy_opaque = True
            packets = (
                demux_from_position(file, seek_point.position, record_damage)
                if seek_point
                else demux_packets(file, record_damage)
            )
            frames: Iterator[av.VideoFrame] = decode_packets(
                file.stream, map(register_packet, packets), record_damage
            )
            if seek_point:
                seek_frames = (
                    frame
                    for frame in islice(frames, MAX_REORDERED_FRAMES)
                    if (keyframe_position := _get_keyframe_position(frame))
                    and keyframe_position.byte_offset == seek_point.position.byte_offset
                )
                if (first_frame := next(seek_frames, None)) is None:
                    # The keyframe is not independently decodable.
                    self.reset_seek_index()
                    yield from self.decode_frames(0)
                    return
                frames, has_started = chain([first_frame], frames), True
            for frame in frames:
                timestamp = getattr(frame, timing.timestamp_field)
                # After damage, a decoder may return a frame out of order.
                if timestamp in lost_timestamps:
                    continue
                while (
                    pending_timestamps
                    and timestamp is not None
                    and pending_timestamps[0] <= timestamp
                ):
                    if (skipped_timestamp := heapq.heappop(pending_timestamps)) == timestamp:
                        break
                    record_damage()
                    lost_timestamps.add(skipped_timestamp)
                    yield frame_index, clock.to_seconds(skipped_timestamp), None
                    frame_index += 1
                previous_clock = copy(clock)
                self._last_time = frame_time = clock.to_seconds(timestamp)
                if position := _get_keyframe_position(frame):
                    self._seek_index.add_seek_point(
                        SeekPoint(frame_index, frame_time, position, previous_clock)
                    )
                yield frame_index, frame_time, frame
                frame_index += 1


def _sample_frames(path: Path, timing: StreamTiming) -> Iterator[av.VideoFrame]:
    """Yield keyframes at evenly spaced times or, if the duration is unknown, the first frames."""
    with open_video(path) as file, suppress(av.FFmpegError):
        stream = file.stream
        if not (timing.duration and stream.time_base):
            yield from islice(decode_packets(stream, demux_packets(file)), SAMPLED_FRAME_COUNT)
            return
        for offset in select_evenly(range(round(timing.duration / float(stream.time_base)))):
            file.container.seek(timing.origin + offset, stream=stream)
            yield from islice(decode_packets(stream, demux_packets(file)), 1)


def _get_keyframe_position(frame: av.VideoFrame) -> PacketPosition | None:
    """Return the position of the packet of `frame`, or None unless it is an intact keyframe."""
    is_intact = frame.pict_type == PictureType.I and not frame.is_corrupt
    return frame.opaque if is_intact and isinstance(frame.opaque, PacketPosition) else None
