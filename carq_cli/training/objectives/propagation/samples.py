"""Rollouts: augmented frame sequences that the propagator is trained on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from carq_cli.model.caroq.tokens import Tokens
from carq_cli.training.objectives.propagation.augment import (
    drop_detections,
    perturb_appearance,
    perturb_boxes_and_classes,
)
from carq_cli.training.objectives.propagation.compositing import (
    DetectionClip,
    add_static_occluders,
    count_objects,
    overlay_clips,
)
from carq_cli.training.objectives.propagation.detections import (
    STRIDE_PROBABILITIES,
    DetectionSequence,
)
from carq_cli.training.recipe import SamplingConfig

MAX_QUERY_COUNT = 12
# Optical flow fails on small, fast objects, and an exported ONNX graph has none.
NO_FLOW_PROBABILITY = 0.12
LOG_DURATION_FACTOR_RANGE = -0.7, 1.3
MAX_OVERLAY_COUNT = 3
MIN_CROWD_SIZE = 6
"""A clip with this many detections per frame is not overlaid."""


class Rollout(NamedTuple):
    """A training sample of L frames and N queries. Each field is [L, ...]."""

    tokens: Tokens
    camera: Tensor
    elapsed: Tensor
    target_indices: Tensor
    """[L, N]: the index of the token of each query's object, or -1."""
    assigned: Tensor
    """[L, N] bool: whether the query is updated with that token. The first one initializes it."""


def sample_rollout(
    draw_sequence: Callable[[], DetectionSequence],
    sampling: SamplingConfig,
    rng: np.random.Generator,
) -> Rollout:
    """Return up to `sampling.reach` augmented frames of a sequence from `draw_sequence`.

    With `sampling.composite`, a clip with few objects may be overlaid with further sequences.
    """
    sequence = draw_sequence()
    stride = rng.choice(list(STRIDE_PROBABILITIES), p=list(STRIDE_PROBABILITIES.values())).item()
    clip = _sample_clip(sequence, stride, sampling.reach, rng)
    if sampling.composite:
        for _ in range(rng.integers(MAX_OVERLAY_COUNT + 1)):
            if count_objects(clip) < MIN_CROWD_SIZE:
                overlay = _sample_clip(draw_sequence(), stride, sampling.reach, rng)
                clip = overlay_clips(clip, overlay, rng)
        clip = add_static_occluders(clip, rng)
    tokens, ids, camera, elapsed = clip

    # Randomize the speed, because frames without timestamps are assumed to have one frame rate.
    elapsed = (elapsed * float(np.exp(rng.uniform(*LOG_DURATION_FACTOR_RANGE)))).clamp(min=1e-3)
    velocity = tokens.velocity / elapsed[:, None, None]
    velocity[: len(ids) if rng.random() < NO_FLOW_PROBABILITY else 1] = 0
    ids = drop_detections(ids, rng)
    tokens = perturb_boxes_and_classes(tokens._replace(velocity=velocity, valid=ids > 0), rng)
    return Rollout(
        perturb_appearance(tokens, ids, rng), camera, elapsed, *_assign_queries(ids, rng)
    )


def _sample_clip(
    sequence: DetectionSequence, stride: int, max_length: int, rng: np.random.Generator
) -> DetectionClip:
    """Draw up to `max_length` frames of one shot from `sequence`, `stride` frames apart."""
    order = torch.arange(len(sequence.ids))[:: abs(stride)]
    order = order.flip(0) if stride < 0 else order
    frame_indices = order[rng.integers(max(len(order) - max_length, 0) + 1) :][:max_length]
    camera = sequence.cameras[stride][frame_indices]
    camera[0] = torch.tensor([1.0, 0, 0])
    camera = camera[: int(camera[:, 0].isfinite().cumprod(0).sum())]
    frame_indices = frame_indices[: len(camera)]
    elapsed = torch.cat([torch.ones(1), sequence.times[frame_indices].diff().abs()])
    ids = sequence.ids[frame_indices].unique(return_inverse=True)[1] + 1
    tokens = Tokens(*(x[frame_indices].float() for x in sequence.tokens))
    tokens = tokens._replace(
        velocity=sequence.drifts[stride][frame_indices], valid=sequence.tokens.valid[frame_indices]
    )
    return DetectionClip(tokens, ids * tokens.valid, camera, elapsed)


def _assign_queries(ids: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return `Rollout.target_indices` and `Rollout.assigned` for the token `ids` [L, M]."""
    target_indices, assigned, frames = [], [], torch.arange(len(ids))
    present, frame_counts = ids[ids > 0].unique(return_counts=True)
    for id in rng.permutation(present[frame_counts >= min(4, len(ids))]).tolist():
        is_visible = (ids == id).any(1)
        # The tracker may fail to re-identify an object, and start a second query for it.
        reappearances = frames[1:][
            is_visible[1:] & ~is_visible[:-1] & (is_visible.cumsum(0)[:-1] > 0)
        ]
        split = rng.choice(reappearances) if len(reappearances) and rng.random() < 0.5 else len(ids)
        for part in is_visible & (frames < split), is_visible & (frames >= split):
            if part.any():
                target_indices.append(torch.where(is_visible, (ids == id).int().argmax(1), -1))
                assigned.append(part)
    target_indices, assigned = target_indices or [-1 + 0 * frames], assigned or [frames < 0]
    return torch.stack(target_indices[:MAX_QUERY_COUNT], 1), torch.stack(
        assigned[:MAX_QUERY_COUNT], 1
    )


def collate_rollouts(samples: Sequence[Rollout]) -> Rollout:
    """Pad `samples` to one shape and stack them, so that each field is [L, B, ...]."""

    def pad_and_stack(tensors: Sequence[Tensor], fill: float = 0) -> Tensor:
        """Pad B `tensors` [L, ...] with `fill` to their largest shape, and stack as [L, B, ...]."""
        shape = np.max([x.shape for x in tensors], 0)
        stacked = tensors[0].new_full((shape[0], len(tensors), *shape[1:]), fill)
        for b, x in enumerate(tensors):
            stacked[:, b][tuple(map(slice, x.shape))] = x
        return stacked

    tokens, camera, elapsed, target_indices, assigned = zip(*samples, strict=True)
    columns = Tokens(*map(pad_and_stack, zip(*tokens, strict=True)))
    return Rollout(
        columns,
        pad_and_stack(camera, 1),
        pad_and_stack(elapsed, 1),
        pad_and_stack(target_indices, -1),
        pad_and_stack(assigned),
    )
