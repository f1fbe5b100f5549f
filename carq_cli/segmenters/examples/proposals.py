"""SAM's candidate masks for a click on a patch that resembles an example."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np

from carq_cli.annotations import Box, Point
from carq_cli.media.source import DecodedFrame
from carq_cli.ops.numpy_boxes import compute_box_coverage, compute_box_iou, expand_box
from carq_cli.propagation.drawing import estimate_thickness, get_labelled_points
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.predictor import MaskPrediction, MaskQuery
from carq_cli.propagation.regions import RegionTarget, SearchRegion, plan_regions
from carq_cli.segmenters.examples.features import PatchGrid
from carq_cli.segmenters.examples.prototypes import ClassPrototypes

MAX_REACH_LENGTHS = 1.5
"""How far the first crop for a click reaches, in lengths of the longest example."""
MIN_PREDICTED_IOU = 0.5
MIN_FOREGROUND_FRACTION = 0.6
"""Of a candidate mask, the fraction that must lie on foreground patches."""
MIN_AREA_PATCHES = 0.5
"""A smaller mask is a detail of whatever matched, unless it is about as large as an example."""
SAME_BOX_IOU = 0.85
MIN_REUSE_COVERAGE, MAX_REUSE_AREA_RATIO = 0.85, 3.0
"""The last crop replaces a new one if it holds this fraction of it, and is not much larger."""


@dataclass
class MaskProposer:
    """Proposes masks on the patches of `grid` that are set in `is_foreground` [rows, columns]."""

    engine: PropagationEngine
    decoded_frame: DecodedFrame
    prototypes: ClassPrototypes
    grid: PatchGrid
    is_foreground: np.ndarray
    regions: list[SearchRegion] = field(default_factory=list)
    """The crops that SAM has encoded, in order."""
    _prompted_boxes: list[np.ndarray] = field(default_factory=list)
    """In the last of `regions`."""

    def propose_masks(self, row: int, column: int) -> list[MaskPrediction]:
        """Return plausible masks for the object on a foreground patch, except earlier proposals.

        The crop starts near the examples' size. If it truncates the best mask, it grows to hold the
        patch's whole connected component.
        """
        click = (np.array([column, row]) + 0.5) * self.grid.patch_size
        _, labels = cv2.connectedComponents(self.is_foreground.view(np.uint8), connectivity=4)
        x, y, width, height = cv2.boundingRect((labels == labels[row, column]).view(np.uint8))
        component_box = np.array([x, y, x + width, y + height]) * np.tile(self.grid.patch_size, 2)
        reach = MAX_REACH_LENGTHS * self.prototypes.length
        near_box = component_box.reshape(2, 2).clip(click - reach, click + reach).ravel()
        predictions = self._predict_in_region(self._select_region(near_box), click, near_box)
        if predictions and max(predictions, key=lambda p: p.predicted_iou).is_truncated:
            region = self._select_region(expand_box(component_box, 0.25))
            predictions += self._predict_in_region(region, click, component_box)
        return [prediction for prediction in predictions if not prediction.is_truncated]

    def propose_splits(self, mask: MaskCrop, count: int) -> Iterator[list[MaskPrediction]]:
        """Yield ways to divide `mask` into `count` objects: end to end, and side by side.

        The mask is cut into equal slices along one of its principal axes. SAM draws each slice from
        its box, a click at its centroid, and negative clicks at the other centroids.
        """
        region = self._select_region(mask.box)
        pixels = np.argwhere(mask.pixels)[:, ::-1] + np.array([mask.left, mask.top])
        for axis in np.linalg.eigh(mask.moments[1]).eigenvectors.T:
            slices = np.array_split(pixels[np.argsort(pixels @ axis)], count)
            predictions = []
            for own in slices:
                box = Box(*own.min(0), *own.max(0) + 1)
                clicks = [
                    Point(*each.mean(0) + 0.5)._replace(inside=each is own) for each in slices
                ]
                query = MaskQuery(region, get_labelled_points(box, clicks))
                predictions.append(self.engine.predict_candidates(self.decoded_frame, query)[0])
            if all(p.predicted_iou >= MIN_PREDICTED_IOU and p.mask.area for p in predictions):
                yield predictions

    def _predict_in_region(
        self, region: SearchRegion, click: np.ndarray, foreground_box: np.ndarray
    ) -> list[MaskPrediction]:
        """Return the masks for `foreground_box`, and for the box of each mask that `click` gives.

        The masks of a click alone have holes and stray pixels, which lower their similarity.
        """
        query = MaskQuery(region, get_labelled_points(None, [Point(*click)]))
        clicked = self.engine.predict_candidates(self.decoded_frame, query)[1:]
        predictions = []
        for box in *(p.mask.box for p in clicked if self._is_plausible(p)), foreground_box:
            if all(compute_box_iou(box, other) < SAME_BOX_IOU for other in self._prompted_boxes):
                self._prompted_boxes.append(box)
                query = MaskQuery(region, get_labelled_points(Box(*box), ()))
                predictions.append(self.engine.predict_candidates(self.decoded_frame, query)[0])
        return [
            p for p in predictions if p.predicted_iou >= MIN_PREDICTED_IOU and self._is_plausible(p)
        ]

    def _is_plausible(self, prediction: MaskPrediction) -> bool:
        """Return whether the mask of `prediction` is large enough, and mostly on the foreground."""
        min_area = MIN_AREA_PATCHES * min(self.grid.patch_size.prod(), self.prototypes.areas.min())
        if prediction.mask.area < min_area:
            return False
        coverage = self.grid.compute_coverage(prediction.mask)
        return bool(coverage[self.is_foreground].sum() >= MIN_FOREGROUND_FRACTION * coverage.sum())

    def _select_region(self, box: np.ndarray) -> SearchRegion:
        """Return a crop that shows `box`: the last one if possible, since that is encoded."""
        target = RegionTarget(box, min(self.prototypes.thickness, estimate_thickness(box)))
        frame_size = np.array([self.grid.width, self.grid.height])
        budget = self.engine.budget.magnify_for_drawing(self.prototypes.length)
        region = plan_regions({0: target}, frame_size, budget)[0]
        if not any(
            compute_box_coverage(region.box, last.box) > MIN_REUSE_COVERAGE
            and last.size.prod() < MAX_REUSE_AREA_RATIO * region.size.prod()
            for last in self.regions[-1:]
        ):
            self.regions.append(region)
            self._prompted_boxes.clear()
        return self.regions[-1]
