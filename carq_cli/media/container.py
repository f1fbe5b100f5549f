"""Opening a video file with FFmpeg, without following references to other files or URLs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from carq_cli.errors import CarqError
from carq_cli.media.limits import MAX_FRAME_PIXELS, build_size_error, check_frame_size

VIDEO_SUFFIXES = frozenset(
    f".{suffix}"
    for line in (
        "3g2 3gp 264 265 asf avi dav divx dv f4v flv gif h264 h265 hevc ivf m2t m2ts m2v m4v",
        "mjpeg mjpg mkv mod mov mp4 mpeg mpg mts mxf nut ogv qt rm rmvb ts vob webm wmv y4m",
    )
    for suffix in line.split()
)
# FFmpeg selects a demuxer by content. Playlists (HLS, DASH, concat, SDP) would open any file or URL
# that they name, so only self-contained formats are allowed. Audio formats are listed so that the
# error can say that a file is audio.
_ALLOWED_DEMUXERS = (
    "apng,asf,av1,avi,dhav,dv,flv,gif,h264,hevc,ivf,m4v,matroska,mjpeg,jpeg_pipe,mov,mpeg,mpegts,"
    "mpegvideo,mpjpeg,mxf,nut,obu,ogg,rm,vvc,wtv,yuv4mpegpipe,aac,aiff,flac,mp3,wav"
)

# Some demuxers report damage only in the log, which PyAV drops unless a level is set.
av.logging.set_level(av.logging.ERROR)
av.logging.set_skip_repeated(False)


_DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}


@dataclass(frozen=True)
class VideoContainer:
    """An open container and its selected video stream."""

    container: InputContainer
    stream: av.VideoStream
    is_truncated: bool
    """Whether FFmpeg reached a premature end of the file while probing its first seconds."""
    path: Path | None
    """None for a pipe."""


def _open_container(path: Path, pipe: BinaryIO | None, **options: str) -> InputContainer:
    """Open `pipe`, or else the file `path`, with FFmpeg `options` and only the allowed demuxers.

    A file with invalid data is retried once, ignoring its index.
    """
    options |= {"format_whitelist": _ALLOWED_DEMUXERS, "protocol_whitelist": "file"}
    # FFmpeg would read an MPEG clock that restarts as one that wrapped, 26.5 hours later. Without
    # its correction both are a decreasing timestamp, after which `FrameClock` continues.
    options["correct_ts_overflow"] = "0"
    if pipe:  # By default FFmpeg probes several seconds before it returns the first frame.
        options |= {"analyzeduration": "1", "fpsprobesize": "0"}
        return av.open(pipe, "r", options=_DECODER_OPTIONS, container_options=options)
    try:
        return av.open(f"file:{path}", options=_DECODER_OPTIONS, container_options=options)
    except av.InvalidDataError:
        if "fflags" in options:
            raise
        # A fragmented MP4 with one broken fragment opens only if they are not all read first.
        return _open_container(path, None, fflags="+ignidx")


@contextmanager
def open_video(path: Path, pipe: BinaryIO | None = None) -> Iterator[VideoContainer]:
    """Open the video at `path` and select its best video stream, or raise `CarqError`.

    If `pipe` is given, it is read instead, and `path` is used only in error messages.
    """
    with av.logging.Capture() as log:
        try:
            container = _open_container(path, pipe)
        except OSError as error:
            raise CarqError(f"{path}: {error.strerror}") from error
        except av.FFmpegError as error:
            cause = "not a video that carq can read"
            if pipe:
                cause = f"the pipe is empty, or its content is {cause}"
            if any("moov atom" in message for _, _, message in log):
                cause += ": it has no MP4 index, as when a recording or a copy is cut short"
            raise CarqError(f"{path}: {cause}") from error
    with container:
        if any("exceeds specified max pixel count" in message for _, _, message in log):
            raise build_size_error(path)
        if container.metadata.get("major_brand") in ("heic", "heix", "mif1"):
            # Each stream is one tile of the photograph.
            raise CarqError(f"{path}: carq does not read HEIC; save it as JPEG or PNG")
        streams = [
            s for s in container.streams.video if Disposition.attached_pic not in s.disposition
        ]
        if not streams:
            raise CarqError(f"{path}: has no video{', only audio' * bool(container.streams.audio)}")
        best_stream = container.streams.best("video")
        stream = next((s for s in streams if s is best_stream), streams[0])
        if (codec := stream.codec_context) is None:
            raise CarqError(f"{path}: there is no decoder for its video codec")
        check_frame_size(path, codec.width, codec.height)
        codec.options = dict(_DECODER_OPTIONS)
        # With several threads, a damaged frame decodes differently from run to run.
        codec.thread_count = 1
        is_truncated = any(
            re.search("ended prematurely|partial file", message) for _, _, message in log
        )
        yield VideoContainer(container, stream, is_truncated, None if pipe else path)
