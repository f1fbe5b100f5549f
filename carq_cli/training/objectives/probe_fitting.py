"""Fitting a linear probe: a softmax regression that classifies boxes into the user's classes.

The negatives are the other boxes in the user's frames, and bundled descriptors of objects in COCO
images. Without the latter, a probe fitted to one animal would accept every other.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from carq_cli.annotations import Category
from carq_cli.checkpoints.load import WEIGHTS_DIRECTORY
from carq_cli.classes import map_classes
from carq_cli.model.detr.crop_classifier import (
    compute_crop_descriptors,
    extract_crops,
    find_distinct_objects,
)
from carq_cli.model.detr.linear_classifier import LinearClassifier
from carq_cli.model.detr.linear_probe import LinearProbe, compute_box_descriptors
from carq_cli.model.detr.network import Detr
from carq_cli.model.dinov2 import Dinov2
from carq_cli.model.features import Features
from carq_cli.ops import boxes
from carq_cli.training.data.reservoir import StratifiedReservoir
from carq_cli.training.data.sampling import Sample
from carq_cli.training.objectives.head_losses import compute_target_boxes, find_ignored_boxes

NEGATIVES_PATH = WEIGHTS_DIRECTORY / "negatives.safetensors"
CROP_NEGATIVES_PATH = WEIGHTS_DIRECTORY / "crop_negatives.safetensors"
# A box is a positive above the first IoU with an object, and a negative below the second.
MIN_POSITIVE_IOU, MAX_NEGATIVE_IOU = 0.6, 0.3
# A class needs a dense detector if DETR confidently detects less than this fraction of it.
MIN_BASE_RECALL = 0.8
# Loss weights, relative to 1 for each class: of the bundled negatives, of the user's background
# boxes, and of the L2 penalty.
NEGATIVES_WEIGHT, BACKGROUND_WEIGHT, WEIGHT_DECAY = 10, 0.3, 1e-5
# New frames differ from the examples more than the examples differ from each other. So a class's
# bias is raised by up to the first value, while no bundled negative's logit exceeds the second.
MAX_BIAS_INCREASE, MAX_NEGATIVE_LOGIT = 4.5, -0.5
# A logit whose score is above the default threshold.
CONFIDENT_LOGIT = 3.0
DISABLED_CLASS_BIAS = -30.0
# The maximum number of boxes to fit to. Their descriptors take 75 MB.
MAX_BOX_COUNT = 2**16
# The number of crops to fit a crop classifier to, per class and for the background, and its limit.
CROPS_PER_CLASS, MAX_CROP_COUNT = 24, 1024
CROP_BATCH_SIZE = 16
# The fraction of the bundled negatives that the probe passes on to the crop classifier, per class.
UNCERTAIN_NEGATIVE_FRACTION = 0.02


@dataclass(frozen=True)
class ProbeExamples:
    """Boxes from the user's frames, as `descriptors` [N, D] and class `targets` [N].

    A target is an index in `things`, or len(things) for a false positive of the base model, or
    len(things) + 1 for background.
    """

    things: list[Category]
    descriptors: Tensor
    targets: Tensor
    object_recall: Tensor
    """[objects, 2]: each object's target, and whether the base model confidently detects it."""
    mean_query: Tensor
    """The mean over samples of the query with the highest objectness."""
    false_positive_count: int
    """The number of false positives, including those that were not kept in `descriptors`."""
    crops: Tensor
    """[M, 3, h, w]: float16 crops of a few objects, and of distractors in the background."""
    crop_targets: Tensor
    """[M]: an index in `things`, or len(things) for background."""

    def find_new_classes(self, base_categories: Sequence[Category]) -> list[int]:
        """Return the indices of the `things` that have examples but no `base_categories` match."""
        is_inherited = _build_inheritance_matrix(base_categories, self.things).any(0)
        return [k for k in self.object_recall[:, 0].unique().tolist() if not is_inherited[k]]

    def find_missed_categories(self) -> list[Category]:
        """Return the `things` whose recall by the base model is below `MIN_BASE_RECALL`."""
        detected = (
            self.object_recall[self.object_recall[:, 0] == k, 1].float()
            for k in range(len(self.things))
        )
        return [
            c
            for c, x in zip(self.things, detected, strict=True)
            if len(x) and x.mean() < MIN_BASE_RECALL
        ]


