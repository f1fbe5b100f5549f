"""Detection of shot boundaries (cuts), by two tests that share a flow-aligned correlation.

`compute_flow_unless_cut` adds little to the flow that the default mode needs on every keyframe.

`are_in_same_shot` is slower, for mask propagation, where either kind of error is costly. Optical
flow alone aligns many unrelated frames, and fails on a fast pan. Colors alone miss a cut within a
scene, and mistake a flash for one. Keypoints alone match a logo. So the three vote, unless the
frames share their fine detail.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from carq_cli.ops.optical_flow import compute_flow, create_thumbnail, is_uniform, warp_by_flow

SAME_SHOT_CORRELATION = 0.85
"""Flow-aligned frames that correlate this well show the same scene."""
CUT_CORRELATION = 0.55
"""Flow-aligned frames that correlate less are separated by a cut."""
MIN_DETAIL_CORRELATION = 0.33
"""Between those two, high-pass filtered frames decide: two scenes may only share a layout."""
DETAIL_KERNEL_SIZE = 25, 25
MAX_COLOR_DISTANCE = 14
"""Between the color distributions of two frames of a shot, in 8-bit levels."""
MAX_CLOSE_UP_COLOR_DISTANCE, MIN_CLOSE_UP_CORRELATION = 25, 0.45
"""Frames with this color distance and high-pass correlation are of one shot, without a vote."""
MIN_KEYPOINT_MATCHES = 15
MIN_KEYPOINT_COUNT = 100
"""With fewer keypoints, as in a blurred frame, a lack of matches is not evidence of a cut."""
MAX_LETTERBOX_LEVEL = 24
"""The brightest gray level in the black bars around an image."""


def compute_flow_unless_cut(previous: np.ndarray, current: np.ndarray) -> np.ndarray | None:
    """Return the flow [h, w, 2] from the thumbnail `current` to `previous`, or None at a cut."""
    flow = compute_flow(current, previous)
    if not _is_cut(current, warp_by_flow(previous, flow)):
        return flow
    # Optical flow fails on a fast pan, unless it starts from the camera's motion.
    if (transform := _match_keypoints(current, previous).transform) is None:
        return None
    positions = np.dstack(np.indices(current.shape, np.float32)[::-1])
    flow = compute_flow(current, previous, initial=cv2.transform(positions, transform) - positions)
    return None if _is_cut(current, warp_by_flow(previous, flow)) else flow


def _is_cut(current: np.ndarray, aligned: np.ndarray) -> bool:
    """Return whether the thumbnail `current` correlates too little with `aligned` for one shot.

    `aligned` is the previous thumbnail, warped by optical flow. A uniform frame is never a cut.
    """
    # Black bars would correlate whatever lies between them.
    rows, columns = (np.ptp(current, axis) > 8 for axis in (1, 0))
    first, second = (x[rows].compress(columns, 1).astype(np.float32) for x in (current, aligned))
    # The correlation of a uniform frame is undefined.
    if not first.size or is_uniform(current) or is_uniform(aligned):
        return False
    correlation = _compute_correlation(first, second)
    if not CUT_CORRELATION <= correlation < SAME_SHOT_CORRELATION:
        return correlation < CUT_CORRELATION
    return _compute_detail_correlation(first, second) < MIN_DETAIL_CORRELATION


def _compute_detail_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of two aligned grayscale images after a high-pass filter."""
    images = (image.astype(np.float32) for image in (first, second))
    details = (image - cv2.blur(image, DETAIL_KERNEL_SIZE) for image in images)
    return _compute_correlation(*details)


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Pearson correlation of two grayscale images of the same size.

    It is 1 if `second` is constant, and otherwise 0 if `first` is.
    """
    images = first, second, np.subtract(first, second, dtype=np.float32)
    first_std, second_std, difference_std = (cv2.meanStdDev(x)[1].item() for x in images)
    if not (first_std and second_std):
        return float(not second_std)
    return (first_std**2 + second_std**2 - difference_std**2) / (2 * first_std * second_std)


@dataclass
class ShotSignature:
    """What `are_in_same_shot` needs of a frame."""

    pixels: np.ndarray
    """An RGB thumbnail [h, w, 3]."""

    @classmethod
    def from_image(cls, pixels: np.ndarray) -> Self:
        """Return the signature of the RGB frame `pixels` [H, W, 3]."""
        size = create_thumbnail(pixels).shape[::-1]
        return cls(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))

    @property
    def is_blank(self) -> bool:
        """Whether the frame has a single gray level, as in the middle of a fade."""
        return is_uniform(cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY))


def are_in_same_shot(previous: ShotSignature, current: ShotSignature) -> bool:
    """Return whether `previous` and `current` are of one shot, by colors, flow and keypoints."""
    pair = _crop_letterbox(previous.pixels, current.pixels)
    first, second = (cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) for pixels in pair)
    levels = [np.sort(pixels[::4, ::4].reshape(-1, 3), 0, kind="stable") for pixels in pair]
    color_distance = float(cv2.absdiff(*levels).mean())
    aligned = warp_by_flow(first, compute_flow(second, first))
    correlation = _compute_correlation(second, aligned)
    colors_match = color_distance <= MAX_COLOR_DISTANCE
    flow_matches = correlation >= SAME_SHOT_CORRELATION
    if colors_match and flow_matches:
        return True
    # In a close-up of a moving object, flow aligns only a part, and no keypoints move rigidly.
    is_similar = color_distance <= MAX_CLOSE_UP_COLOR_DISTANCE and correlation >= CUT_CORRELATION
    if is_similar and _compute_detail_correlation(second, aligned) >= MIN_CLOSE_UP_CORRELATION:
        return True
    if not (colors_match or flow_matches):
        return False
    match = _match_keypoints(first, second)
    has_few_keypoints = match.keypoint_count < MIN_KEYPOINT_COUNT
    return match.transform is not None or (has_few_keypoints and colors_match)


def _crop_letterbox(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Remove the black bars that two RGB thumbnails have in common."""
    is_bright = cv2.cvtColor(cv2.max(first, second), cv2.COLOR_RGB2GRAY) > MAX_LETTERBOX_LEVEL
    left, top, width, height = cv2.boundingRect(is_bright.view(np.uint8))
    # A small bright region in a dark frame is an object, not an image between bars.
    if min(width, height) < 64 or (width < 0.9 * first.shape[1] and height < 0.5 * len(first)):
        return first, second
    content = np.s_[top : top + height, left : left + width]
    return first[content], second[content]


