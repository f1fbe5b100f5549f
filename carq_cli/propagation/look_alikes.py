"""Keeps apart objects that SAM cannot tell apart by appearance.

When look-alikes touch, SAM draws one mask around both. That mask is split by where each object is
expected, which also recovers an object that was hidden under the other.
"""

from collections.abc import Mapping
from dataclasses import replace

import cv2
import numpy as np

from carq_cli.ops.numpy_boxes import compute_box_coverage
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.motion import MAX_COASTING_FRAMES, MotionState
from carq_cli.propagation.overlaps import PixelClaim, compute_log_density
from carq_cli.propagation.state import ObjectState

MIN_SIMILARITY, MAX_AREA_RATIO = 0.9, 2.5
"""Of two look-alikes' colour histograms, and of their areas."""
CONTACT_DISTANCE, NEIGHBOR_DISTANCE = 1.2, 3.0
"""Between expected centroids, in the objects' mean widths and heights."""
MERGED_AREA_RATIO = 1.15
"""Beside a look-alike, a mask this much larger than expected covers more than one object."""
MIN_MERGED_COVERAGE = 0.4
"""With this fraction of its expected box in a merged mask's box, an object is part of that mask."""
MAX_COMPONENT_DISTANCE = 3.0
"""In standard deviations from the expected centroid."""


def find_look_alikes(
    objects: Mapping[int, ObjectState], max_distance: float
) -> dict[int, list[int]]:
    """Return, by id, the ids of nearby objects with a similar color histogram and area.

    `max_distance` limits the distance between expected centroids, in the pair's mean width and
    height. Objects with no look-alike, or missing for `MAX_COASTING_FRAMES`, are omitted.
    """
    ids = [id for id, state in objects.items() if state.missed_count < MAX_COASTING_FRAMES]
    if len(ids) < 2:
        return {}
    motions = [objects[id].motion for id in ids]
    histograms = np.stack([objects[id].histogram for id in ids])
    centers = np.stack([motion.predict_center() for motion in motions])
    sizes, areas = np.stack([m.size for m in motions]), np.array([m.area for m in motions])
    distances = 2 * np.abs(centers[:, None] - centers) / (sizes[:, None] + sizes)
    pairs = (distances.max(2) <= max_distance) & (histograms @ histograms.T >= MIN_SIMILARITY)
    pairs &= np.abs(np.log(areas[:, None] / areas)) <= np.log(MAX_AREA_RATIO)
    np.fill_diagonal(pairs, False)
    rows = zip(ids, pairs, strict=True)
    return {id: [ids[k] for k in np.flatnonzero(row)] for id, row in rows if row.any()}


def split_merged_masks(
    claims: Mapping[int, PixelClaim], objects: Mapping[int, ObjectState]
) -> tuple[dict[int, PixelClaim], dict[int, PixelClaim]]:
    """Trim each oversized claim of `objects` to the pixels where its own object is the likeliest.

    Returns the claims, and for each look-alike the largest part that was cut off in its favour.
    """
    trimmed, parts = dict(claims), dict[int, PixelClaim]()
    neighbors = find_look_alikes(objects, NEIGHBOR_DISTANCE)
    for id in claims.keys() & neighbors.keys():
        claim, motion = claims[id], objects[id].motion
        if claim.mask.area < MERGED_AREA_RATIO * motion.area:
            continue
        rivals = [id, *neighbors[id]]
        rows, columns = np.nonzero(claim.mask.pixels)
        x, y = columns + claim.mask.left, rows + claim.mask.top
        gaussians = [_predict_gaussian(objects[k].motion, claim.mask.box) for k in rivals]
        owners = np.full(claim.mask.pixels.shape, -1)
        owners[rows, columns] = np.argmax([compute_log_density(x, y, *g) for g in gaussians], 0)
        for index, (rival, (center, covariance)) in enumerate(zip(rivals, gaussians, strict=True)):
            mask = _remove_stray_components(
                replace(claim.mask, pixels=owners == index), center, covariance
            )
            part = replace(claim, mask=mask, center=center, covariance=covariance, priority=0)
            if rival == id:
                trimmed[id] = replace(claim, mask=mask, center=center)
            elif mask.area > (parts[rival].mask.area if rival in parts else 0):
                parts[rival] = part
    return {id: claim for id, claim in trimmed.items() if claim.mask.area}, parts


def _predict_gaussian(motion: MotionState, merged_box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid [2] and covariance [2, 2] that `motion` predicts for the next frame.

    If at least `MIN_MERGED_COVERAGE` of the object's expected box lies in `merged_box`, the
    centroid is moved so that the object fits in that box.
    """
    center = motion.predict_center()
    if compute_box_coverage(motion.extent + np.tile(center, 2), merged_box) >= MIN_MERGED_COVERAGE:
        center = motion.constrain_center(center, merged_box)
    return center, motion.covariance


def _remove_stray_components(
    mask: MaskCrop, center: np.ndarray, covariance: np.ndarray
) -> MaskCrop:
    """Return `mask` less the components far from the Gaussian, unless all of them are."""
    _, labels, _, centroids = cv2.connectedComponentsWithStats(mask.pixels.view(np.uint8))
    x, y = (np.nan_to_num(centroids) + np.array([mask.left, mask.top])).T
    peak = compute_log_density(center[:1] - 0.5, center[1:] - 0.5, center, covariance)
    is_near = peak - compute_log_density(x, y, center, covariance) <= MAX_COMPONENT_DISTANCE**2 / 2
    is_near[0] = False
    return replace(mask, pixels=is_near[labels]) if is_near.any() else mask
