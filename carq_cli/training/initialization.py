"""Building the network that a training run starts from."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import msgspec
import torch
from torch import Tensor

from carq_cli.annotations import Category
from carq_cli.checkpoints import imagenet
from carq_cli.checkpoints.load import ARCHITECTURES, load_network
from carq_cli.checkpoints.store import attach_dinov2, build_network
from carq_cli.classes import map_classes, normalize_class_name
from carq_cli.errors import UsageError
from carq_cli.model.config import ModelConfig
from carq_cli.model.mask2former.backbones import Swin
from carq_cli.model.network import Network
from carq_cli.training.recipe import NetworkPart, Recipe, merge_tables

log = logging.getLogger(__name__)

PROPAGATION_PREFIXES = ("decoder.table", "decoder.age_bias")
# In the paper's networks, a parameter belongs to the first part with a prefix of its name.
PART_PREFIXES: dict[NetworkPart, tuple[str, ...]] = {
    "propagation": PROPAGATION_PREFIXES,
    "decoder": ("decoder",),
    "classifier": ("classifier",),
    "mask head": ("mask_embedding",),
    "encoder": ("",),
}
BACKBONE_KEYS = ("backbone", "depths", "width", "swin_heads", "swin_window")
READ_ONLY_CONFIG_KEYS = {"family", "base", "preset", "categories", "lessons"}


def initialize_network(recipe: Recipe, categories: Sequence[Category]) -> Network:
    """Build `recipe.model` for `categories`, with only `recipe.parts` trainable."""
    if config := ARCHITECTURES.get(recipe.model):
        network = _build_configured_network(recipe, config, categories=categories)
        if config.family == "mask2former":
            _load_imagenet_backbone(network, config)
        attach_dinov2(network)
    else:
        base = load_network(recipe.model)
        # After training on video, an image checkpoint is a video model.
        preset = "paper" if base.config.preset == "image" else base.config.preset
        network = reconfigure_network(recipe, base, categories=categories, preset=preset)
    for name, parameter in network.named_parameters():
        part = next(part for part, prefixes in PART_PREFIXES.items() if name.startswith(prefixes))
        if part not in recipe.parts:
            parameter.requires_grad_(False)
    return network


def check_objective(recipe: Recipe, network: Network) -> None:
    """Raise `UsageError` unless `network` supports `recipe.objective`."""
    if recipe.objective not in network.objectives:
        raise UsageError(f"objective must be {' or '.join(network.objectives)} for {recipe.model}")


def _build_configured_network(recipe: Recipe, config: ModelConfig, **overrides: Any) -> Network:
    """Build an untrained network from `config`, updated by `recipe.network` and `overrides`."""
    if read_only_keys := recipe.network.keys() & READ_ONLY_CONFIG_KEYS:
        raise UsageError(f"network.{read_only_keys.pop()} comes from the model and the dataset")
    fields = merge_tables(
        msgspec.to_builtins(config), recipe.network, msgspec.to_builtins(overrides)
    )
    try:
        config = msgspec.convert(fields, ModelConfig)
        if config.dim % config.heads or config.dim % 4:
            raise ValueError("dim must divide by heads and by 4")
        network = build_network(config)
    except (msgspec.ValidationError, ValueError) as error:
        raise UsageError(f"network: {error}") from error
    check_objective(recipe, network)
    return network


def _load_imagenet_backbone(network: Network, published_config: ModelConfig) -> None:
    """Load ImageNet weights into `network`, if its backbone matches `published_config`."""
    backbone = published_config.encoder.get("backbone", "resnet")
    if backbone == "plain":
        return
    if any(
        network.config.encoder.get(key) != published_config.encoder.get(key)
        for key in BACKBONE_KEYS
    ):
        log.warning("no ImageNet weights fit a changed backbone, so it starts from random ones")
    elif backbone == "swin":
        network.load_state_dict(
            imagenet.load_imagenet_swin(cast(Swin, network.trunk)), strict=False
        )
    else:
        network.load_state_dict(imagenet.load_imagenet_resnet(), strict=False)


def reconfigure_network(recipe: Recipe, base: Network, **overrides: Any) -> Network:
    """Copy `base`, with its config updated by `recipe.network` and `overrides`.

    Classifier rows are remapped to the new classes. Raises `UsageError` if other weights of `base`
    do not fit the new config.
    """
    network = _build_configured_network(recipe, base.config, **overrides)
    base_tensors = base.state_dict()
    class_attributes = {"stuff_head.predict": "stuff_classes"}
    if not network.config.lessons:
        class_attributes["classifier"] = "classes"
    for name, tensor in network.state_dict().items():
        if name in base_tensors and (attribute := class_attributes.get(name.rpartition(".")[0])):
            tensor.copy_(
                _remap_class_rows(
                    base_tensors[name], getattr(base, attribute), getattr(network, attribute)
                )
            )
        elif name in base_tensors and base_tensors[name].shape == tensor.shape:
            tensor.copy_(base_tensors[name])
        elif not name.startswith((*PROPAGATION_PREFIXES, "stuff_head", "lessons", "propagator")):
            raise UsageError(f"network: the model's weights do not fit these settings, at {name}")
    attach_dinov2(network)
    return network


def _remap_class_rows(
    weights: Tensor, old_categories: tuple[Category, ...], new_categories: tuple[Category, ...]
) -> Tensor:
    """Map classifier `weights` [len(old_categories) + 1, ...] to `new_categories`.

    A class gets the mean of the rows with its name, else of its synonyms' rows, else of all class
    rows. The final no-object row is kept.
    """
    mapping, rows = map_classes(old_categories, new_categories), []
    for category in new_categories:
        synonym_rows = [
            row for row, c in enumerate(old_categories) if mapping.get(c.id) == category.id
        ]
        exact_rows = [
            row
            for row in synonym_rows
            if normalize_class_name(old_categories[row].name) == normalize_class_name(category.name)
        ]
        rows.append(weights[exact_rows or synonym_rows or slice(-1)].mean(0))
    return torch.stack([*rows, weights[-1]])
