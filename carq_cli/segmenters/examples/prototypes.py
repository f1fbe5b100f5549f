"""The encoded examples, and the similarity of patches and objects to them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from carq_cli.propagation.masks import MaskCrop
from carq_cli.segmenters.examples.features import FeatureEncoder, PatchGrid, Tile, normalize_vectors
from carq_cli.segmenters.examples.tiles import (
    MAX_TILED_FRACTION,
    center_tile,
    compute_tile_side,
    count_colors,
    plan_grid,
    split_into_tiles,
)

MAX_ORIENTATIONS = 8
"""Divided among the examples of a class."""
MAX_FOREGROUND_PATCHES, MAX_BACKGROUND_PATCHES = 512, 1500
BACKGROUND_NEIGHBOR_COUNT = 5
MIN_PATCH_SIMILARITY = 0.4
"""A foreground patch must exceed this, however little it resembles the background."""
DISTANT_VIEW_PATCHES = 3.0
"""An example over twice this many patches across is also encoded at this size."""
DETAILED_LENGTH = 32.0
"""In pixels. A shorter example shows little detail, so spots of its color resemble it."""
SIZE_WEIGHT, MAX_SIZE_PENALTY = 0.1, 0.15
"""For an example of half that length, the loss of similarity per factor of e from its area."""


class ExampleMask(NamedTuple):
    image: np.ndarray
    mask: MaskCrop
    category_id: int | None
    """None for a negative example."""


@dataclass(frozen=True)
class ClassPrototypes:
    """What the examples of one class look like. Every vector has unit length."""

    descriptors: np.ndarray
    """From `FeatureEncoder.describe_objects`."""
    centroids: np.ndarray
    """The mean patch feature of each view of each example."""
    foreground: np.ndarray
    background: np.ndarray
    """Patch features on the examples, and around them."""
    color_histogram: np.ndarray
    areas: np.ndarray
    """Of each example, in pixels."""
    length: float
    thickness: float
    """The largest box side and the median thickness among the examples, in pixels."""

    def compute_area_distance(self, area: int) -> float:
        """Return the absolute logarithm of the ratio of `area` to the nearest example's."""
        return float(np.abs(np.log(area / self.areas)).min())

    def compute_size_penalty(self, area: int) -> float:
        """Return how much an object of `area` pixels loses in similarity to tiny examples."""
        weight = min(max(2 - 2 * self.length / DETAILED_LENGTH, 0), 1)
        return weight * min(SIZE_WEIGHT * self.compute_area_distance(area), MAX_SIZE_PENALTY)

    def compute_margins(self, features: np.ndarray) -> np.ndarray:
        """Return each patch's similarity to the class less that to the background.

        `features` is [..., dim], and the result is [...].
        """
        flat = features.reshape(-1, features.shape[-1])
        similarities = ((flat @ self.centroids.T).max(1) + (flat @ self.foreground.T).max(1)) / 2
        baseline = np.full(len(flat), MIN_PATCH_SIMILARITY)
        if len(self.background) >= (count := BACKGROUND_NEIGHBOR_COUNT):
            nearest = np.partition(flat @ self.background.T, -count, 1)[:, -count:]
            baseline = np.maximum(baseline, nearest.mean(1))
        return (similarities - baseline).reshape(features.shape[:-1])


@dataclass(frozen=True)
class Prototypes:
    classes: dict[int, ClassPrototypes]
    """By category id."""
    negatives: list[np.ndarray]
    """The descriptors of the negative examples."""

    def classify_object(
        self, descriptor: np.ndarray, gallery: Mapping[int, np.ndarray]
    ) -> tuple[int, float]:
        """Return the category id of the example nearest to `descriptor`, and a score up to 1.

        The score is their similarity, or 0 if a negative example is nearer. `gallery` holds the
        descriptors of objects found earlier, by category id. A nearer one of those raises the score
        by half of the difference, so the examples always count.
        """
        similarity, category_id = max(
            (float((each.descriptors @ descriptor).max()), id) for id, each in self.classes.items()
        )
        if any(negative @ descriptor > similarity for negative in self.negatives):
            return category_id, 0.0
        if category_id in gallery:
            similarity += max(float((gallery[category_id] @ descriptor).max()) - similarity, 0) / 2
        return category_id, min(max(similarity, 0.0), 1.0)


