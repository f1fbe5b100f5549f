"""The classifier that fine-tuning adds to the default model, whose DETR weights stay frozen.

Shapes: B frames, K boxes, D = `DESCRIPTOR_DIM`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model import heads
from carq_cli.model.config import LinearProbeConfig
from carq_cli.model.detr.crop_classifier import CropClassifier
from carq_cli.model.detr.dense_detector import DenseDetector
from carq_cli.model.detr.linear_classifier import LinearClassifier
from carq_cli.ops.boxes import compute_gaussian_weights

# C3 and C4. The encoder's maps and the queries depend too much on the scene to generalize.
DESCRIPTOR_MAPS = slice(2, 4)
DESCRIPTOR_DIM = sum(list(heads.PYRAMID_CHANNELS)[DESCRIPTOR_MAPS])


def compute_box_descriptors(pixels: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Return descriptors [B, K, D] pooled around the centers of `boxes` [B, K, 4].

    `pixels` holds the maps [B, T, c, h, w] of `Features.pixels`. The newest frame is used.
    """
    maps = [x[:, -1].float() for x in pixels[DESCRIPTOR_MAPS]]
    return torch.cat(
        [compute_gaussian_weights(boxes, *x.shape[2:]) @ x.flatten(2).mT for x in maps], -1
    )


class LinearProbe(LinearClassifier):
    """Classifies a box descriptor as a fine-tuned class, a false positive, or unchanged.

    An unchanged box keeps the previous model's class probabilities. The fine-tuned classes are the
    first of the `class_count` outputs. Attribute names are tensor keys.
    """

    def __init__(self, config: LinearProbeConfig, class_count: int, dim: int) -> None:
        super().__init__(DESCRIPTOR_DIM, config.taught + 1)
        # 1 where a class of the previous model (row) maps to an output class (column).
        self.inherits = nn.Buffer(torch.zeros(config.known, class_count))
        # Per-class offsets to an object's query, which condition the mask head.
        self.prompts = nn.Parameter(torch.zeros(config.taught, dim))
        self.finder = DenseDetector(dim) if config.finder else None
        self.crop_classifier = CropClassifier(config.taught) if config.crop_classifier else None

    def forward(self, logits: Tensor, objectness: Tensor, previous: Tensor) -> Tensor:
        """Return class probabilities [B, K, class_count] for `logits` [B, K, config.taught + 1].

        `objectness` [B, K] scales the fine-tuned classes. `previous` [B, K, config.known] holds the
        previous model's probabilities.
        """
        probabilities = _compute_probabilities(logits)
        inherited = probabilities[..., -1:] * (previous @ self.inherits)
        fine_tuned = probabilities[..., :-2] * objectness[..., None]
        return inherited + F.pad(fine_tuned, (0, inherited.shape[-1] - fine_tuned.shape[-1]))

    def compute_query_offsets(self, descriptors: Tensor) -> Tensor:
        """Return the offsets [..., C] to add to the mask head's queries, for `descriptors`."""
        return _compute_probabilities(self.compute_logits(descriptors))[..., :-2] @ self.prompts


def _compute_probabilities(logits: Tensor) -> Tensor:
    """Return the probabilities of each fine-tuned class, of false positive, and of unchanged."""
    return F.pad(logits, (0, 1)).softmax(-1)
