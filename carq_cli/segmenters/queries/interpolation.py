"""Blending of masks across keyframes: to interpolate the frames between, and to smooth them.

An object's window moves linearly from one keyframe to the next. Within it, each keyframe
contributes its mask both unwarped and warped by optical flow. Each pixel weights these four by how
closely their images match the frame.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import cv2
import numpy as np

from carq_cli.devices import ON_CPU
from carq_cli.ops import optical_flow
from carq_cli.ops.cropped_logits import CroppedLogits, resample_image
from carq_cli.ops.mask_fusion import WeightedMask
from carq_cli.segmenters.queries.detect import Proposals

# Flow is computed on a crop with at least this side, and at most this scale of the mask's logits.
MIN_FLOW_SIDE_PIXELS = 48
MAX_FLOW_SCALE = 2 / 3
# The photometric error is averaged over this kernel, and this many gray levels are added to it.
ERROR_KERNEL_SIZE = 3, 3
ERROR_NOISE_FLOOR = 1
MAX_ABS_LOGIT = 4
"""Logits are clipped, so that a confident error in one keyframe cannot dominate the other."""
SMOOTHING_WEIGHT = 12
"""Of the previous keyframe's mask, relative to the new one, where their images are equal."""

MaskSource = tuple[CroppedLogits, np.ndarray, float]
"""A mask, the thumbnail of its frame, and its temporal weight."""


@dataclass
class KeyFrame:
    """The result of running the network on a frame. The field names are stored in the journal."""

    index: int
    thumbnail: np.ndarray
    claims: list[WeightedMask]
    hints: Proposals = field(metadata=ON_CPU)


def interpolate_masks(
    thumbnail: np.ndarray,
    fraction: float,
    before: KeyFrame,
    after: KeyFrame,
    flow: np.ndarray | None,
) -> list[WeightedMask]:
    """Return the masks of the frame of `thumbnail`, between the keyframes `before` and `after`.

    `fraction` is its position, from 0 at `before` to 1 at `after`. `flow` leads from `after` back
    to `before`. It is None at a shot boundary, where the masks come from the more similar keyframe.
    """
    if flow is None:
        keyframe = min(
            before,
            after,
            key=lambda keyframe: optical_flow.compute_changed_fraction(
                keyframe.thumbnail, thumbnail
            ),
        )
        return [
            warp_mask(mask, keyframe.thumbnail, thumbnail, mask.patch.window)
            for mask in keyframe.claims
        ]
    earlier, later, weighted_masks = _index_by_id(before.claims), _index_by_id(after.claims), []
    for id, mask in (earlier | later).items():
        if id in earlier and id in later:
            first = earlier[id]
            window = (1 - fraction) * first.patch.window + fraction * mask.patch.window
            sources = (
                (first.patch, before.thumbnail, 1 - fraction),
                (mask.patch, after.thumbnail, fraction),
            )
            patch = _blend_logits(sources, thumbnail, window)
            weight = (1 - fraction) * first.weight + fraction * mask.weight
            score = (1 - fraction) * first.score + fraction * mask.score
            weighted_masks.append(WeightedMask(mask.id, patch, weight, score))
        elif (id in later) == (fraction > 0.5):  # It is only in the nearer keyframe.
            keyframe, flow_scale = (after, 1 - fraction) if id in later else (before, -fraction)
            window = optical_flow.shift_window(mask.patch.window, flow, flow_scale)
            weighted_masks.append(warp_mask(mask, keyframe.thumbnail, thumbnail, window))
    return weighted_masks


def warp_mask(
    mask: WeightedMask, source_thumbnail: np.ndarray, thumbnail: np.ndarray, window: np.ndarray
) -> WeightedMask:
    """Warp `mask` from `source_thumbnail` to the normalized `window` of `thumbnail`."""
    return replace(
        mask, patch=_blend_logits([(mask.patch, source_thumbnail, 1)], thumbnail, window)
    )


