"""The `Corpus` implementations, which give random access to labelled frames."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from carq_cli.annotations import Category, Frame, Task, Video
from carq_cli.classes import normalize_class_name
from carq_cli.datasets import synthetic
from carq_cli.datasets.dataset import Dataset
from carq_cli.errors import CarqError
from carq_cli.media.frames import open_annotated_source
from carq_cli.media.images import read_directory_frame, read_image_size
from carq_cli.storage.files import write_atomically
from carq_cli.training.data.augmentation import IGNORE_ID, LabelledClip


def has_shared_ids(frames: Sequence[Frame]) -> bool:
    """Return whether a track id occurs in two of `frames`. If not, they carry no identity
    labels."""
    ids = [id for frame in frames for id in frame.masks]
    return len(set(ids)) < len(ids)


class DatasetCorpus:
    """The labelled frames of a dataset. Frames without shared ids become single-frame videos."""

    def __init__(
        self,
        dataset: Dataset,
        task: Task,
        cache_directory: Path,
        ignore_unlabelled: bool = True,
        categories: Sequence[Category] = (),
    ) -> None:
        """Validate and index the frames of `dataset` for `task`.

        Video files are extracted into `cache_directory`, because a seek per sample would cost more
        than the training step. With `ignore_unlabelled`, pixels without a panoptic label are
        ignored instead of being background. `categories` replace the dataset's own, matched by
        name.
        """
        self.name = dataset.name
        task_categories = [c for c in dataset.categories if c.isthing or task == "vps"]
        self.categories = tuple(categories or task_categories)
        self.ignore_unlabelled = ignore_unlabelled and not all(
            category.isthing for category in self.categories
        )
        indices_by_name = {normalize_class_name(c.name): k for k, c in enumerate(self.categories)}
        self.class_indices = {
            c.id: self.categories.index(c)
            if c in self.categories
            else indices_by_name[normalize_class_name(c.name)]
            for c in task_categories
            if normalize_class_name(c.name) in indices_by_name
        }
        # Plain values, because data loader workers may receive them by pickle.
        self.videos: list[tuple[Video, list[Path]]] = []
        for video in dataset.videos:
            files = self._prepare_image_files(video, cache_directory)
            detached = Video(
                video.name, video.width, video.height, (), dict(video.tracks), [*video.frames]
            )
            if has_shared_ids(detached.frames):
                self.videos.append((detached, files))
            else:
                pairs = zip(detached.frames, files, strict=True)
                self.videos += [(replace(detached, frames=[f]), [file]) for f, file in pairs]
        self.frame_counts = [len(files) for _, files in self.videos]

    def _prepare_image_files(self, video: Video, cache_directory: Path) -> list[Path]:
        """Return each frame's image path, extracting a video file into `cache_directory`."""
        source = open_annotated_source(video)
        assert video.source is not None
        if video.source.is_dir() and all(frame.name for frame in video.frames):
            files = [video.source / str(frame.name) for frame in video.frames]
            for file in files:
                if (size := read_image_size(file)) != (video.width, video.height):
                    raise CarqError(
                        f"{file}: is {size[0]}×{size[1]}, but {self.name} gives "
                        f"{video.width}×{video.height} for {video.name}"
                    )
            return files
        status = video.source.stat()
        key = repr((video.source.resolve(), status.st_size, status.st_mtime_ns))
        directory = cache_directory / hashlib.sha256(key.encode()).hexdigest()
        files = [directory / f"{frame.index}.jpg" for frame in video.frames]
        if not all(file.exists() for file in files):
            for file, decoded_frame in zip(files, source.pictures(), strict=True):
                with write_atomically(file) as temporary_path:
                    Image.fromarray(decoded_frame.pixels).save(
                        temporary_path, quality=95, subsampling=0
                    )
        return files

    def read_clip(self, video_index: int, frame_indices: Sequence[int]) -> LabelledClip:
        """Read the labelled frames at `frame_indices` of video `video_index`."""
        video, files = self.videos[video_index]
        segment_ids: dict[tuple[int, int], int] = {}
        id_maps = [self._build_id_map(video, video.frames[t], segment_ids) for t in frame_indices]
        images = [read_directory_frame(files[t]) for t in frame_indices]
        return LabelledClip(images, id_maps, [x for x, _ in segment_ids])

    def _build_id_map(
        self, video: Video, frame: Frame, segment_ids: dict[tuple[int, int], int]
    ) -> np.ndarray:
        """Rasterize the labels of `frame` into an id map [H, W], as in `LabelledClip.id_maps`.

        `segment_ids` maps (class index, track id) to a value in the map. New segments are added to
        it.
        """
        id_map = np.full(
            (video.height, video.width), IGNORE_ID if self.ignore_unlabelled else 0, np.int16
        )
        # An object with only a box is ignored, not background.
        for id, box in frame.boxes.items():
            if id not in frame.masks and video.tracks[id].category_id in self.class_indices:
                left, top, right, bottom = (max(0, round(edge)) for edge in box)
                id_map[top:bottom, left:right] = IGNORE_ID
        # Where masks overlap, objects overwrite crowds, and small masks overwrite large ones.
        for id in sorted(
            frame.masks, key=lambda i: (not video.tracks[i].iscrowd, -frame.masks[i].area)
        ):
            track, pixels = video.tracks[id], frame.masks[id].to_array()
            if track.iscrowd:
                id_map[pixels] = IGNORE_ID
            elif (label := self.class_indices.get(track.category_id)) is not None:
                segment = label, id if self.categories[label].isthing else 0
                id_map[pixels] = segment_ids.setdefault(segment, len(segment_ids) + 1)
        return id_map


class SyntheticCorpus:
    """The synthetic training split, rendered on demand."""

    def __init__(self, task: Task) -> None:
        self.task, self.categories = task, synthetic.CATEGORIES_BY_TASK[task]
        self.frame_counts = [synthetic.FRAME_COUNT] * synthetic.VIDEO_COUNT_BY_SPLIT["train"]

    def read_clip(self, video_index: int, frame_indices: Sequence[int]) -> LabelledClip:
        """Render the frames at `frame_indices` of video `video_index`."""
        animation = synthetic.SyntheticScene(self.task, "train", video_index)
        images, id_maps = zip(*map(animation.render_frame, frame_indices), strict=True)
        labels = [
            self.categories.index(c) for c in animation.segment_categories if c in self.categories
        ]
        unlabelled_count = len(animation.segment_categories) - len(labels)
        return LabelledClip(list(images), [(x - unlabelled_count).clip(0) for x in id_maps], labels)
