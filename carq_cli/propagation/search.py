"""Finds tracked objects in the next frame, from their memory."""

from collections.abc import Mapping, Sequence

import numpy as np

from carq_cli.annotations import Box
from carq_cli.model.sam2.decoder import POSITIVE_LABEL
from carq_cli.ops.numpy_boxes import compute_box_coverage, enclose_boxes, expand_box
from carq_cli.propagation.budget import TokenBudget
from carq_cli.propagation.drawing import select_best_alternative
from carq_cli.propagation.look_alikes import MAX_AREA_RATIO, NEIGHBOR_DISTANCE, find_look_alikes
from carq_cli.propagation.predictor import EncodedFrame, MaskPrediction, MaskPredictor, MaskQuery
from carq_cli.propagation.regions import SearchRegion, get_full_frame_region, plan_regions
from carq_cli.propagation.state import ObjectState

MAX_LOCAL_SEARCH_FRAMES = 30
"""For how many frames a lost object is searched for around its last position."""
MIN_CONTINUATION_IOU, MIN_REAPPEARANCE_IOU = 0.5, 0.7
"""The least predicted IoU of a mask that continues the last, and of one found elsewhere."""
MIN_RECOVERY_IOU = 0.4
"""Below this predicted IoU, what SAM finds for a lost object is usually a part of another."""
MIN_LOCAL_SIMILARITY, MIN_REAPPEARANCE_SIMILARITY = 0.75, 0.9
"""Of colour histograms. SAM readily takes another object for one that is occluded."""
MAX_CLICK_FRAMES = 5
"""For how many frames a lost object's extrapolated position is trusted as a click."""
MAX_FULL_FRAME_SEARCHES = 2
"""Per frame. Further lost objects take turns."""


def search_objects(
    predictor: MaskPredictor,
    budget: TokenBudget,
    frame: EncodedFrame,
    objects: Mapping[int, ObjectState],
    detection_boxes: Mapping[int, Box],
    searches_full_frame: bool,
) -> dict[int, MaskPrediction]:
    """Return a prediction for each of `objects` that is found, by id.

    An object is searched for where it is expected, again in a larger region if its mask is cut
    off, and then in the full frame. `detection_boxes` rank the candidates of their objects.
    """
    centers = {id: state.motion.predict_center() for id, state in objects.items()}

    def predict_in_regions(
        regions: Mapping[int, SearchRegion], click: bool = False
    ) -> dict[int, MaskPrediction]:
        """Return the best mask from each object's memory in its region, if it is visible.

        `click` adds a positive click at the object's expected centroid.
        """
        queries = {
            id: MaskQuery(
                region, [(centers[id][0], centers[id][1], POSITIVE_LABEL)] * click, objects[id]
            )
            for id, region in regions.items()
        }
        best = {
            id: _select_candidate(candidates, detection_boxes.get(id))
            for id, candidates in predictor.predict_masks(frame, queries).items()
        }
        return {id: prediction for id, prediction in best.items() if prediction.is_visible}

    targets = {
        id: state.motion.predict_target()
        for id, state in objects.items()
        if state.missed_count < MAX_LOCAL_SEARCH_FRAMES
    }
    regions = plan_regions(targets, frame.size, budget)
    predictions = predict_in_regions(regions)
    if truncated := [id for id, prediction in predictions.items() if prediction.is_truncated]:
        for id in truncated:
            box = enclose_boxes(targets[id].box, expand_box(predictions[id].mask.box, 0.25))
            targets[id] = targets[id]._replace(box=box)
        regions = plan_regions(targets, frame.size, budget)
        predictions |= predict_in_regions({id: regions[id] for id in truncated})
    predictions = {id: p for id, p in predictions.items() if _is_plausible(p, objects[id], frame)}

    # Among look-alikes the memory may choose a neighbour. A click says which one is meant.
    displaced = {
        id: regions[id]
        for id in find_look_alikes(objects, NEIGHBOR_DISTANCE)
        if objects[id].missed_count <= MAX_CLICK_FRAMES
        and (np.abs(regions[id].normalize_points(centers[id]) - 0.5) < 0.5).all()
        and not (id in predictions and _covers_center(predictions[id], centers[id]))
    }
    predictions |= {
        id: prediction
        for id, prediction in predict_in_regions(displaced, click=True).items()
        if prediction.mask.area <= MAX_AREA_RATIO * objects[id].motion.area
        and _is_same_object(prediction, objects[id], frame, MIN_REAPPEARANCE_SIMILARITY)
    }

    if searches_full_frame:
        lost = {id: state for id, state in objects.items() if id not in predictions}
        due = _schedule_full_frame_searches(lost, budget.search_interval if predictions else 1)
        candidates = predict_in_regions(
            dict.fromkeys(due, get_full_frame_region(frame.size, budget))
        )
        predictions |= {
            id: prediction
            for id, prediction in candidates.items()
            if prediction.predicted_iou >= MIN_REAPPEARANCE_IOU
            and _is_same_object(prediction, objects[id], frame, MIN_REAPPEARANCE_SIMILARITY)
        }
    return predictions


