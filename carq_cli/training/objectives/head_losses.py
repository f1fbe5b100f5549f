"""The losses of the default model family's heads, on single frames encoded by frozen DETR.

Boxes are (left, top, right, bottom), as fractions of the frame.
"""

from collections.abc import Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.annotations import Category
from carq_cli.model import heads
from carq_cli.model.detr.network import Detr
from carq_cli.model.features import Features
from carq_cli.ops import boxes
from carq_cli.training.data.augmentation import IGNORE_ID
from carq_cli.training.data.feature_cache import SampleEncoder
from carq_cli.training.data.sampling import Sample
from carq_cli.training.objectives.base import Objective
from carq_cli.training.objectives.point_sampling import compute_bce_and_dice
from carq_cli.training.recipe import LossConfig

MAX_MASKS_PER_FRAME = 4
MIN_MATCH_IOU = 0.5
WINDOW_JITTER = 0.04
# The loss weight of each stage of the mask head, coarsest first.
STAGE_WEIGHTS = (0.25, 0.25, 0.25, 1.0)
# A dense detector trains on this many cells at the center of each object, and on this many of its
# highest-scoring false positives.
POSITIVE_CELL_COUNT, HARD_NEGATIVE_COUNT = 24, 32


def compute_target_boxes(sample: Sample, categories: Sequence[Category]) -> tuple[Tensor, Tensor]:
    """Return the id map values [K] and the boxes [K, 4] of the visible things in `sample`.

    `sample.labels` are indices in `categories`.
    """
    id_map, labels = sample.id_maps[0], sample.labels.tolist()
    segment_ids = [
        segment_id for segment_id, label in enumerate(labels, 1) if categories[label].isthing
    ]
    box_list = [boxes.masks_to_boxes(id_map == segment_id) for segment_id in segment_ids]
    target_boxes = torch.stack(box_list) if box_list else torch.zeros(0, 4, device=id_map.device)
    visible = boxes.compute_box_area(target_boxes) > 0
    return sample.labels.new_tensor(segment_ids)[visible], target_boxes[visible]


def find_ignored_boxes(sample: Sample, predicted_boxes: Tensor) -> Tensor:
    """Return a mask [N] of the `predicted_boxes` [N, 4] mostly on ignored pixels of `sample`."""
    ignored = heads.crop_feature_map(sample.id_maps == IGNORE_ID, predicted_boxes, 4)
    return ignored.mean((1, 2, 3)) > 0.5


def _is_trainable(module: nn.Module | None) -> bool:
    """Return whether `module` is not None and has a parameter that requires a gradient."""
    return module is not None and any(x.requires_grad for x in module.parameters())


