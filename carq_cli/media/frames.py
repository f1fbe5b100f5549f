"""Opening a path, or the footage of an annotated video, as a frame source."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import tee
from pathlib import Path

from carq_cli.annotations import Video
from carq_cli.errors import CarqError
from carq_cli.media.frame_range import select_frames
from carq_cli.media.images import (
    IMAGE_SUFFIXES,
    ImageSequenceSource,
    list_files,
    open_image,
    read_directory_frame,
)
from carq_cli.media.multipage import MultipageSource, list_pages
from carq_cli.media.pipe import PipeReader, PipeSource, is_pipe
from carq_cli.media.source import DecodedFrame, FrameSource
from carq_cli.media.video import VideoSource

MAX_BLOCK_BYTES = 128 << 20

InputSource = ImageSequenceSource | MultipageSource | VideoSource | PipeSource


def open_source(path: Path) -> InputSource:
    """Open a video file, a directory of frames, an image, a FIFO, or `-` for standard input."""
    if is_pipe(path):
        return PipeSource(PipeReader(path))
    if path.is_dir():
        if files := list_files(path, IMAGE_SUFFIXES):
            return ImageSequenceSource(path, files)
        raise CarqError(f"{path}: the directory contains no frames")
    if not path.is_file():
        raise CarqError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    if not path.stat().st_size:
        raise CarqError(f"{path}: the file is empty")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        with open_image(path) as image:
            if len(pages := list_pages(image)) == 1:
                return ImageSequenceSource(path, [path])
            if image.format not in ("PNG", "GIF"):  # FFmpeg decodes these animations.
                return MultipageSource(path, pages)
    return VideoSource(path)


def read_frames_backward(source: FrameSource, indices: Iterable[int]) -> Iterator[DecodedFrame]:
    """Yield the frames of `source` at `indices` in descending order, skipping unreadable ones.

    Video decodes only forward, so it is read in blocks of up to `MAX_BLOCK_BYTES`. The first blocks
    are short, for callers that stop early.
    """
    remaining, block_size = sorted(set(indices)), 8
    max_block_size = max(MAX_BLOCK_BYTES // (3 * source.width * source.height), 2)
    while remaining:
        block = [remaining.pop()]
        # Across a long gap, seeking is quicker than decoding.
        while (
            remaining
            and len(block) < min(block_size, max_block_size)
            and block[-1] - remaining[-1] < 250
        ):
            block.append(remaining.pop())
        block_size, requested, decoded_frames = min(2 * block_size, max_block_size), set(block), []
        for decoded_frame in source.pictures(after=block[-1] - 1):
            if decoded_frame.index in requested:
                decoded_frames.append(decoded_frame)
            if decoded_frame.index >= block[0]:
                break
        while decoded_frames:
            yield decoded_frames.pop()


def read_missing_times(video: Video) -> dict[int, float]:
    """Return the time in seconds of each frame index, if only the video file of `video` has them.

    The result is empty if its frames have times, or its footage is missing or consists of images.
    """
    path = video.source
    if not (path and path.is_file() and video.frames and video.frames[0].time is None):
        return {}
    source = open_source(path)
    return dict(source.list_frame_times()) if isinstance(source, VideoSource) else {}


def open_annotated_source(video: Video) -> FrameSource:
    """Return a source that yields the pixels of exactly the frames in `video.frames`."""
    if video.source is None:
        raise CarqError(f"{video.name}: the annotations do not say where the frames are")
    if not video.source.exists():
        raise CarqError(f"{video.source}: the frames of {video.name} are not there")
    return _AnnotatedSource(video, video.source)


class _AnnotatedSource:
    """Reads each annotated frame by its file name or index, and checks its size."""

    seekable = True

    def __init__(self, video: Video, path: Path) -> None:
        self.name, self.width, self.height = video.name, video.width, video.height
        self.path: Path | None = path
        self.incomplete: str | None = None
        self._path = path
        self._frame_keys: Iterator[tuple[int, float | None, str | None]] = (
            (frame.index, frame.time, frame.name) for frame in video.frames
        )

    @cached_property
    def _source(self) -> InputSource:
        """The underlying source, cached so that its seek index is reused."""
        return open_source(self._path)

    def pictures(
        self, start: float = 0.0, end: float | None = None, stride: int = 1, after: int = -1
    ) -> Iterator[DecodedFrame]:
        """Yield the annotated frames that the arguments select, as in `FrameSource.pictures`.

        Raises `CarqError` if a frame is missing, or differs in size from its annotations.
        """
        # Iterating over `video.frames` may load masks, so the keys are cached across calls.
        self._frame_keys, frame_keys = tee(self._frame_keys)
        numbered_keys = (
            (i, time, (index, name)) for i, (index, time, name) in enumerate(frame_keys)
        )
        decoded_frames: Iterator[DecodedFrame] = iter(())
        last_index = None
        for _, time, (index, name) in select_frames(numbered_keys, start, end, stride, -1):
            if index <= after:
                continue
            if name is not None and self._path.is_dir():
                path = self._path / name
                pixels = read_directory_frame(path)
            else:
                path = self._path
                if last_index is None or index <= last_index:
                    decoded_frames = self._source.pictures(after=index - 1)
                last_index = index
                decoded_frame = next((p for p in decoded_frames if p.index >= index), None)
                if decoded_frame is None or decoded_frame.index != index:
                    raise CarqError(f"{path}: has no frame {index}, which is annotated")
                pixels = decoded_frame.pixels
            if pixels.shape[:2] != (self.height, self.width):
                raise CarqError(
                    f"{path}: is {pixels.shape[1]}×{pixels.shape[0]}, "
                    f"but its annotations are for {self.width}×{self.height}"
                )
            yield DecodedFrame(index, pixels, time, name)