@torch.no_grad()
def collect_probe_examples(
    network: Detr, samples: Iterable[Sample], categories: Sequence[Category]
) -> ProbeExamples:
    """Collect positive and negative boxes from the encoded `samples`, using the base `network`.

    Sample labels are indices in `categories`.
    """
    things = [category for category in categories if category.isthing]
    thing_indices = [things.index(c) if c.isthing else -1 for c in categories]
    inheritance = _build_inheritance_matrix(network.classes, things).to(network.mean.device)
    reservoir, recall_rows = StratifiedReservoir(MAX_BOX_COUNT), []
    crop_reservoir = StratifiedReservoir(min(CROPS_PER_CLASS * (len(things) + 1), MAX_CROP_COUNT))
    query_sum, sample_count = torch.zeros(()), 0
    for sample in samples:
        features, queries = cast(Features, sample.images), cast(Tensor, sample.queries)
        segment_ids, target_boxes = compute_target_boxes(sample, categories)
        labels = sample.labels.new_tensor(thing_indices)[sample.labels[segment_ids - 1]]
        predicted_boxes = network.predict_boxes(features, queries)[0]
        objectness = network.predict_objectness(features, queries)[0]
        ious = boxes.compute_box_iou(target_boxes[:, None], predicted_boxes)
        confidence, best = ((ious > MIN_POSITIVE_IOU) * objectness).max(1)
        recall_rows.extend(
            torch.stack([labels, confidence > network.default_threshold], 1).tolist()
        )
        query_sum = query_sum + queries[0, objectness.argmax()].cpu()
        sample_count += 1

        is_negative = (ious < MAX_NEGATIVE_IOU).all(0) & ~find_ignored_boxes(
            sample, predicted_boxes
        )
        is_negative &= ~boxes.find_duplicate_boxes(predicted_boxes, objectness, MIN_POSITIVE_IOU)
        probabilities = (network.predict_probabilities(features, queries)[0] @ inheritance)[
            is_negative
        ]
        # Negatives are stored as -1 - predicted label. One counts as a false positive only if the
        # data has objects of that class, which may otherwise be unlabelled.
        predicted_labels = probabilities.argmax(1).where(probabilities.amax(1) > 0.5, len(things))
        jittered = target_boxes + 0.08 * (target_boxes[:, 2:] - target_boxes[:, :2]).repeat(
            1, 2
        ) * torch.randn_like(target_boxes)
        detected_boxes = predicted_boxes[best].where(confidence[:, None] > 0, target_boxes)
        positives = torch.cat([target_boxes, jittered, detected_boxes])
        descriptors = compute_box_descriptors(
            features.pixels, torch.cat([positives, predicted_boxes[is_negative]])[None]
        )[0]
        reservoir.add_rows(
            descriptors.cpu(), torch.cat([labels.repeat(3), -1 - predicted_labels]).cpu()
        )
        is_distractor = is_negative & find_distinct_objects(predicted_boxes, objectness)
        crop_boxes = torch.cat([detected_boxes, predicted_boxes[is_distractor]])
        crop_targets = F.pad(labels, (0, len(crop_boxes) - len(labels)), value=len(things))
        # One box per target is enough, and cropping every box of a crowded frame is slow.
        rows = _choose_row_per_label(crop_targets, sample_count)
        crops = extract_crops(features.pixels[0][0, 0], crop_boxes[rows])
        crop_reservoir.add_rows(crops.half().cpu(), crop_targets[rows].cpu())
    object_recall = torch.tensor(recall_rows, dtype=torch.long).reshape(-1, 2)
    descriptors, target = reservoir.get_rows()
    is_false_positive = torch.isin(-1 - target, object_recall[:, 0])
    target = target.where(target >= 0, len(things) + ~is_false_positive)
    false_positive_count = sum(
        reservoir.seen_counts[-1 - k] for k in object_recall[:, 0].unique().tolist()
    )
    return ProbeExamples(
        things,
        descriptors,
        target,
        object_recall,
        query_sum / sample_count,
        false_positive_count,
        *crop_reservoir.get_rows(),
    )


def _choose_row_per_label(labels: Tensor, offset: int) -> list[int]:
    """Return the index of one occurrence of each of `labels` [N]. `offset` cycles through them."""
    groups = ((labels == label).nonzero()[:, 0] for label in labels.unique())
    return [int(rows[offset % len(rows)]) for rows in groups]


def _build_inheritance_matrix(
    base_categories: Sequence[Category], categories: Sequence[Category]
) -> Tensor:
    """Return a matrix [base_categories, categories] that is 1 for equal names and synonyms."""
    mapping = map_classes(tuple(base_categories), tuple(categories))
    return torch.tensor(
        [[float(mapping.get(base.id) == c.id) for c in categories] for base in base_categories]
    )


