"""Encodes RGB or RGBA arrays as images, or as an MP4 or QuickTime video with their times."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice, pairwise
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from carq_cli.media.frame_range import DEFAULT_FRAME_RATE
from carq_cli.storage.files import write_atomically
from carq_cli.visualization.soundtrack import Soundtrack

_TIME_BASE = Fraction(1, 120_000)
"""It divides a millisecond, and the frame durations of film, PAL and NTSC."""
_BT709 = 1

TimedImage = tuple[float, np.ndarray]
"""A time in seconds, and RGB or RGBA uint8 [H, W, 3 or 4]."""


@dataclass(frozen=True)
class Encoder:
    """An FFmpeg encoder's name, pixel format and options. It must not reorder frames."""

    codec: str
    pixel_format: str
    options: Mapping[str, str]


def save_image(pixels: np.ndarray, path: Path) -> None:
    """Save RGB or RGBA `pixels` without metadata, in the format of the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image_format = Image.registered_extensions().get(path.suffix.lower(), "JPEG")
    Image.fromarray(pixels).save(path, image_format, quality=95, compress_level=1)


def estimate_frame_duration(frame_times: Iterable[float]) -> float:
    """Return the median interval between the first 32 of `frame_times`, in seconds."""
    times = list(islice(frame_times, 32))
    frame_duration = float(np.median(np.diff(times))) if times[1:] else 0
    return frame_duration if frame_duration > 0 else 1 / DEFAULT_FRAME_RATE


def write_video(
    images: Iterable[TimedImage],
    path: Path,
    encoder: Encoder,
    frame_duration: float,
    duration: float = 0,
    soundtrack: Soundtrack | None = None,
) -> None:
    """Encode one or more `images` of equal size to `path`, whose suffix selects the container.

    Times count from the first image. The last one is shown until `duration` seconds if that is
    later, and otherwise for `frame_duration`, which also sets the nominal frame rate.
    """
    start = round(soundtrack.video_start / _TIME_BASE) if soundtrack else 0
    frames = _convert_images(images, encoder.pixel_format, start)
    first_frame = next(frames)
    with (
        write_atomically(path) as partial_path,
        av.open(f"file:{partial_path}", "w", options={"movflags": "faststart"}) as container,
    ):
        frame_rate = Fraction(1 / frame_duration).limit_denominator(1001) or 1
        stream = container.add_stream(encoder.codec, frame_rate, dict(encoder.options))
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height = first_frame.width, first_frame.height
        codec.time_base, codec.pix_fmt = _TIME_BASE, encoder.pixel_format
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        if soundtrack:
            soundtrack.add_streams(container)
        encoded = (stream.encode(frame) for frame in chain([first_frame], frames, [None]))
        default_duration = max(round(frame_duration / _TIME_BASE), 1)
        for packet, next_packet in pairwise(chain(chain.from_iterable(encoded), [None])):
            assert packet is not None and packet.pts is not None
            end = (next_packet.pts or 0) if next_packet else start + round(duration / _TIME_BASE)
            packet.duration = end - packet.pts if end > packet.pts else default_duration
            if soundtrack:
                container.mux(soundtrack.read_packets(float(packet.pts * _TIME_BASE)))
            container.mux(packet)
        if soundtrack:
            container.mux(soundtrack.read_packets(float("inf")))


def _convert_images(
    images: Iterable[TimedImage], pixel_format: str, start: int
) -> Iterator[av.VideoFrame]:
    """Yield `images` in `pixel_format`, with strictly increasing timestamps from `start`."""
    scaler, first_time, timestamp = VideoReformatter(), None, -1
    for time, image in images:
        height, width, channel_count = image.shape
        if pixel_format == "yuv420p" and (width % 2 or height % 2):  # 4:2:0 needs even sides
            image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        frame = scaler.reformat(
            av.VideoFrame.from_numpy_buffer(image, "rgba" if channel_count == 4 else "rgb24"),
            format=pixel_format,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        first_time = time if first_time is None else first_time
        timestamp = max(start + round((time - first_time) / _TIME_BASE), timestamp + 1)
        frame.pts, frame.time_base = timestamp, _TIME_BASE
        yield frame