class FrameObjective(Objective):
    """Trains the dense detector, the mask head and the stuff head, each unless it is frozen."""

    network: Detr

    def __init__(
        self,
        network: Detr,
        loss_config: LossConfig,
        categories: Sequence[Category],
        missed_categories: Sequence[Category],
        encode: SampleEncoder,
    ) -> None:
        """Train `network` on the samples that `encode` gives features and queries to.

        Sample labels are indices in `categories`. The newest dense detector is trained to detect
        `missed_categories`.
        """
        super().__init__()
        self.network, self.loss_config, self.encode = network, loss_config, encode
        self.categories, self.missed_categories = categories, missed_categories
        # A trained head keeps its batch norm statistics, which a few frames would degrade.
        batch_norms = (x for x in network.mask_head.modules() if isinstance(x, nn.BatchNorm2d))
        self.frozen_batch_norms = [
            x for x in batch_norms if x.num_batches_tracked or not _is_trainable(x)
        ]

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`, leaving frozen batch norms in evaluation mode."""
        super().train(mode)
        head = self.network.mask_head
        for module in self.frozen_batch_norms if _is_trainable(head) else [head]:
            module.eval()
        return self

    def forward(self, batch: list[Sample]) -> dict[str, Tensor]:
        """Return the mean losses, by name, of the trainable heads on `batch`."""
        network, losses, mask_inputs = self.network, [], []
        for sample in map(self.encode, batch):
            features, terms = cast(Features, sample.images), dict[str, Tensor]()
            maps = [x[:, 0] for x in features.pixels]
            targets = compute_target_boxes(sample, self.categories)
            if self.missed_categories:
                predictions = network.dense_detectors[-1](maps)
                terms |= self._compute_detector_losses(predictions[0], sample, *targets)
                features = Features((), pixels=(*features.pixels, predictions.detach()[:, None]))
            if network.stuff_head and _is_trainable(network.stuff_head):
                terms["stuff"] = self._compute_stuff_loss(network.stuff_head(maps), sample)
            if _is_trainable(network.mask_head) or any(map(_is_trainable, network.lessons)):
                mask_inputs.append(self._sample_mask_inputs(features, sample, *targets))
            losses.append(terms)
        means = {name: torch.stack([x[name] for x in losses]).mean() for name in losses[0]}
        if mask_inputs:
            means |= self._compute_mask_losses(*map(torch.cat, zip(*mask_inputs, strict=True)))
        return means

    def _compute_detector_losses(
        self, predictions: Tensor, sample: Sample, segment_ids: Tensor, target_boxes: Tensor
    ) -> dict[str, Tensor]:
        """Return the "class" and "giou" losses of the dense detector's `predictions` [5, h, w].

        Cells at the center of an object of `missed_categories` are positives. Cells whose box
        matches no object are negatives.
        """
        logits, predicted_boxes = predictions[0].flatten(), predictions[1:].flatten(1).T
        is_missed = target_boxes.new_tensor(
            [c in self.missed_categories for c in self.categories]
        ).bool()
        missed_boxes = target_boxes[is_missed[sample.labels[segment_ids - 1]]]
        weights, cells = boxes.compute_gaussian_weights(missed_boxes, *predictions.shape[1:]).topk(
            min(POSITIVE_CELL_COUNT, len(logits))
        )
        weights = F.normalize(weights**2, 1) / max(len(missed_boxes), 1)
        giou_losses = 1 - boxes.compute_box_iou(
            predicted_boxes[cells], missed_boxes[:, None], generalized=True
        )

        detached_boxes = predicted_boxes.detach()
        not_negative = (
            boxes.compute_box_iou(target_boxes[:, None], detached_boxes) > MIN_MATCH_IOU
        ).any(0)
        void = F.interpolate((sample.id_maps == IGNORE_ID)[None].float(), predictions.shape[1:])
        not_negative |= void.flatten() > 0
        not_negative[cells[weights > weights.amax(1, keepdim=True) / 4]] = True
        negative_losses = F.softplus(logits) * ~not_negative
        negative_loss = negative_losses.topk(min(HARD_NEGATIVE_COUNT, len(logits))).values.mean()
        positive_loss = (F.softplus(-logits[cells]) * weights).sum()
        return {
            "class": self.loss_config.classes * (positive_loss + negative_loss),
            "giou": self.loss_config.giou * (giou_losses * weights).sum(),
        }

    def _sample_mask_inputs(
        self, features: Features, sample: Sample, segment_ids: Tensor, target_boxes: Tensor
    ) -> list[Tensor]:
        """Return target masks, queries and feature crops for up to `MAX_MASKS_PER_FRAME` objects.

        The crops use the predicted boxes, as at inference.
        """
        network = self.network
        # Large objects have better labels and matter more, so they are sampled more often.
        priorities = (
            torch.rand_like(target_boxes[:, 0]) * boxes.compute_box_area(target_boxes).sqrt()
        )
        chosen = priorities.argsort(descending=True)[:MAX_MASKS_PER_FRAME]
        with torch.no_grad():
            queries = network.append_proposal_queries(features, cast(Tensor, sample.queries))
            predicted_boxes = network.predict_boxes(features, queries)[0]
            ious = boxes.compute_box_iou(target_boxes[chosen, None], predicted_boxes)
            is_match = ious > MIN_MATCH_IOU
            best = (ious + is_match * network.predict_objectness(features, queries)).argmax(1)
            # An object that is not yet detected uses its target box.
            boxes_to_crop = (
                predicted_boxes[best]
                .where(is_match.any(1, keepdim=True), target_boxes[chosen])
                .float()
            )
            sides = (boxes_to_crop[:, 2:] - boxes_to_crop[:, :2]).repeat(1, 2)
            boxes_to_crop = boxes_to_crop + WINDOW_JITTER * sides * torch.randn_like(boxes_to_crop)
        windows, crops, mask_queries = network.prepare_mask_inputs(
            features, queries[0, best], boxes_to_crop
        )
        masks = boxes_to_crop.new_zeros(len(boxes_to_crop), 2, *crops[0].shape[2:])
        id_map = sample.id_maps[0]
        for row, segment_id in enumerate(segment_ids[chosen]):
            pair = torch.stack([id_map == segment_id, id_map != IGNORE_ID])
            masks[row] = heads.crop_feature_map(pair, windows[row, None], heads.CROP_SIZES[0])[0]
        return [masks, mask_queries, *crops]

    def _compute_mask_losses(
        self, masks: Tensor, queries: Tensor, *crops: Tensor
    ) -> dict[str, Tensor]:
        """Return the "bce" and "dice" losses. `masks` [K, 2, h, w] is (target, valid pixels)."""
        losses = masks.new_zeros(2)
        stages = self.network.mask_head(crops, queries) if len(masks) else ()
        for weight, logits in zip(STAGE_WEIGHTS, stages, strict=False):
            downsampled = F.avg_pool2d(masks, masks.shape[-1] // logits.shape[-1]).flatten(2)
            terms = compute_bce_and_dice(logits.flatten(1)[:, None], *downsampled.chunk(2, 1))
            losses = losses + weight * torch.stack([term.mean() for term in terms])
        return {"bce": self.loss_config.bce * losses[0], "dice": self.loss_config.dice * losses[1]}

    def _compute_stuff_loss(self, logits: Tensor, sample: Sample) -> Tensor:
        """Return the cross-entropy of `logits`. Things are the no-stuff class, and void is
        ignored."""
        classes = self.network.stuff_classes
        sample_categories = [self.categories[label] for label in sample.labels.tolist()]
        background = len(classes) if self.loss_config.unlabelled == "background" else IGNORE_ID
        class_indices = [
            background,
            *(len(classes) if c.isthing else classes.index(c) for c in sample_categories),
        ]
        id_map = F.interpolate(sample.id_maps[None].float(), logits.shape[2:], mode="nearest-exact")
        targets = sample.labels.new_tensor(class_indices)[id_map[0].clamp(min=0).long()]
        targets[id_map[0] == IGNORE_ID] = IGNORE_ID
        weight = logits.new_tensor([1] * len(classes) + [self.loss_config.no_object]).float()
        losses = F.cross_entropy(
            logits.float(), targets, weight, ignore_index=IGNORE_ID, reduction="none"
        )
        return self.loss_config.stuff * losses.mean()
