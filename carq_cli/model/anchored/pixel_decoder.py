"""A small U-Net that turns an image and its DINOv2 features into the pixel map.

Each cell of the pixel map predicts the anchor of the object that covers it: the object's centroid
and the logarithm of its standard deviation, along x and y. Anchors are measured in cells, from the
center of the map.
"""

import torch
from torch import Tensor, nn

from carq_cli.model.heads import upsample_like

CELL_SIZE = 4
"""Input pixels per side of a cell of the pixel map."""
EMBEDDING_DIM = 8

# The channels of the pixel map.
EMBEDDING = slice(0, EMBEDDING_DIM)
FOREGROUND = EMBEDDING_DIM
"""The logit that the cell is on an object."""
CENTER = FOREGROUND + 1
"""The logit that the cell is at an object's centroid."""
ANCHOR = slice(CENTER + 1, CENTER + 5)
"""log σx, log σy, x and y."""
MONOMIALS = slice(CENTER + 3, CENTER + 8)
"""x, y, x², y² and 1, which make a squared distance to the predicted centroid a dot product."""

INITIAL_LOGIT = -3.0
MAX_LOG_SPREAD = 5.0


def compute_cell_coordinates(like: Tensor) -> Tensor:
    """Return x and y [2, h, w] of the cells of the map `like` [..., h, w], from its center."""
    y, x = (torch.arange(n, device=like.device) - (n - 1) / 2 for n in like.shape[-2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def _build_conv(
    in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Return a convolution, a batch norm and a ReLU, which divide the size by `stride`."""
    padding = dilation * (kernel - stride) // 2
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class PixelDecoder(nn.Module):
    """Convolutions at strides 4, 8 and 16. DINOv2's features enter at stride 16.

    It is translation equivariant, so it can be trained on crops and run on whole frames.
    """

    def __init__(self, patch_dim: int, dim: int, width: int, dropout: float) -> None:
        """`patch_dim` is DINOv2's channel count, `dim` that at stride 16 and `width` that at 4."""
        super().__init__()
        self.down4 = nn.Sequential(_build_conv(3, width, 4, 4), _build_conv(width, width))
        self.down8 = _build_conv(width, 2 * width, 2, 2)
        self.down16 = _build_conv(2 * width, dim, 2, 2)
        self.projection = nn.Sequential(nn.Dropout2d(dropout), _build_conv(patch_dim, dim, 1))
        self.context = nn.ModuleList(_build_conv(dim, dim, dilation=d) for d in (1, 2))
        self.reduce16 = nn.Conv2d(dim, 2 * width, 1)
        self.up8 = _build_conv(2 * width, 2 * width)
        self.context8 = _build_conv(2 * width, 2 * width, dilation=2)
        self.reduce8 = nn.Conv2d(2 * width, width, 1)
        self.up4 = _build_conv(width, 2 * width)
        self.output = nn.Conv2d(2 * width, ANCHOR.stop, 1)

    def forward(self, images: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return the level [B, dim, H/16, W/16] and the float32 pixel map [B, D, H/4, W/4].

        `images` [B, 3, H, W] are normalized, and `patches` [B, C, H/16, W/16] are their features.
        """
        fine = self.down4(images)
        middle = self.down8(fine)
        level = self.down16(middle) + self.projection(patches)
        for layer in self.context:
            level = level + layer(level)
        middle = self.up8(middle + upsample_like(self.reduce16(level), middle))
        middle = middle + self.context8(middle)
        output = self.output(self.up4(fine + upsample_like(self.reduce8(middle), fine))).float()
        embedding, logits, log_spread, offset = output.split([EMBEDDING_DIM, 2, 2, 2], 1)
        log_spread = (log_spread + 1).clamp(-1.0, MAX_LOG_SPREAD)
        centroid = compute_cell_coordinates(output) + offset * log_spread.detach().exp()
        monomials = centroid, centroid * centroid, torch.ones_like(centroid[:, :1])
        channels = embedding, 2 * logits + INITIAL_LOGIT, log_spread, *monomials
        return level, torch.cat(channels, 1).contiguous()
