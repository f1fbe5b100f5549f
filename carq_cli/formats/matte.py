"""Writes the annotated objects with an alpha channel, as ProRes 4444 or PNG."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from carq_cli.annotations import Video
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats import footage_copies
from carq_cli.formats.filters import select_labelled_frames
from carq_cli.labels import filenames
from carq_cli.mask import paint_masks
from carq_cli.media.frame_range import get_playback_time
from carq_cli.media.frames import open_annotated_source, read_missing_times
from carq_cli.visualization.encoding import (
    Encoder,
    estimate_frame_duration,
    save_image,
    write_video,
)

# A fixed quantizer, here 4 in FFmpeg's units of 118, avoids the encoder's slow search for one.
_ENCODER = Encoder(
    "prores_ks",
    "yuva444p10le",
    {"profile": "4444", "vendor": "apl0", "flags": "+qscale", "global_quality": str(4 * 118)},
)


def write_matte(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write the objects in each labelled frame of `video` to `path`, on transparent black."""
    path = footage_copies.resolve_path("matte", video, path)
    is_directory = footage_copies.has_image_directory(video)
    video = select_labelled_frames(video)
    if not video.frames:
        raise CarqError(f"{video.name}: there are no labelled frames")
    images = _cut_out_objects(video)
    if footage_copies.is_video_footage(video):
        footage_times = read_missing_times(video)
        times = [
            get_playback_time(f.index, footage_times.get(f.index, f.time)) for f in video.frames
        ]
        write_video(zip(times, images, strict=True), path, _ENCODER, estimate_frame_duration(times))
        if times[0] > 0:
            on_warning(f"{video.name} starts {times[0]:.3f} s into its footage")
    else:
        for (_, stem), image in zip(filenames.iter_frames_with_stems(video), images, strict=True):
            save_image(image, path / f"{stem}.png" if is_directory else path)


def _cut_out_objects(video: Video) -> Iterator[np.ndarray]:
    """Yield each frame of `video` as RGBA [H, W, 4] that is 0 outside its masks."""
    for frame, decoded_frame in zip(
        video.frames, open_annotated_source(video).pictures(), strict=True
    ):
        coverage = np.zeros((video.height, video.width), np.uint8)
        paint_masks(coverage, ((1, mask) for mask in frame.masks.values()))
        yield cv2.copyTo(cv2.cvtColor(decoded_frame.pixels, cv2.COLOR_RGB2RGBA), coverage)
