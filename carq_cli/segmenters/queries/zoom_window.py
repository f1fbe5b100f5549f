"""The zoom pass: a second detection on an enlarged window around a frame's small objects."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from carq_cli.model.features import Features, WindowedMasks
from carq_cli.model.preprocessing import resize_image, stack_images
from carq_cli.ops.boxes import compute_box_area
from carq_cli.segmenters.queries.detect import (
    DetectorOutput,
    Proposals,
    QueryDetector,
    sort_by_score,
)
from carq_cli.tracking.detections import Detection

ZOOM_FACTOR = 2.25
ZOOM_PIXEL_FRACTION = 0.4
"""The zoom input has this fraction of the full-frame input's pixels, at an aspect ratio of 2."""
MIN_WINDOW_SCORE_SUM = 0.5
"""The zoom pass is skipped if the small objects in the best window score less in total."""
WINDOW_MARGIN_FRACTION = 0.15
MAX_MAGNIFICATION = 3.5
"""Enlarging the source pixels further reveals no detail."""
# Object sizes, as fractions of the network's `reliable_side`. The zoom pass replaces the objects
# below the first. It reports those below the second, so that none is lost at the boundary. Below
# the third an object is a few pixels, which resemble anything when enlarged.
MAX_REPLACED_SIZE = 1 / 2
MAX_REPORTED_SIZE = 2 / 3
MIN_REPORTED_SIZE = 1 / 10


class ZoomResult(NamedTuple):
    """The result of a zoom pass."""

    window: np.ndarray
    """[4], normalized to the frame."""
    small_detections: list[Detection]
    """The detections within `window`."""
    detections: list[Detection]
    """Those, and the full-frame detections that they do not replace, by descending score."""


class ZoomDetector:
    """Detects small objects again, in an enlarged window of the frame."""

    def __init__(
        self, detector: QueryDetector, size: tuple[int, int], encode: Callable[[Tensor], Features]
    ) -> None:
        """`size` is the full-frame input's height and width. `encode` runs the encoder."""
        self.detector, self.size, self.encode = detector, size, encode
        self.network = network = detector.network
        self.zoom_input_size = network.compute_input_size(
            1, 2, round((ZOOM_PIXEL_FRACTION * size[0] * size[1] / 2) ** 0.5)
        )
        self.window_size = np.minimum(np.divide(self.zoom_input_size, size)[::-1] / ZOOM_FACTOR, 1)
        # Reading this from a GPU for each frame would wait for the batches that it has queued.
        self._is_size_penalized = network.get_size_penalized_classes().cpu()

    def __call__(
        self, pixels: np.ndarray, features: Features, full_frame: DetectorOutput
    ) -> ZoomResult | None:
        """Run a zoom pass on the RGB frame `pixels`, or return None if no window needs one.

        `features` and `full_frame` come from the full-frame pass.
        """
        [result] = self.detect_batch([pixels], [features], [full_frame], 1)
        return result

    def detect_batch(
        self,
        images: Sequence[np.ndarray],
        features: Sequence[Features],
        full_frames: Sequence[DetectorOutput],
        batch_size: int,
    ) -> list[ZoomResult | None]:
        """Return `__call__` of several frames, whose windows form one batch of `batch_size`."""
        windows = {
            k: window
            for k, (pixels, output) in enumerate(zip(images, full_frames, strict=True))
            if (window := self.select_window(output.proposals, pixels.shape[:2])) is not None
        }
        results: list[ZoomResult | None] = [None] * len(images)
        if not windows:
            return results
        crops = (self._crop_window(images[k], window) for k, window in windows.items())
        detections = self._detect_in_windows(
            self.encode(stack_images(crops, batch_size)),
            np.stack(list(windows.values())),
            [features[k] for k in windows],
        )
        for (k, window), zoomed in zip(windows.items(), detections, strict=True):
            others = full_frames[k].detections
            remaining = compress(others, ~self.find_replaced_detections(others, window))
            results[k] = ZoomResult(window, zoomed, sort_by_score([*zoomed, *remaining]))
        return results

    def select_window(self, proposals: Proposals, frame_shape: Sequence[int]) -> np.ndarray | None:
        """Return the normalized window [4] with the most small `proposals`, or None to skip zoom.

        `frame_shape` is the frame's height and width.
        """
        if (
            not self.network.config.reliable_side
            or self.size[0] * ZOOM_FACTOR >= MAX_MAGNIFICATION * frame_shape[0]
        ):
            return None
        is_small = self._is_replaceable(proposals.boxes, proposals.probabilities.argmax(1).tolist())
        scores = proposals.probabilities[is_small].sum(1)
        return _find_best_window(
            proposals.boxes[is_small].numpy(), scores.numpy(), self.window_size, frame_shape
        )

    def find_replaced_detections(
        self, detections: list[Detection], window: np.ndarray
    ) -> np.ndarray:
        """Return which full-frame `detections` [K] a zoom pass on `window` replaces."""
        boxes = torch.from_numpy(np.array([d.box for d in detections], np.float32).reshape(-1, 4))
        origin, span = _get_window_transform(window)
        # An object that the window's edge may truncate is left to the full-frame pass.
        is_inside = _is_within_margin((boxes - origin) / span, 0.03)
        return (is_inside & self._is_replaceable(boxes, [d.label for d in detections])).numpy()

    def _is_replaceable(self, boxes: Tensor, labels: list[int]) -> Tensor:
        """Return which of `boxes` [K, 4] are small, and have `labels` of a size-penalized class."""
        # A fine-tuned class was trained at the full-frame scale, so it is not replaced.
        return self._is_size_penalized[labels] & (
            self._compute_relative_sizes(boxes) < MAX_REPLACED_SIZE
        )

    def _crop_window(self, pixels: np.ndarray, window: np.ndarray) -> np.ndarray:
        """Return the normalized `window` of the RGB frame `pixels`, at `zoom_input_size`."""
        left, top, right, bottom = np.rint(window * (pixels.shape[1::-1] * 2)).astype(int)
        return resize_image(pixels[top:bottom, left:right], self.zoom_input_size)

    def _detect_in_windows(
        self, features: Features, windows: np.ndarray, full_frame_features: Sequence[Features]
    ) -> list[list[Detection]]:
        """Return the small objects in each of `windows` [F, 4], whose crops begin `features`.

        Their coordinates are normalized to the frame, and their appearance comes from
        `full_frame_features`. Objects that touch the window's edge, or are of a class without a
        size penalty, are omitted.
        """
        detector, count = self.detector, len(windows)
        candidates, scores = detector.score_queries(features, None, detector.min_score)
        boxes, labels = candidates.boxes[:count], candidates.probabilities[:count].argmax(2)
        origins, spans = (x[:, None].to(boxes) for x in _get_window_transform(windows))
        sizes = self._compute_relative_sizes(origins + spans * boxes)
        zoomed = candidates.select_in_frames(
            (scores[:count] >= detector.min_score)
            & _is_within_margin(boxes, 0.01)
            & self.network.get_size_penalized_classes()[labels]
            & (sizes > MIN_REPORTED_SIZE)
            & (sizes < MAX_REPORTED_SIZE)
        )
        masks = detector.predict_masks(features.split_batch(), zoomed)
        for k, (mask_windows, logits) in masks.items():
            zoomed[k] = zoomed[k]._replace(boxes=origins[k] + spans[k] * zoomed[k].boxes)
            masks[k] = WindowedMasks(origins[k] + spans[k] * mask_windows, logits)
        # All appearances come from the full-frame features, so that they are comparable.
        return detector.build_detections(full_frame_features, zoomed, masks)

    def _compute_relative_sizes(self, boxes: Tensor) -> Tensor:
        """Return the square root of each box's area in input pixels, over `reliable_side`."""
        pixels = compute_box_area(boxes) * self.size[0] * self.size[1]
        return pixels.sqrt() / self.network.config.reliable_side


