"""The default model's detections, as evidence for the classes of examples that it knows.

Similarity alone cannot find a varied class: in DINOv2's features, two cars can differ more than a
camel and a horse. DETR cannot tell which case applies, since it labels a camel as a horse, so the
class's name decides.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from carq_cli.annotations import Category
from carq_cli.checkpoints.load import WEIGHTS_DIRECTORY, load_network
from carq_cli.checkpoints.store import read_checkpoint
from carq_cli.classes import map_classes
from carq_cli.mask import Mask, compute_mask_iou, compute_region_overlap
from carq_cli.model.network import Network
from carq_cli.model.preprocessing import to_input_tensor
from carq_cli.model.runtime.engine import prepare_for_inference, use_torch_threads
from carq_cli.ops.mask_fusion import WeightedMask, binarize_masks
from carq_cli.segmenters.queries.detect import QueryDetector

MIN_PROBABILITY = 0.3
MIN_MATCH_IOU = 0.5
"""A detection is evidence for a mask that overlaps it this much."""
MAX_SCORE_GAIN, PROBABILITY_EXPONENT = 0.6, 4
"""A detection closes up to this fraction of the gap from a similarity to 1. The exponent corrects
for DETR's overconfidence."""
MIN_CORRECTING_PROBABILITY, MAX_EXCESS_FRACTION = 0.95, 0.25
"""A detection this probable replaces a tracked mask that has more than this fraction outside it."""


class KnownObject(NamedTuple):
    mask: Mask
    category_id: int
    """Of the examples' class."""
    probability: float


class KnownClassDetector:
    """Runs the default model, which is loaded when a class first needs it."""

    def __init__(self, device: torch.device, precision: str, threads: int | None) -> None:
        self._device, self._precision = device, precision
        self._thread_count = threads or torch.get_num_threads()

    @cached_property
    def _network(self) -> Network:
        return prepare_for_inference(load_network("coco"), self._device, self._precision)

    def detect_objects(self, image: np.ndarray, model_ids: Mapping[int, int]) -> list[KnownObject]:
        """Return the objects in the RGB `image` of each class in `model_ids`.

        `model_ids` maps the category ids of examples to those of the model.
        """
        if not model_ids:
            return []
        network, size = self._network, image.shape[:2]
        class_ids = [category.id for category in network.classes]
        is_selected = torch.tensor([id in model_ids.values() for id in class_ids])
        detector = QueryDetector(network, is_selected.to(self._device), MIN_PROBABILITY)
        pixels = to_input_tensor(image, network.compute_input_size(*size)).to(self._device)
        with use_torch_threads(self._thread_count), torch.inference_mode():
            detections = detector(network.encode_images(pixels[None])).detections
        weighted = [WeightedMask(k, each.patch, each.score) for k, each in enumerate(detections)]
        return [
            KnownObject(mask, category_id, probability)
            for k, mask in binarize_masks(weighted, *size).items()
            for category_id, model_id in model_ids.items()
            if (probability := float(detections[k].probabilities[class_ids.index(model_id)]))
            >= MIN_PROBABILITY
        ]


def match_model_classes(categories: Sequence[Category]) -> dict[int, int]:
    """Map the ids of `categories` to those of the default model's thing classes, by name."""
    config, _ = read_checkpoint(WEIGHTS_DIRECTORY / "coco.safetensors")
    return map_classes(tuple(categories), tuple(c for c in config.categories if c.isthing))


def get_class_probability(mask: Mask, category_id: int, objects: Sequence[KnownObject]) -> float:
    """Return the highest probability of `category_id` among the `objects` that match `mask`."""
    own = [each for each in objects if each.category_id == category_id]
    is_match = compute_mask_iou([mask], [each.mask for each in own])[0] >= MIN_MATCH_IOU
    return float(np.max(is_match * [each.probability for each in own], initial=0))


def exceeds_detection(mask: Mask, objects: Sequence[KnownObject]) -> bool:
    """Return whether the tracked `mask` covers its match among `objects`, and much else too.

    That happens when an approaching row of objects turns out to be more than one.
    """
    ious = compute_mask_iou([mask], [each.mask for each in objects])[0]
    if ious.max(initial=0) < MIN_MATCH_IOU:
        return False
    match = objects[ious.argmax()]
    excess = 1 - compute_region_overlap([mask], [match.mask])[0]
    return match.probability >= MIN_CORRECTING_PROBABILITY and excess > MAX_EXCESS_FRACTION


def raise_score(similarity: float, probability: float) -> float:
    """Return the score of an object with that `similarity` and class `probability`."""
    return similarity + (1 - similarity) * MAX_SCORE_GAIN * probability**PROBABILITY_EXPONENT
