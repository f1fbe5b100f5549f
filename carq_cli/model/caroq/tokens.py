"""Detections as tokens, objects as propagated queries, and the features of their pairs.

Boxes are fractions of the frame. They are compensated for camera motion, so a stationary object has
zero velocity. Times are in seconds. Field names are journal keys and ONNX input names.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from carq_cli.ops.boxes import compute_box_area, compute_box_centers, compute_box_iou

RELATION_FEATURE_COUNT, OCCLUSION_FEATURE_COUNT = 34, 5


class Tokens(NamedTuple):
    """The M detections of a frame. Each field is [B, M, ...]."""

    boxes: Tensor
    velocity: Tensor
    """The optical flow of the object's pixels, minus the camera's motion."""
    score: Tensor
    appearance: Tensor
    """[B, M, bands, D], of unit length."""
    embedding: Tensor
    """The nascent query that detected it, of unit length."""
    classes: Tensor
    """The class probabilities."""
    age: Tensor
    """The time since its frame."""
    valid: Tensor
    """False for padding."""


class Queries(NamedTuple):
    """The N tracked objects. Each field is [B, N, ...].

    The fields in `propagator.AVERAGING_WINDOWS` are learned moving averages over detections.
    """

    content: Tensor
    boxes: Tensor
    """The box of its last detection."""
    size: Tensor
    """The logarithm of its average width and height. The last box may be partly occluded."""
    velocity: Tensor
    score: Tensor
    appearance: Tensor
    lasting: Tensor
    """Its appearance, averaged over a longer window."""
    embedding: Tensor
    classes: Tensor
    sightings: Tensor
    """The number of its detections."""
    age: Tensor
    """The time since its first detection."""
    unseen: Tensor
    """The time since its last detection."""
    valid: Tensor


def concatenate_rows[Rows: (Tokens, Queries)](*parts: Rows) -> Rows:
    """Concatenate the tokens or queries in `parts` along dimension 1."""
    return type(parts[0])(*(torch.cat(column, 1) for column in zip(*parts, strict=True)))


def gather_rows[Rows: (Tokens, Queries)](rows: Rows, indices: Tensor) -> Rows:
    """Return the tokens or queries of `rows` at `indices` [B, K]."""
    batch = torch.arange(len(indices), device=indices.device)[:, None]
    return type(rows)(*(x[batch, indices] for x in rows))


def unsqueeze_like(values: Tensor, like: Tensor) -> Tensor:
    """Append dimensions of size 1 to `values` [B, N] until it has as many as `like`."""
    if values.ndim == like.ndim:
        return values
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def select_rows[Rows: (Tokens, Queries)](condition: Tensor, a: Rows, b: Rows) -> Rows:
    """Return the rows of `a` where `condition` [B, N] is true, and of `b` elsewhere."""

    def select_field(x: Tensor, y: Tensor) -> Tensor:
        """Return the rows of `x` where `condition` is true, and of `y` elsewhere."""
        mask = unsqueeze_like(condition, x)
        # ONNX Runtime has no `where` for booleans.
        return mask & x | ~mask & y if x.dtype == torch.bool else torch.where(mask, x, y)

    return type(a)(*map(select_field, a, b))


def advance_rows[Rows: (Tokens, Queries)](rows: Rows, camera: Tensor, elapsed: Tensor) -> Rows:
    """Return `rows` one frame later: moved by `camera`, and older by `elapsed` [B] seconds.

    `camera` [B, 3] holds the zoom factor and the x and y shifts.
    """
    boxes = rows.boxes * camera[:, None, :1] + camera[:, None, [1, 2, 1, 2]]
    rows = rows._replace(boxes=boxes, age=rows.age + elapsed[:, None])
    if isinstance(rows, Queries):
        size = rows.size + camera[:, None, :1].log()
        return rows._replace(size=size, unseen=rows.unseen + elapsed[:, None])
    return rows


def compute_box_sizes(boxes: Tensor) -> Tensor:
    """Return the widths and heights [..., 2] of `boxes` [..., 4], each at least 0.001."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-3)


def translate_boxes(boxes: Tensor, offset: Tensor) -> Tensor:
    """Return `boxes` [..., 4] moved by the (x, y) `offset` [..., 2]."""
    return boxes + torch.cat([offset, offset], -1)


def extrapolate_boxes(queries: Queries) -> Tensor:
    """Return the current boxes [B, N, 4] of `queries`, assuming constant velocity."""
    return translate_boxes(queries.boxes, queries.velocity * queries.unseen[..., None])


def compute_out_of_frame_features(boxes: Tensor) -> Tensor:
    """Return how far `boxes` [..., 4] extend outside the frame in x and y [..., 2].

    Distances are relative to the box's size, and mapped to between −1 and 1.
    """
    overhang = torch.maximum(-boxes[..., :2], boxes[..., 2:] - 1) / compute_box_sizes(boxes)
    return (4 * overhang).clamp(-1, 4).tanh()


def find_concurrent_queries(queries: Queries) -> Tensor:
    """Return flags [B, N, N]: whether two `queries` overlap in time, so are different objects."""
    starts_before_end = queries.age[:, :, None] >= queries.unseen[:, None]
    off_diagonal = ~torch.eye(queries.age.shape[1], dtype=torch.bool, device=queries.age.device)
    return (
        starts_before_end
        & starts_before_end.transpose(1, 2)
        & off_diagonal
        & queries.valid[:, None]
    )


