"""The paper's family: Mask2Former's backbone and pixel decoder under the CAROQ decoder."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor, nn

from carq_cli.model.clip_network import ClipNetwork
from carq_cli.model.config import Count, ModelConfig
from carq_cli.model.deformable import LEVEL_COUNT, DeformableAttention, LevelShapes
from carq_cli.model.features import Features
from carq_cli.model.heads import upsample_like
from carq_cli.model.layers import FeedForward, build_mlp, compute_sine_positions, create_embeddings
from carq_cli.model.mask2former.backbones import PlainConvNet, Swin
from carq_cli.model.resnet import ResNet


class EncoderConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`ModelConfig.encoder` for this family. The defaults are the paper's ResNet-50 model."""

    backbone: Literal["resnet", "swin", "plain"] = "resnet"
    depths: tuple[Count, Count, Count, Count] = (3, 4, 6, 3)
    width: Count = 64
    swin_heads: Count = 3
    """The first stage's head count, which doubles at each later stage."""
    swin_window: Count = 7
    layers: Annotated[int, msgspec.Meta(ge=0)] = 6
    ffn: Count = 1024
    groups: Count = 32
    """The group count of the pixel decoder's group norms."""

    def build_backbone(self) -> ResNet | Swin | PlainConvNet:
        """Return the configured backbone, with random weights."""
        if self.backbone == "swin":
            return Swin(self.depths, self.width, self.swin_heads, self.swin_window)
        return (ResNet if self.backbone == "resnet" else PlainConvNet)(self.depths, self.width)


class DeformableLayer(nn.Module):
    """One layer of the pixel decoder's transformer encoder."""

    def __init__(self, dim: int, heads: int, ffn: int) -> None:
        super().__init__()
        self.self_attention = DeformableAttention(dim, heads)
        self.ffn = FeedForward(dim, ffn)

    def forward(self, x: Tensor, position: Tensor, shapes: LevelShapes) -> Tensor:
        """Update the cells `x` [B, M, C]. The parameters are `DeformableAttention.forward`'s."""
        return self.ffn(self.self_attention(x, position, shapes))


class PixelDecoder(nn.Module):
    """Mask2Former's multi-scale deformable encoder, followed by one FPN level at stride 4."""

    def __init__(
        self, channels: Sequence[int], dim: int, heads: int, encoder_config: EncoderConfig
    ) -> None:
        super().__init__()

        def build_conv_norm(in_channels: int, kernel: int, bias: bool) -> nn.Sequential:
            conv = nn.Conv2d(in_channels, dim, kernel, padding=kernel // 2, bias=bias)
            return nn.Sequential(conv, nn.GroupNorm(encoder_config.groups, dim))

        self.projections = nn.ModuleList(
            build_conv_norm(c, 1, True) for c in reversed(channels[1:])
        )
        self.level_positions = create_embeddings(LEVEL_COUNT, dim)
        self.layers = nn.ModuleList(
            DeformableLayer(dim, heads, encoder_config.ffn) for _ in range(encoder_config.layers)
        )
        self.lateral = build_conv_norm(channels[0], 1, False)
        self.output = build_conv_norm(dim, 3, False)
        self.mask_features = nn.Conv2d(dim, dim, 1)

    def forward(self, maps: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Return the levels, coarsest first, and the mask features, each [B, C, h, w].

        `maps` holds the backbone's C2 to C5.
        """
        grids = [project(x) for project, x in zip(self.projections, maps[:0:-1], strict=True)]
        shapes = [(grid.shape[2], grid.shape[3]) for grid in grids]
        x = torch.cat([grid.flatten(2).transpose(1, 2) for grid in grids], 1)
        position = torch.cat(
            [compute_sine_positions(grid) + self.level_positions[i] for i, grid in enumerate(grids)]
        )
        for layer in self.layers:
            x = layer(x, position, shapes)
        levels = [
            rows.unflatten(1, shape).permute(0, 3, 1, 2)
            for rows, shape in zip(x.split([h * w for h, w in shapes], 1), shapes, strict=True)
        ]
        fine = self.lateral(maps[0])
        finest = levels[-1].clone(memory_format=torch.channels_last)
        return levels, self.mask_features(self.output(fine + upsample_like(finest, fine)).relu())


class Mask2Former(ClipNetwork):
    """Mask2Former with the CAROQ decoder. Queries predict both things and stuff."""

    size_multiple = 32

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.categories)
        encoder_config = msgspec.convert(config.encoder, EncoderConfig)
        trunk = encoder_config.build_backbone()
        self.trunk = trunk
        self.pixel_decoder = PixelDecoder(trunk.channels, config.dim, config.heads, encoder_config)
        self.level_embedding = create_embeddings(LEVEL_COUNT, config.dim)
        self.mask_embedding = build_mlp(*[config.dim] * 4)

    def encode_images(self, images: Tensor) -> Features:
        """Return the levels, guides and mask features (T = 1) of RGB `images` [B, 3, H, W]."""
        images = self.normalize_images(images).contiguous(memory_format=torch.channels_last)
        levels, pixels = self.pixel_decoder(self.trunk(images))
        return Features(
            tuple(x + self.level_embedding[i, :, None, None] for i, x in enumerate(levels)),
            tuple(upsample_like(pixels.detach(), x) for x in levels),
            (pixels,),
        ).map_tensors(lambda x: x[:, None])
