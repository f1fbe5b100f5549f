"""Starts tracking objects that a detector found."""

from collections.abc import Sequence
from typing import NamedTuple

from carq_cli.mask import Mask, compute_mask_boxes, compute_mask_iou, compute_region_overlap
from carq_cli.media.source import DecodedFrame
from carq_cli.ops.numpy_boxes import compute_xywh_iou
from carq_cli.prompts import Prompt
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.state import ObjectState, TrackerState

MIN_AGREEMENT_IOU = 0.55


class NewObject(NamedTuple):
    mask: Mask
    predicted_iou: float
    state: ObjectState


def create_objects(
    engine: PropagationEngine,
    decoded_frame: DecodedFrame,
    prompts: Sequence[Prompt],
    token_scale: float = 1.0,
) -> dict[int, NewObject]:
    """Return an object for each prompt that yields a mask, by id, for a policy to adopt or drop.

    If SAM's mask for a box disagrees with the detector's mask, the detector's is used.
    `token_scale` is as in `StepRequest`.
    """

    def apply_prompts(prompts: Sequence[Prompt]) -> dict[int, NewObject]:
        """Run `prompts` on a new tracker, and return those that yield a mask, by id."""
        if not prompts:
            return {}
        frame = engine.track_frame(
            tracker := TrackerState(), decoded_frame, StepRequest(prompts, token_scale=token_scale)
        )
        return {
            id: NewObject(mask, frame.scores[id], tracker.objects[id])
            for id, mask in frame.masks.items()
        }

    created = apply_prompts(prompts)
    replacements = [
        Prompt(p.id, p.frame, p.hint_mask)
        for p in prompts
        if p.hint_mask
        and not (p.id in created and are_masks_consistent(created[p.id].mask, p.hint_mask))
    ]
    return created | apply_prompts(replacements)


def are_masks_consistent(fine: Mask, coarse: Mask) -> bool:
    """Return whether SAM's `fine` mask and a detector's `coarse` one show the same object.

    A coarse mask may fill in what a fine one leaves out, such as a bicycle's wheels.
    """
    containment = (
        compute_xywh_iou(compute_mask_boxes([fine]), compute_mask_boxes([coarse])).item()
        * compute_region_overlap([fine], [coarse])[0]
    )
    return bool(max(compute_mask_iou([fine], [coarse]).item(), containment) >= MIN_AGREEMENT_IOU)
