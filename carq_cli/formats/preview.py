"""Adapts the preview video to the interface of a format's writer."""

from pathlib import Path

from carq_cli.annotations import Video
from carq_cli.errors import WarningCallback
from carq_cli.visualization.preview import write_preview


def write_preview_video(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Render the footage of `video`, with its masks overlaid, to the MP4 file `path`."""
    write_preview(video, path)
