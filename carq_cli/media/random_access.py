"""Reading the frames of a video, a directory or an image in any order."""

from bisect import insort
from collections.abc import Generator
from pathlib import Path
from threading import Lock

import av
from av.video.reformatter import VideoReformatter

from carq_cli.errors import CarqError
from carq_cli.media.frame_range import DEFAULT_FRAME_RATE
from carq_cli.media.frames import open_source
from carq_cli.media.source import DecodedFrame
from carq_cli.media.video import IndexedFrame, VideoSource

MAX_CACHE_BYTES = 192 << 20
MAX_UNSCANNED_INDEX = 250
"""Frames up to this index are read without a scan of the whole video, which takes longer."""


class RandomAccessReader:
    """Returns the same pixels as `FrameSource.pictures`, by index. It is thread-safe.

    A video's packets are scanned once, when needed. Frames decoded on the way from a keyframe are
    cached, so stepping backward is as fast as stepping forward.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, Lock()
        self._source = source = open_source(path)
        self.width, self.height = source.width, source.height
        self._frame_count: int | None = None
        self.frame_rate = float(
            source.timing.average_rate if isinstance(source, VideoSource) else DEFAULT_FRAME_RATE
        )
        self._is_index_unverified = (
            isinstance(source, VideoSource) and not source.has_frame_per_packet
        )
        self._frames: Generator[IndexedFrame, None, None] | None = None
        self._cache: dict[int, tuple[float, av.VideoFrame | None]] = {}
        self._cached_indices: list[int] = []
        """The keys of `_cache`, sorted. There may be thousands if frames are small."""
        self._next_index, self._scaler = 0, VideoReformatter()

    @property
    def frame_count(self) -> int:
        """Includes the frames of a damaged video that cannot be decoded."""
        with self._lock:
            return self._scan_source()

    def read_frame(self, index: int, time: float | None = None) -> DecodedFrame:
        """Return frame `index`, or raise `CarqError` if it is missing.

        `time` is the frame's expected time in seconds. If it differs, the index derived from packet
        counts is discarded, and the video is decoded from its start.
        """
        with self._lock:
            if not isinstance(source := self._source, VideoSource):
                decoded_frame = next(source.pictures(after=index - 1), None)
            else:
                if self._is_index_unverified or index > MAX_UNSCANNED_INDEX:
                    self._scan_source()
                decoded_frame = self._decode_frame(source, index)
                is_expected_frame = decoded_frame and (
                    time is None or abs((decoded_frame.time or 0) - time) < 1e-3
                )
                if (
                    self._is_index_unverified
                    and not is_expected_frame
                    and 0 <= index < self._scan_source()
                ):
                    self._is_index_unverified = False
                    source.reset_seek_index()
                    self._reset_decoder()
                    decoded_frame = self._decode_frame(source, index)
        if decoded_frame is None or decoded_frame.index != index:
            raise CarqError(f"{self._path}: has no frame {index}")
        return decoded_frame

    def close(self) -> None:
        """Close the video file and empty the cache. A later read reopens the file."""
        with self._lock:
            self._reset_decoder()

    def _scan_source(self) -> int:
        """Return the frame count. The first call indexes a video's keyframes."""
        if self._frame_count is None:
            self._frame_count = (
                self._source.scan_keyframes().frame_count
                if isinstance(self._source, VideoSource)
                else self._source.count_frames() or 0
            )
        return self._frame_count

    def _reset_decoder(self) -> None:
        """Close the running decoder, if any, and empty the frame cache."""
        if self._frames:
            self._frames.close()
        self._frames, self._cache, self._cached_indices = None, {}, []

    def _decode_frame(self, source: VideoSource, index: int) -> DecodedFrame | None:
        """Return frame `index` of `source`, from the cache or by decoding and caching up to it.

        Returns None if the frame does not exist, or if damage prevents its decoding.
        """
        if index not in self._cache:
            seek_point = source.find_seek_point(index)
            # Reopening the file is slower than decoding a few more frames.
            if not (
                self._frames
                and (seek_point.frame_index if seek_point else 0) - 16 <= self._next_index <= index
            ):
                self._frames = source.decode_frames(index)
            for frame_index, time, frame in self._frames:
                self._next_index = frame_index + 1
                self._cache_frame(frame_index, time, frame)
                if frame_index >= index:
                    break
        time, frame = self._cache.get(index, (0.0, None))
        return frame and DecodedFrame(index, source.display.to_rgb(frame, self._scaler), time)

    def _cache_frame(self, index: int, time: float, frame: av.VideoFrame | None) -> None:
        """Cache `frame`, evicting the frames farthest from `index` to fit `MAX_CACHE_BYTES`."""
        indices = self._cached_indices
        if index not in self._cache:
            insort(indices, index)
        self._cache[index] = time, frame
        frame_bytes = sum(plane.buffer_size for plane in frame.planes) if frame else 0
        while len(indices) > 2 and len(indices) * frame_bytes > MAX_CACHE_BYTES:
            del self._cache[indices.pop(0 if index - indices[0] >= indices[-1] - index else -1)]