def compute_concurrent_max(values: Tensor, queries: Queries, floor: float) -> Tensor:
    """Return, for each query, the maximum of `values` [B, N, M] over its concurrent `queries`.

    The result [B, N, M] is at least `floor`.
    """
    return torch.where(find_concurrent_queries(queries)[..., None], values[:, None], floor).amax(2)


def compute_similarity(a: Tensor, b: Tensor) -> Tensor:
    """Return the cosine similarities [..., N, M] of `a` [..., N, D] and `b` [..., M, D].

    They are on a logarithmic scale, which expands the range near a cosine of 1.
    """
    a, b = (x / x.square().sum(-1, keepdim=True).clamp(min=1e-8).sqrt() for x in (a, b))
    return -0.5 * (1.02 - a @ b.transpose(-1, -2)).log() - 0.6


def _compress_magnitude(x: Tensor) -> Tensor:
    """Return the absolute value of `x` on a logarithmic scale."""
    return (4 * x.abs()).log1p() - 0.5


def compute_relation_features(queries: Queries, tokens: Tokens, elapsed: Tensor) -> Tensor:
    """Return features [B, N, M, RELATION_FEATURE_COUNT] of each pair of `queries` and `tokens`.

    They compare position, time and appearance. `elapsed` [B] is the time since the previous frame.
    """
    q, t = queries.boxes[:, :, None], tokens.boxes[:, None]
    gap = (queries.unseen[:, :, None] - tokens.age[:, None])[..., None]
    interval = elapsed[:, None, None, None]
    token_sizes = compute_box_sizes(t)
    scale = (queries.size.exp()[:, :, None] + token_sizes) / 2
    motion, flow = queries.velocity[:, :, None] * gap, tokens.velocity[:, None] * gap
    forward, backward = translate_boxes(q, motion), translate_boxes(t, -flow)
    offset, edges = (
        compute_box_centers(t) - compute_box_centers(q),
        _compress_magnitude((t - forward) / torch.cat([scale, scale], -1)),
    )
    offsets = torch.cat([offset, offset - motion, offset - flow, motion], -1)
    spatial = [
        _compress_magnitude(offsets / scale.repeat(1, 1, 1, 4)),
        _compress_magnitude((motion - flow) / scale * interval / gap.abs().maximum(interval)),
        edges[..., ::2].amin(-1, keepdim=True),
        edges[..., 1::2],
        _compress_magnitude((token_sizes / compute_box_sizes(q)).log()),
        2 * (token_sizes.log() - queries.size[:, :, None]).tanh(),
        torch.stack([compute_box_iou(forward, t), compute_box_iou(q, backward)], -1),
    ]
    temporal = [(gap.clamp(0, 4) / 0.1).log1p() / 2, (gap / interval).clamp(0, 40).log1p() - 1]

    bands = compute_similarity(
        queries.appearance.transpose(1, 2), tokens.appearance.transpose(1, 2)
    )
    recent, long_term = (
        compute_similarity(x.flatten(2), tokens.appearance.flatten(2))
        for x in (queries.appearance, queries.lasting)
    )
    combined = torch.where(tokens.valid[:, None], recent + long_term, -1)
    visual = [
        *bands.unbind(1),
        recent,
        long_term,
        combined - combined.amax(2, keepdim=True),
        (combined - compute_concurrent_max(combined, queries, -1)).clamp(max=1.5),
        compute_similarity(queries.embedding, tokens.embedding),
        compute_similarity(queries.classes, tokens.classes).clamp(max=0.5),
        *(
            compute_confidence_feature(x).expand_as(recent)
            for x in (tokens.score[:, None], queries.score[..., None])
        ),
        (tokens.age[:, None] > 0).float().expand_as(recent),
        compute_out_of_frame_features(tokens.boxes)[:, None, :, 0].expand_as(recent),
    ]
    return torch.cat([*spatial, *temporal, torch.stack(visual, -1)], -1)


def compute_occlusion_features(queries: Queries) -> Tensor:
    """Return features [B, N, N, OCCLUSION_FEATURE_COUNT] of occlusion between `queries`."""
    boxes = extrapolate_boxes(queries)
    a, b = boxes[:, :, None], boxes[:, None]
    sizes, centers = compute_box_sizes(a), compute_box_centers(boxes)
    intersection = compute_box_area(torch.cat([a.maximum(b)[..., :2], a.minimum(b)[..., 2:]], -1))
    coverage = intersection / (compute_box_area(a) + 1e-6)
    depth_order = ((b - a)[..., 3] / sizes[..., 1]).tanh()
    distance = _compress_magnitude((centers[:, None] - centers[:, :, None]) / sizes)
    return torch.cat(
        [
            distance,
            torch.stack([coverage, depth_order, find_concurrent_queries(queries).float()], -1),
        ],
        -1,
    )


def compute_confidence_feature(score: Tensor) -> Tensor:
    """Return `score` on a logarithmic scale, which expands the range near 1."""
    return -0.5 * (1.005 - score.clamp(max=1)).log() - 1
