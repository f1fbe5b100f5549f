"""Demuxing and decoding that continue after damaged data, and report it through a callback."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import av

from carq_cli.errors import CarqError
from carq_cli.media.container import VideoContainer
from carq_cli.media.truncation import is_truncated


def demux_packets(
    file: VideoContainer, on_damage: Callable[[], None] = lambda: None
) -> Iterator[av.Packet]:
    """Yield the non-empty video packets of `file`. Call `on_damage` at corruption or truncation."""
    container, stream = file.container, file.stream
    packets, last_packet, is_last_corrupt = container.demux(), None, False
    while True:
        with av.logging.Capture() as log:
            try:
                packet = next(packets, None)
            except av.FFmpegError:
                on_damage()
                return
        if any(name == container.format.name for _, name, _ in log):
            on_damage()
        if packet is None:
            break
        if packet.size:
            is_last_corrupt = packet.is_corrupt
            if packet.stream_index == stream.index:
                last_packet = packet
                yield packet
    # Only the last packets count: MPEG-TS also flags the joins of concatenated recordings.
    if (
        is_last_corrupt
        or file.is_truncated
        or last_packet is None
        or last_packet.is_corrupt
        or _has_premature_end(file, last_packet)
    ):
        on_damage()


def _has_premature_end(file: VideoContainer, last_packet: av.Packet) -> bool:
    """Return whether `file` is truncated, for formats whose demuxer does not report it."""
    container, stream = file.container, file.stream
    if file.path and is_truncated(file.path, container.format.name):
        return True
    if container.format.name == "avi":
        # The header also counts empty frames, which are not demuxed, so up to one second may be
        # missing. A count of 2³⁰ means that the length was unknown.
        missing_count = stream.frames - 1 - (last_packet.dts or 0)
        return stream.frames != 2**30 and missing_count * (stream.time_base or 1) > 1
    size = max(container.size or 0, 0)  # A pipe has no size.
    if container.format.name == "dv":  # All frames have the same size.
        return size % last_packet.size > 0
    if container.format.name == "yuv4mpegpipe":  # The demuxer drops a partial frame.
        return last_packet.pos is not None and size > last_packet.pos + last_packet.size
    if container.format.name == "mpegts":
        return all(size % packet_size for packet_size in (188, 192, 204))
    return False


def decode_packets(
    stream: av.VideoStream,
    packets: Iterable[av.Packet],
    on_damage: Callable[[], None] = lambda: None,
) -> Iterator[av.VideoFrame]:
    """Yield the frames decoded from `packets`, then flush the decoder of `stream`.

    `on_damage` is called for each decoding error from the first keyframe on.
    """
    has_seen_keyframe = False  # An intact recording may start between keyframes.
    for packet in chain(packets, [None]):
        has_seen_keyframe = has_seen_keyframe or packet is None or packet.is_keyframe
        with av.logging.Capture() as log:
            try:
                frames = stream.codec_context.decode(packet)
                has_failed = any(frame.is_corrupt for frame in frames)
            except av.FFmpegError:
                frames, has_failed = [], True
        # The GIF decoder reports damage only in the log. Others log errors for intact files too.
        if has_seen_keyframe and (has_failed or any(name == "gif" for _, name, _ in log)):
            on_damage()
        yield from frames


def read_first_frame(path: Path, frames: Iterator[av.VideoFrame]) -> av.VideoFrame:
    """Return the first of `frames`. If there is none, raise a `CarqError` that names `path`."""
    if (first := next(frames, None)) is None:
        raise CarqError(f"{path}: none of its frames can be decoded")
    return first


def format_damage_message(time: float) -> str:
    """Return the `FrameSource.incomplete` message for damage at `time` seconds."""
    return f"damaged or cut short near {time:.1f} s"
