"""From boxes and clicks to masks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from carq_cli.annotations import Box, Point
from carq_cli.model.sam2.decoder import (
    BOTTOM_RIGHT_LABEL,
    NEGATIVE_LABEL,
    POSITIVE_LABEL,
    TOP_LEFT_LABEL,
)
from carq_cli.ops.numpy_boxes import compute_box_coverage, enclose_boxes, expand_box
from carq_cli.prompts import Prompt
from carq_cli.propagation.budget import TokenBudget
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.predictor import (
    EncodedFrame,
    LabelledPoint,
    MaskPrediction,
    MaskPredictor,
    MaskQuery,
)
from carq_cli.propagation.regions import (
    RegionTarget,
    SearchRegion,
    get_full_frame_region,
    plan_regions,
)
from carq_cli.propagation.state import ObjectState

BOX_THICKNESS_RATIO = 0.12
"""The assumed thickness of an object in a box, relative to the box's geometric mean side."""
MIN_REDRAW_ZOOM = 1.6
"""A clicked object is drawn again in a crop if that magnifies it by this factor."""
IOU_TOLERANCE = 0.15
"""How much lower a predicted IoU is accepted of the larger candidate for a single click."""
MIN_STABILITY = 0.98
MIN_NEIGHBOR_AREA_RATIO = 0.25
"""A clicked object with less of another one's area may be a part of that one, such as a helmet."""


def draw_prompts(
    predictor: MaskPredictor,
    budget: TokenBudget,
    frame: EncodedFrame,
    prompts: Sequence[Prompt],
    objects: Mapping[int, ObjectState],
) -> dict[int, MaskPrediction]:
    """Return the mask for each prompt's box or clicks, by id.

    Clicks alone are ambiguous, so they are decoded with the object's memory if it is in `objects`.
    """
    by_id = {prompt.id: prompt for prompt in prompts}
    memories = {id: objects[id] for id, p in by_id.items() if id in objects and not p.box}
    full_frame = get_full_frame_region(frame.size, budget)

    def predict_in_regions(regions: Mapping[int, SearchRegion]) -> dict[int, MaskPrediction]:
        """Return the selected candidate mask for each id's prompt, decoded in its region."""
        queries = {
            id: MaskQuery(
                region, get_labelled_points(by_id[id].box, by_id[id].points), memories.get(id)
            )
            for id, region in regions.items()
        }
        return {
            id: _select_candidate(candidates, by_id[id], id in memories)
            for id, candidates in predictor.predict_masks(frame, queries).items()
        }

    def plan_crops(boxes: Mapping[int, np.ndarray]) -> dict[int, SearchRegion]:
        """Return a region around each box and its clicks, by id, reusing encoded regions."""
        targets = {id: _create_target(box, by_id[id].points) for id, box in boxes.items()}
        min_length = min(((box[2:] - box[:2]).max() for box in boxes.values()), default=0)
        regions = plan_regions(targets, frame.size, budget.magnify_for_drawing(min_length))
        return {id: _find_cached_region(frame, targets[id].box, regions[id]) for id in regions}

    boxes = {id: np.array(prompt.box, float) for id, prompt in by_id.items() if prompt.box}
    predictions = predict_in_regions(dict.fromkeys(by_id, full_frame) | plan_crops(boxes))

    # Only now is a clicked object's size known. A small one is drawn again, magnified.
    clicked = [id for id in by_id if id not in boxes and predictions[id].mask.area]
    crops = plan_crops({id: predictions[id].mask.box for id in clicked})
    zoomed = predict_in_regions(
        {
            id: crop
            for id, crop in crops.items()
            if _compute_zoom(crop, full_frame) >= MIN_REDRAW_ZOOM
        }
    )
    predictions |= {id: p for id, p in zoomed.items() if p.mask.area and not p.is_truncated}

    # A mask that covers a neighbour's click is drawn again, with that click as a negative one.
    neighbors = {id: _find_covered_clicks(id, by_id, predictions) for id in clicked}
    for id, points in neighbors.items():
        by_id[id] = replace(by_id[id], points=(*by_id[id].points, *points))
    return predictions | predict_in_regions(
        {id: predictions[id].region for id in clicked if neighbors[id]}
    )


def select_best_alternative(candidates: Sequence[MaskPrediction]) -> MaskPrediction:
    """Return the one of the three alternative candidates that has the highest predicted IoU."""
    return max(candidates[1:], key=lambda candidate: candidate.predicted_iou)


