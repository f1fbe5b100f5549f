"""Square crops of a clip, onto which moving copies of its objects are pasted.

A crop costs a fraction of a frame. The copies show contacts, crossings and orientations that a
short labelled video lacks.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from carq_cli.annotations import Category
from carq_cli.training.data.augmentation import LabelledClip, paste_object, warp_frame
from carq_cli.training.recipe import SamplingConfig

BACKGROUND_PROBABILITY = 0.25
"""The probability that a crop is placed at random, instead of around an object."""
CONTACT_PROBABILITY = 0.7
"""The probability that a copy is pasted beside another object."""
MAX_COPY_AREA = 0.2
"""As a fraction of the crop. A larger object is not copied."""


def crop_clip(
    clip: LabelledClip,
    frame_count: int,
    categories: Sequence[Category],
    sampling: SamplingConfig,
    rng: np.random.Generator,
) -> LabelledClip:
    """Return `frame_count` crops of `clip`, of side `sampling.crop`, with pasted copies.

    If `clip` has one frame, it is repeated under a drifting camera.
    """
    side, size = sampling.crop, np.array(clip.id_maps[0].shape[::-1])
    sources = list(zip(clip.images, clip.id_maps, strict=True))
    is_still = len(sources) == 1
    sources *= frame_count // len(sources)
    centroids, areas = _measure_objects(sources[frame_count // 2][1], len(clip.labels))
    things = [k for k, x in enumerate(clip.labels) if categories[x].isthing and areas[k]]

    center = rng.uniform(0, 1, 2) * size
    if things and rng.random() >= BACKGROUND_PROBABILITY:
        center = centroids[rng.choice(things)] + rng.uniform(-0.4, 0.4, 2) * side
    zoom = sampling.zoom ** rng.uniform(-1, 1)
    margin = np.minimum(side / zoom, size) / 2
    center = center.clip(margin, size - margin)
    angle = rng.uniform(-1, 1) * sampling.rotate * rng.integers(2)  # Half of the crops are upright.
    drift = rng.uniform(-1, 1, 2) * sampling.motion * side * is_still
    times = np.linspace(-0.5, 0.5, frame_count)
    crop = LabelledClip([], [], [*clip.labels])
    for source, time in zip(sources, times, strict=True):
        matrix = _build_matrix(center, side / 2 + drift * time, angle, zoom)
        image, id_map = warp_frame(*source, matrix, (side, side))
        crop.images.append(image)
        crop.id_maps.append(id_map)

    copyable = [k for k in things if areas[k] < MAX_COPY_AREA * side**2]
    for k in rng.choice(copyable, rng.integers(sampling.movers + 1)) if copyable else ():
        position = _choose_position(crop, np.sqrt(areas[k]) * zoom, rng)
        displacement = rng.uniform(-2, 2, 2) * sampling.motion * side * rng.random()
        angle, scale = rng.uniform(-1, 1) * sampling.rotate, zoom * rng.uniform(0.8, 1.25)
        crop.labels.append(clip.labels[k])
        for index, (source, time) in enumerate(zip(sources, times, strict=True)):
            matrix = _build_matrix(centroids[k], position + displacement * time, angle, scale)
            paste_object(crop, index, source, k, matrix)
    return crop


def _build_matrix(source: np.ndarray, target: np.ndarray, angle: float, scale: float) -> np.ndarray:
    """Return the affine matrix [2, 3] that moves the point `source` to `target`.

    It rotates by `angle` degrees and scales by `scale` around that point.
    """
    matrix = cv2.getRotationMatrix2D(source.tolist(), angle, scale)
    matrix[:, 2] += target - source
    return matrix


def _measure_objects(id_map: np.ndarray, object_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroids [K, 2] as (x, y), and the areas [K], of the objects in `id_map`."""
    y, x = np.nonzero(id_map > 0)
    indices = id_map[y, x] - 1
    areas, *sums = (np.bincount(indices, weights, object_count) for weights in (None, x, y))
    return np.column_stack(sums) / areas.clip(1)[:, None], areas


def _choose_position(crop: LabelledClip, copy_side: float, rng: np.random.Generator) -> np.ndarray:
    """Return a point (x, y) for a copy of area `copy_side`² in the middle frame of `crop`."""
    id_map = crop.id_maps[len(crop.id_maps) // 2]
    centroids, areas = _measure_objects(id_map, len(crop.labels))
    if not areas.any() or rng.random() >= CONTACT_PROBABILITY:
        return rng.uniform(0, len(id_map), 2)
    neighbor, direction = rng.choice(np.flatnonzero(areas)), rng.uniform(0, 2 * np.pi)
    distance = rng.uniform(0.8, 1.8) * (copy_side + np.sqrt(areas[neighbor])) / 2
    return centroids[neighbor] + distance * np.array([np.cos(direction), np.sin(direction)])
