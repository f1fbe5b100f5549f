"""Names the images of a training set, and copies or encodes them."""

import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import starmap
from pathlib import Path, PurePosixPath

from PIL import Image

from carq_cli.annotations import Frame, Video
from carq_cli.formats.filters import select_frames
from carq_cli.labels import filenames
from carq_cli.media.frames import open_annotated_source
from carq_cli.media.images import has_deep_samples, open_image
from carq_cli.media.random_access import RandomAccessReader
from carq_cli.media.source import DecodedFrame
from carq_cli.visualization.encoding import save_image

_ENCODER_THREADS = 4
_COPYABLE_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


class ImageNameAllocator:
    """Allocates image file names whose stems are unique, ignoring case."""

    def __init__(self, only_jpeg: bool, writes_images: bool) -> None:
        self._only_jpeg, self._writes_images = only_jpeg, writes_images
        self._used_stems: set[str] = set()

    def allocate_names(self, video: Video) -> list[str]:
        """Return a file name for each frame of `video`.

        A still keeps its name. A video frame's name is prefixed with the video's.
        """
        names = []
        for frame in video.frames:
            source_name = PurePosixPath(filenames.get_image_name(video, frame))
            is_still = source_name.stem in (video.name, video.name.rpartition("-")[0])
            stem = (
                source_name.stem
                if is_still
                else f"{filenames.get_directory_name(video)}_{source_name.stem}"
            )
            stem = filenames.reserve_unique_name(stem, self._used_stems, str.casefold)
            keeps_suffix = not self._writes_images or (
                source_name.suffix == ".png" and not self._only_jpeg
            )
            names.append(stem + (source_name.suffix if keeps_suffix else ".jpg"))
        return names


def save_images(video: Video, paths: Sequence[Path]) -> None:
    """Save each frame's decoded image to its entry in `paths`, copying files where possible."""
    for directory in {path.parent for path in paths}:
        directory.mkdir(parents=True, exist_ok=True)
    positions_to_encode = []
    for position, (frame, path) in enumerate(zip(video.frames, paths, strict=True)):
        if file := _find_copyable_file(video, frame, path):
            shutil.copyfile(file, path)
        else:
            positions_to_encode.append(position)
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_ENCODER_THREADS) as pool:
        decoded_frames = decode_frames(select_frames(video, positions_to_encode))
        for position, decoded_frame in zip(positions_to_encode, decoded_frames, strict=True):
            pending.append(pool.submit(save_image, decoded_frame.pixels, paths[position]))
            if len(pending) > _ENCODER_THREADS:
                pending.popleft().result()
        for future in pending:
            future.result()


def decode_frames(video: Video) -> Iterator[DecodedFrame]:
    """Yield the images of `video`. If it is strided, seek past the frames in between."""
    frame_keys = [(frame.index, frame.time) for frame in video.frames]
    is_strided = len(frame_keys) > 1 and frame_keys[-1][0] - frame_keys[0][0] > len(frame_keys)
    decoded_frames = open_annotated_source(video).pictures()
    if not (
        is_strided
        and video.source
        and video.source.is_file()
        and all(time is not None for _, time in frame_keys)
    ):
        yield from decoded_frames
        return
    yield next(decoded_frames)  # This validates the frame size.
    with closing(RandomAccessReader(video.source)) as reader:
        yield from starmap(reader.read_frame, frame_keys[1:])


def _find_copyable_file(video: Video, frame: Frame, target: Path) -> Path | None:
    """Return the image file of `frame` if it can be copied to `target` without encoding, or None.

    It must be an opaque, 8-bit still of the video's size and the target's format, without EXIF.
    """
    file = video.source
    if file and frame.name and file.is_dir():
        file /= frame.name
    if not (file and file.suffix.lower() in _COPYABLE_FORMATS and file.is_file()):
        return None
    with open_image(file) as image:
        is_copyable = (
            image.format == _COPYABLE_FORMATS.get(target.suffix.lower())
            and image.mode in ("RGB", "L")
            and not has_deep_samples(image)
            and image.size == (video.width, video.height)
            and not (image.has_transparency_data or getattr(image, "is_animated", False))
            # EXIF can rotate the image, or reveal where it was taken.
            and not Image.Image.getexif(image)
        )
    return file if is_copyable else None
