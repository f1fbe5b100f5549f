"""SAM 2.1's stages: encode images, attend to memory, decode masks, and encode memory.

Every stage takes a batch with one object per image, and S is an image's side in tokens. No stage
reads a tensor's values or copies from the host, so each can be captured as a CUDA graph.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from carq_cli.model.dense import Dense, FeedForward
from carq_cli.model.preprocessing import PIXEL_MEAN, PIXEL_STD
from carq_cli.model.sam2.decoder import DecoderOutput, MaskDecoder, PromptEncoder
from carq_cli.model.sam2.hiera import Hiera
from carq_cli.model.sam2.layers import EMBED_DIM, apply_convolution
from carq_cli.model.sam2.memory import (
    MEMORY_DIM,
    MemoryAttention,
    MemoryEncoder,
    compute_frequencies,
    compute_rotary_encoding,
    compute_sine_encoding,
)

TOKEN_STRIDE = 16
"""Input pixels per side of a token."""
MAX_MEMORY_AGE, MAX_POINTER_AGE = 6, 15
"""How many frames back the model was trained to read memories, and object pointers."""


class FeaturePyramid(NamedTuple):
    stride4: Tensor
    """[B, 4S, 4S, 32]."""
    stride8: Tensor
    """[B, 2S, 2S, 64]."""
    stride16: Tensor
    """[B, S, S, 256]."""


class MemoryBatch(NamedTuple):
    """T memory slots and P object pointers for each of B objects."""

    features: Tensor
    """[B, T, M, M, 64], from `Sam2.encode_memory`. Each slot spans an image, whatever M is."""
    offsets: Tensor
    """[B, T, 2]: the x and y by which each slot is shifted, as fractions of the image."""
    ages: Tensor
    """[B, T]: from 1 to `MAX_MEMORY_AGE`, or 0 for a prompted frame."""
    pointers: Tensor
    """[B, P, 256]."""
    pointer_ages: Tensor
    """[B, P], in frames."""


class Sam2(nn.Module):
    def __init__(self, backbone_config: Mapping[str, Any]) -> None:
        super().__init__()
        self.backbone = Hiera(**backbone_config)
        self.neck = nn.ModuleList(Dense(dim, EMBED_DIM) for dim in self.backbone.stage_dims[::-1])
        self.prompt_encoder, self.mask_decoder = PromptEncoder(), MaskDecoder()
        self.memory_encoder, self.memory_attention = MemoryEncoder(), MemoryAttention()
        self.mask_downsample = nn.Conv2d(1, 1, 4, 4)
        self.object_pointer_proj = FeedForward(*[EMBED_DIM] * 4)
        self.temporal_positional_encoding_projection_layer = Dense(EMBED_DIM, MEMORY_DIM)
        self.memory_temporal_positional_encoding = nn.Parameter(
            torch.empty(MAX_MEMORY_AGE + 1, MEMORY_DIM)
        )
        self.no_memory_embedding = nn.Parameter(torch.empty(EMBED_DIM))
        self.pixel_mean = nn.Buffer(torch.tensor(PIXEL_MEAN), persistent=False)
        self.pixel_std = nn.Buffer(torch.tensor(PIXEL_STD), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.no_memory_embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.no_memory_embedding.dtype

    def encode_images(self, images: Tensor) -> FeaturePyramid:
        """Encode RGB uint8 `images` [B, 16S, 16S, 3], where S is even."""
        stages = self.backbone(((images - self.pixel_mean) / self.pixel_std).to(self.dtype))
        stride32, stride16, stride8, stride4 = (
            conv(x) for conv, x in zip(self.neck, stages[::-1], strict=True)
        )
        upsampled = stride32[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
        return FeaturePyramid(
            self.mask_decoder.conv_s0(stride4),
            self.mask_decoder.conv_s1(stride8),
            stride16 + upsampled.reshape(stride16.shape),
        )

    def embed_without_memory(self, features: Tensor) -> Tensor:
        """Return the decoder's input for stride-16 `features` of objects that have no memory."""
        return features + self.no_memory_embedding + self.prompt_encoder.no_mask_embed.weight

    def embed_masks(self, features: Tensor, masks: Tensor) -> Tensor:
        """Return the decoder's input for `masks` [B, 16S, 16S], from 0 to 1, as prompts."""
        downsampled = apply_convolution(self.mask_downsample, masks[..., None].to(self.dtype))
        return features + self.prompt_encoder.encode_masks(downsampled)

    def attend_to_memory(self, features: Tensor, memory: MemoryBatch) -> Tensor:
        """Return the decoder's input for stride-16 `features`, conditioned on `memory`."""
        side, memory_side = features.shape[1], memory.features.shape[2]
        axis = torch.arange(side, device=self.device)[None].float()
        memory_axis = (torch.arange(memory_side, device=self.device) + 0.5) / memory_side
        x, y = (side * (memory_axis + memory.offsets[..., None]) - 0.5).unbind(2)
        encodings = compute_sine_encoding((x + 1) / side, (y + 1) / side, MEMORY_DIM)
        temporal = self.memory_temporal_positional_encoding[memory.ages.long() - 1]
        encodings = (encodings.to(self.dtype) + temporal[:, :, None, None]).flatten(1, 3)

        # Each pointer is split into four tokens, which have a temporal encoding and no rotation.
        pointers = memory.pointers.view(len(features), -1, MEMORY_DIM)
        no_position = torch.zeros_like(pointers[..., :1], dtype=torch.float32)
        key_rotary = compute_rotary_encoding(x, y), compute_rotary_encoding(*[no_position] * 2)
        values = torch.cat([memory.features.flatten(1, 3), pointers], 1).to(self.dtype)
        keys = values + torch.cat([encodings, self._encode_pointer_ages(memory.pointer_ages)], 1)

        positions = compute_sine_encoding((axis + 1) / side, (axis + 1) / side, EMBED_DIM)
        conditioned = self.memory_attention(
            (features + 0.1 * positions.to(self.dtype)).flatten(1, 2),
            compute_rotary_encoding(axis, axis).flatten(1, 2),
            keys,
            torch.cat([encoding.flatten(1, 3) for encoding in key_rotary], 1),
            values,
        )
        return conditioned.view(features.shape) + self.prompt_encoder.no_mask_embed.weight

    def decode_masks(
        self, pyramid: FeaturePyramid, embedding: Tensor, points: Tensor
    ) -> DecoderOutput:
        """Return four candidate masks per image, with their scores, for the prompt `points`.

        `embedding` [B, S, S, 256] comes from `embed_without_memory`, `embed_masks` or
        `attend_to_memory`. `points` [B, P, 3] are x and y as fractions of the image, and a label.
        They end with at least one padding point.
        """
        side = embedding.shape[1]
        axis = (torch.arange(side, device=self.device) + 0.5) / side
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), 2).view(1, -1, 2)
        positions = self.prompt_encoder.encode_positions(grid)
        prompt = self.prompt_encoder.encode_points(points)
        return self.mask_decoder(pyramid.stride4, pyramid.stride8, embedding, positions, prompt)

    def encode_memory(
        self, features: Tensor, masks: Tensor, mask_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return memory features [B, S, S, 64] and object pointers [B, 256].

        `features` are at stride 16, `masks` [B, 16S, 16S] are probabilities, and `mask_tokens`
        [B, 256] are the decoder's for those masks.
        """
        return self.memory_encoder(features, masks), self.object_pointer_proj(mask_tokens)

    def _encode_pointer_ages(self, ages: Tensor) -> Tensor:
        """Return the temporal encoding [B, 4P, 64] of the tokens of pointers aged `ages` [B, P]."""
        frequencies = compute_frequencies(EMBED_DIM // 2, self.device)[::2, None].expand(-1, 2)
        angles = ages[..., None] / MAX_POINTER_AGE * frequencies.flatten()
        sines = torch.cat([angles.sin(), angles.cos()], 2).to(self.dtype)
        encoding = self.temporal_positional_encoding_projection_layer(sines)
        return encoding[:, :, None].expand(-1, -1, EMBED_DIM // MEMORY_DIM, -1).flatten(1, 2)
