"""DINOv2 features: of the patches in tiles of a frame, and of whole objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from carq_cli.checkpoints.dinov2 import load_dinov2
from carq_cli.model.dinov2 import PATCH_SIZE
from carq_cli.model.preprocessing import resize_image
from carq_cli.model.runtime.engine import use_torch_threads
from carq_cli.propagation.masks import MaskCrop

CROP_SIDE = 8
"""Patches per side of the crop from which an object's descriptor is computed."""
CROP_CONTEXT = 1.2
"""The crop's side, relative to the longer side of the object's box."""
DESCRIPTOR_WEIGHTS = 0.4, 0.45, 0.15
"""Of the three parts of a descriptor, in the similarity of two objects."""
FILL_VALUE = 118
MAX_BATCH_PATCHES = {"cpu": 1024, "mps": 4096, "cuda": 32768}


@dataclass(frozen=True)
class PatchGrid:
    """A division of a frame of `width` × `height` pixels into `rows` × `columns` patches."""

    width: int
    height: int
    rows: int
    columns: int

    @classmethod
    def from_patch_size(cls, image: np.ndarray, patch_size: float) -> "PatchGrid":
        """Divide `image` into patches whose side is about `patch_size` pixels."""
        height, width = image.shape[:2]
        return cls(width, height, *(max(round(side / patch_size), 1) for side in (height, width)))

    @property
    def patch_size(self) -> np.ndarray:
        """The width and height of a patch in frame pixels."""
        return np.array([self.width / self.columns, self.height / self.rows])

    def compute_coverage(self, mask: MaskCrop) -> np.ndarray:
        """Return the fraction [rows, columns] of each patch that `mask` covers."""
        sums = cv2.integral(np.ascontiguousarray(mask.pixels).view(np.uint8))
        x = np.linspace(0, self.width, self.columns + 1).round().astype(int)
        y = np.linspace(0, self.height, self.rows + 1).round().astype(int)
        rows = (y - mask.top).clip(0, sums.shape[0] - 1)
        columns = (x - mask.left).clip(0, sums.shape[1] - 1)
        counts = np.diff(np.diff(sums[np.ix_(rows, columns)], axis=0), axis=1)
        return counts / np.outer(np.diff(y), np.diff(x)).clip(1)


class Tile(NamedTuple):
    """A rectangle of a `PatchGrid` that is encoded as one image. It indexes arrays of patches."""

    rows: slice
    columns: slice


class FeatureEncoder:
    """Runs DINOv2. Every returned vector has unit length, so dot products are cosines."""

    def __init__(self, device: torch.device, precision: str, threads: int | None) -> None:
        self._network = load_dinov2(device, precision)
        self.device, self._thread_count = device, threads or torch.get_num_threads()

    def encode_tiles(self, image: np.ndarray, grid: PatchGrid, tiles: Sequence[Tile]) -> np.ndarray:
        """Return the patch features [N, R, C, dim] of N `tiles` of `image`, each R × C patches."""
        crops = []
        for rows, columns in tiles:
            corners = np.array([(columns.start, rows.start), (columns.stop, rows.stop)])
            (left, top), (right, bottom) = (corners * grid.patch_size).round().astype(int)
            size = (
                PATCH_SIZE * (rows.stop - rows.start),
                PATCH_SIZE * (columns.stop - columns.start),
            )
            crops.append(resize_image(image[top:bottom, left:right], size))
        return self._encode_images(np.stack(crops))[1]

    def describe_objects(
        self, image: np.ndarray, masks: Sequence[MaskCrop], orientation_count: int = 1
    ) -> np.ndarray:
        """Return a descriptor [N · orientation_count, D] for each of N `masks` in `image`.

        It has three parts. The mean patch feature under the mask tells the kind of object. The
        class token of the object without its background tells a whole object from a part or a
        group. The color histogram supplies what DINOv2 largely ignores. Of up to 8 orientations,
        the first two are upright.
        """
        crops, alphas = [], []
        for mask in masks:
            square = _crop_square(image, mask)
            for index in range(orientation_count):
                crop, alpha = (np.rot90(x[:, :: (-1) ** index], index // 2) for x in square)
                crops += [
                    crop,
                    (FILL_VALUE + alpha * (crop - np.float32(FILL_VALUE))).astype(np.uint8),
                ]
                alphas.append(alpha)
        class_tokens, features = self._encode_images(np.stack(crops))
        weights = np.reshape(alphas, (-1, CROP_SIDE, PATCH_SIZE, CROP_SIDE, PATCH_SIZE)).mean(
            (2, 4)
        )
        pooled = normalize_vectors(np.einsum("nrc,nrcd->nd", weights**2, features[::2]))
        colors = np.repeat([mask.compute_histogram(image) for mask in masks], orientation_count, 0)
        parts = zip(DESCRIPTOR_WEIGHTS, (pooled, class_tokens[1::2], colors), strict=True)
        return np.hstack([weight**0.5 * part for weight, part in parts])

    def _encode_images(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the class tokens and patch features of the RGB `images` [B, 14R, 14C, 3]."""
        patch_count = images.shape[1] * images.shape[2] // PATCH_SIZE**2
        batch_size = max(MAX_BATCH_PATCHES[self.device.type] // patch_count, 1)
        with use_torch_threads(self._thread_count), torch.inference_mode():
            outputs = [
                [
                    F.normalize(x, dim=-1).cpu()
                    for x in self._network.encode_images(batch.to(self.device))
                ]
                for batch in torch.from_numpy(images).split(batch_size)
            ]
            class_tokens, features = (torch.cat(x).numpy() for x in zip(*outputs, strict=True))
        return class_tokens, features


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` [..., dim] scaled to unit length. A zero vector stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def _crop_square(image: np.ndarray, mask: MaskCrop) -> tuple[np.ndarray, np.ndarray]:
    """Return a square of `image` around `mask` [S, S, 3], and the mask's opacity [S, S, 1].

    Beyond the frame, the edge pixels are repeated.
    """
    corners = mask.box.reshape(2, 2)
    side = int(CROP_CONTEXT * np.ptp(corners, axis=0).max()) + 2
    x, y = (corners.mean(0) - side / 2).round().astype(int)[:, None] + np.arange(side)
    crop = image.take(y, 0, mode="clip").take(x, 1, mode="clip")
    padded = np.pad(mask.pixels, 1).view(np.uint8) * np.uint8(255)
    alpha = padded.take(y - mask.top + 1, 0, mode="clip").take(x - mask.left + 1, 1, mode="clip")
    size = (PATCH_SIZE * CROP_SIDE,) * 2
    return resize_image(crop, size), resize_image(alpha, size)[..., None] / np.float32(255)
