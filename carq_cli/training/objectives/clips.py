"""Building the `clips` objective, which trains the paper's networks, from a recipe."""

from functools import partial
from pathlib import Path
from typing import cast

import msgspec
import torch

from carq_cli.errors import UsageError
from carq_cli.model.anchored.network import AnchoredNetwork
from carq_cli.model.clip_network import ClipNetwork
from carq_cli.model.runtime.engine import prepare_for_inference
from carq_cli.training.data.feature_cache import FeatureCache, encode_sample
from carq_cli.training.data.network_sizes import choose_network_sizes
from carq_cli.training.data.sampling import ClipSampler, Corpus
from carq_cli.training.data.splits import load_splits
from carq_cli.training.initialization import initialize_network
from carq_cli.training.objectives.base import HELD_BACK_SAMPLE_COUNT
from carq_cli.training.objectives.criterion import ClipObjective
from carq_cli.training.recipe import Recipe
from carq_cli.training.validation import build_scorer


def build_clip_objective(
    recipe: Recipe, cache_directory: Path, device: torch.device
) -> ClipObjective:
    """Load the data and the network of `recipe` onto `device`, caching in `cache_directory`."""
    sampling = recipe.sampling
    if recipe.keep_classes:
        raise UsageError("--keep-classes is for coco, and for models that were fine-tuned from it")
    splits = load_splits(recipe, cache_directory)
    if recipe.model == "dinov2":
        sizes = choose_network_sizes(splits.corpus)
        recipe = msgspec.structs.replace(recipe, network=sizes | recipe.network)
    network = cast(ClipNetwork, initialize_network(recipe, splits.corpus.categories).to(device))
    config, is_anchored = network.config, isinstance(network, AnchoredNetwork)
    if sampling.pool and "encoder" in recipe.parts and not is_anchored:
        raise UsageError("parts: the encoder cannot train with a pool")
    if is_anchored and recipe.precision != "fp32":
        raise UsageError("precision must be fp32 for this model, whose anchors need 32 bits")
    # Without query propagation, a second clip would be independent of the first.
    frame_count = network.clip_length * (1 if config.propagate == "none" else sampling.clips)

    def build_sampler(corpus: Corpus) -> ClipSampler:
        """Return a sampler of `frame_count`-frame clips from `corpus`, at the network's size."""
        return ClipSampler(
            corpus, sampling, frame_count, config.size, network.size_multiple, recipe.seed
        )

    objective = ClipObjective(network, recipe.loss)
    objective.data_fingerprint = splits.fingerprint
    objective.score_network = build_scorer(splits, device)
    objective.samples = sampler = build_sampler(splits.corpus)
    if splits.held_back:
        held_back_sampler = build_sampler(splits.held_back)
        objective.held_back_samples = [
            held_back_sampler[index]
            for index in range(held_back_sampler.limit_sample_count(HELD_BACK_SAMPLE_COUNT))
        ]
    if sampling.pool:
        size = min(sampling.pool, recipe.steps * recipe.batch)
        encode = partial(encode_sample, prepare_for_inference(network, device, "auto"))
        directory, augment = cache_directory / splits.cache_name, is_anchored and sampling.flip
        objective.samples = FeatureCache(sampler, size, directory, encode, augment=augment)
        if is_anchored:  # Its frozen features are small enough to keep in memory.
            objective.held_back_samples = [encode(x) for x in objective.held_back_samples]
    return objective