def encode_examples(encoder: FeatureEncoder, examples: Sequence[ExampleMask]) -> Prototypes:
    """Return the prototypes of `examples`. Those of one frame should share one `image` object."""
    counts = Counter(example.category_id for example in examples)
    groups, descriptors = defaultdict(list), defaultdict[int | None, list[np.ndarray]](list)
    for image, mask, category_id in examples:
        orientation_count = max(MAX_ORIENTATIONS // counts[category_id], 2)
        descriptors[category_id] += list(encoder.describe_objects(image, [mask], orientation_count))
        if category_id is not None:
            groups[category_id].append(ExampleMask(image, mask, category_id))
    tile_cache: dict[tuple, np.ndarray] = {}
    classes = {
        id: _encode_class(encoder, group, np.stack(descriptors[id]), tile_cache)
        for id, group in groups.items()
    }
    return Prototypes(classes, descriptors[None])


def _encode_class(
    encoder: FeatureEncoder,
    examples: Sequence[ExampleMask],
    descriptors: np.ndarray,
    tile_cache: dict[tuple, np.ndarray],
) -> ClassPrototypes:
    """Return the prototypes of the `examples` of one class, whose `descriptors` are given.

    `tile_cache` holds the features of encoded tiles, by image, grid and tile.
    """
    areas = np.array([example.mask.area for example in examples])
    centroids, foregrounds, backgrounds = [], [], []
    for image, mask, _ in examples:
        for grid, tile in _plan_views(image, mask, float(np.median(areas))):
            if (key := (id(image), grid, tile)) not in tile_cache:
                tile_cache[key] = encoder.encode_tiles(image, grid, [tile])[0]
            features, coverage = tile_cache[key], grid.compute_coverage(mask)[tile]
            foreground = features[coverage >= 0.6 * coverage.max()]
            centroids.append(normalize_vectors(foreground.mean(0)))
            foregrounds.append(foreground)
            backgrounds.append(_select_background(features, coverage > 0, foreground))
    return ClassPrototypes(
        descriptors,
        np.stack(centroids),
        _subsample_rows(np.vstack(foregrounds), MAX_FOREGROUND_PATCHES),
        _subsample_rows(np.vstack(backgrounds), MAX_BACKGROUND_PATCHES),
        np.mean([count_colors(image, mask) for image, mask, _ in examples], 0),
        areas,
        max(_compute_length(example.mask) for example in examples),
        float(np.median([example.mask.compute_thickness() for example in examples])),
    )


def _select_background(
    features: np.ndarray, is_example: np.ndarray, foreground: np.ndarray
) -> np.ndarray:
    """Return those of `features` [R, C, dim] that show neither the example nor a similar object.

    `is_example` [R, C] marks the example's patches, and `foreground` [N, dim] holds their features.
    Only some patches of another object of the class are similar, so their neighbors are left out
    too. Otherwise they would suppress that object.
    """
    if is_example.all():
        return foreground[:0]
    centroid, kernel = normalize_vectors(foreground.mean(0)), np.ones((3, 3), np.uint8)
    similarities = features @ centroid
    cutoff = ((foreground @ centroid).mean() + np.quantile(similarities[~is_example], 0.3)) / 2
    is_similar = similarities >= cutoff
    is_distant = cv2.dilate(is_example.view(np.uint8), kernel) == 0
    is_neighbor = cv2.dilate((is_similar & is_distant).view(np.uint8), kernel) > 0
    return features[~(is_example | is_similar | (is_neighbor & is_distant))]


def _plan_views(image: np.ndarray, mask: MaskCrop, area: float) -> list[tuple[PatchGrid, Tile]]:
    """Return the tiles in which a search for objects of `area` pixels would see `mask`.

    A small object is also seen in a tile of its own, and a large one at a coarser scale, as if it
    were distant.
    """
    grid = plan_grid(image, area)
    coverage, tiles = grid.compute_coverage(mask), split_into_tiles(grid)
    views = [(grid, max(tiles, key=lambda tile: coverage[tile].sum()))]
    side = compute_tile_side(_compute_length(mask), grid)
    if side**2 <= MAX_TILED_FRACTION * coverage.size:
        column, row = (mask.box.reshape(2, 2).mean(0) / grid.patch_size).astype(int).tolist()
        views.append((grid, center_tile(grid, row, column, side)))
    if len(tiles) == 1 and coverage.sum() > (2 * DISTANT_VIEW_PATCHES) ** 2:
        distant = PatchGrid.from_patch_size(image, mask.area**0.5 / DISTANT_VIEW_PATCHES)
        views.append((distant, split_into_tiles(distant)[0]))
    return views


def _compute_length(mask: MaskCrop) -> float:
    """Return the longer side of the box of `mask`, in pixels."""
    return float(np.ptp(mask.box.reshape(2, 2), axis=0).max())


def _subsample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `rows`, evenly spaced."""
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), max_count)).astype(int)]
