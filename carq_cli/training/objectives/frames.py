"""Building the `frames` objective, which fine-tunes the default model family, from a recipe.

DETR stays frozen, a linear probe is fitted to the dataset's classes, and the heads are trained on
single frames.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch.utils.data import Dataset

from carq_cli.annotations import Category
from carq_cli.checkpoints.load import load_network
from carq_cli.classes import map_classes
from carq_cli.errors import UsageError
from carq_cli.model.config import LinearProbeConfig
from carq_cli.model.detr.network import Detr
from carq_cli.model.features import Features
from carq_cli.model.runtime.engine import prepare_for_inference
from carq_cli.progress import create_progress_bar
from carq_cli.training.data.feature_cache import FeatureCache, encode_sample
from carq_cli.training.data.sampling import ClipSampler, Corpus, Sample
from carq_cli.training.data.splits import load_splits
from carq_cli.training.initialization import check_objective, reconfigure_network
from carq_cli.training.objectives import probe_fitting
from carq_cli.training.objectives.head_losses import FrameObjective
from carq_cli.training.objectives.sample_counts import (
    count_held_back_samples,
    count_probe_samples,
    has_few_frames,
)
from carq_cli.training.recipe import Recipe
from carq_cli.training.validation import build_scorer

log = logging.getLogger(__name__)

FROZEN_SETTINGS = {"encoder", "decoder", "propagation", "context", "positions", "propagate", "skip"}


def build_frame_objective(
    recipe: Recipe, cache_directory: Path, device: torch.device
) -> FrameObjective:
    """Load the data and the network of `recipe` onto `device`, and fit the linear probe.

    Extracted frames and encoded samples are stored in `cache_directory`.
    """
    if frozen_settings := FROZEN_SETTINGS & {*recipe.parts, *recipe.network}:
        raise UsageError(
            f"{min(frozen_settings)}: cannot change in the default family, whose DETR is frozen"
        )
    splits = load_splits(recipe, cache_directory)
    check_objective(recipe, base := cast(Detr, load_network(recipe.model)))
    score_network = build_scorer(splits, device)
    frozen_network = prepare_for_inference(base, device, "auto")
    encode = partial(_encode_and_detect, frozen_network)
    size = recipe.network.get("size", base.config.size)

    def build_sampler(corpus: Corpus) -> ClipSampler:
        """Return a sampler of single frames from `corpus`, at the network's input size."""
        return ClipSampler(corpus, recipe.sampling, 1, size, base.size_multiple, recipe.seed)

    sampler = build_sampler(splits.corpus)
    frame_count = sum(splits.corpus.frame_counts)

    def cache_samples(count: int) -> Dataset[Sample]:
        """Return the training samples, after caching the first `count` that fit in the pool."""
        if not (count := min(count, recipe.sampling.pool)):
            return sampler
        return FeatureCache(
            sampler, count, cache_directory / splits.cache_name, encode, frame_count
        )

    categories = splits.corpus.categories
    things, stuff = ([c for c in categories if c.isthing == is_thing] for is_thing in (True, False))
    probe_sample_count = count_probe_samples(recipe, sampler)
    examples = None
    if things and "classifier" in recipe.parts:
        probe_samples = cache_samples(probe_sample_count)
        indices = create_progress_bar(
            iterable=range(probe_sample_count), desc="fitting", disable=None, leave=False
        )
        views = (encode(probe_samples[index]) for index in indices)
        examples = probe_fitting.collect_probe_examples(frozen_network, views, categories)
    if not (stuff and "stuff head" in recipe.parts):
        stuff = []
    missed = examples.find_missed_categories() if examples and "finder" in recipe.parts else []
    if missed:
        log.info("learning to find what DETR misses: %s", ", ".join(repr(c.name) for c in missed))

    things = things if examples else []
    # The base model already recognizes its own classes from any viewpoint.
    new_classes = examples.find_new_classes(base.classes) if examples else []
    has_crop_classifier = "crop classifier" in recipe.parts and bool(new_classes)
    probe_config = LinearProbeConfig(
        len(base.classes), len(things), bool(missed), has_crop_classifier
    )
    probes = [probe_config] if examples else []
    network = reconfigure_network(
        recipe,
        base,
        categories=_merge_categories(base, things, stuff, recipe.keep_classes),
        lessons=(*base.config.lessons, *probes),
    )
    network = cast(Detr, network).requires_grad_(False)
    if examples:
        probe = network.lessons[-1].requires_grad_()
        probe_fitting.fit_probe(probe, examples, base.classes, network.classes)
        if has_crop_classifier and network.dinov2:
            dinov2 = network.dinov2.to(device)
            probe_fitting.fit_crop_classifier(probe, examples, new_classes, dinov2)
    # Kept classes share the heads, so new things train only their query offsets, and new stuff
    # classes only the last layer.
    if "mask head" in recipe.parts and not (examples and recipe.keep_classes):
        network.mask_head.requires_grad_()
    if stuff and network.stuff_head:
        is_shared = recipe.keep_classes and base.stuff_classes
        (network.stuff_head.predict if is_shared else network.stuff_head).requires_grad_()

    objective = FrameObjective(network, recipe.loss, categories, missed, encode)
    # The pretrained mask head adapts in a few steps. A dense detector or a stuff head does not.
    is_short = has_few_frames(recipe, frame_count) and not (missed or stuff)
    step_count = recipe.steps_per_frame * frame_count if is_short else recipe.steps
    objective.recipe_overrides = {"steps": step_count, "probe_samples": probe_sample_count}
    objective.samples = cache_samples(
        probe_sample_count if is_short else max(probe_sample_count, step_count * recipe.batch)
    )
    objective.data_fingerprint = splits.fingerprint
    objective.score_network = score_network
    objective.epoch_length = frame_count
    if splits.held_back:
        directory = cache_directory / "held-back" / splits.cache_name
        count = count_held_back_samples(recipe, sampler, probe_sample_count)
        held_back = FeatureCache(build_sampler(splits.held_back), count, directory, encode)
        objective.held_back_samples = cast(Sequence[Sample], held_back)
    return objective


