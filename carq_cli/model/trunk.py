"""The default model's backbone, which `runtime.int8` can quantize."""

import torch
from torch import Tensor, nn

from carq_cli.model import heads
from carq_cli.model.resnet import Bottleneck, ResNet


class Trunk(nn.Module):
    """ResNet-50, with C2 to C4 reduced by PCA.

    The reduced maps are small enough to cache for training and to crop for every object.
    """

    ranges: Tensor
    """For int8: the minimum and maximum of each operation's output. Zero until calibrated."""
    means: Tensor
    """For int8: the mean of each input channel of each convolution."""
    memory_format = torch.channels_last
    """The fastest memory format for its input."""

    def __init__(self) -> None:
        super().__init__()
        self.resnet = ResNet()
        self.components = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, 1)
            for in_channels, out_channels in zip(
                self.resnet.channels[:3], heads.PYRAMID_CHANNELS[1:4], strict=True
            )
        )
        in_channels = [m.in_channels for m in self.modules() if isinstance(m, nn.Conv2d)]
        block_count = sum(isinstance(m, Bottleneck) for m in self.modules())
        # One row each for the image, the pooling, every convolution, residual sum and its ReLU.
        self.register_buffer("ranges", torch.zeros(2 + len(in_channels) + 2 * block_count, 2))
        self.register_buffer("means", torch.zeros(sum(in_channels)))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the reduced C2 to C4, and C5, of normalized `images` [B, 3, H, W]."""
        *fine, c5 = self.resnet(images)
        return [*(reduce(x) for reduce, x in zip(self.components, fine, strict=True)), c5]
