"""ResNet with bottleneck blocks and frozen batch norm, as DETR and Mask2Former train it."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ConvNorm(nn.Module):
    """A convolution and a frozen batch norm, followed by a ReLU if `relu` is set."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        relu: bool = True,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False
        )
        self.norm = nn.BatchNorm2d(out_channels).requires_grad_(False)
        self.relu = relu

    def fold_batch_norm(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the convolution with the batch norm folded into it."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale

    def to_folded_layers(self) -> nn.Sequential:
        """Return an equivalent frozen convolution, followed by any ReLU, for inference."""
        weight, bias = self.fold_batch_norm()
        conv = copy.deepcopy(self.conv)
        conv.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last), False)
        conv.bias = nn.Parameter(bias, False)
        return nn.Sequential(conv, *[nn.ReLU(inplace=True)] * self.relu).eval()

    def forward(self, x: Tensor) -> Tensor:
        """Apply the folded convolution, and any ReLU, to `x` [B, c, h, w]."""
        x = F.conv2d(x, *self.fold_batch_norm(), self.conv.stride, self.conv.padding)
        return x.relu_() if self.relu else x


class Bottleneck(nn.Module):
    """A residual block of 1×1, 3×3 and 1×1 convolutions."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = ConvNorm(in_channels, out_channels // 4, 1)
        self.conv2 = ConvNorm(out_channels // 4, out_channels // 4, 3, stride)
        self.conv3 = ConvNorm(out_channels // 4, out_channels, 1, relu=False)
        changes_shape = in_channels != out_channels or stride != 1
        self.shortcut = (
            ConvNorm(in_channels, out_channels, 1, stride, relu=False) if changes_shape else None
        )

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to `x` [B, c, h, w]."""
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return self.conv3(self.conv2(self.conv1(x))).add_(shortcut).relu_()


class ResNet(nn.Module):
    """A ResNet with `depths` blocks per stage. The defaults give ResNet-50."""

    def __init__(self, depths: Sequence[int] = (3, 4, 6, 3), width: int = 64) -> None:
        super().__init__()
        self.channels = [4 * width << stage for stage in range(len(depths))]
        self.stem = ConvNorm(3, width, 7, 2)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.stages = nn.ModuleList()
        for stage, (depth, out_channels) in enumerate(zip(depths, self.channels, strict=True)):
            first = Bottleneck(
                out_channels // 2 if stage else width, out_channels, 2 if stage else 1
            )
            rest = (Bottleneck(out_channels, out_channels, 1) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(first, *rest))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the maps C2 to C5, at strides 4 to 32, of normalized `images` [B, 3, H, W]."""
        x = self.pool(self.stem(images))
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps
