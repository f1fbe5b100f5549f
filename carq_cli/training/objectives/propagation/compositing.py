"""Overlaying the detections of several clips, so that their objects meet and occlude each other.

Real footage often shows few objects, whose ids are then easy to keep. Shapes: L frames, M tokens.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from carq_cli.model.caroq.tokens import Tokens, compute_box_sizes, concatenate_rows, gather_rows
from carq_cli.ops.boxes import compute_box_area, compute_box_centers

MAX_OCCLUDER_COUNT = 2
OCCLUDER_WIDTH_RANGE = 0.02, 0.25
"""As a fraction of the frame's width: from a pole to a sign."""
MIN_VISIBLE_FRACTION_RANGE = 0.15, 0.5
"""An object with less of its box visible is not detected. Each clip draws one value."""
MAX_APPEARANCE_LEAK = 0.5
"""The weight of an occluder's appearance in that of a fully covered object."""
FULL_FRAME = torch.tensor([0.0, 0, 1, 1])


class DetectionClip(NamedTuple):
    """The detections of consecutive frames of one shot. Each field is [L, ...]."""

    tokens: Tokens
    """Their `velocity` is the shift since the previous frame, less the camera's."""
    ids: Tensor
    """[L, M]: each token's object, from 1, or 0 for no token."""
    camera: Tensor
    elapsed: Tensor

    def truncate_frames(self, length: int) -> "DetectionClip":
        """Return the first `length` frames."""
        return DetectionClip(
            Tokens(*(x[:length] for x in self.tokens)), *(x[:length] for x in self[1:])
        )

    def compact_tokens(self) -> "DetectionClip":
        """Return the clip with the least padding, and with `tokens.valid` set from `ids`."""
        is_valid = self.ids > 0
        order = is_valid.byte().argsort(dim=1, descending=True, stable=True)
        order = order[:, : max(int(is_valid.sum(1).max()), 1)]
        tokens = gather_rows(self.tokens._replace(valid=is_valid), order)
        return self._replace(tokens=tokens, ids=self.ids.gather(1, order))


def overlay_clips(
    base: DetectionClip, overlay: DetectionClip, rng: np.random.Generator
) -> DetectionClip:
    """Add the objects of `overlay` to `base`, with new ids, in as many frames as both have.

    `overlay` is scaled, moved and maybe mirrored so that one of its objects meets one of `base` at
    a similar height. Of two objects from different clips, the lower one occludes the other.
    """
    length = min(len(base.ids), len(overlay.ids))
    first, second = base.truncate_frames(length), overlay.truncate_frames(length)
    shared_frames = ((first.ids > 0).any(1) & (second.ids > 0).any(1)).nonzero()[:, 0].tolist()
    if not shared_frames:
        return base
    frame = rng.choice(shared_frames)
    target, source = (
        x.tokens.boxes[frame, rng.choice((x.ids[frame] > 0).nonzero()[:, 0].tolist())]
        for x in (first, second)
    )
    target_size, source_size = compute_box_sizes(target), compute_box_sizes(source)
    scale = float(target_size[1] / source_size[1]) * np.exp(rng.normal(0, 0.2))
    scales = torch.tensor([scale * rng.choice([-1, 1]), scale], dtype=torch.float32)
    jitter = target_size * torch.from_numpy(rng.normal(0, (0.7, 0.08))).float()
    offset = compute_box_centers(target) + jitter - scales * compute_box_centers(source)

    corners = second.tokens.boxes.unflatten(-1, (2, 2)) * scales + offset
    boxes = torch.cat([corners.amin(-2), corners.amax(-2)], -1)
    shifts = second.tokens.velocity + _compute_camera_shifts(second.tokens.boxes, second.camera)
    shifts = scales * shifts - _compute_camera_shifts(boxes, first.camera)
    inside = _intersect_boxes(boxes, FULL_FRAME)
    is_inside = compute_box_area(inside) > MIN_VISIBLE_FRACTION_RANGE[0] * compute_box_area(boxes)
    second = second._replace(
        tokens=second.tokens._replace(boxes=inside, velocity=shifts),
        ids=(second.ids + first.ids.max()) * ((second.ids > 0) & is_inside),
    )
    min_visible_fraction = rng.uniform(*MIN_VISIBLE_FRACTION_RANGE)
    parts = [
        _occlude_by_objects(clip, other, min_visible_fraction)
        for clip, other in ((first, second), (second, first))
    ]
    return first._replace(
        tokens=concatenate_rows(*(x.tokens for x in parts)),
        ids=torch.cat([x.ids for x in parts], 1),
    ).compact_tokens()


