"""The preview video: the source frames with their annotations drawn on, encoded as H.264."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import cv2

from carq_cli.annotations import Video
from carq_cli.concurrency import prefetch_items
from carq_cli.errors import CarqError
from carq_cli.media.frame_range import get_playback_time
from carq_cli.media.frames import open_annotated_source
from carq_cli.media.source import DecodedFrame
from carq_cli.visualization.encoding import (
    Encoder,
    TimedImage,
    estimate_frame_duration,
    write_video,
)
from carq_cli.visualization.overlay import draw_masks

MAX_PREVIEW_PIXELS = 1920 * 1080
_ENCODER = Encoder("libx264", "yuv420p", {"preset": "superfast", "crf": "23", "bf": "0"})


def write_preview(video: Video, path: Path) -> None:
    """Write `video` with its masks drawn on as an MP4 at `path`, keeping its frame times."""
    if not video.frames:
        raise CarqError(f"{video.name}: there are no frames to preview")
    times = (get_playback_time(frame.index, frame.time) for frame in video.frames)
    with closing(prefetch_items(open_annotated_source(video).pictures())) as decoded_frames:
        images = _render_frames(video, decoded_frames)
        write_video(images, path, _ENCODER, estimate_frame_duration(times))


def _render_frames(video: Video, decoded_frames: Iterator[DecodedFrame]) -> Iterator[TimedImage]:
    """Yield `decoded_frames` with the masks of `video`, scaled down to `MAX_PREVIEW_PIXELS`."""
    scale = min((MAX_PREVIEW_PIXELS / (video.width * video.height)) ** 0.5, 1)
    size = max(round(video.width * scale), 1), max(round(video.height * scale), 1)
    for frame, decoded_frame in zip(video.frames, decoded_frames, strict=True):
        image = cv2.resize(decoded_frame.pixels, size)
        draw_masks(image, frame.masks, video)
        yield get_playback_time(frame.index, frame.time), image
