"""Overlaid clips and simulated occluders, on hand-made detections."""

import numpy as np
import pytest
import torch

from carq_cli.model.caroq.tokens import Tokens
from carq_cli.ops.boxes import compute_box_centers
from carq_cli.training.objectives.propagation.compositing import (
    DetectionClip,
    add_static_occluders,
    overlay_clips,
)

LENGTH, WIDTH = 20, 0.06


def create_clip(speed, pan=0.0, top=0.4):
    """Return one object that moves right by `speed` per frame, and by `pan` with the camera."""
    left = 0.3 + (speed + pan) * torch.arange(LENGTH)
    boxes = torch.stack([left, 0 * left + top, left + WIDTH, 0 * left + top + 0.2], 1)[:, None]
    ones = torch.ones(LENGTH, 1)
    velocity = torch.tensor([speed, 0.0]).expand(LENGTH, 1, 2)
    features = torch.ones(LENGTH, 1, 3, 4), torch.ones(LENGTH, 1, 4), torch.ones(LENGTH, 1, 2)
    tokens = Tokens(boxes, velocity, ones, *features, 0 * ones, ones.bool())
    camera = torch.tensor([1.0, pan, 0]).expand(LENGTH, 3)
    return DetectionClip(tokens, ones.long(), camera, torch.full((LENGTH,), 0.04))


def test_overlaid_object_has_a_new_id_and_flow_that_matches_its_boxes():
    base, overlay = create_clip(0.0, pan=0.004), create_clip(0.02, pan=-0.01, top=0.1)
    occluded_count = 0
    for seed in range(10):
        clip = overlay_clips(base, overlay, np.random.default_rng(seed))
        assert clip.ids[clip.tokens.valid].unique().tolist() == [1, 2]
        occluded_count += int(clip.tokens.valid.sum()) < 2 * LENGTH
        frames, columns = ((clip.ids == 2) & (clip.tokens.score == 1)).nonzero().T
        if len(frames) > 1:
            centers = compute_box_centers(clip.tokens.boxes[frames, columns])
            expected = centers.diff(dim=0)[:, 0] / frames.diff() - 0.004
            assert clip.tokens.velocity[frames, columns, 0][1:] == pytest.approx(expected, abs=1e-5)
    assert occluded_count > 5


def test_static_occluder_cuts_boxes_and_hides_objects():
    clip, cut_count, hidden_count = create_clip(0.02), 0, 0
    for seed in range(20):
        occluded = add_static_occluders(clip, np.random.default_rng(seed))
        shrinkage = (occluded.tokens.boxes - clip.tokens.boxes) * torch.tensor([1, 1, -1, -1])
        assert (shrinkage >= 0).all() and not shrinkage[..., 1::2].any()
        assert (shrinkage.sum(2)[occluded.ids > 0] < WIDTH).all()
        cut_count += int(shrinkage.any(2).sum())
        hidden_count += int((occluded.ids == 0).sum())
    assert cut_count and hidden_count
