"""Conversion of a decoded video frame to RGB pixels, as a player displays it."""

from collections.abc import Iterable
from itertools import chain

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from carq_cli.media.bit_depth import estimate_sample_range, to_eight_bits
from carq_cli.media.tone_mapping import HDR_TRANSFERS, apply_tone_mapping

_UNSPECIFIED_COLORSPACE = 2
# Pixel formats whose range a camera of fewer bits uses only in part.
_DEEP_FORMATS = "gray16le", "gray16be", "rgb48le", "rgb48be", "gbrp16le", "gbrp16be"


class DisplayTransform:
    """Applies a stream's pixel aspect ratio, orientation and color conversion.

    The first frame sets the size and orientation. Later frames are scaled to that size.
    """

    def __init__(
        self,
        first_frame: av.VideoFrame,
        stream: av.VideoStream,
        sampled_frames: Iterable[av.VideoFrame] = (),
    ) -> None:
        """Derive the transform from `first_frame` and its `stream`.

        `sampled_frames` is consumed only for 16-bit video, to estimate its sample range.
        """
        self._sample_range = None
        if _read_deep_samples(first_frame) is not None:
            samples = map(_read_deep_samples, chain([first_frame], sampled_frames))
            self._sample_range = estimate_sample_range(x for x in samples if x is not None)
        pixel_aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio
        # Encoders store aspects such as 1280:1281 to make up for rounding to an even width.
        stretch = float(pixel_aspect) if pixel_aspect and abs(pixel_aspect - 1) > 0.005 else 1
        self._size = max(round(first_frame.width * stretch), 1), first_frame.height
        matrix = bytes(first_frame.side_data.get("DISPLAYMATRIX") or b"")  # type: ignore[arg-type]
        # A stored point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._is_transposed = abs(b) > abs(a)
        self._flips_horizontally, self._flips_vertically = (
            (c < 0, b < 0) if self._is_transposed else (a < 0, d < 0)
        )
        self.width, self.height = self._size[::-1] if self._is_transposed else self._size
        stored_size = first_frame.width, first_frame.height
        self.stored_size = stored_size[::-1] if self._is_transposed else stored_size
        """Width and height after rotation, before the pixel aspect ratio is applied."""

    def to_rgb(self, frame: av.VideoFrame, scaler: VideoReformatter) -> np.ndarray:
        """Convert `frame` to RGB uint8 [height, width, 3].

        `scaler` uses the frame's color matrix and range. Reuse it across frames, for speed.
        """
        if (samples := _read_deep_samples(frame)) is not None:
            pixel_format = "gray" if samples.ndim == 2 else "rgb24"
            frame = av.VideoFrame.from_ndarray(
                to_eight_bits(samples, self._sample_range), pixel_format
            )
        is_hdr = frame.color_trc in HDR_TRANSFERS
        pixels: np.ndarray = scaler.reformat(
            frame,
            *self._size,
            "rgb48le" if is_hdr else "rgb24",
            src_colorspace=_infer_colorspace(frame),
            threads=1,
        ).to_ndarray()
        if is_hdr:
            pixels = apply_tone_mapping(pixels, frame.color_trc, frame.color_primaries)
        if self._is_transposed:
            pixels = cv2.transpose(pixels)
        if self._flips_horizontally:
            pixels = cv2.flip(pixels, 1)
        if self._flips_vertically:
            pixels = cv2.flip(pixels, 0)
        return np.ascontiguousarray(pixels)


def _infer_colorspace(frame: av.VideoFrame) -> Colorspace | None:
    """Return the YUV matrix of an untagged HD or HDR frame. None leaves the choice to the scaler,
    which uses the frame's tag, or else BT.601."""
    if frame.colorspace != _UNSPECIFIED_COLORSPACE:
        return None
    if frame.color_trc in HDR_TRANSFERS:
        return Colorspace.BT2020
    short_side, long_side = sorted((frame.width, frame.height))
    return Colorspace.ITU709 if long_side >= 1280 or short_side > 576 else None


def _read_deep_samples(frame: av.VideoFrame) -> np.ndarray | None:
    """Return the uint16 samples of `frame`, or None if it is HDR or not in `_DEEP_FORMATS`."""
    if frame.format.name not in _DEEP_FORMATS or frame.color_trc in HDR_TRANSFERS:
        return None
    return (frame.reformat(format="rgb48le") if frame.format.is_planar else frame).to_ndarray()
