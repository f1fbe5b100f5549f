"""Drawing training samples, from videos or from animated still images."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from carq_cli.annotations import Category
from carq_cli.model.features import Features
from carq_cli.model.network import compute_input_size
from carq_cli.model.preprocessing import to_input_tensor
from carq_cli.training.data.augmentation import (
    LabelledClip,
    animate_still_image,
    apply_camera_motion,
    degrade_images,
)
from carq_cli.training.data.crops import crop_clip
from carq_cli.training.recipe import SamplingConfig


class Corpus(Protocol):
    """The labelled videos that samples are drawn from."""

    categories: tuple[Category, ...]
    frame_counts: list[int]
    """The number of labelled frames in each video."""

    def read_clip(self, video_index: int, frame_indices: Sequence[int]) -> LabelledClip:
        """Return the labelled frames at `frame_indices` of video `video_index`."""
        ...


class Sample(NamedTuple):
    """A `LabelledClip` of F frames as tensors: images [F, 3, H, W], id_maps [F, H, W], labels
    [K]."""

    images: Tensor | Features
    """The images or, after encoding, their features [1, F, ...]."""
    id_maps: Tensor
    labels: Tensor
    queries: Tensor | None = None
    """The decoder's output [1, N, C], if the decoder is frozen too."""


class ClipSampler(Dataset[Sample]):
    """An endless dataset in which sample i depends only on i and the seed.

    Each epoch builds one sample around every labelled frame, in a new order.
    """

    def __init__(
        self,
        corpus: Corpus,
        sampling: SamplingConfig,
        frame_count: int,
        size: int | None,
        size_multiple: int,
        seed: int,
    ) -> None:
        """Draw samples of `frame_count` frames from `corpus`.

        `size` is the network's input short side, and `size_multiple` divides both sides, in pixels.
        """
        self.corpus, self.sampling, self.frame_count = corpus, sampling, frame_count
        self.size, self.size_multiple, self.seed = size, size_multiple, seed
        self.video_offsets = np.cumsum([0, *corpus.frame_counts])

    def limit_sample_count(self, count: int) -> int:
        """Return `count`, limited to `sampling.views` samples per labelled frame."""
        return min(count, self.sampling.views * sum(self.corpus.frame_counts))

    def choose_frames(self, index: int, rng: np.random.Generator) -> tuple[int, list[int]]:
        """Return the video index and the sorted frame indices of sample `index`.

        Frames repeat only if the video is too short.
        """
        epoch, offset = divmod(index, int(self.video_offsets[-1]))
        anchor = _get_epoch_permutation(self.seed, epoch, self.video_offsets[-1])[offset]
        video_index = int(np.searchsorted(self.video_offsets, anchor, "right")) - 1
        anchor = anchor - self.video_offsets[video_index]
        length = self.corpus.frame_counts[video_index]
        window = min(max(self.sampling.reach, self.frame_count), length)
        first = np.clip(anchor - rng.integers(window), 0, length - window)
        neighbors = rng.permutation([t for t in range(first, first + window) if t != anchor])
        return video_index, sorted(map(int, np.resize([anchor, *neighbors], self.frame_count)))

    def __getitem__(self, index: int) -> Sample:
        """Return the resized and randomly augmented clip that `index` and the seed determine.

        A still image is animated to `frame_count` frames.
        """
        rng, sampling = np.random.default_rng([self.seed, index]), self.sampling
        video_index, frame_indices = self.choose_frames(index, rng)
        is_still = self.corpus.frame_counts[video_index] == 1
        images, id_maps, labels = self.corpus.read_clip(
            video_index, frame_indices[:1] if is_still else frame_indices
        )
        short_side = int(rng.choice(sampling.sizes)) if sampling.sizes else self.size
        size = compute_input_size(
            id_maps[0].shape[0], id_maps[0].shape[1], short_side, self.size_multiple
        )
        clip = LabelledClip(
            [to_input_tensor(x, size).permute(1, 2, 0).numpy() for x in images],
            [cv2.resize(x, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT) for x in id_maps],
            labels,
        )
        categories = self.corpus.categories
        if sampling.crop:
            clip = crop_clip(clip, self.frame_count, categories, sampling, rng)
        else:
            if is_still:
                clip = animate_still_image(clip, self.frame_count, categories, sampling, rng)
            motion = sampling.motion * (is_still and self.frame_count > 1)
            clip = apply_camera_motion(clip, sampling, motion, rng)
        images = degrade_images(clip.images, rng) if sampling.degrade else clip.images
        pixels, stacked_id_maps = np.stack(images), np.stack(clip.id_maps)
        if sampling.flip and rng.random() < 0.5:
            pixels = np.stack([cv2.flip(x, 1) for x in pixels])
            stacked_id_maps = stacked_id_maps[..., ::-1].copy()
        return Sample(
            torch.from_numpy(pixels).permute(0, 3, 1, 2),
            torch.from_numpy(stacked_id_maps),
            torch.tensor(clip.labels, dtype=torch.long),
        )


@lru_cache(2)
def _get_epoch_permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    """Return the random permutation of `range(count)` that `seed` and `epoch` determine."""
    return np.random.default_rng([seed, epoch, 1]).permutation(count)
