"""Masks as cropped pixel arrays, and the statistics that tracking takes from them."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from carq_cli.mask import Mask, crop_mask
from carq_cli.ops.cropped_logits import resample_image
from carq_cli.propagation.regions import SearchRegion

HISTOGRAM_SAMPLE_COUNT = 500


@dataclass(frozen=True)
class MaskCrop:
    """The boolean `pixels` [h, w] of a mask, whose first lies at `left` and `top` in the frame."""

    pixels: np.ndarray
    left: int
    top: int

    @classmethod
    def from_mask(cls, mask: Mask) -> "MaskCrop":
        """Decode the RLE `mask`, cropped to its bounding box."""
        pixels, left, top = crop_mask(mask)
        return cls(np.ascontiguousarray(pixels), left, top)

    def to_mask(self, frame_size: np.ndarray) -> Mask:
        """Encode the crop as an RLE mask of `frame_size`, (width, height) in pixels."""
        width, height = frame_size.tolist()
        return Mask.from_crop(self.pixels, self.left, self.top, height, width)

    @cached_property
    def area(self) -> int:
        """The number of set pixels."""
        return int(np.count_nonzero(self.pixels))

    @cached_property
    def box(self) -> np.ndarray:
        """Left, top, right and bottom of the set pixels, in the frame."""
        left, top, width, height = cv2.boundingRect(self.pixels.view(np.uint8))
        left, top = left + self.left, top + self.top
        return np.array([left, top, left + width, top + height], float)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The centroid [2] and the covariance [2, 2] of the set pixels' x and y."""
        m = cv2.moments(self.pixels.view(np.uint8), binaryImage=True)
        centroid = np.array([m["m10"], m["m01"]]) / m["m00"] + (self.left + 0.5, self.top + 0.5)
        return centroid, np.array([[m["mu20"], m["mu11"]], [m["mu11"], m["mu02"]]]) / m["m00"]

    def compute_thickness(self) -> float:
        """Return twice the area over the perimeter: a disc's radius, or a line's width."""
        pixels = self.pixels
        edge_count = sum(
            np.count_nonzero(rows[1:] != rows[:-1]) + np.count_nonzero(rows[[0, -1]])
            for rows in (pixels, pixels.T)
        )
        return float(2 * self.area / (np.pi / 4 * edge_count))

    def compute_histogram(self, image: np.ndarray) -> np.ndarray:
        """Return the square root of the colour histogram [512] of the RGB `image` under the mask.

        The dot product of two histograms is their similarity, from 0 to 1. Each pixel is spread
        over its nearest bins, so that a small change of lighting changes little.
        """
        step = max(int((self.area / HISTOGRAM_SAMPLE_COUNT) ** 0.5), 1)
        rows, columns = np.nonzero(self.pixels[::step, ::step])
        samples = image[step * rows + self.top, step * columns + self.left].astype(np.float32)
        distances = np.abs(samples.T[..., None] * (7 / 255) - np.arange(8, dtype=np.float32))
        red, green, blue = np.maximum(0, 1 - distances)
        counts = (red[:, :, None] * green[:, None]).reshape(-1, 64).T @ blue
        return np.sqrt(counts.ravel() / max(len(samples), 1))

    def remove_pixels(self, x: np.ndarray, y: np.ndarray) -> "MaskCrop":
        """Return a copy without the frame's pixels at `x` and `y` [N]."""
        pixels = self.pixels.copy()
        pixels[y - self.top, x - self.left] = False
        return MaskCrop(pixels, self.left, self.top)

    def contains_point(self, x: float, y: float) -> bool:
        """Return whether the frame's pixel at `x` and `y` is set."""
        row, column = int(y) - self.top, int(x) - self.left
        height, width = self.pixels.shape
        return 0 <= row < height and 0 <= column < width and bool(self.pixels[row, column])

    def resample_to_region(self, region: SearchRegion, resolution: int) -> np.ndarray:
        """Return the mask as floats [resolution, resolution], from 0 to 1, over `region`."""
        step = region.size / resolution
        first = region.box[:2] + step / 2 - (self.left - 0.5, self.top - 0.5)
        padded = np.pad(self.pixels, 1).astype(np.float32)
        return resample_image(padded, first, step, (resolution, resolution))
