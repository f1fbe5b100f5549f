"""Layers that SAM's modules share."""

import torch
from torch import Tensor, nn

EMBED_DIM = 256


class LearnedTokens(nn.Module):
    """An embedding table [token_count, 256]."""

    def __init__(self, token_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(token_count, EMBED_DIM))


def apply_convolution(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply a `layer` that takes [B, C, H, W] to the feature map `x` [B, H, W, C]."""
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
