"""Finds a masked object in a neighboring frame, where it may be partly outside the frame."""

import cv2
import numpy as np

from carq_cli.ops.cropped_logits import CroppedLogits

MAX_TEMPLATE_SIDE_PIXELS = 48
SEARCH_RADIUS_FRACTION = 0.5
"""The largest shift between two frames, as a fraction of the template's longer side."""
MIN_VISIBLE_PIXELS = 16
MIN_VISIBLE_FRACTION = 0.1
MAX_ERROR_RATIO = 0.3
"""The maximum squared error of a match, relative to the error against plain background."""
NOISE_SQUARED_ERROR = 50
"""Added to the error for each pixel of the object, even outside the frame. An object without
contrast then never matches, and of equally good shifts the one that shows most of it wins."""


def find_object_shift(
    mask: CroppedLogits, image: np.ndarray, other_image: np.ndarray
) -> np.ndarray | None:
    """Return the normalized (x, y) shift of the object `mask` from `image` to `other_image`.

    Both are color images [H, W, 3]. Only the object's pixels that stay inside the frame are
    compared. Returns None if no shift explains them clearly better than the background does.
    """
    size = np.array(image.shape[1::-1])
    longer_side = ((mask.window[2:] - mask.window[:2]) * size).max()
    size = (size * min(1, MAX_TEMPLATE_SIDE_PIXELS / longer_side)).round().clip(1).astype(int)
    source, target = (
        cv2.resize(x, size.tolist(), interpolation=cv2.INTER_AREA).astype(np.float32)
        for x in (image, other_image)
    )
    region, logits = mask.resize_to_frame(*source.shape[:2])
    is_object = logits > 0
    if np.count_nonzero(is_object) < MIN_VISIBLE_PIXELS:
        return None
    radius = round(SEARCH_RADIUS_FRACTION * max(is_object.shape))
    search_region = tuple(slice(x.start, x.stop + 2 * radius) for x in region)

    def crop_search_region(x: np.ndarray) -> np.ndarray:
        """Return `region` of the image `x` with a margin of `radius`, zero outside the frame."""
        padded = cv2.copyMakeBorder(x, radius, radius, radius, radius, cv2.BORDER_CONSTANT)
        return padded[search_region]

    def correlate(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        """Return the sum of `x` times `kernel` for each shift [2·radius + 1, 2·radius + 1]."""
        return cv2.matchTemplate(x, kernel, cv2.TM_CCORR)

    weights = is_object.astype(np.float32)
    is_in_frame = crop_search_region(np.ones(source.shape[:2], np.float32))
    is_background = is_in_frame > np.pad(weights, radius)
    if not is_background.any():
        return None
    # With the background's mean color as the origin, a pixel's squared norm is its contrast.
    background_color = crop_search_region(source)[is_background].mean(0)
    template = (source[region] - background_color) * weights[..., None]
    searched = crop_search_region(target - background_color)
    visible_counts = correlate(is_in_frame, weights)
    contrasts = correlate(is_in_frame, np.square(template).sum(2))
    errors = (
        contrasts
        - 2 * correlate(searched, template)
        + correlate(np.square(searched).sum(2), weights)
    )
    ratios = (errors + NOISE_SQUARED_ERROR * weights.sum()) / contrasts.clip(1)
    ratios[visible_counts < max(MIN_VISIBLE_PIXELS, MIN_VISIBLE_FRACTION * weights.sum())] = np.inf
    min_ratio, _, location, _ = cv2.minMaxLoc(ratios)
    return (np.array(location) - radius) / size if min_ratio < MAX_ERROR_RATIO else None
