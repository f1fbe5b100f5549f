"""Copies the audio of a video file to a new video, without the file's metadata."""

import math
from collections.abc import Iterator
from fractions import Fraction

import av
from av.container import OutputContainer

from carq_cli.errors import CarqError, WarningCallback
from carq_cli.media.container import VideoContainer
from carq_cli.media.timing import FrameClock, to_fraction

_COPYABLE_CODECS = {"aac", "ac3", "eac3", "alac"}
"""The codecs that both MP4 and QuickTime store. Others are encoded as AAC."""
_BROADCAST_CONTAINERS = {"mpegts", "mpeg"}
"""Their sample rate or channels may change midway, which a copy in MP4 cannot store."""
_AAC_SAMPLE_RATE, _AAC_BIT_RATE_PER_CHANNEL = 48_000, 96_000


class Soundtrack:
    """The audio streams of `file`, whose first video frame has the timestamp `video_origin`."""

    def __init__(
        self, file: VideoContainer, video_origin: int, on_warning: WarningCallback
    ) -> None:
        self._container = container = file.container
        self._on_warning = on_warning
        self._streams = [
            stream
            for stream in container.streams.audio
            if stream.codec_context and stream.codec_context.sample_rate
        ]
        if dropped_count := len(container.streams.audio) - len(self._streams):
            on_warning(f"drops audio streams that cannot be decoded ({dropped_count})")
        video_time = video_origin * to_fraction(file.stream.time_base)
        audio_times = (
            stream.start_time * to_fraction(stream.time_base)
            for stream in self._streams
            if stream.start_time is not None
        )
        self._origin_time = min([video_time, *audio_times])
        self.video_start = video_time - self._origin_time
        """Seconds from the start of the sound to the first video frame, if that is later."""
        self._packets: Iterator[av.Packet] = iter(())
        self._last_time = -math.inf

    def add_streams(self, output: OutputContainer) -> None:
        """Add a stream to `output` for each audio stream. Call it before `read_packets`."""
        converters = {
            stream.index: _StreamConverter(stream, output, self._origin_time)
            for stream in self._streams
        }
        if converters:
            self._packets = self._convert_packets(converters)

    def read_packets(self, end_time: float) -> list[av.Packet]:
        """Return the next packets for the output, until one reaches `end_time` seconds."""
        packets = []
        while self._last_time < end_time and (packet := next(self._packets, None)) is not None:
            self._last_time = float((packet.pts or 0) * to_fraction(packet.time_base))
            packets.append(packet)
        return packets

    def _convert_packets(self, converters: dict[int, "_StreamConverter"]) -> Iterator[av.Packet]:
        """Yield the output's packets. `converters` are by index of the input stream."""
        for packet in self._demux_packets():
            yield from converters[packet.stream_index].convert_packet(packet)
        for converter in converters.values():
            yield from converter.flush_encoder()
        if damaged_count := sum(converter.damaged_count for converter in converters.values()):
            self._on_warning(f"drops audio packets that are damaged ({damaged_count})")

    def _demux_packets(self) -> Iterator[av.Packet]:
        """Yield the input's audio packets, up to any damage in the file, which gives a warning."""
        try:
            yield from (packet for packet in self._container.demux(*self._streams) if packet.size)
        except av.FFmpegError as error:
            self._on_warning(f"drops the audio after {max(self._last_time, 0):.1f} s: {error}")


class _StreamConverter:
    """Copies or encodes `stream` to a new stream of `output`, whose time 0 is `origin_time`."""

    def __init__(
        self, stream: av.AudioStream, output: OutputContainer, origin_time: Fraction
    ) -> None:
        codec, self._time_base = stream.codec_context, to_fraction(stream.time_base)
        self._is_copied = (
            codec.codec.canonical_name in _COPYABLE_CODECS
            and stream.container.format.name not in _BROADCAST_CONTAINERS
        )
        self.damaged_count = 0
        """How many packets could not be decoded."""
        self._resampler: av.AudioResampler | None = None
        self._input_format: tuple[str, str, int] | None = None
        if self._is_copied:
            self._output_stream = output.add_stream_from_template(stream)
        else:
            channel_count = codec.layout.nb_channels
            try:
                layout = av.AudioLayout(f"{channel_count}c")
            except ValueError as error:
                raise CarqError(
                    f"{stream.container.name}: AAC cannot store its {channel_count} audio channels"
                ) from error
            self._output_stream = output.add_stream("aac", _AAC_SAMPLE_RATE, layout=layout)
            self._output_stream.codec_context.bit_rate = channel_count * _AAC_BIT_RATE_PER_CHANNEL
        if stream.language:
            self._output_stream.metadata["language"] = stream.language
        packet_rate = Fraction(codec.sample_rate, codec.frame_size or 1024)
        self._clock = FrameClock(round(origin_time / self._time_base), self._time_base, packet_rate)

    def convert_packet(self, packet: av.Packet) -> Iterator[av.Packet]:
        """Yield the output's packets for the input's `packet`; none if it is damaged."""
        if self._is_copied:
            packet.pts = packet.dts = round(self._clock.to_seconds(packet.pts) / self._time_base)
            packet.stream = self._output_stream
            yield packet
            return
        try:
            frames = packet.decode()
        except av.FFmpegError:
            self.damaged_count += 1
            return
        for frame in frames:
            frame.pts = round(self._clock.to_seconds(frame.pts) * frame.sample_rate)
            frame.time_base = Fraction(1, frame.sample_rate)
            input_format = frame.format.name, frame.layout.name, frame.sample_rate
            if input_format != self._input_format:  # A resampler takes only one input format.
                yield from self._encode_frame(None)
                codec = self._output_stream.codec_context
                self._resampler = av.AudioResampler(codec.format, codec.layout, codec.sample_rate)
                self._input_format = input_format
            yield from self._encode_frame(frame)

    def flush_encoder(self) -> list[av.Packet]:
        """Return the packets that the encoder has buffered."""
        if self._is_copied:
            return []
        return [*self._encode_frame(None), *self._output_stream.encode(None)]

    def _encode_frame(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        """Yield the packets for `frame`, resampled. None flushes the resampler."""
        for resampled_frame in self._resampler.resample(frame) if self._resampler else ():
            yield from self._output_stream.encode(resampled_frame)
