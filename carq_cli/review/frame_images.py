"""Random access to the images of a result's frames."""

from bisect import bisect_left

import cv2

from carq_cli.annotations import Video
from carq_cli.errors import CarqError
from carq_cli.formats.coco_video.frame_decoding import get_frame_columns
from carq_cli.media.frame_range import DEFAULT_FRAME_RATE
from carq_cli.media.images import read_directory_frame
from carq_cli.media.random_access import RandomAccessReader
from carq_cli.media.source import DecodedFrame
from carq_cli.sources import provenance

# No chroma subsampling, so that color edges stay in position when the user zooms in.
_JPEG_OPTIONS = [
    *(cv2.IMWRITE_JPEG_QUALITY, 90),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
]


class FrameImageReader:
    """Reads the footage of `video`: a video file, an image or a directory of images."""

    def __init__(self, video: Video) -> None:
        self._path, self._size = provenance.require_source(video), (video.height, video.width)
        self.columns = get_frame_columns(video.frames)
        has_named_images = self._path.is_dir() and all(self.columns.names)
        self._reader = None if has_named_images else RandomAccessReader(self._path)
        self.frame_rate = self._reader.frame_rate if self._reader else DEFAULT_FRAME_RATE
        self._last_frame: DecodedFrame | None = None

    def decode_frame(self, index: int) -> DecodedFrame:
        """Return source frame `index`. Raise `CarqError` if its size is not the video's.

        The last frame is cached, since each move of the pointer asks for it again.
        """
        if (decoded := self._last_frame) and decoded.index == index:
            return decoded
        position = bisect_left(self.columns.indices, index)
        if self.columns.indices[position : position + 1] != [index]:
            raise CarqError(f"{self._path}: frame {index} is not in the result")
        time, name = self.columns.times[position], self.columns.names[position]
        if self._reader:
            decoded = self._reader.read_frame(index, time)
        else:
            decoded = DecodedFrame(index, read_directory_frame(self._path / str(name)))
        if decoded.pixels.shape[:2] != self._size:
            raise CarqError(f"{self._path}: frame {index} is not the size of its masks")
        self._last_frame = decoded
        return decoded

    def encode_jpeg(self, index: int) -> bytes:
        """Return source frame `index` as a JPEG file."""
        pixels = cv2.cvtColor(self.decode_frame(index).pixels, cv2.COLOR_RGB2BGR)
        return cv2.imencode(".jpg", pixels, _JPEG_OPTIONS)[1].tobytes()

    def close(self) -> None:
        """Close the video decoder, if there is one."""
        if self._reader:
            self._reader.close()
