"""The prompt encoder and the mask decoder."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model.attention import compute_attention
from carq_cli.model.dense import Dense, FeedForward
from carq_cli.model.sam2.layers import (
    EMBED_DIM,
    LearnedTokens,
    apply_convolution,
)

HEAD_COUNT = 8
NEGATIVE_LABEL, POSITIVE_LABEL, TOP_LEFT_LABEL, BOTTOM_RIGHT_LABEL, PADDING_LABEL = range(5)


class PromptEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shared_embedding = nn.ParameterDict({"positional_embedding": torch.empty(2, 128)})
        self.point_embed = LearnedTokens(4)
        self.not_a_point_embed, self.no_mask_embed = LearnedTokens(1), LearnedTokens(1)
        self.mask_embed = nn.ModuleDict(
            {
                "conv1": nn.Conv2d(1, 4, 2, 2),
                "layer_norm1": nn.LayerNorm(4, 1e-6),
                "conv2": nn.Conv2d(4, 16, 2, 2),
                "layer_norm2": nn.LayerNorm(16, 1e-6),
                "conv3": Dense(16, EMBED_DIM),
            }
        )

    def encode_positions(self, coordinates: Tensor) -> Tensor:
        """Return Fourier features [..., 256] of x and y [..., 2], as fractions of the image."""
        frequencies = self.shared_embedding["positional_embedding"]
        angles = 2 * math.pi * (2 * coordinates - 1) @ frequencies.float()
        return torch.cat([angles.sin(), angles.cos()], -1).to(frequencies.dtype)

    def encode_points(self, points: Tensor) -> Tensor:
        """Return tokens [B, P, 256] of `points` [B, P, 3]: x, y and one of the labels above."""
        labels = points[..., 2].long()
        embeddings = torch.cat([self.point_embed.weight, self.not_a_point_embed.weight])
        positions = self.encode_positions(points[..., :2]) * (labels != PADDING_LABEL)[..., None]
        return positions + embeddings[labels]

    def encode_masks(self, masks: Tensor) -> Tensor:
        """Return the dense embedding [B, S, S, 256] of `masks` [B, 4S, 4S, 1]."""
        layers = self.mask_embed
        x = F.gelu(layers["layer_norm1"](apply_convolution(layers["conv1"], masks)))
        x = F.gelu(layers["layer_norm2"](apply_convolution(layers["conv2"], x)))
        return layers["conv3"](x)


class TokenAttention(nn.Module):
    def __init__(self, inner_dim: int = EMBED_DIM // 2) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (Dense(EMBED_DIM, inner_dim) for _ in range(3))
        self.o_proj = Dense(inner_dim, EMBED_DIM)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return multi-head attention [B, Q, 256] of `queries` over `keys` and `values`."""
        projected = self.q_proj(queries), self.k_proj(keys), self.v_proj(values)
        heads = (x.unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2) for x in projected)
        return self.o_proj(compute_attention(*heads).transpose(1, 2).flatten(2))


class TwoWayBlock(nn.Module):
    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self.is_first, self.self_attn = is_first, TokenAttention(EMBED_DIM)
        self.cross_attn_token_to_image = TokenAttention()
        self.cross_attn_image_to_token = TokenAttention()
        self.mlp = FeedForward(EMBED_DIM, 2048, EMBED_DIM)
        self.layer_norm1, self.layer_norm2, self.layer_norm3, self.layer_norm4 = (
            nn.LayerNorm(EMBED_DIM) for _ in range(4)
        )

    def forward(
        self, x: Tensor, image: Tensor, prompt: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the tokens `x` [B, N, 256] and `image` [B, S·S, 256], each attending to the other.

        `prompt` and `positions` are their respective position encodings.
        """
        if self.is_first:
            x = self.self_attn(x, x, x)
        else:
            x = x + self.self_attn(x + prompt, x + prompt, x)
        x, image_keys = self.layer_norm1(x), image + positions
        x = self.layer_norm2(x + self.cross_attn_token_to_image(x + prompt, image_keys, image))
        x = self.layer_norm3(x + self.mlp(x))
        image = image + self.cross_attn_image_to_token(image_keys, x + prompt, x)
        return x, self.layer_norm4(image)


class TwoWayTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([TwoWayBlock(is_first=True), TwoWayBlock(is_first=False)])
        self.final_attn_token_to_image = TokenAttention()
        self.layer_norm_final_attn = nn.LayerNorm(EMBED_DIM)

    def forward(self, prompt: Tensor, image: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `prompt` tokens and `image` tokens after attention in both directions.

        `prompt` is [B, N, 256] and `image` [B, S·S, 256]. `positions` encodes the image's grid.
        """
        x = prompt
        for layer in self.layers:
            x, image = layer(x, image, prompt, positions)
        x = x + self.final_attn_token_to_image(x + prompt, image + positions, image)
        return self.layer_norm_final_attn(x), image


class DecoderOutput(NamedTuple):
    """Four candidate masks per image: one for an unambiguous prompt, then three alternatives."""

    logits: Tensor
    """[B, 4, 4S, 4S]."""
    predicted_ious: Tensor
    """[B, 4]."""
    object_logits: Tensor
    """[B]. Positive where the object is visible."""
    mask_tokens: Tensor
    """[B, 4, 256]."""


class MaskDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.obj_score_token, self.iou_token = LearnedTokens(1), LearnedTokens(1)
        self.mask_tokens = LearnedTokens(4)
        self.transformer = TwoWayTransformer()
        self.conv_s0, self.conv_s1 = Dense(EMBED_DIM, 32), Dense(EMBED_DIM, 64)
        self.upscale_conv1 = nn.ConvTranspose2d(EMBED_DIM, 64, 2, 2)
        self.upscale_layer_norm = nn.LayerNorm(64, 1e-6)
        self.upscale_conv2 = nn.ConvTranspose2d(64, 32, 2, 2)
        hidden_dims = [EMBED_DIM] * 3
        self.output_hypernetworks_mlps = nn.ModuleList(
            FeedForward(*hidden_dims, 32) for _ in range(4)
        )
        self.iou_prediction_head = FeedForward(*hidden_dims, 4)
        self.pred_obj_score_head = FeedForward(*hidden_dims, 1)

    def forward(
        self, stride4: Tensor, stride8: Tensor, embedding: Tensor, positions: Tensor, prompt: Tensor
    ) -> DecoderOutput:
        """Predict four masks per image from `embedding` [B, S, S, 256] and the `prompt` tokens.

        `positions` encodes the embedding's grid. `stride4` and `stride8` are the skip connections
        for upsampling.
        """
        tables = self.obj_score_token, self.iou_token, self.mask_tokens
        output_tokens = torch.cat([table.weight for table in tables]).expand(len(prompt), -1, -1)
        x, image = self.transformer(
            torch.cat([output_tokens, prompt], 1), embedding.flatten(1, 2), positions
        )
        image = apply_convolution(self.upscale_conv1, image.view(embedding.shape)) + stride8
        image = F.gelu(self.upscale_layer_norm(image))
        image = F.gelu(apply_convolution(self.upscale_conv2, image) + stride4)
        kernels = [mlp(x[:, 2 + i]) for i, mlp in enumerate(self.output_hypernetworks_mlps)]
        logits = torch.stack(kernels, 1) @ image.flatten(1, 2).mT
        return DecoderOutput(
            logits.unflatten(2, stride4.shape[1:3]).float(),
            self.iou_prediction_head(x[:, 1]).float().sigmoid(),
            self.pred_obj_score_head(x[:, 0])[:, 0].float(),
            x[:, 2:6],
        )
