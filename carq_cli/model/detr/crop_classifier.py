"""The second stage of a linear probe, which classifies crops of objects by their DINOv2 features.

DINOv2 recognizes a class from viewpoints that its examples lack, and DETR's backbone does not. A
crop costs a fourteenth as much as a frame, so only the probe's uncertain boxes are cropped.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model import heads
from carq_cli.model.detr.linear_classifier import LinearClassifier
from carq_cli.model.dinov2 import PATCH_SIZE, Dinov2
from carq_cli.ops.boxes import compute_box_centers, find_duplicate_boxes

CROP_SIZE = 8 * PATCH_SIZE
CROP_DESCRIPTOR_DIM = 384
CROP_SCALE = 1.1
"""The side of a crop's window, over that of its box."""
MAX_CROPS_PER_FRAME = 8
MIN_OBJECTNESS, MAX_DISTINCT_IOU = 0.5, 0.6
MAX_UNCERTAIN_LOGIT = 4.0
"""The probe's logit above which its score would hardly rise."""


def extract_crops(image: Tensor, boxes: Tensor) -> Tensor:
    """Return crops [K, 3, CROP_SIZE, CROP_SIZE] around `boxes` [K, 4] in `image` [3, H, W].

    `boxes` are fractions of the image. Pixels outside it are 0, the mean of a normalized image.
    """
    center, half_size = compute_box_centers(boxes), (boxes[:, 2:] - boxes[:, :2]) * CROP_SCALE / 2
    windows = torch.cat([center - half_size, center + half_size], 1)
    # Supersampling limits the aliasing of large objects.
    return F.avg_pool2d(heads.crop_feature_map(image, windows, 2 * CROP_SIZE), 2)


def compute_crop_descriptors(dinov2: Dinov2, crops: Tensor) -> Tensor:
    """Return the class tokens [K, CROP_DESCRIPTOR_DIM] of normalized `crops` [K, 3, h, w]."""
    pixels = crops.movedim(1, -1) * dinov2.pixel_std + dinov2.pixel_mean
    return dinov2.encode_images(pixels)[0]


def find_distinct_objects(boxes: Tensor, objectness: Tensor) -> Tensor:
    """Return which `boxes` [N, 4] are likely objects by their `objectness` [N], less duplicates."""
    is_duplicate = find_duplicate_boxes(boxes, objectness, MAX_DISTINCT_IOU)
    return (objectness > MIN_OBJECTNESS) & ~is_duplicate


class CropClassifier(LinearClassifier):
    """Raises a probe's logits for the objects that it recognizes. It never lowers them."""

    def __init__(self, class_count: int) -> None:
        super().__init__(CROP_DESCRIPTOR_DIM, class_count)
        # Per class, the probe's logit above which a box is cropped. The default excludes every box.
        self.min_logits = nn.Buffer(torch.full([class_count], MAX_UNCERTAIN_LOGIT))

    def forward(
        self,
        logits: Tensor,
        boxes: Tensor,
        objectness: Tensor,
        describe_boxes: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return one frame's probe `logits` [N, class_count + 1], raised for uncertain `boxes`.

        The logit of a box's best class is raised to this classifier's log-odds of that class.
        `describe_boxes` maps boxes [K, 4] to their crop descriptors.
        """
        best_logits, labels = logits[:, :-1].max(1)
        is_uncertain = (best_logits > self.min_logits[labels]) & (best_logits < MAX_UNCERTAIN_LOGIT)
        is_uncertain = is_uncertain & find_distinct_objects(boxes, objectness)
        rows = best_logits.where(is_uncertain, -torch.inf).topk(MAX_CROPS_PER_FRAME).indices
        if not torch.compiler.is_exporting():  # An exported graph needs constant shapes.
            rows = rows[is_uncertain[rows]]
            if not len(rows):
                return logits
        crop_logits = F.pad(self.compute_logits(describe_boxes(boxes[rows])), (0, 1))
        is_best = labels[rows, None] == torch.arange(logits.shape[1], device=logits.device)
        log_odds = crop_logits - crop_logits.where(~is_best, -torch.inf).logsumexp(1, keepdim=True)
        is_raised = is_best & is_uncertain[rows, None] & (log_odds > logits[rows])
        return logits.index_put((rows,), log_odds.where(is_raised, logits[rows]))
