"""Resizing and normalization of frames for a network."""

from collections.abc import Iterable

import cv2
import numpy as np
import torch
from torch import Tensor

PIXEL_MEAN, PIXEL_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
"""Of ImageNet's red, green and blue, in 8-bit levels."""


def resize_image(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the image `pixels` [H, W, 3] resized to `size`, which is (height, width)."""
    # Beyond this factor, bilinear sampling skips pixels.
    shrinks = size[0] * 1.5 < pixels.shape[0]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return cv2.resize(pixels, size[::-1], interpolation=method)


def stack_images(images: Iterable[np.ndarray], batch_size: int) -> Tensor:
    """Return `images` [H, W, 3] as a tensor [B, 3, H, W], padded to `batch_size` with the last."""
    images = list(images)
    padding = images[-1:] * (batch_size - len(images))
    return torch.from_numpy(np.stack(images + padding)).permute(0, 3, 1, 2)


def to_input_tensor(pixels: np.ndarray, size: tuple[int, int]) -> Tensor:
    """Resize the RGB image `pixels` [H, W, 3] to `size`, as a uint8 tensor [3, height, width]."""
    return torch.from_numpy(resize_image(pixels, size)).permute(2, 0, 1)