class _KeypointMatch(NamedTuple):
    transform: np.ndarray | None
    """[2, 3]: the camera motion that explains many matches, if there is one."""
    keypoint_count: int
    """In the image that has fewer."""


def _match_keypoints(first: np.ndarray, second: np.ndarray) -> _KeypointMatch:
    """Match the ORB keypoints of the grayscale image `first` with those of `second`."""
    orb = cv2.ORB.create(500, nlevels=3, edgeThreshold=15, patchSize=15)
    (first_keypoints, first_descriptors), (second_keypoints, second_descriptors) = (
        orb.detectAndCompute(gray, None)  # type: ignore[call-overload]
        for gray in (first, second)
    )
    keypoint_count = min(len(first_keypoints), len(second_keypoints))
    if keypoint_count >= MIN_KEYPOINT_MATCHES:
        matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
        pairs = [
            (first_keypoints[match.queryIdx].pt, second_keypoints[match.trainIdx].pt)
            for match in matcher.match(first_descriptors, second_descriptors)
        ]
        if len(pairs) >= MIN_KEYPOINT_MATCHES:
            sources, targets = np.ascontiguousarray(np.transpose(pairs, (1, 0, 2)), np.float32)
            transform, inliers = cv2.estimateAffinePartial2D(
                sources, targets, ransacReprojThreshold=5
            )
            if inliers.sum() >= MIN_KEYPOINT_MATCHES:
                return _KeypointMatch(transform, keypoint_count)
    return _KeypointMatch(None, keypoint_count)