def add_static_occluders(clip: DetectionClip, rng: np.random.Generator) -> DetectionClip:
    """Hide the objects of `clip` behind a few vertical strips that move with the background."""
    for _ in range(rng.integers(MAX_OCCLUDER_COUNT + 1)):
        left, width = rng.random(), np.exp(rng.uniform(*np.log(OCCLUDER_WIDTH_RANGE)))
        strips = []
        for zoom, shift, _ in clip.camera.tolist():
            left, width = zoom * left + shift, zoom * width
            strips.append([left, 0, left + width, 1])
        occluders = torch.tensor(strips, dtype=torch.float32)[:, None]
        clip, _ = _occlude_by_boxes(clip, occluders, rng.uniform(*MIN_VISIBLE_FRACTION_RANGE))
    return clip


def count_objects(clip: DetectionClip) -> float:
    """Return the mean number of detections in a frame of `clip`."""
    return float((clip.ids > 0).sum() / len(clip.ids))


def _compute_camera_shifts(boxes: Tensor, camera: Tensor) -> Tensor:
    """Return the shift [L, M, 2] that `camera` [L, 3] caused at the centers of `boxes`."""
    centers = compute_box_centers(boxes)
    return centers - (centers - camera[:, None, 1:]) / camera[:, None, :1]


def _intersect_boxes(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersections [..., 4] of two sets of boxes. An empty one is inverted."""
    return torch.cat([first.maximum(second)[..., :2], first.minimum(second)[..., 2:]], -1)


def _occlude_by_objects(
    clip: DetectionClip, other: DetectionClip, min_visible_fraction: float
) -> DetectionClip:
    """Occlude each object of `clip` by the lower object of `other` that overlaps it most."""
    boxes, other_boxes = clip.tokens.boxes[:, :, None], other.tokens.boxes[:, None]
    is_in_front = (other.ids > 0)[:, None] & (other_boxes[..., 3] > boxes[..., 3])
    areas, indices = (compute_box_area(_intersect_boxes(boxes, other_boxes)) * is_in_front).max(2)
    occluders = gather_rows(other.tokens, indices)
    clip, coverage = _occlude_by_boxes(
        clip, occluders.boxes * (areas > 0)[..., None], min_visible_fraction
    )
    leak = MAX_APPEARANCE_LEAK * coverage[..., None, None].square()
    appearance = clip.tokens.appearance.lerp(occluders.appearance, leak)
    return clip._replace(tokens=clip.tokens._replace(appearance=appearance))


def _occlude_by_boxes(
    clip: DetectionClip, occluders: Tensor, min_visible_fraction: float
) -> tuple[DetectionClip, Tensor]:
    """Return `clip` behind the boxes `occluders` [L, M or 1, 4], and each box's coverage [L, M].

    A box that is covered at one side over most of its height is cut there. Scores fall with the
    coverage, and a detection with less than `min_visible_fraction` visible is dropped.
    """
    boxes = clip.tokens.boxes
    hidden = _intersect_boxes(boxes, occluders)
    coverage = compute_box_area(hidden) / compute_box_area(boxes).clamp(min=1e-6)
    is_visible = coverage < 1 - min_visible_fraction
    is_tall = compute_box_sizes(hidden)[..., 1] > 0.8 * compute_box_sizes(boxes)[..., 1]
    is_cut, (left, top, right, bottom) = is_tall & is_visible & (coverage > 0), boxes.unbind(-1)
    edges = (
        torch.where(is_cut & (hidden[..., 0] == left), hidden[..., 2], left),
        top,
        torch.where(is_cut & (hidden[..., 2] == right), hidden[..., 0], right),
        bottom,
    )
    score = clip.tokens.score * (1 - 0.3 * coverage.square())
    tokens = clip.tokens._replace(boxes=torch.stack(edges, -1), score=score)
    return clip._replace(tokens=tokens, ids=clip.ids * is_visible), coverage
