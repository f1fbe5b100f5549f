"""Multi-scale deformable attention, built from PyTorch's standard operators."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LEVEL_COUNT, POINT_COUNT = 3, 4
LevelShapes = Sequence[tuple[int, int]]


def compute_cell_centers(shapes: LevelShapes, like: Tensor) -> Tensor:
    """Return the (x, y) centers [M, 2] of all cells of maps with these (height, width) `shapes`.

    Coordinates are fractions of the frame, on the device of `like`.
    """
    cells = []
    for shape in shapes:
        y, x = ((torch.arange(side, device=like.device) + 0.5) / side for side in shape)
        cells.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1))
    return torch.cat(cells)


def sample_with_grid(
    values: Tensor, shapes: LevelShapes, offsets: Tensor, weights: Tensor
) -> Tensor:
    """Return each cell's weighted sum [B, M, heads, d] of bilinear samples around it.

    `values` [B, M, heads, d] holds the cells of all levels, whose sizes are `shapes`. `offsets`
    [B, M, heads, levels, points, 2] are in cells of the sampled level. `weights` are
    [B, M, heads, levels, points].
    """
    origins = compute_cell_centers(shapes, values)[:, None]
    # `grid_sample` needs the heads in the batch dimension.
    maps = values.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], 2)
    offsets, weights = (x.transpose(1, 2).flatten(0, 1) for x in (offsets, weights))
    sums = []
    for level, (height, width) in enumerate(shapes):
        points = origins + offsets[:, :, level] / origins.new_tensor([width, height])
        source = maps[level].unflatten(2, (height, width))
        sampled = F.grid_sample(source, (2 * points - 1).transpose(1, 2), align_corners=False)
        sums.append((sampled * weights[:, None, :, level].transpose(2, 3)).sum(2))
    return sum(sums[1:], sums[0]).unflatten(0, (len(values), -1)).permute(0, 3, 1, 2)


def sample_with_embedding_bag(
    values: Tensor, shapes: LevelShapes, offsets: Tensor, weights: Tensor
) -> Tensor:
    """Compute `sample_with_grid`, with the same arguments, as one weighted lookup.

    It reads each point's four neighbors and never stores the samples. On a CPU, its forward pass is
    several times faster, but its backward pass is slower.
    """
    batch, _, heads, dim = values.shape
    # Zero padding, one cell before and two after, represents all positions outside a level.
    levels = values.split([h * w for h, w in shapes], 1)
    padded = [
        F.pad(level.unflatten(1, shape), (0, 0, 0, 0, 1, 2, 1, 2)).flatten(1, 2)
        for level, shape in zip(levels, shapes, strict=True)
    ]
    table = torch.cat(padded, 1)

    def repeat_per_point(per_level: Sequence[int]) -> Tensor:
        """Expand one value `per_level` to int32 [heads · levels · POINT_COUNT]."""
        return (
            torch.tensor(per_level, dtype=torch.int32).repeat_interleave(POINT_COUNT).repeat(heads)
        )

    height, width = (repeat_per_point(sides) for sides in zip(*shapes, strict=True))
    start = repeat_per_point(
        [sum(x.shape[1] for x in padded[:level]) for level in range(len(shapes))]
    )
    origins, offsets, weights = (
        compute_cell_centers(shapes, values),
        offsets.flatten(2, 4),
        weights.flatten(2),
    )
    x, y = (
        torch.minimum(origins[:, axis, None] * side + 0.5 + offsets[..., axis], side + 1)
        .clamp_(min=0)
        .nan_to_num_()
        for axis, side in enumerate([width, height])
    )
    cell = y.int() * (width + 3) + x.int() + start
    cell += torch.arange(batch, dtype=torch.int32)[:, None, None] * table.shape[1]
    head = torch.arange(heads, dtype=torch.int32).repeat_interleave(len(shapes) * POINT_COUNT)
    top_index, x, bottom_weight = cell * heads + head, x.frac_(), weights * y.frac_()
    top_weight, bottom_index = weights - bottom_weight, top_index + (width + 3) * heads
    corners = [
        (top_index, top_weight - top_weight * x),
        (top_index + heads, top_weight * x),
        (bottom_index, bottom_weight - bottom_weight * x),
        (bottom_index + heads, bottom_weight * x),
    ]
    bag_shape = (-1, len(shapes) * POINT_COUNT)
    indices, corner_weights = (
        torch.cat([c.view(bag_shape) for c in part], 1) for part in zip(*corners, strict=True)
    )
    return F.embedding_bag(
        indices, table.view(-1, dim), per_sample_weights=corner_weights, mode="sum"
    ).view_as(values)


class DeformableAttention(nn.Module):
    """Deformable self-attention with its residual connection and post-norm."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.offsets = nn.Linear(dim, heads * LEVEL_COUNT * POINT_COUNT * 2)
        self.weights = nn.Linear(dim, heads * LEVEL_COUNT * POINT_COUNT)
        self.v, self.out = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.norm = nn.LayerNorm(dim)
        # Each head's initial points are equally weighted, along one direction per head.
        for parameter in self.offsets.weight, *self.weights.parameters():
            nn.init.zeros_(parameter)
        angles = torch.arange(heads, device="cpu") * 2 * math.pi / heads
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], -1), math.inf)
        steps = torch.arange(1, POINT_COUNT + 1, device="cpu").repeat(LEVEL_COUNT)[:, None]
        self.offsets.bias = nn.Parameter((directions[:, None] * steps).flatten())

    def forward(self, x: Tensor, position: Tensor, shapes: LevelShapes) -> Tensor:
        """Update `x` [B, M, C], the concatenated cells of levels whose sizes are `shapes`.

        `position` [M, C] is each cell's position encoding.
        """
        query = x + position
        offsets = self.offsets(query).unflatten(2, (self.heads, LEVEL_COUNT, POINT_COUNT, 2))
        # `softmax` takes six times as long on such a short dimension.
        weights = self.weights(query).unflatten(2, (self.heads, -1)).float()
        weights = (weights - weights.detach().amax(-1, keepdim=True)).exp()
        weights = weights / weights.sum(-1, keepdim=True)
        values = self.v(x).unflatten(2, (self.heads, -1))
        is_cpu_inference = x.is_cpu and not (self.training or torch.compiler.is_compiling())
        sample_values = sample_with_embedding_bag if is_cpu_inference else sample_with_grid
        attended = sample_values(
            values, shapes, offsets, weights.unflatten(3, (LEVEL_COUNT, POINT_COUNT))
        )
        return self.norm(x + self.out(attended.flatten(2)))