@torch.no_grad()
def _encode_and_detect(network: Detr, sample: Sample) -> Sample:
    """Return the single-frame `sample` with its features and queries, on the network's device."""
    if sample.queries is None:
        sample = encode_sample(network, sample)
        features = cast(Features, sample.images)
        queries = network.decode_frame(features, network.create_initial_state(features))[0]
    else:
        features, queries = cast(Features, sample.images), sample.queries
    device = network.mean.device
    features = Features((), pixels=features.pixels).map_tensors(lambda x: x.to(device).float())
    return Sample(features, *(x.to(device) for x in (sample.id_maps, sample.labels, queries)))


def _merge_categories(
    base: Detr, things: Sequence[Category], stuff: Sequence[Category], keep_classes: bool
) -> list[Category]:
    """Return the fine-tuned model's categories: `things`, `stuff` and those kept from `base`.

    Things come first. A kept category gets a new id if a new category has its id.
    """
    if not (new_categories := (*things, *stuff)):
        return list(base.config.categories)
    replaced_ids = {
        *map_classes(base.classes, tuple(things)),
        *map_classes(base.stuff_classes, tuple(stuff)),
    }
    kept = [c for c in base.config.categories if keep_classes and c.id not in replaced_ids]
    if not things:  # The classifier is unchanged, so its classes must be kept.
        kept = list(base.classes) + [c for c in kept if not c.isthing]
    used_ids = {c.id for c in new_categories}
    next_id = max(c.id for c in (*new_categories, *base.config.categories)) + 1
    kept = [replace(c, id=next_id + k) if c.id in used_ids else c for k, c in enumerate(kept)]
    return sorted([*new_categories, *kept], key=lambda category: not category.isthing)
