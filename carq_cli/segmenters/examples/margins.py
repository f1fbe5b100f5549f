"""Each patch's resemblance to a class, computed again only where the frame has changed."""

from dataclasses import dataclass

import cv2
import numpy as np

from carq_cli.segmenters.examples.features import FeatureEncoder, PatchGrid, Tile
from carq_cli.segmenters.examples.prototypes import ClassPrototypes
from carq_cli.segmenters.examples.tiles import (
    MAX_TILED_FRACTION,
    compute_tile_side,
    cover_patches,
    select_tiles_by_color,
    split_into_tiles,
)

MAX_SEARCH_PATCHES = {"cpu": 4500, "mps": 10_000, "cuda": 40_000}
"""Of a larger grid, only the tiles that have changed or match the examples' colors are encoded."""
COLOR_SAMPLES = 2
"""Per side of a patch."""
MIN_COLOR_CHANGE = 6
"""In any channel of a sample, from 0 to 255."""
UNENCODED_MARGIN = -2.0


@dataclass
class MarginMap:
    """What a search for one class leaves to the next."""

    margins: np.ndarray
    """[rows, columns]: from `ClassPrototypes.compute_margins`, or `UNENCODED_MARGIN`."""
    colors: np.ndarray
    """[rows, columns, samples]: of each patch, in the frame in which its margin was set."""


class MarginUpdater:
    """Updates margin maps to the frame `image`. Classes that need the same tiles share them."""

    def __init__(self, encoder: FeatureEncoder, image: np.ndarray) -> None:
        self._encoder, self._image = encoder, image
        self._features: dict[tuple, np.ndarray] = {}
        self.token_count = 0
        """The patches that have been encoded."""

    def update_map(
        self,
        previous: MarginMap | None,
        prototypes: ClassPrototypes,
        grid: PatchGrid,
        is_explained: np.ndarray,
    ) -> MarginMap:
        """Return the margins of `prototypes` on `grid`, keeping unchanged ones from `previous`.

        Changes in the patches set in `is_explained` [rows, columns] are ignored.
        """
        colors, shape = _sample_colors(self._image, grid), is_explained.shape
        max_count = MAX_SEARCH_PATCHES[self._encoder.device.type]
        is_exhaustive = is_explained.size <= max_count
        side, tiles = compute_tile_side(prototypes.length, grid), None
        if previous and previous.colors.shape == colors.shape:
            is_changed = cv2.absdiff(colors, previous.colors).max(2) >= MIN_COLOR_CHANGE
            limit = min(MAX_TILED_FRACTION * is_changed.size, max_count)
            tiles = cover_patches(grid, is_changed & ~is_explained, side, limit)
        if previous is None or tiles is None:
            previous = MarginMap(np.full(shape, UNENCODED_MARGIN, np.float32), colors)
            tiles = split_into_tiles(grid) if is_exhaustive else []
        if not is_exhaustive:
            is_skipped = is_explained | (previous.margins > UNENCODED_MARGIN)
            tiles += select_tiles_by_color(
                self._image,
                grid,
                prototypes.color_histogram,
                is_skipped,
                side,
                max_count - len(tiles) * side**2,
            )
        margins = np.full(shape, UNENCODED_MARGIN, np.float32)
        for tile, features in zip(tiles, self._encode_tiles(grid, tiles), strict=True):
            margins[tile] = np.maximum(margins[tile], prototypes.compute_margins(features))
        is_encoded = margins > UNENCODED_MARGIN
        return MarginMap(
            np.where(is_encoded, margins, previous.margins),
            np.where(is_encoded[..., None], colors, previous.colors),
        )

    def _encode_tiles(self, grid: PatchGrid, tiles: list[Tile]) -> np.ndarray:
        """Return `FeatureEncoder.encode_tiles` for this frame, computed once for equal `tiles`."""
        if not tiles:
            return np.zeros(0)
        if (key := (grid, *tiles)) not in self._features:
            self._features[key] = self._encoder.encode_tiles(self._image, grid, tiles)
            self.token_count += self._features[key][..., 0].size
        return self._features[key]


def _sample_colors(image: np.ndarray, grid: PatchGrid) -> np.ndarray:
    """Return the mean colors [rows, columns, 3 · COLOR_SAMPLES²] of the parts of each patch."""
    size = COLOR_SAMPLES * grid.columns, COLOR_SAMPLES * grid.rows
    samples = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    samples = samples.reshape(grid.rows, COLOR_SAMPLES, grid.columns, -1).swapaxes(1, 2)
    return samples.reshape(grid.rows, grid.columns, -1)
