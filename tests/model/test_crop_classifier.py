"""The crop classifier's selection of boxes and its logits, on hand-computed cases."""

import math

import pytest
import torch
from torch import nn

from carq_cli.model.detr.crop_classifier import (
    CROP_DESCRIPTOR_DIM,
    MAX_CROPS_PER_FRAME,
    CropClassifier,
    extract_crops,
)

# Each row has a box's logits for two classes and for false positive, and its objectness.
ROWS = {
    "uncertain": (-1, -9, -9, 0.9),
    "duplicate": (-1, -9, -9, 0.8),
    "other class": (-9, -1, -9, 0.9),
    "already higher": (3, -9, -9, 0.9),
    "confident": (5, -9, -9, 0.9),
    "rejected": (-6, -9, -9, 0.9),
    "no object": (-1, -9, -9, 0.4),
    "crowd": (-7, -9, -9, 0.9),
}


class FrameClassifier(nn.Module):
    """Gives every crop the odds 20 : 1 : 1 of class 0, class 1 and neither."""

    def __init__(self):
        super().__init__()
        self.classifier, self.crop_count = CropClassifier(2), 0
        self.classifier.bias[0] = math.log(20)
        self.classifier.min_logits.fill_(-5)

    def describe_boxes(self, boxes):
        self.crop_count += len(boxes)
        return torch.ones(len(boxes), CROP_DESCRIPTOR_DIM)

    def forward(self, rows):
        offsets = torch.arange(len(rows)).float().clamp(min=1)  # The first two boxes are equal.
        boxes = offsets[:, None] + torch.tensor([0, 0, 1, 1])
        return self.classifier(rows[:, :3], boxes, rows[:, 3], self.describe_boxes)


@pytest.mark.parametrize("is_exporting", [False, True])
def test_only_uncertain_objects_are_raised(is_exporting, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: is_exporting)
    classifier, rows = FrameClassifier(), torch.tensor([*ROWS.values()])
    expected = rows[:, :3].clone()
    expected[0, 0] = math.log(20 / 2)
    torch.testing.assert_close(classifier(rows), expected)
    assert classifier.crop_count == (MAX_CROPS_PER_FRAME if is_exporting else 3)


@pytest.mark.parametrize(("name", "count"), [("uncertain", MAX_CROPS_PER_FRAME), ("rejected", 0)])
def test_crop_count_is_bounded(name, count):
    classifier = FrameClassifier()
    classifier(torch.tensor([ROWS[name]] * 30))
    assert classifier.crop_count == count


def test_crop_has_a_margin_around_its_box():
    image = torch.zeros(3, 400, 800)
    image[:, 100:300, 500:600] = 1
    [crop] = extract_crops(image, torch.tensor([[5 / 8, 1 / 4, 6 / 8, 3 / 4]]))
    assert crop.mean().item() == pytest.approx(1 / 1.1**2, abs=0.005)
    assert crop[:, 6:-6, 6:-6].min() > 0.999
