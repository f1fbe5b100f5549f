"""A disk cache of the frozen encoder's features, which makes a step fast enough for a CPU."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import Dataset

from carq_cli.checkpoints.store import write_tensors
from carq_cli.model.features import Features
from carq_cli.model.network import Network
from carq_cli.progress import create_progress_bar
from carq_cli.training.data.sampling import ClipSampler, Sample

log = logging.getLogger(__name__)
SampleEncoder = Callable[[Sample], Sample]


@torch.no_grad()
def encode_sample(network: Network, sample: Sample) -> Sample:
    """Return `sample` with its images replaced by the frozen features of `network`."""
    assert isinstance(sample.images, Tensor)
    features = [
        network.encode_frozen_features(image[None].to(network.mean.device))
        for image in sample.images
    ]
    return sample._replace(images=Features.concatenate_all(features, 1))


def augment_encoded_sample(sample: Sample, rng: np.random.Generator) -> Sample:
    """Return the encoded `sample`, mirrored and reversed in time, each with probability 1/2.

    Mirrored features only approximate those of a mirrored image, so this suits frozen features that
    trainable convolutions follow.
    """
    features, id_maps = sample.images, sample.id_maps
    assert isinstance(features, Features)
    if rng.random() < 0.5:
        features, id_maps = features.map_tensors(lambda x: x.flip(1)), id_maps.flip(0)
    if rng.random() < 0.5:
        features, id_maps = features.map_tensors(lambda x: x.flip(-1)), id_maps.flip(-1)
    return sample._replace(images=features, id_maps=id_maps)


class FeatureCache(Dataset[Sample]):
    """The first `size` samples of `sampler`, encoded once and stored in `directory` as fp16.

    They are shuffled for each epoch. If `min_length` is larger, an epoch has that many samples, and
    the additional ones are returned without being encoded.
    """

    def __init__(
        self,
        sampler: ClipSampler,
        size: int,
        directory: Path,
        encode: SampleEncoder,
        min_length: int = 0,
        augment: bool = False,
    ) -> None:
        """Encode with `encode`, and write to `directory`, each sample that is not yet cached.

        With `augment`, cached samples go through `augment_encoded_sample`.
        """
        self.augment = augment
        self.sampler, self.seed, self.directory = sampler, sampler.seed, directory
        self.cached_count = sampler.limit_sample_count(size)
        self.size = max(self.cached_count, min_length)
        if missing := [
            index for index in range(self.cached_count) if not self._get_sample_path(index).exists()
        ]:
            log.info("encoding %d samples", len(missing))
            for index in create_progress_bar(
                iterable=missing, desc="encoding", disable=None, leave=False
            ):
                self._write_sample(index, encode(sampler[index]))

    def _get_sample_path(self, sample_index: int) -> Path:
        return self.directory / f"{sample_index}.safetensors"

    def _write_sample(self, sample_index: int, sample: Sample) -> None:
        """Write the encoded `sample` to the safetensors cache file of `sample_index`.

        The file holds its features as channels-last fp16, its id maps, its labels and any queries.
        """
        features = sample.images
        assert isinstance(features, Features)
        tensors = {"owners": sample.id_maps, "labels": sample.labels}
        if sample.queries is not None:
            tensors["queries"] = sample.queries
        for group, maps in features._asdict().items():
            # Channels last, as the heads read them.
            tensors |= {f"{group}{i}": x.half().movedim(2, -1) for i, x in enumerate(maps)}
        write_tensors(self._get_sample_path(sample_index), tensors)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Sample:
        """Return sample `index`, from the cache, or from `sampler` unencoded if it is not cached.

        Indices from `size` on repeat the samples, in a new seeded order for each epoch.
        """
        epoch, sample_index = divmod(index, self.size)
        if epoch:
            order = np.random.default_rng([self.seed, epoch, 2]).permutation(self.size)
            sample_index = int(order[sample_index])
        if sample_index >= self.cached_count:
            return self.sampler[sample_index]
        tensors = load_file(self._get_sample_path(sample_index))
        groups = (
            tuple(tensors[k].movedim(-1, 2) for k in sorted(tensors) if k.startswith(group))
            for group in Features._fields
        )
        sample = Sample(
            Features(*groups), tensors["owners"], tensors["labels"], tensors.get("queries")
        )
        if self.augment:
            return augment_encoded_sample(sample, np.random.default_rng([self.seed, index, 3]))
        return sample
