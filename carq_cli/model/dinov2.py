"""DINOv2 (Oquab et al., 2023): a vision transformer whose patch features match across images.

The tests compare its output with that of `transformers`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model.attention import compute_attention
from carq_cli.model.dense import Dense, FeedForward
from carq_cli.model.preprocessing import PIXEL_MEAN, PIXEL_STD

PATCH_SIZE = 14
"""Input pixels per side of a patch."""


class TransformerBlock(nn.Module):
    def __init__(self, dim: int, head_count: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim, 1e-6), nn.LayerNorm(dim, 1e-6)
        self.query, self.key, self.value, self.output = (Dense(dim, dim) for _ in range(4))
        self.mlp = FeedForward(dim, 4 * dim, dim, activation="gelu")
        self.layer_scale1, self.layer_scale2 = (nn.Parameter(torch.empty(dim)) for _ in range(2))
        self.head_count = head_count

    def forward(self, x: Tensor) -> Tensor:
        """Apply residual self-attention and an MLP to the tokens `x` [B, N, C]."""
        normed = self.norm1(x)
        queries, keys, values = (
            layer(normed).unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = compute_attention(queries, keys, values).transpose(1, 2).flatten(2)
        x = x.addcmul(self.output(attended), self.layer_scale1)
        return x.addcmul_(self.mlp(self.norm2(x)), self.layer_scale2)


class Dinov2(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        num_hidden_layers: int,
        image_size: int,
        **_: object,
    ) -> None:
        """Takes the keys of a checkpoint's `config.json`."""
        super().__init__()
        self.dim, self.trained_side = hidden_size, image_size // PATCH_SIZE
        self.cls_token = nn.Parameter(torch.empty(hidden_size))
        self.position_embeddings = nn.Parameter(torch.empty(1 + self.trained_side**2, hidden_size))
        self.patch_embeddings = Dense(3 * PATCH_SIZE**2, hidden_size)
        self.blocks = nn.Sequential(
            *(TransformerBlock(hidden_size, num_attention_heads) for _ in range(num_hidden_layers))
        )
        self.layernorm = nn.LayerNorm(hidden_size, 1e-6)
        self.pixel_mean = nn.Buffer(torch.tensor(PIXEL_MEAN), persistent=False)
        self.pixel_std = nn.Buffer(torch.tensor(PIXEL_STD), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.cls_token.device

    def forward(self, images: Tensor) -> Tensor:
        """Return the float32 patch features [B, R, C, dim] of RGB uint8 `images` [B, 14R, 14C, 3].

        The features are the output of the last layer norm, and do not have unit length.
        """
        return self.encode_images(images)[1]

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class tokens [B, dim] of `images`, and the patch features of `forward`."""
        rows, columns = images.shape[1] // PATCH_SIZE, images.shape[2] // PATCH_SIZE
        pixels = ((images - self.pixel_mean) / self.pixel_std).to(self.cls_token.dtype)
        patches = pixels.reshape(len(images), rows, PATCH_SIZE, columns, PATCH_SIZE, 3)
        patches = patches.permute(0, 1, 3, 5, 2, 4).reshape(len(images), rows * columns, -1)
        tokens = self.patch_embeddings(patches) + self._resize_positions(rows, columns)
        class_token = (self.cls_token + self.position_embeddings[0]).expand(len(images), 1, -1)
        tokens = self.layernorm(self.blocks(torch.cat([class_token, tokens], 1))).float()
        return tokens[:, 0], tokens[:, 1:].unflatten(1, (rows, columns))

    def _resize_positions(self, rows: int, columns: int) -> Tensor:
        """Return the position embeddings [rows · columns, dim] of a grid of patches."""
        grid = self.position_embeddings[1:].T.reshape(1, -1, self.trained_side, self.trained_side)
        resized = F.interpolate(grid.float(), (rows, columns), mode="bicubic")
        return resized[0].flatten(1).T.to(grid.dtype)
