"""Finds the footage of labels that name a video but state neither its size nor its frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from carq_cli.annotations import Category, Footage, Video
from carq_cli.labels import image_labels
from carq_cli.labels.shapes import Size
from carq_cli.media.video import VideoSource
from carq_cli.sources.image_resolver import ImageResolver
from carq_cli.sources.pairing import find_video_files


@dataclass(frozen=True)
class VideoFootage:
    """The size and frame times of a video file, or of a directory of images if `file` is None."""

    name: str
    size: Size
    frame_times: Sequence[float | None]
    """In seconds, by frame index. None for the images of a directory."""
    file: Path | None = None

    def create_video(
        self, frames: Sequence[image_labels.ImageLabels], categories: Sequence[Category]
    ) -> Video:
        """Build a video of this footage from `frames`, which get their frame times."""
        timed_frames = [replace(frame, time=self.frame_times[frame.index]) for frame in frames]
        video = image_labels.build_video(self.name, timed_frames, categories)
        footage = Footage(self.file.name) if self.file else None
        return replace(video, source=self.file, footage=footage)


def match_video_footage(
    stems: Sequence[str], resolver: ImageResolver, search_path: Path
) -> dict[str, VideoFootage]:
    """Return the footage in `search_path` for each of the video `stems`.

    If `search_path` is one video, the other stems are left out with a warning. Otherwise a missing
    video raises ValueError.
    """
    files = find_video_files(stems, search_path)
    if not files and len(stems) == 1 and resolver.footage:
        if resolver.footage.is_file():
            files = {stems[0]: resolver.footage}
        elif directory := resolver.find_footage_directory(stems[0]):
            frame_times = [None] * len(directory.image_indices)
            return {stems[0]: VideoFootage(stems[0], resolver.require_size(), frame_times)}
    if missing := [stem for stem in stems if stem not in files]:
        if not (files and search_path.is_file()):
            raise ValueError(
                f"the video {missing[0]} was not found; pass it, or a directory that holds each "
                "video under its own name, as --footage"
            )
        resolver.on_warning(f"{len(missing)} videos other than {search_path.name} are left out")
    return {stem: _probe_video(file) for stem, file in files.items()}


def _probe_video(file: Path) -> VideoFootage:
    """Return the displayed size of the video `file`, and the time of each of its frames."""
    video = VideoSource(file)
    times = dict(video.list_frame_times())
    frame_times = [times.get(index) for index in range(max(times, default=0) + 1)]
    return VideoFootage(file.stem, (video.width, video.height), frame_times, file)
