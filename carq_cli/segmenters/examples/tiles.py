"""The scale at which a frame is searched, and the tiles of it that are encoded."""

from itertools import product
from math import ceil, isqrt, log2, sqrt

import cv2
import numpy as np

from carq_cli.propagation.masks import MaskCrop
from carq_cli.segmenters.examples.features import PatchGrid, Tile

FRAME_PATCH_COUNT = 1000
"""The patches of a frame at the coarsest scale, which is used for all but small objects."""
OBJECT_SIDE_PATCHES = 1.75
"""The square root of a small object's area, in patches."""
MIN_PATCH_SIZE = 7.0
"""In frame pixels."""
MAX_TILE_PATCHES = 1200
"""Attention is quadratic in a tile's patches."""
MIN_TILE_SIDE, TILE_MARGIN = 7, 1
"""In patches: of a tile around one object, and on each side of that object."""
MAX_TILED_FRACTION = 0.5
"""If tiles around objects would have more of a grid's patches, the whole grid is encoded."""
COLOR_BIN_COUNT = 16
MIN_COLOR_CONTRAST = 0.03


def plan_grid(image: np.ndarray, object_area: float) -> PatchGrid:
    """Return the grid for finding objects of `object_area` pixels in `image`.

    Patch sizes come in steps of √2, so that classes of similar size share one grid.
    """
    coarsest = sqrt(image.shape[0] * image.shape[1] / FRAME_PATCH_COUNT)
    level = max(round(2 * log2(coarsest * OBJECT_SIDE_PATCHES / sqrt(object_area))), 0)
    return PatchGrid.from_patch_size(image, max(coarsest / 2 ** (level / 2), MIN_PATCH_SIZE))


def split_into_tiles(grid: PatchGrid) -> list[Tile]:
    """Return tiles of one shape, of at most `MAX_TILE_PATCHES`, that cover `grid`."""
    counts, sides = np.array([1, 1]), np.array([grid.rows, grid.columns])
    while (shape := -(-sides // counts)).prod() > MAX_TILE_PATCHES:
        counts[shape.argmax()] += 1
    spans = [
        [
            slice(start, start + size)
            for start in np.linspace(0, side - size, count).round().astype(int)
        ]
        for side, size, count in zip(sides, shape, counts, strict=True)
    ]
    return [Tile(*pair) for pair in product(*spans)]


def compute_tile_side(object_length: float, grid: PatchGrid) -> int:
    """Return the side, in patches of `grid`, of a tile around an object of that many pixels."""
    side = ceil(object_length / grid.patch_size.mean()) + 2 * TILE_MARGIN
    return min(max(side, MIN_TILE_SIDE), isqrt(MAX_TILE_PATCHES))


def center_tile(grid: PatchGrid, row: int, column: int, side: int) -> Tile:
    """Return the tile of `side` patches that is nearest to centered on a patch, within `grid`."""
    spans = []
    for center, count in (row, grid.rows), (column, grid.columns):
        start = max(min(center - side // 2, count - side), 0)
        spans.append(slice(start, min(start + side, count)))
    return Tile(*spans)


def cover_patches(
    grid: PatchGrid, is_required: np.ndarray, side: int, max_patch_count: float
) -> list[Tile] | None:
    """Return tiles of `side` patches that cover those set in `is_required` [rows, columns].

    Returns None if that takes more than `max_patch_count` patches.
    """
    remaining, tiles = is_required.astype(np.float32), list[Tile]()
    while count := np.count_nonzero(remaining):
        if len(tiles) * side**2 + max(count, side**2) > max_patch_count:
            return None
        density = cv2.GaussianBlur(remaining, (side | 1,) * 2, 0) * remaining
        tiles.append(center_tile(grid, *divmod(int(density.argmax()), grid.columns), side))
        remaining[tiles[-1]] = 0
    return tiles


def count_colors(image: np.ndarray, mask: MaskCrop) -> np.ndarray:
    """Return the frequency of each color bin among the pixels of `image` under `mask`."""
    rows, columns = np.nonzero(mask.pixels)
    return _compute_histogram(_quantize_colors(image[rows + mask.top, columns + mask.left]))


def select_tiles_by_color(
    image: np.ndarray,
    grid: PatchGrid,
    color_histogram: np.ndarray,
    is_skipped: np.ndarray,
    tile_side: int,
    max_patch_count: int,
) -> list[Tile]:
    """Return tiles of `tile_side` patches where `image` best matches `color_histogram`.

    This is histogram backprojection, for a grid that is too large to encode. It skips the patches
    set in `is_skipped` [rows, columns]. The tiles have up to `max_patch_count` patches in all.
    """
    bins = _quantize_colors(image)
    likelihoods = color_histogram / (color_histogram + _compute_histogram(bins[::4, ::4]) + 1e-4)
    matches = cv2.resize(
        likelihoods.astype(np.float32)[bins],
        (grid.columns, grid.rows),
        interpolation=cv2.INTER_AREA,
    )
    side = ceil(OBJECT_SIDE_PATCHES)
    contrast = cv2.blur(matches, (side, side)) - cv2.blur(matches, (3 * side, 3 * side))
    contrast[is_skipped] = 0
    tiles: list[Tile] = []
    while (len(tiles) + 1) * tile_side**2 <= max_patch_count:
        row, column = divmod(int(contrast.argmax()), grid.columns)
        if contrast[row, column] < MIN_COLOR_CONTRAST:
            break
        tiles.append(center_tile(grid, row, column, tile_side))
        contrast[max(row - side, 0) : row + side + 1, max(column - side, 0) : column + side + 1] = 0
    return tiles


def _quantize_colors(pixels: np.ndarray) -> np.ndarray:
    """Return the color bin index [...] of the RGB uint8 `pixels` [..., 3]."""
    red, green, blue = np.moveaxis(pixels // (256 // COLOR_BIN_COUNT), -1, 0)
    return (red.astype(np.uint16) * COLOR_BIN_COUNT + green) * COLOR_BIN_COUNT + blue


def _compute_histogram(bins: np.ndarray) -> np.ndarray:
    """Return the frequency of each index in `bins`, blurred so that similar colors match."""
    counts = np.bincount(bins.ravel(), minlength=COLOR_BIN_COUNT**3).reshape((COLOR_BIN_COUNT,) * 3)
    indices = np.arange(COLOR_BIN_COUNT)
    kernel = np.exp(-((indices[:, None] - indices) ** 2.0))
    for _ in range(3):
        counts = np.tensordot(counts, kernel, (0, 0))
    return counts.ravel() / counts.sum()
