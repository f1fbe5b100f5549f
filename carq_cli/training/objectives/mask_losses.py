"""Mask matching costs and mask losses over whole clips. Shapes are as in criterion.py."""

from typing import NamedTuple

import torch
from torch import Tensor

from carq_cli.model.clip_network import ClipNetwork
from carq_cli.model.features import Features
from carq_cli.training.data.augmentation import IGNORE_ID
from carq_cli.training.objectives.point_sampling import (
    compute_bce_and_dice,
    sample_bilinear,
    sample_nearest,
    sample_uncertain_points,
)
from carq_cli.training.recipe import LossConfig


class ClipTargets(NamedTuple):
    """The ground truth of a batch."""

    id_maps: Tensor
    """[B, S, T, H, W], as in `Sample`."""
    labels: Tensor
    """[B, K]: indices in the config's categories, padded with zeros."""
    present: Tensor
    """[B, S, T, K] bool."""


class MatchedPairs(NamedTuple):
    """The indices of the M matched (query, object) pairs that have a mask loss. Each is [M]."""

    block: Tensor
    sample: Tensor
    clip: Tensor
    object: Tensor
    query: Tensor
    weight: Tensor
    """Turns a sum over pairs into a mean over objects, blocks and samples."""


def compute_mask_costs(
    network: ClipNetwork,
    config: LossConfig,
    features: Features,
    queries: Tensor,
    clip_targets: ClipTargets,
) -> tuple[Tensor, Tensor]:
    """Compare the masks of `queries` [L, B, S, N, C] with `clip_targets` at random points.

    Returns the weighted BCE and dice cost [L, B, S, N, K], and a mask [L, B, S, N] of the queries
    that lie mostly on ignored pixels.
    """
    leading_shape, pixels = clip_targets.id_maps.shape[:3], features.pixels[0].flatten(0, 1)
    points = torch.rand(len(pixels), config.points, 2, device=pixels.device)
    frame_indices = torch.arange(len(pixels), device=pixels.device)
    # Sampling is linear, so sampling the features first avoids computing every full mask.
    sampled = sample_bilinear(pixels, points).unflatten(0, leading_shape).transpose(2, 3).flatten(3)
    point_ids = sample_nearest(clip_targets.id_maps.flatten(0, 2), frame_indices, points).view(
        *leading_shape[:2], 1, -1
    )
    targets = (
        point_ids == torch.arange(clip_targets.labels.shape[1], device=pixels.device)[:, None] + 1
    )
    valid = point_ids != IGNORE_ID
    costs, ignored = [], []
    for embedding in network.mask_embedding(queries):
        logits = embedding @ sampled
        bce, dice = compute_bce_and_dice(logits, targets, valid)
        costs.append(config.bce * bce + config.dice * dice)
        ignored.append(((logits > 0) * (0.5 - valid.float())).sum(-1) > 0)
    return torch.stack(costs), torch.stack(ignored)


def compute_mask_losses(
    network: ClipNetwork,
    config: LossConfig,
    features: Features,
    queries: Tensor,
    clip_targets: ClipTargets,
    pairs: MatchedPairs,
) -> dict[str, Tensor]:
    """Return the weighted "bce" and "dice" losses of the matched `pairs`.

    The masks of `queries` [L, B, S, N, C] are compared with `clip_targets` at `config.points`
    points per frame.
    """
    sample_count, clip_count, clip_length = clip_targets.id_maps.shape[:3]
    block_count, object_count = len(queries), clip_targets.labels.shape[1]
    # Index the matched queries by object, so that one product computes only their masks.
    slots = queries.new_zeros(
        sample_count, clip_count, block_count * object_count, queries.shape[-1]
    )
    slot = pairs.block * object_count + pairs.object
    slots[pairs.sample, pairs.clip, slot] = queries[*pairs[:3], pairs.query]
    pixels = features.pixels[0].unflatten(1, (clip_count, clip_length))
    logits = torch.einsum("bskc,bstchw->bskthw", network.mask_embedding(slots), pixels)
    logits = logits[pairs.sample, pairs.clip, slot].flatten(0, 1)

    points = sample_uncertain_points(logits, config.points)
    first_frames = (pairs.sample * clip_count + pairs.clip) * clip_length
    frame_indices = (
        first_frames[:, None] + torch.arange(clip_length, device=first_frames.device)
    ).flatten()
    shape = (len(first_frames), 1, clip_length * config.points)
    point_ids = sample_nearest(clip_targets.id_maps.flatten(0, 2), frame_indices, points).view(
        shape
    )
    bce, dice = compute_bce_and_dice(
        sample_bilinear(logits[:, None], points).view(shape),
        point_ids == pairs.object[:, None, None] + 1,
        point_ids != IGNORE_ID,
    )
    return {
        "bce": config.bce * (bce.flatten() * pairs.weight).sum(),
        "dice": config.dice * (dice.flatten() * pairs.weight).sum(),
    }