def fit_probe(
    probe: LinearProbe,
    examples: ProbeExamples,
    base_categories: Sequence[Category],
    categories: Sequence[Category],
) -> None:
    """Fit `probe` in place to `examples` and the bundled negatives.

    The probe maps predictions of `base_categories` to `categories`.
    """
    probe.inherits[:] = _build_inheritance_matrix(base_categories, categories)
    if probe.finder:
        probe.finder.query[:] = examples.mean_query
    negatives = _load_negatives(NEGATIVES_PATH)
    descriptors, targets = examples.descriptors, examples.targets
    false_positive_weight = examples.false_positive_count / max(1, len(examples.object_recall))
    class_weights = [1.0] * len(examples.things) + [min(1, false_positive_weight)]
    _fit_classifier(probe, descriptors, targets, class_weights, negatives)

    negative_logits, logits = map(probe.compute_logits, (negatives, descriptors))
    # The bias of a class that the base model knows is not raised, so the probe overrides that model
    # only when it is confident.
    for row in examples.find_new_classes(base_categories):
        increase = _compute_bias_increase(negative_logits[:, row])
        # A class that COCO has under another name cannot be separated from the negatives.
        shortfall = CONFIDENT_LOGIT - logits[targets == row, row].quantile(0.1)
        probe.bias[row] += increase.maximum(shortfall)


def fit_crop_classifier(
    probe: LinearProbe, examples: ProbeExamples, new_classes: Sequence[int], dinov2: Dinov2
) -> None:
    """Fit the crop classifier of the fitted `probe` in place, and enable it for `new_classes`."""
    classifier, class_count = probe.crop_classifier, len(examples.things)
    assert classifier is not None
    batches = (x.to(dinov2.device, torch.float32) for x in examples.crops.split(CROP_BATCH_SIZE))
    descriptors = torch.cat([compute_crop_descriptors(dinov2, x).cpu() for x in batches])
    negatives, targets = _load_negatives(CROP_NEGATIVES_PATH), examples.crop_targets
    _fit_classifier(classifier, descriptors, targets, [1.0] * class_count, negatives)

    # The user's background limits the bias too, or look-alikes that the probe rejects would return.
    negative_logits = classifier.compute_logits(
        torch.cat([negatives, descriptors[targets == class_count]])
    )
    probe_logits = probe.compute_logits(_load_negatives(NEGATIVES_PATH))
    for row in new_classes:
        classifier.bias[row] += _compute_bias_increase(negative_logits[:, row])
        classifier.min_logits[row] = probe_logits[:, row].quantile(1 - UNCERTAIN_NEGATIVE_FRACTION)


def _load_negatives(path: Path) -> Tensor:
    """Return the descriptors [N, D] that are stored at `path` with 8 bits per channel."""
    stored = load_file(path)
    return stored["mean"] + stored["step"] * stored["descriptions"]


def _compute_bias_increase(negative_logits: Tensor) -> Tensor:
    """Return the amount by which to raise the bias of a class with these `negative_logits` [N]."""
    return (MAX_NEGATIVE_LOGIT - negative_logits.max()).clamp(0, MAX_BIAS_INCREASE)


def _fit_classifier(
    classifier: LinearClassifier,
    descriptors: Tensor,
    targets: Tensor,
    class_weights: list[float],
    negatives: Tensor,
) -> None:
    """Fit `classifier` in place to `descriptors` [N, D] with `targets` [N], and to `negatives`.

    `class_weights` has the loss weight of each logit. The target len(class_weights) is background.
    A logit without examples is disabled.
    """
    classifier.mean[:], classifier.std[:] = negatives.mean(0), negatives.std(0)
    counts = targets.bincount(minlength=len(class_weights) + 1)
    rows = counts[:-1].nonzero()[:, 0]
    weights = (torch.tensor([*class_weights, BACKGROUND_WEIGHT]) / counts)[targets]
    padding = (0, len(negatives))
    weight, bias = _fit_softmax_regression(
        classifier.standardize_descriptors(torch.cat([descriptors, negatives])),
        F.pad(torch.searchsorted(rows, targets), padding, value=len(rows)),
        F.pad(weights, padding, value=NEGATIVES_WEIGHT / len(negatives)),
        len(rows),
    )
    classifier.weight[rows], classifier.bias.fill_(DISABLED_CLASS_BIAS)[rows] = weight, bias


def _fit_softmax_regression(
    inputs: Tensor, targets: Tensor, sample_weights: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Fit a softmax regression to `inputs` [N, D]. Return its weight [class_count, D] and bias.

    The target `class_count` is an additional class whose logit is fixed at 0.
    """
    weight = inputs.new_zeros(class_count, inputs.shape[1], requires_grad=True)
    bias = inputs.new_full([class_count], -4, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=80, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        """Return the weighted cross-entropy plus the L2 penalty, and compute its gradients."""
        optimizer.zero_grad()
        losses = F.cross_entropy(
            F.pad(F.linear(inputs, weight, bias), (0, 1)), targets, reduction="none"
        )
        loss = losses @ sample_weights + WEIGHT_DECAY * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weight.detach(), bias.detach()