def get_labelled_points(box: Box | None, points: Sequence[Point]) -> list[LabelledPoint]:
    """Return the corners of `box`, if any, and the clicks `points`, as (x, y, SAM label)."""
    corners = [(*box[:2], TOP_LEFT_LABEL), (*box[2:], BOTTOM_RIGHT_LABEL)] if box else []
    clicks = [(x, y, POSITIVE_LABEL if inside else NEGATIVE_LABEL) for x, y, inside in points]
    return corners + clicks


def estimate_thickness(box: np.ndarray) -> float:
    """Return the assumed `RegionTarget.thickness` of an object of which only `box` is known."""
    return BOX_THICKNESS_RATIO * float(np.sqrt((box[2:] - box[:2]).prod()))


def _create_target(box: np.ndarray, points: Sequence[Point]) -> RegionTarget:
    """Return a target that encloses `box` and `points`, with a thickness estimated from `box`."""
    clicks = (np.array([x, y, x, y], float) for x, y, _ in points)
    return RegionTarget(enclose_boxes(box, *clicks), estimate_thickness(box))


def _compute_zoom(region: SearchRegion, reference: SearchRegion) -> float:
    """Return the factor by which `region` magnifies the frame more than `reference` does."""
    return float(region.side / reference.side * np.sqrt((reference.size / region.size).prod()))


def _find_cached_region(frame: EncodedFrame, box: np.ndarray, region: SearchRegion) -> SearchRegion:
    """Return an encoded region that shows `box` about as well as `region` does, or else `region`.

    A user who clicks on one object repeatedly then waits for the decoder alone.
    """
    required = expand_box(box, 0.05).reshape(2, 2).clip(0, frame.size)
    for cached in frame.features:
        is_covered = compute_box_coverage(required.ravel(), cached.box) >= 1
        if is_covered and _compute_zoom(region, cached) < MIN_REDRAW_ZOOM:
            return cached
    return region


def _select_candidate(
    candidates: Sequence[MaskPrediction], prompt: Prompt, has_memory: bool
) -> MaskPrediction:
    """Return the one of SAM's four `candidates` that best fits `prompt`.

    With a hint mask, it maximizes predicted IoU plus IoU with the hint. With a box or several
    clicks, it is the unambiguous candidate if that is stable. A single click, unless `has_memory`,
    takes the largest alternative within `IOU_TOLERANCE` of the best. Otherwise it is the
    alternative with the highest predicted IoU.
    """
    best = select_best_alternative(candidates)
    if prompt.hint_mask:
        region, resolution = best.region, len(best.logits)
        hint = MaskCrop.from_mask(prompt.hint_mask).resample_to_region(region, resolution) > 0.5

        def compute_score(candidate: MaskPrediction) -> float:
            """Return the predicted IoU of `candidate` plus its IoU with the hint mask."""
            pixels = candidate.logits > 0
            iou = (pixels & hint).sum() / max((pixels | hint).sum(), 1)
            return candidate.predicted_iou + iou

        return max(candidates, key=compute_score)
    if prompt.box or len(prompt.points) > 1:
        # As in SAM, the unambiguous candidate is used unless its outline is unstable.
        logits = candidates[0].logits
        is_stable = (logits > 0.05).sum() >= MIN_STABILITY * (logits > -0.05).sum()
        return candidates[0] if is_stable else best
    if has_memory:
        return best
    # A click on a person means the person, though SAM may predict a higher IoU for the shirt.
    good = [c for c in candidates[1:] if c.predicted_iou >= best.predicted_iou - IOU_TOLERANCE]
    return max(good, key=lambda candidate: np.count_nonzero(candidate.logits > 0))


def _find_covered_clicks(
    id: int, prompts: Mapping[int, Prompt], predictions: Mapping[int, MaskPrediction]
) -> list[Point]:
    """Return, as negative clicks, other objects' positive clicks that lie on the mask of `id`.

    An object with less than `MIN_NEIGHBOR_AREA_RATIO` of that mask's area is ignored.
    """
    mask = predictions[id].mask
    return [
        Point(x, y, inside=False)
        for other_id, other in prompts.items()
        if other_id != id and predictions[other_id].mask.area >= MIN_NEIGHBOR_AREA_RATIO * mask.area
        for x, y, inside in other.points
        if inside and mask.contains_point(x, y)
    ]
