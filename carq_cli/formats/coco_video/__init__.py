"""COCO-video in the YouTube-VIS dialect: annotations.json, datasets and lists of results.

A track has an entry for every frame of its video, so file size would grow as frames × tracks. A
long video is therefore written as several `videos` entries, its parts, which are joined on reading.
"""

from carq_cli.formats.coco_video.reader import read_coco_video, read_results, read_videos_by_id
from carq_cli.formats.coco_video.writer import write_coco_video

__all__ = ["read_coco_video", "read_results", "read_videos_by_id", "write_coco_video"]