def _select_candidate(candidates: Sequence[MaskPrediction], box: Box | None) -> MaskPrediction:
    """Return the one of the three alternative `candidates` with the highest predicted IoU.

    If a detection's `box` is given, the fraction of it inside each candidate's box is added to that
    score, so that a part of the object is not selected.
    """
    if box is None:
        return select_best_alternative(candidates)
    return max(
        candidates[1:], key=lambda c: c.predicted_iou + compute_box_coverage(box, c.mask.box)
    )


def _covers_center(prediction: MaskPrediction, center: np.ndarray) -> bool:
    """Return whether the mask is at `center`, or around it as a ring or a bent body is."""
    mask = prediction.mask
    offsets = np.abs(mask.moments[0] - center) / np.sqrt(mask.moments[1].diagonal() + 1)
    return mask.contains_point(*center) or bool(
        offsets.max() < 1 and mask.area > mask.pixels.size / 4
    )


def _is_plausible(prediction: MaskPrediction, state: ObjectState, frame: EncodedFrame) -> bool:
    """Return whether a mask in the expected region continues the track, or has its colours.

    A lost object also needs a predicted IoU of `MIN_RECOVERY_IOU`.
    """
    if state.missed_count and prediction.predicted_iou < MIN_RECOVERY_IOU:
        return False
    distances = np.abs(prediction.mask.moments[0] - state.motion.predict_center())
    is_continuation = (
        not state.missed_count
        and (distances < state.motion.size).all()
        and prediction.predicted_iou >= MIN_CONTINUATION_IOU
    )
    return is_continuation or _is_same_object(prediction, state, frame, MIN_LOCAL_SIMILARITY)


def _is_same_object(
    prediction: MaskPrediction, state: ObjectState, frame: EncodedFrame, min_similarity: float
) -> bool:
    """Return whether `prediction` matches the object `state` in color and is within its reach.

    The similarity of their color histograms must be at least `min_similarity`.
    """
    similarity = prediction.mask.compute_histogram(frame.decoded_frame.pixels) @ state.histogram
    return similarity >= min_similarity and state.motion.can_reach(prediction.mask, frame.size)


def _schedule_full_frame_searches(lost: Mapping[int, ObjectState], interval: int) -> list[int]:
    """Return up to `MAX_FULL_FRAME_SEARCHES` ids of `lost` to search for.

    An object is due when it has just been lost, which ranks first, and then every `interval`
    frames, longest wait first. Updates each object's `frames_since_search`.
    """
    for state in lost.values():
        state.frames_since_search = (
            state.frames_since_search + 1 if state.missed_count else interval
        )
    due = [id for id, state in lost.items() if state.frames_since_search >= interval]
    due.sort(key=lambda id: (lost[id].missed_count > 0, -lost[id].frames_since_search))
    del due[MAX_FULL_FRAME_SEARCHES:]
    for id in due:
        lost[id].frames_since_search = 0
    return due
