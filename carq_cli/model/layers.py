"""Transformer layers that the encoders and the decoder share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model.attention import compute_attention

# The FFN's hidden activations for this many rows fit in a CPU's cache.
MAX_ROWS_PER_CHUNK = 1024


def build_mlp(*widths: int) -> nn.Sequential:
    """Return linear layers with ReLUs between them. `widths` are the sizes, input to output."""
    layers: list[nn.Module] = []
    for index in range(1, len(widths)):
        layers += [nn.Linear(widths[index - 1], widths[index]), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def create_embeddings(count: int, dim: int) -> nn.Parameter:
    """Return a parameter [count, dim], initialized from a standard normal distribution."""
    # On the meta device, where checkpoints are loaded, `randn` spends a second importing SymPy.
    return nn.Parameter(torch.randn(count, dim, device="cpu"))


def compute_sine_positions(like: Tensor) -> Tensor:
    """Return DETR's absolute position encodings [H·W, C] for the map `like` [..., C, H, W]."""
    dim, height, width = like.shape[-3:]
    periods = 10000 ** (torch.arange(dim // 4, device=like.device) / (dim // 4))

    def encode_axis(length: int) -> Tensor:
        """Return interleaved sines and cosines [length, C/2] of the positions along one axis."""
        position = torch.arange(1, length + 1, device=like.device) / (length + 1e-6)
        angles = 2 * math.pi * position[:, None] / periods
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    rows, columns = (
        encode_axis(height)[:, None].expand(-1, width, -1),
        encode_axis(width).expand(height, -1, -1),
    )
    return torch.cat([rows, columns], -1).flatten(0, 1).to(like.dtype)


def compute_relative_logits(q: Tensor, table: Tensor) -> Tensor:
    """Return `q[i] · table[N − 1 − i + j]` for every i and j, without a vector per pair.

    `q` is [B, heads, N, d], `table` is [heads, L, d], and the result is [B, heads, N, L − N + 1].
    """
    count, length = q.shape[2], table.shape[1]
    logits = q @ table.transpose(1, 2)
    if count == 1:
        return logits
    # Viewing rows of length L as rows of length L − 1 shifts each row one more step right.
    flat = logits.flatten(2)[..., count - 1 : count - 1 + count * (length - 1)]
    return flat.unflatten(2, (count, length - 1))[..., : length - count + 1]


class Attention(nn.Module):
    """Multi-head attention with its residual connection and post-norm."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Linear(dim, dim) for _ in range(4))
        self.norm = nn.LayerNorm(dim)

    def split_heads(self, x: Tensor) -> Tensor:
        """Reshape `x` from [..., N, C] to [..., heads, N, d]."""
        return x.unflatten(-1, (self.heads, -1)).transpose(-2, -3)

    def forward(
        self,
        x: Tensor,
        position: Tensor,
        keys: Tensor,
        values: Tensor,
        bias: Tensor | None = None,
        relative: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Update `x` [B, N, C] by attention over `keys` and `values` [B, M, C].

        `position` is added to `x` to form the queries, and `bias` to the logits [B, heads, N, M].
        `relative` holds the table E [L, C] of relative positions and each key's index j [M].
        """
        q = self.split_heads(self.q(x + position))
        if relative is not None:
            table, index = relative
            logits = compute_relative_logits(q / math.sqrt(q.shape[-1]), self.split_heads(table))
            logits = logits.gather(-1, index.expand(*logits.shape[:-1], -1))
            bias = logits if bias is None else logits + bias
        k, v = self.split_heads(self.k(keys)), self.split_heads(self.v(values))
        if bias is None and q.is_cpu and q.dtype == torch.bfloat16 and not torch.is_grad_enabled():
            attended = compute_attention(q, k, v)
        else:
            bias = None if bias is None else bias.to(q.dtype)
            attended = F.scaled_dot_product_attention(q, k, v, bias)
        return self.norm(x + self.out(attended.transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    """The FFN with its residual connection and post-norm."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.mlp = build_mlp(dim, hidden, dim)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor) -> Tensor:
        """Update `x` [B, N, C]. Inference on a CPU runs in chunks of rows that fit the cache."""
        if x.is_cpu and not self.training and x.shape[1] > MAX_ROWS_PER_CHUNK:
            return torch.cat([self(rows) for rows in x.split(MAX_ROWS_PER_CHUNK, 1)], 1)
        return self.norm(x + self.mlp(x))