def _get_window_transform(window: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the origin and scale [..., 4] that map boxes in `window` [..., 4] to the frame."""
    start, end = torch.from_numpy(window).float().chunk(2, -1)
    return start.tile(2), (end - start).tile(2)


def _is_within_margin(boxes: Tensor, margin: float) -> Tensor:
    """Return which normalized `boxes` [..., 4] are more than `margin` inside every edge."""
    return ((boxes > margin) & (boxes < 1 - margin)).all(-1)


def _find_best_window(
    boxes: np.ndarray, scores: np.ndarray, window_size: np.ndarray, frame_shape: Sequence[int]
) -> np.ndarray | None:
    """Return the window [4] of `window_size` that maximizes the `scores` of the `boxes` inside.

    Coordinates are normalized, and the window is aligned with the pixels of `frame_shape`. Returns
    None if those scores sum to less than `MIN_WINDOW_SCORE_SUM`.
    """
    origins = np.stack(np.meshgrid(boxes[:, 0], boxes[:, 1]), -1).reshape(-1, 1, 2)
    is_contained = (
        (boxes[:, :2] >= origins)
        & (boxes[:, 2:] <= origins + (1 - WINDOW_MARGIN_FRACTION) * window_size)
    ).all(-1)
    if (is_contained @ scores).max(initial=0) < MIN_WINDOW_SCORE_SUM:
        return None
    contained_boxes = boxes[is_contained[(is_contained @ scores).argmax()]]
    center = (contained_boxes[:, :2].min(0) + contained_boxes[:, 2:].max(0)) / 2
    origin = (center - window_size / 2).clip(0, 1 - window_size)
    pixels = np.tile(frame_shape[::-1], 2)
    return (np.concatenate([origin, origin + window_size]) * pixels).round() / pixels
