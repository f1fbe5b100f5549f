"""The memory encoder, the memory attention, and their position encodings."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model.attention import compute_attention
from carq_cli.model.dense import Dense
from carq_cli.model.sam2.layers import EMBED_DIM, apply_convolution

MEMORY_DIM = 64


def compute_frequencies(count: int, device: torch.device) -> Tensor:
    """Return `count` angular frequencies that fall geometrically from 1 towards 1/10,000."""
    return (torch.arange(count, device=device) * (-math.log(10000) / count)).exp()


def _broadcast_axes(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """Expand encodings of columns `x` and rows `y` [..., S, C] to the grid [..., S, S, C]."""
    return torch.broadcast_tensors(x[..., None, :, :], y[..., :, None, :])


def compute_sine_encoding(x: Tensor, y: Tensor, dim: int) -> Tensor:
    """Return [..., S, S, dim] for columns `x` and rows `y` [..., S], as fractions of the image."""
    frequencies = 2 * torch.pi * compute_frequencies(dim // 4, x.device)
    angles = (axis[..., None] * frequencies for axis in (x, y))
    encodings = (torch.stack([a.sin(), a.cos()], -1).flatten(-2) for a in angles)
    return torch.cat(_broadcast_axes(*encodings)[::-1], -1)


def compute_rotary_encoding(x: Tensor, y: Tensor) -> Tensor:
    """Return interleaved cosines and sines [..., S, S, 256] for columns and rows in tokens."""
    angles = (axis[..., None] * compute_frequencies(EMBED_DIM // 4, x.device) for axis in (x, y))
    encodings = (torch.stack([a.cos(), a.sin()], -1).flatten(-2) for a in angles)
    return torch.cat(_broadcast_axes(*encodings), -1)


def apply_rotary_encoding(x: Tensor, encoding: Tensor) -> Tensor:
    """Rotate each pair of channels of `x` [B, N, 256] by `encoding` [B or 1, N, 256]."""
    pairs, rotations = (
        torch.view_as_complex(t.float().unflatten(2, (-1, 2))) for t in (x, encoding)
    )
    return torch.view_as_real(pairs * rotations).flatten(2).to(x.dtype)


class RotaryAttention(nn.Module):
    def __init__(self, source_dim: int) -> None:
        super().__init__()
        self.q_proj, self.o_proj = Dense(EMBED_DIM, EMBED_DIM), Dense(EMBED_DIM, EMBED_DIM)
        self.k_proj, self.v_proj = Dense(source_dim, EMBED_DIM), Dense(source_dim, EMBED_DIM)

    def forward(
        self, x: Tensor, rotary: Tensor, keys: Tensor, key_rotary: Tensor, values: Tensor
    ) -> Tensor:
        """Return single-head attention [B, N, 256] of `x` over `keys` and `values`.

        `rotary` and `key_rotary` are the rotary position encodings of `x` and `keys`.
        """
        queries = apply_rotary_encoding(self.q_proj(x), rotary)
        keys = apply_rotary_encoding(self.k_proj(keys), key_rotary)
        # Attention weights sum to 1, so the 64-channel values can be projected after averaging.
        return self.o_proj(self.v_proj(compute_attention(queries, keys, values)))


class MemoryLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn = RotaryAttention(EMBED_DIM)
        self.cross_attn_image = RotaryAttention(MEMORY_DIM)
        self.linear1, self.linear2 = Dense(EMBED_DIM, 2048, "relu"), Dense(2048, EMBED_DIM)
        self.layer_norm1, self.layer_norm2, self.layer_norm3 = (
            nn.LayerNorm(EMBED_DIM) for _ in range(3)
        )

    def forward(self, x: Tensor, rotary: Tensor, *memory: Tensor) -> Tensor:
        """Apply self-attention, cross-attention to `memory` and an MLP to `x` [B, N, 256].

        `rotary` is the position encoding of `x`. `memory` is the keys, their rotary encoding and
        the values.
        """
        normed = self.layer_norm1(x)
        x = x + self.self_attn(normed, rotary, normed, rotary, normed)
        x = x + self.cross_attn_image(self.layer_norm2(x), rotary, *memory)
        return x + self.linear2(self.linear1(self.layer_norm3(x)))


class MemoryAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MemoryLayer() for _ in range(4))
        self.layer_norm = nn.LayerNorm(EMBED_DIM)

    def forward(
        self, x: Tensor, rotary: Tensor, keys: Tensor, key_rotary: Tensor, values: Tensor
    ) -> Tensor:
        """Condition the tokens `x` [B, N, 256] on the memory's `keys` and `values` [B, M, 64]."""
        for layer in self.layers:
            x = layer(x, rotary, keys, key_rotary, values)
        return self.layer_norm(x)


class DownsamplingBlock(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, 4 * in_channels, 3, 2, 1)
        self.layer_norm = nn.LayerNorm(4 * in_channels, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        """Downsample `x` [B, H, W, C] to [B, H/2, W/2, 4C] by convolution, norm and GELU."""
        return F.gelu(self.layer_norm(apply_convolution(self.conv, x)))


class ConvNextBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.depthwise_conv = nn.Conv2d(EMBED_DIM, EMBED_DIM, 7, padding=3, groups=EMBED_DIM)
        self.layer_norm = nn.LayerNorm(EMBED_DIM, 1e-6)
        self.pointwise_conv1 = Dense(EMBED_DIM, 1024, "gelu")
        self.pointwise_conv2 = Dense(1024, EMBED_DIM)
        self.scale = nn.Parameter(torch.empty(EMBED_DIM))

    def forward(self, x: Tensor) -> Tensor:
        """Apply the residual ConvNeXt block to `x` [B, H, W, 256], keeping its shape."""
        mixed = self.layer_norm(apply_convolution(self.depthwise_conv, x))
        return x + self.scale * self.pointwise_conv2(self.pointwise_conv1(mixed))


class MemoryEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        steps = nn.Sequential(*(DownsamplingBlock(4**step) for step in range(4)))
        final_conv = Dense(EMBED_DIM, EMBED_DIM)
        self.mask_downsampler = nn.ModuleDict({"layers": steps, "final_conv": final_conv})
        self.feature_projection = Dense(EMBED_DIM, EMBED_DIM)
        blocks = nn.Sequential(ConvNextBlock(), ConvNextBlock())
        self.memory_fuser = nn.ModuleDict({"layers": blocks})
        self.projection = Dense(EMBED_DIM, MEMORY_DIM)

    def forward(self, features: Tensor, masks: Tensor) -> Tensor:
        """Fuse `features` [B, S, S, 256] and probabilities [B, 16S, 16S] into [B, S, S, 64]."""
        x = self.mask_downsampler["layers"]((20 * masks[..., None] - 10).to(features.dtype))
        x = self.mask_downsampler["final_conv"](x) + self.feature_projection(features)
        return self.projection(self.memory_fuser["layers"](x))
