"""The default model's mask and stuff heads, and the cropping of their input features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.ops.boxes import compute_box_centers

# The channels of `Features.pixels`: the image, C2, C3, C4 and the encoder's output.
PYRAMID_CHANNELS = (3, 48, 96, 192, 256)
# The side length of each map's crop, in cells.
CROP_SIZES = (96, 48, 24, 12, 12)
DEFAULT_MASK_WINDOW = 1.25, 3
"""For a config without `mask_window`."""


def compute_mask_windows(
    boxes: Tensor, height: int, width: int, scale: float, margin: int
) -> Tensor:
    """Return the windows [K, 4] in which masks are predicted: `boxes` [K, 4], enlarged.

    Both are fractions of a frame of `height` × `width` pixels. Each box is scaled by `scale`, and
    gets `margin` pixels on each side.
    """
    center = compute_box_centers(boxes)
    half_width, half_height = ((boxes[:, 2:] - boxes[:, :2]) * scale / 2).unbind(1)
    half_size = torch.stack([half_width + margin / width, half_height + margin / height], 1)
    return torch.cat([center - half_size, center + half_size], 1)


def compute_sample_coordinates(windows: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return x [K, 1, size] and y [K, size, 1] of a regular grid in each of `windows` [K, 4].

    `windows` are fractions of a map, and the result is in `grid_sample`'s range of −1 to 1.
    """
    steps = (torch.arange(size, device=windows.device) + 0.5) / size
    left, top, right, bottom = (2 * windows[:, :, None, None] - 1).unbind(1)
    return left + (right - left) * steps, top + (bottom - top) * steps[:, None]


def crop_feature_map(feature_map: Tensor, windows: Tensor, crop_size: int) -> Tensor:
    """Return bilinear crops [K, c, crop_size, crop_size] of `feature_map` [c, h, w].

    `windows` [K, 4] are fractions of the map. Samples outside the map are zero.
    """
    x, y = compute_sample_coordinates(windows, crop_size)
    if feature_map.is_cpu and feature_map.stride(0) == 1 and torch.is_inference_mode_enabled():
        return _crop_channels_last(feature_map.float(), x[:, 0], y[..., 0])
    grid = torch.stack(torch.broadcast_tensors(x, y), -1).flatten(0, 1)
    crops = F.grid_sample(feature_map[None].float(), grid[None], align_corners=False)[0]
    return crops.unflatten(1, (len(windows), crop_size)).transpose(0, 1)


