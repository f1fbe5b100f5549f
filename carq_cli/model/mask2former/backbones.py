"""The Mask2Former family's backbones other than ResNet. Each gives maps at strides 4 to 32."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from carq_cli.errors import UsageError
from carq_cli.model.deformable import compute_cell_centers
from carq_cli.model.heads import build_conv_block


class Swin(nn.Module):
    """The Swin Transformer of `transformers`. `heads` is the first stage's head count."""

    def __init__(self, depths: Sequence[int], width: int, heads: int, window: int) -> None:
        super().__init__()
        try:
            from transformers import SwinBackbone, SwinConfig
        except ImportError as error:
            raise UsageError(
                "a Swin backbone needs transformers: install carq's `mask2former` extra"
            ) from error
        settings = {
            "embed_dim": width,
            "depths": list(depths),
            "num_heads": [heads << stage for stage in range(len(depths))],
            "window_size": window,
            "drop_path_rate": 0.3,
            "out_indices": [1, 2, 3, 4],
        }
        with torch.device("cpu"):  # Its index buffers are computed, not loaded.
            self.model = SwinBackbone(SwinConfig.from_dict(settings))
        self.channels = self.model.channels

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the four stages' maps for normalized `images` [B, 3, H, W]."""
        return list(self.model(images).feature_maps)


class PlainConvNet(nn.Module):
    """A small CNN that trains from scratch, which a ResNet with frozen batch norm does poorly."""

    def __init__(self, depths: Sequence[int], width: int) -> None:
        super().__init__()
        self.channels = [width * (stage + 2) // 2 for stage in range(len(depths))]
        self.stages = nn.ModuleList()
        self.place = nn.Parameter(torch.randn(2, width) / 2)
        in_channels = 3
        for stage, (depth, out_channels) in enumerate(zip(depths, self.channels, strict=True)):
            stride = 2 if stage else 4
            downsample = nn.Conv2d(in_channels, out_channels, stride, stride, bias=False)
            rest = (build_conv_block(out_channels, out_channels) for _ in range(depth - 1))
            self.stages.append(
                nn.Sequential(downsample, nn.BatchNorm2d(out_channels), nn.ReLU(), *rest)
            )
            in_channels = out_channels

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the four stages' maps for normalized `images` [B, 3, H, W]."""
        maps = [self.stages[0](images)]
        # Add a position encoding: similar objects differ only in position, which convolutions are
        # slow to learn.
        cells = compute_cell_centers([(maps[0].shape[2], maps[0].shape[3])], images) - 0.5
        maps[0] = maps[0] + (4 * cells @ self.place).T.view(maps[0].shape[1:])
        for stage in self.stages[1:]:
            maps.append(stage(maps[-1]))
        return maps
