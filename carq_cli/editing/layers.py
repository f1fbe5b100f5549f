"""Layers: each track keeps its whole mask, and an order decides which one is visible at a pixel.

A frame stores the flattened layers. `Frame.masks` has each track's visible pixels and
`Frame.covered` its hidden ones, which also records which of two overlapping tracks is above.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from carq_cli.annotations import Frame, Video
from carq_cli.editing.hole_filling import fill_with_stuff, fill_with_things
from carq_cli.editing.mask_operations import (
    compute_coverage,
    find_overlapping_ids,
    subtract_masks,
    unite_masks,
)
from carq_cli.inspection.lookup import get_stuff_ids
from carq_cli.labels.builders import get_whole_masks
from carq_cli.mask import Mask, subtract_mask
from carq_cli.results.changes import TrackFrameEntry, get_entry, replace_entries

MIN_NESTED_COVERAGE = 0.5
"""A mask is nested in another only if more than this fraction of it lies there."""
NESTED_AREA_MARGIN = 0.2
"""That fraction must also exceed their area ratio by this much. Two masks of similar size are
duplicates of one object, and neither is a part of the other."""
MAX_SMALL_AREA_RATIO = 0.25
"""A predicted mask goes beneath an object that has less than this fraction of its area."""
MIN_DUPLICATE_COVERAGE = 0.8
"""An unconfirmed mask is hidden entirely if one mask covers more of it, leaving only a rim."""


@dataclass(frozen=True)
class LayerOrder:
    """The properties of a video's tracks that affect their order in every frame."""

    layers: Mapping[int, int]
    """`Track.layer` by track id."""
    stuff_ids: Collection[int]

    @classmethod
    def from_video(cls, video: Video) -> Self:
        """Collect the layers and stuff ids of `video`."""
        return cls({id: track.layer for id, track in video.tracks.items()}, get_stuff_ids(video))


def get_whole_mask(frame: Frame, id: int) -> Mask | None:
    """Return the visible and hidden pixels of track `id` in `frame`, or None if it has neither."""
    return unite_masks(frame.masks.get(id), frame.covered.get(id))


def is_confirmed_absent(frame: Frame, id: int) -> bool:
    """Return whether track `id` is confirmed in `frame` and has no visible or hidden pixel."""
    return id in frame.confirmed and id not in frame.masks and id not in frame.covered


def find_covering_ids(frame: Frame, id: int) -> list[int]:
    """Return the tracks that are visible on the hidden pixels of track `id` in `frame`."""
    return find_overlapping_ids(frame.covered.get(id), frame.masks)


def find_small_ids(frame: Frame, mask: Mask, order: LayerOrder) -> set[int]:
    """Return the things in `frame` that overlap `mask` and are under `MAX_SMALL_AREA_RATIO`."""
    return {
        id
        for id in find_overlapping_ids(mask, frame.masks)
        if id not in order.stuff_ids
        and (get_whole_mask(frame, id) or mask).area < MAX_SMALL_AREA_RATIO * mask.area
    }


def list_layers(frame: Frame, order: LayerOrder) -> list[tuple[int, Mask]]:
    """Return the id and whole mask of each track in `frame`, from the bottom to the top.

    A track follows those that it covers. Ties go by layer, then stuff first, then largest first.
    """
    masks = get_whole_masks(frame)
    ids = sorted(
        masks, key=lambda id: (order.layers[id], id not in order.stuff_ids, -masks[id].area, id)
    )
    covering_ids = {id: set(find_covering_ids(frame, id)) for id in frame.covered}
    stack = []
    while ids:
        blocked_ids = set().union(*covering_ids.values())
        id = next((id for id in ids if id not in blocked_ids), ids[0])  # The order may be cyclic.
        ids.remove(id)
        covering_ids.pop(id, None)
        stack.append((id, masks[id]))
    return stack


def insert_mask(
    frame: Frame,
    id: int,
    entry: TrackFrameEntry,
    order: LayerOrder,
    upper_ids: Collection[int] = (),
) -> Frame:
    """Return `frame` with track `id` set to `entry`, whose `mask` is the whole mask.

    The first rule that applies orders it against each track that it overlaps: the higher
    `Track.layer` is above; a nested mask is above the one that contains it; `upper_ids` are above
    it, and so is a track that covers one above it; otherwise it is above. Vacated pixels go to the
    tracks that they hid, or else to the nearest stuff.
    """
    old_masks, mask = [frame.masks[id]] if id in frame.masks else [], entry.mask
    assert mask is not None
    frame = reveal_pixels(replace_entries(frame, {id: TrackFrameEntry()}), old_masks, order)
    above_ids = _find_ids_above(frame, id, mask, order, upper_ids)
    visible = subtract_masks(mask, [frame.masks[each] for each in above_ids & frame.masks.keys()])
    entry = _split_mask(id, entry, mask, visible, frame.masks, order)
    entries, rims = {id: entry}, []
    for lower_id in find_overlapping_ids(entry.mask, frame.masks):
        lower, covering = get_entry(frame, lower_id), {id: entry.mask or mask}
        remainder = subtract_masks(lower.mask, covering.values())
        whole_mask = get_whole_mask(frame, lower_id) or mask
        entries[lower_id] = _split_mask(lower_id, lower, whole_mask, remainder, covering, order)
        if remainder and not entries[lower_id].mask:
            rims.append(remainder)
    frame = reveal_pixels(replace_entries(frame, entries), rims, order)
    return fill_with_stuff(frame, old_masks, order.stuff_ids)


