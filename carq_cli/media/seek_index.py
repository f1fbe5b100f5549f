"""An index of the keyframes at which decoding can start, for seeking to a frame."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

import av

from carq_cli.media.container import VideoContainer
from carq_cli.media.decoding import demux_packets
from carq_cli.media.timing import FrameClock

MAX_REORDERED_FRAMES = 16
"""The maximum number of frames that are stored after a keyframe but displayed before it."""


class PacketPosition(NamedTuple):
    """The location of a keyframe's packet in a file."""

    byte_offset: int
    pts: int | None
    dts: int | None

    @classmethod
    def from_packet(cls, packet: av.Packet) -> "PacketPosition | None":
        """Return the position of `packet`, or None unless it holds a keyframe."""
        if packet.is_keyframe and not packet.is_discard and packet.pos is not None:
            return cls(packet.pos, packet.pts, packet.dts)
        return None


class SeekPoint(NamedTuple):
    """A keyframe at which decoding can start."""

    frame_index: int
    time: float
    position: PacketPosition
    clock: FrameClock
    """The state of the clock just before this frame."""


class SeekIndex:
    """The known seek points of one video, sorted by frame index."""

    def __init__(self) -> None:
        self._seek_points: list[SeekPoint] = []

    def add_seek_point(self, seek_point: SeekPoint) -> None:
        """Insert `seek_point`, unless another precedes it by fewer than 8 frames."""
        insertion_index = bisect_right(
            self._seek_points, seek_point.frame_index, key=attrgetter("frame_index")
        )
        previous_index = (
            self._seek_points[insertion_index - 1].frame_index if insertion_index else 0
        )
        # This keeps the index small if every frame is a keyframe.
        if seek_point.frame_index - previous_index >= 8:
            self._seek_points.insert(insertion_index, seek_point)

    def find_seek_point(self, index: int, time: float = 0.0) -> SeekPoint | None:
        """Return the last seek point at or before frame `index` or `time` (seconds), if any."""
        insertion_index = max(
            bisect_right(self._seek_points, index, key=attrgetter("frame_index")),
            bisect_right(self._seek_points, time, key=attrgetter("time")),
        )
        return self._seek_points[insertion_index - 1] if insertion_index else None


class PacketScan(NamedTuple):
    """What the packets of a video reveal without decoding."""

    keyframes: dict[int, PacketPosition]
    """By frame index."""
    timestamps: list[int]
    """Sorted frame timestamps, up to the first duplicate or damaged packet."""
    frame_count: int


def scan_packets(file: VideoContainer, origin: int | None, limit: int | None) -> PacketScan:
    """Find the keyframes and timestamps in the first `limit` packets of `file`, or in all.

    A frame's index is the rank of its timestamp among those from the timestamp `origin` on.
    """
    timestamps: list[int] = []
    positions: dict[int, PacketPosition] = {}
    packet_count = frame_count = 0
    is_intact, has_restarted, last_dts = True, False, None

    def record_damage() -> None:
        """Mark the stream as damaged, so that no further timestamps are collected."""
        nonlocal is_intact
        is_intact = False

    # MPEG-4 marks a repeated frame with a packet of a few bytes, which decodes to nothing.
    min_packet_size = 10 if file.stream.codec_context.name == "mpeg4" else 1
    for packet in islice(demux_packets(file, record_damage), limit):
        packet_count += 1
        timestamp = packet.dts if packet.pts is None else packet.pts
        has_restarted = has_restarted or (
            packet.dts is not None and last_dts is not None and packet.dts < last_dts
        )
        precedes_origin = timestamp is not None and origin is not None and timestamp < origin
        if packet.is_discard or (precedes_origin and not has_restarted):
            continue
        frame_count += 1
        is_intact = is_intact and not (
            has_restarted or packet.is_corrupt or packet.size < min_packet_size
        )
        if timestamp is None:
            is_intact = False
        elif is_intact:
            timestamps.append(timestamp)
            last_dts = packet.dts
            if position := PacketPosition.from_packet(packet):
                positions[timestamp] = position
    timestamps.sort()
    reliable_count = len(timestamps) - MAX_REORDERED_FRAMES * (
        packet_count == limit or not is_intact
    )
    reliable_count = next(
        (i for i in range(1, reliable_count) if timestamps[i] == timestamps[i - 1]), reliable_count
    )
    ranked = (
        (bisect_left(timestamps, timestamp), position) for timestamp, position in positions.items()
    )
    keyframes = {index: position for index, position in ranked if index < reliable_count}
    return PacketScan(keyframes, timestamps[: max(reliable_count, 0)], frame_count)


def demux_from_position(
    file: VideoContainer, position: PacketPosition, on_damage: Callable[[], None]
) -> Iterator[av.Packet]:
    """Seek `file` to `position` and yield the packets from there, or none if seeking misses it.

    `on_damage` is called only for damage after `position`.
    """
    container, flags = file.container, av.format.Flags(file.container.format.flags)
    timestamp = position.pts if position.dts is None else position.dts
    with suppress(av.FFmpegError), av.logging.Capture():
        if timestamp is None or av.format.Flags.ts_discont in flags:
            container.seek(position.byte_offset, unsupported_byte_offset=True)
        else:
            container.seek(timestamp, stream=file.stream)
    is_found = False
    packets = demux_packets(file, lambda: on_damage() if is_found else None)
    first_packet = next(
        (p for p in packets if p.pos is not None and p.pos >= position.byte_offset), None
    )
    if first_packet is not None and first_packet.pos == position.byte_offset:
        is_found = True
        yield from chain([first_packet], packets)
