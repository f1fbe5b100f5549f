"""The `propagation` objective, which trains the propagator on detections in labelled videos."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import Dataset

from carq_cli import datasets
from carq_cli.annotations import Video
from carq_cli.checkpoints.load import load_network, load_propagator
from carq_cli.checkpoints.store import write_tensors
from carq_cli.errors import CarqError
from carq_cli.media.frames import open_annotated_source
from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.caroq.tokens import Tokens
from carq_cli.model.network import Network
from carq_cli.model.runtime.engine import compute_network_fingerprint, prepare_for_inference
from carq_cli.training.data import splits
from carq_cli.training.data.corpus import has_shared_ids
from carq_cli.training.initialization import reconfigure_network
from carq_cli.training.objectives.base import HELD_BACK_SAMPLE_COUNT, Objective
from carq_cli.training.objectives.propagation.detections import (
    DetectFunction,
    DetectionSequence,
    build_detection_sequence,
    detect_things,
)
from carq_cli.training.objectives.propagation.loss import compute_propagator_losses
from carq_cli.training.objectives.propagation.samples import (
    Rollout,
    collate_rollouts,
    sample_rollout,
)
from carq_cli.training.recipe import Recipe

log = logging.getLogger(__name__)

CHUNK_FRAME_COUNT = 120
"""A long video is detected and cached in chunks of this many frames."""


class RolloutSampler(Dataset[Rollout]):
    """Draws rollouts from cached chunks, with probabilities proportional to `chunk_lengths`."""

    def __init__(self, chunk_lengths: dict[Path, int], recipe: Recipe) -> None:
        self.files, self.recipe = list(chunk_lengths), recipe
        self.probabilities = np.array([*chunk_lengths.values()]) / sum(chunk_lengths.values())

    def __getitem__(self, index: int) -> Rollout:
        """Return the augmented rollout, from random chunks, seeded by `index`."""
        rng = np.random.default_rng([self.recipe.seed, index])
        return sample_rollout(partial(self._draw_sequence, rng), self.recipe.sampling, rng)

    def _draw_sequence(self, rng: np.random.Generator) -> DetectionSequence:
        """Load a random chunk."""
        path = self.files[rng.choice(len(self.files), p=self.probabilities)]
        return DetectionSequence.from_tensors(load_file(path))


class PropagationObjective(Objective):
    """Trains only the propagator, on the detections of the frozen `recipe.model`."""

    def __init__(self, recipe: Recipe, cache_directory: Path, device: torch.device) -> None:
        """Load the model and the data of `recipe`, and cache detections in `cache_directory`."""
        super().__init__()
        base, root = load_network(recipe.model), Path(recipe.root) if recipe.root else None
        dataset = datasets.load(recipe.dataset, root, "train", task=recipe.task)
        dataset = splits.select_labelled_frames(dataset, recipe.task)
        self.network = _attach_propagator(recipe, base)
        self.data_fingerprint = splits.compute_dataset_digest(dataset, "vis")
        size = recipe.sampling.sizes[0] if recipe.sampling.sizes else None
        detect = partial(detect_things, prepare_for_inference(base, device, "auto"), size)
        model_fingerprint = compute_network_fingerprint(base)[:16]
        cache_directory /= f"detections-{self.data_fingerprint[:16]}-{model_fingerprint}-{size}"

        training, held_back = splits.split_held_back(dataset, recipe.hold_back)
        if not (chunks := _cache_detections(training.videos, detect, cache_directory / "training")):
            raise CarqError(
                f"{recipe.dataset}: propagation needs videos in which the model finds objects, "
                "and whose ids span their frames"
            )
        self.samples = RolloutSampler(chunks, recipe)
        if held_back and (
            chunks := _cache_detections(held_back.videos, detect, cache_directory / "held-back")
        ):
            self.held_back_samples = [
                RolloutSampler(chunks, recipe)[index] for index in range(HELD_BACK_SAMPLE_COUNT)
            ]

    def forward(self, batch: list[Rollout]) -> dict[str, Tensor]:
        """Return the propagator's mean losses on `batch`."""
        assert self.network.propagator is not None
        device, (tokens, *rest) = self.network.mean.device, collate_rollouts(batch)
        tokens = Tokens(*(x.to(device) for x in tokens))
        return compute_propagator_losses(
            self.network.propagator, Rollout(tokens, *(x.to(device) for x in rest))
        )


def _attach_propagator(recipe: Recipe, base: Network) -> Network:
    """Copy `base` with only its propagator trainable: a new one if `recipe.network` defines it."""
    propagator = load_propagator(base)
    if "propagator" in recipe.network:
        network = reconfigure_network(recipe, base, identity="tracks")
        assert network.config.propagator is not None
        propagator = Propagator(network.config.propagator)
    else:
        network = reconfigure_network(recipe, base, identity="tracks", propagator=propagator.config)
    network.requires_grad_(False).propagator = propagator.requires_grad_()
    return network


def _cache_detections(
    videos: Sequence[Video], detect: DetectFunction, directory: Path
) -> dict[Path, int]:
    """Run `detect` on `videos` in chunks, and cache the results in `directory`.

    Returns the frame count of each cache file. Chunks without detections or shared ids have none.
    """
    chunk_lengths = {}
    for video_index, video in enumerate(videos):
        for start in range(0, len(video.frames), CHUNK_FRAME_COUNT):
            frames = video.frames[start : start + CHUNK_FRAME_COUNT]
            file = directory / f"{video_index}-{start}.safetensors"
            if has_shared_ids(frames) and not file.exists():
                log.info("detecting the objects of %r from frame %d", video.name, frames[0].index)
                decoded_frames = open_annotated_source(replace(video, frames=frames)).pictures()
                labelled_frames = zip(decoded_frames, frames, strict=True)
                if sequence := build_detection_sequence(labelled_frames, detect):
                    write_tensors(file, sequence.to_tensors())
            if file.exists():
                chunk_lengths[file] = len(frames)
    return chunk_lengths
