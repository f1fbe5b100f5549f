"""Augmentations of detections that imitate errors on real video, which are rare in generated
clips. Shapes: L frames, M tokens."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from carq_cli.model.caroq.tokens import Tokens, compute_box_sizes

# The probabilities that a detection is dropped, that an object is occluded for some frames, and
# that an object takes the appearance of another.
MISS_PROBABILITY, OCCLUSION_PROBABILITY, LOOKALIKE_PROBABILITY = 0.03, 0.4, 0.15
# The probability that most objects of a clip are dropped.
SPARSE_CLIP_PROBABILITY = 0.25
# The maximum fractions of a clip's detections that get a wrong class and a partial box.
MAX_WRONG_CLASS_FRACTION, MAX_PARTIAL_BOX_FRACTION = 0.4, 0.2
MAX_BOX_JITTER = 0.09
"""The standard deviation of box edges, as a fraction of the box size. Real limbs move, but the
outline of a pasted object does not."""
MAX_APPEARANCE_DRIFT = 0.4
"""The maximum change of appearance, as a fraction of the distance to another object's."""


def drop_detections(ids: Tensor, rng: np.random.Generator) -> Tensor:
    """Return `ids` [L, M] with 0 for simulated misses, occlusions and dropped objects."""
    ids = ids * torch.from_numpy(rng.random(ids.shape) > MISS_PROBABILITY)
    drop_probability = 0.7 * (rng.random() < SPARSE_CLIP_PROBABILITY)
    for id in range(1, int(ids.max()) + 1):
        if rng.random() < drop_probability:
            ids[ids == id] = 0
        elif rng.random() < OCCLUSION_PROBABILITY:
            start, duration = 1 + rng.integers(len(ids)), int(np.exp(rng.uniform(0, 3.4)))
            occluded = ids[start : start + duration]
            occluded[occluded == id] = 0
    return ids


def perturb_boxes_and_classes(tokens: Tokens, rng: np.random.Generator) -> Tokens:
    """Give `tokens` [L, M, ...] jittered boxes, partial boxes and wrong classes, as in
    occlusion."""

    def sample_uniform(*shape: int) -> Tensor:
        """Return uniform random values from 0 to 1, as [L, M, *shape]."""
        return torch.from_numpy(rng.random((*tokens.valid.shape, *shape))).float()

    jitter = torch.from_numpy(
        rng.normal(0, rng.uniform(0, MAX_BOX_JITTER), tokens.boxes.shape)
    ).float()
    is_partial = sample_uniform(1) < rng.uniform(0, MAX_PARTIAL_BOX_FRACTION)
    shrinkage = is_partial * 0.45 * sample_uniform(4) ** 2 * torch.tensor([1, 1, -1, -1])
    boxes = tokens.boxes + (jitter * torch.tensor([1, 0.3] * 2) + shrinkage) * compute_box_sizes(
        tokens.boxes
    ).repeat(1, 1, 2)

    corruption = (
        sample_uniform(1) < rng.uniform(0, MAX_WRONG_CLASS_FRACTION) * (1 + is_partial)
    ) * (1.5 * sample_uniform(1)).clamp(max=1)
    classes, embedding = (
        x.lerp(x.roll(int(rng.integers(1, x.shape[-1] + 1)), -1), strength * corruption)
        for x, strength in ((tokens.classes, 1), (tokens.embedding, 0.45))
    )
    return tokens._replace(boxes=boxes, classes=classes, embedding=embedding)


def perturb_appearance(tokens: Tokens, ids: Tensor, rng: np.random.Generator) -> Tokens:
    """Blend some objects' appearance in `tokens` with another's, and add a periodic drift to all.

    `ids` [L, M] is each token's object, or 0. The drift imitates changes of pose and light. Without
    it, appearance alone would identify a pasted object.
    """
    id_count, valid = int(ids.max()) + 1, ids > 0
    if valid.sum() < 2:
        return tokens
    lookalike_ids = torch.from_numpy(rng.choice(ids[valid].numpy(), id_count))
    blend_weights = torch.from_numpy(
        (rng.random(id_count) < LOOKALIKE_PROBABILITY) * rng.uniform(0.4, 1.3, id_count)
    ).float()
    drift_targets = torch.from_numpy(rng.integers(int(valid.sum()), size=(2, id_count)))
    phases = np.arange(len(ids))[:, None, None] * rng.uniform(0.03, 0.4, (2, id_count))
    waves = rng.uniform(0, MAX_APPEARANCE_DRIFT) * np.sin(phases + rng.uniform(0, 7, (2, id_count)))
    drift_weights = torch.from_numpy(waves).float().gather(2, ids[:, None].expand(-1, 2, -1))
    membership = one_hot(ids[valid], id_count).T.float()

    def perturb_features(features: Tensor, add_drift: bool) -> Tensor:
        """Blend `features` [L, M, ...] with look-alikes' means, and add drift if `add_drift`."""
        flat = features.flatten(2)
        means = membership @ flat[valid] / membership.sum(1, keepdim=True).clamp(min=1)
        flat = flat + (blend_weights.clamp(max=1)[:, None] * (means[lookalike_ids] - means))[ids]
        if add_drift:
            directions = (flat[valid] - flat[valid].mean(0))[drift_targets]
            flat = flat + torch.einsum("lkm,klmd->lmd", drift_weights, directions[:, ids])
        return flat.view_as(features)

    return tokens._replace(
        appearance=perturb_features(tokens.appearance, add_drift=True),
        embedding=perturb_features(tokens.embedding, add_drift=False),
    )
