"""Removal of the overlaps among binary masks that were predicted independently."""

from collections.abc import Collection, Mapping

from carq_cli.mask import Mask, merge_masks, subtract_mask

MIN_KEPT_FRACTION = 0.4
"""A mask that keeps less of its area has drifted onto another object, and is dropped."""


def resolve_overlaps(masks: Mapping[int, Mask], fixed_ids: Collection[int] = ()) -> dict[int, Mask]:
    """Return `masks` without overlaps, sorted by id. Those of `fixed_ids` are unchanged.

    The smaller mask keeps a shared pixel, as a bag lies in front of a person. A mask that keeps
    less than `MIN_KEPT_FRACTION` of its area is omitted.
    """
    kept = {id: mask for id, mask in masks.items() if id in fixed_ids}
    for id in sorted(masks.keys() - kept.keys(), key=lambda id: (masks[id].area, id)):
        remainder: Mask | None = masks[id]
        for other in kept.values():
            remainder = remainder and subtract_mask(remainder, other)
        if remainder and remainder.area >= MIN_KEPT_FRACTION * masks[id].area:
            kept[id] = remainder
    return dict(sorted(kept.items()))


def resolve_overlaps_with_priority(
    masks: Mapping[int, Mask], priority_ids: Collection[int]
) -> dict[int, Mask]:
    """Like `resolve_overlaps`, but the masks of `priority_ids` lose pixels only to each other."""
    priority_masks = resolve_overlaps(
        {id: mask for id, mask in masks.items() if id in priority_ids}
    )
    return resolve_overlaps(
        {id: mask for id, mask in masks.items() if id not in priority_ids} | priority_masks,
        priority_masks,
    )


def subtract_occluders(masks: Mapping[int, Mask], occluders: Mapping[int, Mask]) -> dict[int, Mask]:
    """Return `masks` without the pixels of `occluders`, omitting those that become empty."""
    if not occluders or not masks:
        return dict(masks)
    occluded_region = merge_masks(list(occluders.values()))
    return {
        id: remainder
        for id, mask in masks.items()
        if (remainder := subtract_mask(mask, occluded_region))
    }
