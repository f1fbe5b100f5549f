"""The search of one frame for objects that resemble the examples.

patch margins → clicks on unexplained patches → SAM's candidate masks → descriptors → selection
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import cv2
import numpy as np

from carq_cli.mask import Mask, compute_mask_iou, compute_region_overlap
from carq_cli.media.source import DecodedFrame
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.predictor import MaskPrediction
from carq_cli.segmenters.examples.features import CROP_SIDE, FeatureEncoder, PatchGrid
from carq_cli.segmenters.examples.known_classes import (
    KnownObject,
    get_class_probability,
    raise_score,
)
from carq_cli.segmenters.examples.margins import MarginMap, MarginUpdater
from carq_cli.segmenters.examples.proposals import MaskProposer
from carq_cli.segmenters.examples.prototypes import ClassPrototypes, Prototypes
from carq_cli.segmenters.examples.tiles import plan_grid

MIN_CLICK_MARGIN = 0.08
MIN_EXPLAINED_COVERAGE = 0.2
MIN_ADJACENT_MARGIN_RATIO = 0.8
"""Features bleed into the patches around an object. Such a patch is clicked only if its margin is
this fraction of that of its neighbors on the object."""
MAX_FAILED_CLICKS = 6
"""A class's search ends after this many clicks in a row that yield no new object."""
SAME_MASK_IOU = 0.85
MIN_CONFIDENT_PROBABILITY = 0.7
"""A mask that the default model detects with this probability is one whole object."""
MAX_OVERLAP = 0.35
"""Of the smaller of two masks, the fraction that they may share and still be two objects."""
IOU_WEIGHT, AREA_WEIGHT, MAX_AREA_PENALTY = 0.2, 0.08, 0.1
"""The terms of `Candidate.rank`. The area's is per factor of e from the nearest example's area."""
TRACKED_BONUS = 0.08
"""How much a new mask must outrank a tracked one to replace it."""
MAX_SINGLE_AREA_RATIO = 1.6
"""A mask with more of an example's area may hold two objects."""
MAX_SPLIT_COUNT, MIN_SPLIT_SHARE, MIN_SPLIT_GAIN = 3, 0.6, 0.01
"""A mask may be split into this many objects. Each needs this fraction of an equal share of its
area, and a score that is this much higher than the whole mask's."""
DESCRIPTOR_TOKENS, DETECTION_TOKENS = 2 * CROP_SIDE**2, 700
"""The costs of describing a mask and of running the default model, as patches of DINOv2."""
PART_AREA_RATIO, PART_PENALTY = 0.5, 0.08
"""A mask with less than this of the area of an adjacent object, and of every example, may be a part
of that object, such as a wing. Its score is lowered."""


@dataclass(frozen=True, eq=False)
class Candidate:
    mask: Mask
    category_id: int
    score: float
    rank: float
    """Decides between overlapping masks: the score, adjusted for predicted IoU and area."""
    descriptor: np.ndarray
    is_detected: bool
    """Whether the default model confidently detects it."""


@dataclass
class SearchMemory:
    """What the earlier frames of a video contribute to a search, by category id."""

    gallery: dict[int, np.ndarray] = field(default_factory=dict)
    """Descriptors [N, D] of confirmed tracks, which act as further examples."""
    margin_maps: dict[int, MarginMap] = field(default_factory=dict)
    """Each search updates these."""