def _crop_channels_last(feature_map: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample a channels-last `feature_map` at columns `x` and rows `y` [K, side], from −1 to 1.

    On a CPU, `grid_sample` reads each channel separately. This sums all channels of a pixel at
    once, and is four times as fast.
    """
    channels, height, width = feature_map.shape

    def find_neighbors(positions: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Return the indices and linear weights [..., 2] of the cells around `positions`.

        `positions` span `length` cells from −1 to 1. A cell outside them has weight 0.
        """
        positions = ((positions[..., None] + 1) * length - 1) / 2
        cells = positions.floor() + torch.tensor([0, 1])
        clamped = cells.clamp(0, length - 1)
        return clamped.int(), (1 - (cells - positions).abs()) * (cells == clamped)

    columns, x_weights = (z.repeat(1, 1, 2).flatten(1)[:, None] for z in find_neighbors(x, width))
    rows, y_weights = (
        z.repeat_interleave(2, 2).repeat(1, 1, x.shape[1]) for z in find_neighbors(y, height)
    )
    crops = F.embedding_bag(
        (rows * width + columns).view(-1, 4),
        feature_map.flatten(1).T,
        mode="sum",
        per_sample_weights=(y_weights * x_weights).view(-1, 4),
    )
    return crops.view(*y.shape, x.shape[1], channels).permute(0, 3, 1, 2)


def crop_pyramid(pixels: Sequence[Tensor], windows: Tensor) -> list[Tensor]:
    """Return the mask head's input: one frame's maps `pixels` [c, h, w], cropped to `windows`."""
    return [crop_feature_map(x, windows, size) for x, size in zip(pixels, CROP_SIZES, strict=False)]


def build_conv_block(in_channels: int, out_channels: int, dilation: int = 1) -> nn.Sequential:
    """Return a 3×3 convolution with batch norm and ReLU, which keeps the spatial size."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, 1, dilation, dilation, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def upsample_like(x: Tensor, like: Tensor) -> Tensor:
    """Resize `x` [B, c, h, w] bilinearly to the height and width of `like`."""
    return F.interpolate(x, like.shape[-2:], mode="bilinear")


class MaskHead(nn.Module):
    """Predicts a query's mask in its window, coarse to fine. Attribute names are tensor keys."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        image, c2, c3, c4, encoded = PYRAMID_CHANNELS
        self.query = nn.Sequential(nn.Dropout(0.2), nn.Linear(dim, 2 * 96))
        self.enter = nn.Conv2d(c4 + encoded, 96, 1)
        self.place = nn.Parameter(torch.zeros(96, CROP_SIZES[-1], CROP_SIZES[-1]))
        self.centre = nn.Linear(96, 96)
        self.reason = nn.ModuleList(build_conv_block(96, 96, dilation=d) for d in (1, 2, 1))
        self.narrow = nn.ModuleList(nn.Conv2d(*io, 1) for io in [(96, 48), (48, 24), (24, 8)])
        self.lateral = nn.ModuleList(
            [nn.Conv2d(c3, 48, 1), nn.Conv2d(c2, 24, 1), nn.Conv2d(image, 8, 3, padding=1)]
        )
        self.refine = nn.ModuleList(
            [
                nn.Sequential(build_conv_block(48, 48), build_conv_block(48, 48)),
                build_conv_block(24, 24),
                build_conv_block(8, 8),
            ]
        )
        # Each stage predicts a residual, given each pixel's similarity to the current foreground.
        self.likeness = nn.ModuleList(nn.Conv2d(2, c, 1) for c in (48, 24, 8))
        self.predict = nn.ModuleList(nn.Conv2d(c, 1, 1) for c in (96, 48, 24, 8))

    def forward(self, crops: Sequence[Tensor], queries: Tensor) -> list[Tensor]:
        """Return mask logits [K, side, side] for each stage, finest last.

        `crops` come from `crop_pyramid`, and `queries` [K, C] are normalized.
        """
        image, c2, c3, c4, encoded = (
            x.contiguous(memory_format=torch.channels_last) for x in crops
        )
        scale, shift = self.query(queries)[..., None, None].chunk(2, 1)
        x = self.enter(torch.cat([c4, encoded], 1))
        # The pixels of one object have similar encoder features, so compare each with the center.
        center = self.centre(x[..., 4:8, 4:8].mean((2, 3)))[..., None, None]
        x = x * (1 + scale + center) + shift + self.place
        for layer in self.reason:
            x = x + layer(x)
        logits = [self.predict[0](x)]
        for stage, crop in enumerate([c3, c2, image]):
            detail = self.lateral[stage](crop)
            coarse = upsample_like(logits[-1], detail)
            foreground = coarse.detach().sigmoid()
            guidance = torch.cat(
                [foreground, _compute_foreground_similarity(detail, foreground)], 1
            )
            x = upsample_like(self.narrow[stage](x), detail) + detail
            x = self.refine[stage]((x + self.likeness[stage](guidance)).relu())
            logits.append(coarse + self.predict[stage + 1](x))
        return [x[:, 0] for x in logits]


def shift_logits_for_dice(logits: Tensor) -> Tensor:
    """Shift `logits` [K, h, w] so that a threshold of zero maximizes the expected Dice score.

    The optimal probability threshold is half of that score, so an uncertain mask keeps thin parts
    that a threshold of 0.5 would remove.
    """
    soft, hard = logits.sigmoid(), logits > 0
    intersection, areas = (x.sum((1, 2), keepdim=True) for x in (soft * hard, soft + hard))
    return logits - (intersection / (areas + 1e-6)).clamp(min=0.25).logit()


def _compute_foreground_similarity(x: Tensor, foreground: Tensor) -> Tensor:
    """Project `x` [K, c, h, w] onto the axis from its background mean to its foreground mean.

    `foreground` is a soft mask. The result [K, 1, h, w] is between −1 and 1.
    """
    rows, foreground = x.flatten(2).transpose(1, 2), foreground.flatten(1)
    weights = torch.stack([foreground, 1 - foreground], 1)
    foreground_mean, background_mean = (
        (weights / (weights.sum(2, keepdim=True) + 1)) @ rows
    ).unbind(1)
    difference = foreground_mean - background_mean
    axis = difference / (difference.square().sum(1, keepdim=True) + 0.1)
    offset = ((foreground_mean + background_mean) / 2 * axis).sum(1)[:, None, None]
    return (rows @ axis[..., None] - offset).tanh().view(-1, 1, *x.shape[2:])


class StuffHead(nn.Module):
    """Classifies each pixel as one of the stuff classes or, with the last logit, as none."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        _, _, c3, c4, encoded = PYRAMID_CHANNELS
        self.scene = nn.Sequential(nn.Dropout(0.3), nn.Linear(encoded, 96))
        self.coarse = nn.Sequential(nn.Dropout2d(0.2), nn.Conv2d(encoded + 1, 96, 1))
        self.middle = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(c4, 96, 1))
        self.mix = nn.Sequential(
            nn.Conv2d(96, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 48, 3, padding=3, dilation=3)
        )
        self.fine = nn.Conv2d(c3, 48, 1)
        self.predict = nn.Conv2d(48, class_count + 1, 1)

    def forward(self, pixels: Sequence[Tensor]) -> Tensor:
        """Return logits [B, class_count + 1, H/8, W/8] for the maps `pixels` [B, c, h, w]."""
        c3, c4, encoded = (x.float() for x in pixels[2:5])
        rows = torch.linspace(-2, 2, encoded.shape[2], device=encoded.device)[:, None]
        x = self.coarse(torch.cat([encoded, rows.expand_as(encoded[:, :1])], 1))
        x = x + self.scene(encoded.mean((2, 3)))[..., None, None]
        x = self.mix((upsample_like(x, c4) + self.middle(c4)).relu())
        return self.predict((upsample_like(x, c3) + self.fine(c3)).relu())