def smooth_masks(
    weighted_masks: Sequence[WeightedMask], thumbnail: np.ndarray, previous: KeyFrame
) -> list[WeightedMask]:
    """Average the `weighted_masks` of the keyframe of `thumbnail` with those of `previous`.

    The mask head's errors differ from frame to frame. An earlier mask counts only at the pixels
    where its image matches this frame.
    """
    earlier = {mask.id: mask.patch for mask in previous.claims}

    def smooth_mask(mask: WeightedMask) -> WeightedMask:
        """Return `mask`, averaged with the mask of its track in `earlier`."""
        window, logits = mask.patch.window, mask.patch.logits.clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)
        source = earlier[mask.id], previous.thumbnail, SMOOTHING_WEIGHT
        weighted_sum, weight_sum = _accumulate_logits(
            [source], thumbnail, window, logits.shape[::-1]
        )
        patch = CroppedLogits(window, (logits + weighted_sum) / (1 + weight_sum))
        return replace(mask, patch=patch)

    return [smooth_mask(mask) if mask.id in earlier else mask for mask in weighted_masks]


def _index_by_id(weighted_masks: Sequence[WeightedMask]) -> dict[tuple[int, int], WeightedMask]:
    """Key each mask by its id and an ordinal, since several queries may share a stuff class."""
    counts = defaultdict[int, Iterator[int]](count)
    return {(mask.id, next(counts[mask.id])): mask for mask in weighted_masks}


def _blend_logits(
    sources: Sequence[MaskSource], thumbnail: np.ndarray, window: np.ndarray
) -> CroppedLogits:
    """Blend `sources` in the `window` of `thumbnail`, at the resolution of the first."""
    size = sources[0][0].logits.shape[::-1]
    weighted_sum, weight_sum = _accumulate_logits(sources, thumbnail, window, size)
    return CroppedLogits(window, weighted_sum / weight_sum)


def _accumulate_logits(
    sources: Sequence[MaskSource], thumbnail: np.ndarray, window: np.ndarray, size: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted sum of the logits of `sources`, and the sum of their weights.

    Both span the `window` of `thumbnail`, at `size` (width, height).
    """
    extent = np.minimum(
        (window[2:] - window[:2]) * thumbnail.shape[::-1], np.multiply(size, MAX_FLOW_SCALE)
    )
    crop_size = extent.clip(MIN_FLOW_SIDE_PIXELS).astype(int)
    target_crop = _crop_window(thumbnail, window, crop_size)
    weighted_sum, weight_sum = np.zeros((2, *size[::-1]), np.float32)
    for patch, source_thumbnail, temporal_weight in sources:
        source_crop = _crop_window(source_thumbnail, patch.window, crop_size)
        logits = cv2.resize(patch.logits, size).clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)
        flow = optical_flow.compute_flow(target_crop, source_crop, fine=True)
        warped = (
            optical_flow.warp_by_flow(source_crop, flow, smooth=True),
            optical_flow.warp_by_flow(logits, flow, smooth=True),
        )
        # The flow may follow the background, so the unwarped mask contributes too.
        for image, mask in (source_crop, logits), warped:
            difference = cv2.absdiff(image, target_crop).astype(np.float32)
            error = cv2.blur(difference, ERROR_KERNEL_SIZE) + ERROR_NOISE_FLOOR
            weight = temporal_weight * cv2.resize(cv2.pow(error, -2), size)
            weighted_sum += weight * mask
            weight_sum += weight
    return weighted_sum, weight_sum


def _crop_window(thumbnail: np.ndarray, window: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Resample the normalized `window`, which may exceed the frame, to `size` (width, height)."""
    start, end = window.reshape(2, 2) * thumbnail.shape[::-1]
    step = (end - start) / size / 2  # Oversample by 2, since a warp aliases.
    oversampled = resample_image(thumbnail, start + step / 2 - 0.5, step, (2 * size).tolist())
    return cv2.resize(oversampled, size.tolist(), interpolation=cv2.INTER_AREA)
