"""The image encoder: Hiera (Ryali et al., 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model.attention import compute_attention
from carq_cli.model.dense import Dense, FeedForward
from carq_cli.model.sam2.layers import apply_convolution


def apply_max_pool(x: Tensor) -> Tensor:
    """Return the maximum over 2×2 blocks of `x` [B, H, W, C]."""
    x = torch.maximum(x[:, ::2], x[:, 1::2])
    return torch.maximum(x[:, :, ::2], x[:, :, 1::2])


def partition_windows(x: Tensor, count: int) -> Tensor:
    """Split `x` [B, S, S, C] into windows [B · count², S / count, S / count, C]."""
    return x.unflatten(2, (count, -1)).unflatten(1, (count, -1)).transpose(2, 3).flatten(0, 2)


class WindowAttention(nn.Module):
    def __init__(self, in_dim: int, dim: int, head_count: int, window: int | None) -> None:
        """A `window` of None is global attention. If `dim` exceeds `in_dim`, queries are pooled."""
        super().__init__()
        self.qkv, self.proj = Dense(in_dim, 3 * dim), Dense(dim, dim)
        self.head_count, self.window, self.pools_queries = head_count, window, in_dim != dim

    def forward(self, x: Tensor) -> Tensor:
        """Apply self-attention within each window of `x` [B, S, S, C]. Pooling halves S."""
        batch_size, side, _, _ = x.shape
        window = self.window or side
        count = -(-side // window)
        if count * window == side:
            qkv = self.qkv(partition_windows(x, count))
        else:
            # The input is padded with zeros, and the projection of a zero is the bias.
            padded = x.new_empty(batch_size, count * window, count * window, len(self.qkv.bias))
            padded[:, side:] = padded[:, :side, side:] = self.qkv.bias
            padded[:, :side, :side] = self.qkv(x)
            qkv = partition_windows(padded, count)
        queries, keys, values = qkv.chunk(3, 3)
        if self.pools_queries:
            queries, side, window = apply_max_pool(queries), side // 2, window // 2
        if count == 1:
            queries, window = queries[:, :side, :side], side
        heads = (
            x.flatten(1, 2).unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for x in (queries, keys, values)
        )
        x = compute_attention(*heads).transpose(1, 2)
        x = x.reshape(batch_size, count, count, window, window, -1).transpose(2, 3)
        x = x.reshape(batch_size, count * window, count * window, -1)
        return self.proj(x[:, :side, :side])


class HieraBlock(nn.Module):
    def __init__(self, in_dim: int, dim: int, head_count: int, window: int | None) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(in_dim, 1e-6)
        self.attn = WindowAttention(in_dim, dim, head_count, window)
        self.proj = Dense(in_dim, dim) if in_dim != dim else None
        self.layer_norm2 = nn.LayerNorm(dim, 1e-6)
        self.mlp = FeedForward(dim, 4 * dim, dim, activation="gelu")

    def forward(self, x: Tensor) -> Tensor:
        """Apply residual attention and an MLP to `x` [B, S, S, C]. If C grows, S is halved."""
        normed = self.layer_norm1(x)
        x = self.attn(normed).add_(apply_max_pool(self.proj(normed)) if self.proj else x)
        return self.mlp(self.layer_norm2(x)).add_(x)


class Hiera(nn.Module):
    def __init__(
        self,
        blocks_per_stage: Sequence[int],
        embed_dim_per_stage: Sequence[int],
        num_attention_heads_per_stage: Sequence[int],
        window_size_per_stage: Sequence[int],
        global_attention_blocks: Sequence[int],
        window_positional_embedding_background_size: Sequence[int],
        **_: object,
    ) -> None:
        """Takes the `backbone_config` of a checkpoint."""
        super().__init__()
        self.stage_dims = dims = embed_dim_per_stage
        windows, background = window_size_per_stage, window_positional_embedding_background_size
        self.patch_embed = nn.ModuleDict({"projection": nn.Conv2d(3, dims[0], 7, 4, 3)})
        self.pos_embed = nn.Parameter(torch.empty(1, dims[0], *background))
        self.pos_embed_window = nn.Parameter(torch.empty(1, dims[0], windows[0], windows[0]))
        self.blocks, self.stage_ends = nn.ModuleList(), []
        for stage, block_count in enumerate(blocks_per_stage):
            for block in range(block_count):
                input_stage = stage - 1 if stage and not block else stage
                is_global = len(self.blocks) in global_attention_blocks
                window = None if is_global else windows[input_stage]
                head_count = num_attention_heads_per_stage[stage]
                self.blocks.append(HieraBlock(dims[input_stage], dims[stage], head_count, window))
            self.stage_ends.append(self.blocks[-1])
        self._position_cache: dict[int, Tensor] = {}

    def _get_position_embedding(self, side: int) -> Tensor:
        """Return the embedding [1, side, side, C]: a resized background plus a tiled window."""
        if side not in self._position_cache:
            background = F.interpolate(self.pos_embed.float(), side, mode="bicubic")
            repeats = side // self.pos_embed_window.shape[2]
            embedding = background + self.pos_embed_window.tile(repeats, repeats)
            embedding = embedding.permute(0, 2, 3, 1).contiguous()
            self._position_cache[side] = embedding.to(self.pos_embed.dtype)
        return self._position_cache[side]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return maps at strides 4, 8, 16 and 32 of normalised `images` [B, 32n, 32n, 3]."""
        x = apply_convolution(self.patch_embed["projection"], images)
        x, stages = x + self._get_position_embedding(x.shape[1]), []
        for block in self.blocks:
            x = block(x)
            if block in self.stage_ends:
                stages.append(x)
        return stages
