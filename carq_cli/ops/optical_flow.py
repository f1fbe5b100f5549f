"""Dense optical flow and camera motion between grayscale thumbnails of frames."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from carq_cli.ops.cropped_logits import CroppedLogits

MAX_THUMBNAIL_PIXELS = 427 * 240
GRID_STEP_PIXELS = 8
# A pixel has changed if it differs by more than this many gray levels.
MAX_UNCHANGED_DIFFERENCE = 25


def create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Return the small grayscale copy [h, w] of RGB `pixels` on which motion is measured."""
    height, width = pixels.shape[:2]
    scale = min(1.0, (MAX_THUMBNAIL_PIXELS / (height * width)) ** 0.5)
    size = max(64, round(width * scale)), max(64, round(height * scale))
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return cv2.resize(gray, size, interpolation=cv2.INTER_AREA)


def is_uniform(thumbnail: np.ndarray) -> bool:
    """Return whether `thumbnail` has a single gray level, as in the middle of a fade."""
    return cv2.meanStdDev(thumbnail)[1].item() <= 2


def find_changed_pixels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a boolean map [h, w] of where two thumbnails differ visibly."""
    return cv2.absdiff(first, second) > MAX_UNCHANGED_DIFFERENCE


def compute_changed_fraction(first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of pixels at which two thumbnails differ visibly."""
    return np.count_nonzero(find_changed_pixels(first, second)) / first.size


def compute_flow(
    current: np.ndarray, other: np.ndarray, fine: bool = False, initial: np.ndarray | None = None
) -> np.ndarray:
    """Return the offset [h, w, 2] in pixels from each pixel of `current` to its match in `other`.

    Both are thumbnails. If `fine`, the flow is refined at their full resolution, not at half.
    `initial` is a float32 estimate to start from, and is overwritten.
    """
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    estimator.setFinestScale(0 if fine else 1)
    return estimator.calc(current, other, initial)  # type: ignore[call-overload]


def warp_by_flow(image: np.ndarray, flow: np.ndarray, smooth: bool = False) -> np.ndarray:
    """Warp `image` [H, W] or [H, W, C], of any size, by `flow = compute_flow(current, other)`.

    The input is aligned with `other`, and the result with `current`. Sampling is bilinear if
    `smooth`, else nearest-neighbor.
    """
    height, width = image.shape[:2]
    scale_x, scale_y = width / flow.shape[1], height / flow.shape[0]
    scaled: np.ndarray = cv2.multiply(flow, (scale_x, scale_y))  # type: ignore[call-overload]
    coordinates: np.ndarray = cv2.resize(scaled, (width, height))
    coordinates[..., 0] += np.arange(width, dtype=np.float32)
    coordinates[..., 1] += np.arange(height, dtype=np.float32)[:, None]
    interpolation = cv2.INTER_LINEAR if smooth else cv2.INTER_NEAREST
    return cv2.remap(image, coordinates, None, interpolation, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def shift_window(window: np.ndarray, flow: np.ndarray, flow_scale: float) -> np.ndarray:
    """Shift the normalized box `window` [4] by `flow_scale` times the median `flow` within it."""
    size = np.array(flow.shape[1::-1])
    x, y = (np.linspace(window[:2], window[2:], 9)[2:-2] * size).clip(0, size - 1).astype(int).T
    median_flow = _compute_median(flow[y[:, None], x].reshape(-1, 2))
    return window + np.tile(flow_scale * median_flow / size, 2)


def _compute_median(rows: np.ndarray) -> np.ndarray:
    """Return the median of each column of `rows` [N, C], with less overhead than `np.median`."""
    columns = np.sort(rows.T)
    return (columns[:, len(rows) // 2] + columns[:, (len(rows) - 1) // 2]) / 2


@dataclass(frozen=True)
class Motion:
    """The motion between a frame and the previous one."""

    flow: np.ndarray
    """[h, w, 2]: from each pixel of this frame's thumbnail back to the previous one."""
    camera: np.ndarray
    """[3]: the zoom, and the normalized shift in x and y, from the previous frame to this one."""

    def compute_object_shift(self, mask: CroppedLogits) -> np.ndarray:
        """Return the median normalized shift [2] of the pixels of `mask`, less camera motion."""
        size, step = np.array(self.flow.shape)[1::-1, None], max(len(mask.logits) // 24, 1)
        # Points are columns [2, N], because NumPy is slow on a short last axis.
        cells = step * np.array((mask.logits[::step, ::step] > 0).nonzero()[::-1]) + 0.5
        if not cells.size:
            return np.zeros(2)
        origin, end = mask.window.reshape(2, 2, 1)
        points = origin + cells / np.array(mask.logits.shape)[::-1, None] * (end - origin)
        x, y = np.minimum(np.maximum(points * size, 0), size - 1).astype(int)
        previous_points = points + self.flow[y, x].T / size
        shifts = points - previous_points * self.camera[0] - self.camera[1:, None]
        return _compute_median(shifts.T)


def _compute_background_mask(boxes: Iterable[np.ndarray], thumbnail: np.ndarray) -> np.ndarray:
    """Return a boolean map of the pixels of `thumbnail` outside all normalized `boxes`."""
    is_background = np.ones(thumbnail.shape, bool)
    for box in boxes:
        left, top, right, bottom = (box.clip(0, 1) * (thumbnail.shape[::-1] * 2)).astype(int)
        is_background[top:bottom, left:right] = False
    return is_background


def estimate_motion(current: np.ndarray, flow: np.ndarray, boxes: Iterable[np.ndarray]) -> Motion:
    """Fit the camera motion to `flow` in the thumbnail `current`, outside the objects' `boxes`.

    `boxes` are normalized. With too little textured background, the camera is assumed static.
    """
    grid = np.s_[::GRID_STEP_PIXELS, ::GRID_STEP_PIXELS]
    # Flow is unreliable where there is no texture.
    texture = cv2.blur(
        np.abs(cv2.Laplacian(current, cv2.CV_16S)), (GRID_STEP_PIXELS, GRID_STEP_PIXELS)
    )
    is_usable = _compute_background_mask(boxes, current)[grid] & (texture[grid] > 1)
    camera = np.array([1.0, 0, 0])
    y, x = (GRID_STEP_PIXELS * indices for indices in is_usable.nonzero())
    if len(x) > is_usable.size / 20:
        points = np.stack([x, y], 1).astype(np.float32)
        previous_points = points + flow[y, x]
        transform, _ = cv2.estimateAffinePartial2D(
            previous_points, points, ransacReprojThreshold=1.0
        )
        if transform is not None:
            # Boxes cannot rotate, so only the rotation's effect on the frame center is kept.
            zoom, center = np.hypot(*transform[:, 0]), np.array(current.shape[::-1]) / 2
            camera = np.array([zoom, *((transform @ [*center, 1] - zoom * center) / (2 * center))])
    return Motion(flow, camera)