def remove_mask(frame: Frame, id: int, entry: TrackFrameEntry, order: LayerOrder) -> Frame:
    """Return `frame` with track `id` set to `entry`, which has no mask.

    The hole is filled by the tracks that the mask covered, then by a thing that surrounds it, and
    then by the nearest stuff.
    """
    mask, excluded_ids = frame.masks.get(id), {*frame.covered, *frame.confirmed, *order.stuff_ids}
    frame = reveal_pixels(replace_entries(frame, {id: entry}), [mask] if mask else [], order)
    if mask is None or id in order.stuff_ids:
        return frame
    frame = fill_with_things(frame, mask, [id for id in frame.masks if id not in excluded_ids])
    return fill_with_stuff(frame, [mask], order.stuff_ids)


def reveal_pixels(frame: Frame, vacated_masks: Collection[Mask], order: LayerOrder) -> Frame:
    """Give each unowned pixel of `vacated_masks` to the top track whose hidden pixels have it."""
    ids = {id for mask in vacated_masks for id in find_overlapping_ids(mask, frame.covered)}
    layers = list_layers(frame, order) if len(ids) > 1 else get_whole_masks(frame).items()
    top_first = [(id, mask) for id, mask in reversed(list(layers)) if id in ids]
    for id, whole_mask in sorted(top_first, key=lambda item: -order.layers[item[0]]):
        others = {other_id: mask for other_id, mask in frame.masks.items() if other_id != id}
        visible = unite_masks(frame.masks.get(id), subtract_masks(whole_mask, others.values()))
        entry = _split_mask(id, get_entry(frame, id), whole_mask, visible, others, order)
        frame = replace_entries(frame, {id: entry})
    return frame


def is_nested(inner: Mask, outer: Mask) -> bool:
    """Return whether `inner` is smaller than `outer` and lies mostly inside it."""
    min_coverage = max(MIN_NESTED_COVERAGE, inner.area / outer.area + NESTED_AREA_MARGIN)
    return compute_coverage(inner, outer) > min_coverage


def _find_ids_above(
    frame: Frame, new_id: int, new_mask: Mask, order: LayerOrder, upper_ids: Collection[int]
) -> set[int]:
    """Return the tracks of `frame` that are above `new_mask`, the whole mask of track `new_id`.

    The order is transitive: a track that covers one of them is above `new_mask` too, unless its
    layer or nesting rules that out.
    """
    masks = get_whole_masks(frame)
    pending = [(id, id in upper_ids) for id in find_overlapping_ids(new_mask, masks)]
    above_ids = set()
    while pending:
        id, default = pending.pop()
        if id not in above_ids and _is_above(id, masks[id], new_id, new_mask, order, default):
            above_ids.add(id)
            pending += [(covering_id, True) for covering_id in find_covering_ids(frame, id)]
    return above_ids


def _is_above(
    id: int, mask: Mask, new_id: int, new_mask: Mask, order: LayerOrder, default: bool
) -> bool:
    """Return whether `mask` of track `id` is above `new_mask`, or `default` if no rule applies.

    Stuff that is nested in a thing is the background there, so nesting does not raise it.
    """
    if order.layers[id] != order.layers[new_id]:
        return order.layers[id] > order.layers[new_id]
    is_background = id in order.stuff_ids and new_id not in order.stuff_ids
    if not is_background and is_nested(mask, new_mask):
        return True
    return default and not is_nested(new_mask, mask)


def _split_mask(
    id: int,
    entry: TrackFrameEntry,
    whole_mask: Mask,
    visible: Mask | None,
    other_masks: Mapping[int, Mask],
    order: LayerOrder,
) -> TrackFrameEntry:
    """Return `entry` of track `id` with the mask `visible`, and the rest of `whole_mask` covered.

    An unconfirmed thing is hidden entirely if one of `other_masks` in its layer covers over
    `MIN_DUPLICATE_COVERAGE` of it.
    """
    covered = visible and whole_mask != visible and subtract_mask(whole_mask, visible)
    if not visible or (
        covered
        and not (entry.confirmed or id in order.stuff_ids)
        and covered.area > MIN_DUPLICATE_COVERAGE * whole_mask.area
        and any(
            order.layers[other_id] == order.layers[id]
            and compute_coverage(whole_mask, other_masks[other_id]) > MIN_DUPLICATE_COVERAGE
            for other_id in find_overlapping_ids(covered, other_masks)
        )
    ):
        return replace(entry, mask=None, covered=whole_mask)
    return replace(entry, mask=visible, covered=covered or None)