class FrameSearch:
    """Scores masks in `decoded_frame`, and finds objects whose score reaches `threshold`.

    `detect_known_objects` returns the default model's detections in the frame. It is called at most
    once, and is None if the model knows none of the classes.
    """

    def __init__(
        self,
        engine: PropagationEngine,
        encoder: FeatureEncoder,
        prototypes: Prototypes,
        detect_known_objects: Callable[[], list[KnownObject]] | None,
        memory: SearchMemory,
        decoded_frame: DecodedFrame,
        threshold: float,
    ) -> None:
        self._engine, self._encoder, self._prototypes = engine, encoder, prototypes
        self._detect_known_objects = detect_known_objects
        self._memory, self._threshold = memory, threshold
        self._decoded_frame, self._image = decoded_frame, decoded_frame.pixels
        self._candidates: list[Candidate] = []
        self._tracked: Sequence[Candidate] = ()
        self._margin_updater = MarginUpdater(encoder, self._image)
        self._token_count = 0

    @property
    def token_count(self) -> int:
        """The tokens that the networks have encoded: the search's cost."""
        return self._token_count + self._margin_updater.token_count

    @cached_property
    def known_objects(self) -> list[KnownObject]:
        """The default model's detections of the classes that it knows."""
        if self._detect_known_objects is None:
            return []
        self._token_count += DETECTION_TOKENS
        return self._detect_known_objects()

    def score_masks(self, masks: Sequence[Mask], predicted_iou: float = 1.0) -> list[Candidate]:
        """Return a candidate for each of `masks`, with its nearest class and its score."""
        crops = [MaskCrop.from_mask(mask) for mask in masks]
        descriptors = self._encoder.describe_objects(self._image, crops) if crops else ()
        self._token_count += len(masks) * DESCRIPTOR_TOKENS
        candidates = []
        for mask, descriptor in zip(masks, descriptors, strict=True):
            category_id, score = self._prototypes.classify_object(descriptor, self._memory.gallery)
            prototypes = self._prototypes.classes[category_id]
            score = max(score - prototypes.compute_size_penalty(mask.area), 0.0)
            # A score of 0 stands for a negative example, which no detection overrides.
            probability = score and get_class_probability(mask, category_id, self.known_objects)
            score = raise_score(score, probability)
            distance = prototypes.compute_area_distance(mask.area)
            rank = (
                score + IOU_WEIGHT * predicted_iou - min(AREA_WEIGHT * distance, MAX_AREA_PENALTY)
            )
            is_detected = probability >= MIN_CONFIDENT_PROBABILITY
            candidates.append(Candidate(mask, category_id, score, rank, descriptor, is_detected))
        return candidates

    def find_objects(
        self,
        tracked: Sequence[Candidate] = (),
        seeds: Sequence[Candidate] = (),
        excluded: Sequence[Mask] = (),
    ) -> list[Candidate]:
        """Return the new objects, none of which overlaps another or one of `excluded`.

        One overlaps a `tracked` object only if it should replace that object's mask. `seeds` are
        candidates that need no search.
        """
        self._tracked = [replace(each, rank=each.rank + TRACKED_BONUS) for each in tracked]
        seeds = [*seeds, *self._score_known_objects([*tracked, *seeds], excluded)]
        self._candidates = [seed for seed in seeds if not are_overlapping(seed.mask, excluded)]
        trusted = [each.mask for each in (*seeds, *filter(self._is_trusted, tracked))]
        for category_id in self._prototypes.classes:
            self._search_class(category_id, [*trusted, *excluded], excluded)
        selected = [each for each in self._select_candidates() if each not in self._tracked]
        neighbors = [*excluded, *(each.mask for each in (*tracked, *selected))]
        return [
            each
            for each in selected
            if each.is_detected
            or each.score >= self._threshold + PART_PENALTY
            or not self._may_be_part(each, neighbors)
        ]

    def find_known_objects(self, excluded: Sequence[Mask]) -> list[Candidate]:
        """Return the new objects as `find_objects` does, but only those of the default model."""
        self._tracked, self._candidates = (), self._score_known_objects((), excluded)
        return self._select_candidates()

    def _score_known_objects(
        self, scored: Sequence[Candidate], excluded: Sequence[Mask]
    ) -> list[Candidate]:
        """Return the accepted candidates among the default model's confident detections.

        Those that match one of `scored`, or overlap one of `excluded`, are skipped.
        """
        masks = [
            each.mask
            for each in self.known_objects
            if each.probability >= MIN_CONFIDENT_PROBABILITY
            and not any(get_class_probability(x.mask, x.category_id, [each]) for x in scored)
            and not are_overlapping(each.mask, excluded)
        ]
        return [each for each in self.score_masks(masks) if each.score >= self._threshold]

    def _is_trusted(self, tracked: Candidate) -> bool:
        """Return whether the mask of `tracked` is evidently one object, so needs no search."""
        max_area = MAX_SINGLE_AREA_RATIO * self._prototypes.classes[tracked.category_id].areas.max()
        is_single = tracked.is_detected or tracked.mask.area <= max_area
        return bool(is_single and tracked.score >= self._threshold)

    def _may_be_part(self, candidate: Candidate, masks: Sequence[Mask]) -> bool:
        """Return whether `candidate` is small, and is adjacent to a much larger one of `masks`."""
        min_area = candidate.mask.area / PART_AREA_RATIO
        if min_area > self._prototypes.classes[candidate.category_id].areas.min():
            return False
        pixels = cv2.dilate(candidate.mask.to_array().astype(np.uint8), np.ones((5, 5), np.uint8))
        larger = [mask for mask in masks if mask.area > min_area]
        return bool(compute_mask_iou([Mask.from_array(pixels > 0)], larger).any())

    def _search_class(
        self, category_id: int, explained: Sequence[Mask], excluded: Sequence[Mask]
    ) -> None:
        """Click on the patches that resemble a class, best first, until all are explained."""
        prototypes = self._prototypes.classes[category_id]
        grid = plan_grid(self._image, float(np.median(prototypes.areas)))
        is_explained = _find_covered_patches(grid, explained)
        maps = self._memory.margin_maps
        maps[category_id] = self._margin_updater.update_map(
            maps.get(category_id), prototypes, grid, is_explained
        )
        margins = maps[category_id].margins
        proposer = MaskProposer(self._engine, self._decoded_frame, prototypes, grid, margins > 0)
        # Smoothing moves the peaks from an object's edges to its interior.
        priorities = margins + cv2.blur(margins.clip(0), (3, 3))
        is_pending = (margins > MIN_CLICK_MARGIN) & ~_add_halo(is_explained, margins)
        failed_count = 0
        while is_pending.any() and failed_count < MAX_FAILED_CLICKS:
            row, column = divmod(int(np.where(is_pending, priorities, 0).argmax()), grid.columns)
            is_pending[row, column] = False
            previous_count = len(self._select_candidates())
            added = self._add_candidates(proposer.propose_masks(row, column), prototypes, excluded)
            failed_count = (
                0 if len(self._select_candidates()) > previous_count else failed_count + 1
            )
            if added:
                best = max(added, key=lambda candidate: candidate.rank)
                is_pending &= ~_add_halo(_find_covered_patches(grid, [best.mask]), margins)
        for candidate in self._select_candidates():
            if candidate.category_id == category_id and not candidate.is_detected:
                self._split_candidate(candidate, proposer)
        self._token_count += sum(region.side**2 for region in proposer.regions)

    def _split_candidate(self, whole: Candidate, proposer: MaskProposer) -> None:
        """If `whole` has the area of a few examples, try to replace it with that many objects.

        They must be of similar size, and each must resemble the examples more than `whole` does.
        """
        area_ratio = whole.mask.area / np.median(proposer.prototypes.areas)
        if area_ratio < MAX_SINGLE_AREA_RATIO or (count := round(area_ratio)) > MAX_SPLIT_COUNT:
            return
        min_gain = TRACKED_BONUS if whole in self._tracked else MIN_SPLIT_GAIN
        min_score = max(whole.score + min_gain, self._threshold)
        for predictions in proposer.propose_splits(MaskCrop.from_mask(whole.mask), count):
            masks = [p.mask.to_mask(p.frame_size) for p in predictions]
            is_balanced = (
                min(mask.area for mask in masks) > MIN_SPLIT_SHARE * whole.mask.area / count
            )
            if is_balanced and not any(are_overlapping(m, masks[:i]) for i, m in enumerate(masks)):
                parts = self.score_masks(masks)
                if min(part.score for part in parts) >= min_score:
                    self._candidates += [replace(part, rank=whole.rank + 1e-3) for part in parts]
                    return

    def _add_candidates(
        self,
        predictions: Sequence[MaskPrediction],
        prototypes: ClassPrototypes,
        excluded: Sequence[Mask],
    ) -> list[Candidate]:
        """Score and store `predictions`, and return their candidates, new or already stored.

        A descriptor is costly, so none is computed for a mask that overlaps one of `excluded`, or
        that lies in an accepted mask and is much further from the examples' area.
        """
        added = []
        for prediction in sorted(predictions, key=lambda p: -p.mask.area):
            mask = prediction.mask.to_mask(prediction.frame_size)
            stored = [*self._tracked, *self._candidates]
            ious = compute_mask_iou([mask], [each.mask for each in stored]).ravel()
            if ious.max(initial=0) > SAME_MASK_IOU:
                added.append(stored[ious.argmax()])
                continue
            max_distance = prototypes.compute_area_distance(mask.area) - np.log(2)
            containers = [
                each.mask
                for each in stored
                if each.score >= self._threshold
                and each.mask.area > mask.area
                and prototypes.compute_area_distance(each.mask.area) < max_distance
            ]
            if not are_overlapping(mask, [*excluded, *containers]):
                added += self.score_masks([mask], prediction.predicted_iou)
                self._candidates.append(added[-1])
        return added

    def _select_candidates(self) -> list[Candidate]:
        """Return the tracked objects and accepted candidates that overlap none of a higher rank."""
        accepted = [each for each in self._candidates if each.score >= self._threshold]
        selected: list[Candidate] = []
        for candidate in sorted([*self._tracked, *accepted], key=lambda each: -each.rank):
            if not are_overlapping(candidate.mask, [each.mask for each in selected]):
                selected.append(candidate)
        return selected


def are_overlapping(mask: Mask, others: Sequence[Mask]) -> bool:
    """Return whether over `MAX_OVERLAP` of `mask` is in `others`, or of one of them in `mask`."""
    if not others:
        return False
    fractions = compute_region_overlap([mask], others) + compute_region_overlap(others, [mask])
    return max(fractions) > MAX_OVERLAP


def _find_covered_patches(grid: PatchGrid, masks: Sequence[Mask]) -> np.ndarray:
    """Return whether each patch [rows, columns] of `grid` is partly covered by `masks`."""
    coverage = np.zeros((grid.rows, grid.columns))
    for mask in masks:
        coverage += grid.compute_coverage(MaskCrop.from_mask(mask))
    return coverage > MIN_EXPLAINED_COVERAGE


def _add_halo(is_covered: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return `is_covered` with the adjacent patches whose `margins` are clearly lower also set."""
    nearby_margins = cv2.dilate(margins.clip(0) * is_covered, np.ones((3, 3), np.uint8))
    return is_covered | (margins < MIN_ADJACENT_MARGIN_RATIO * nearby_margins)
