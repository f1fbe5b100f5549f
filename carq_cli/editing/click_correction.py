"""Corrects an existing mask with clicks. Each click changes only a region that contains it.

SAM does not see the existing mask, and its prediction for a few clicks can be any part of the
object. So a prediction never replaces the mask: only its difference at a click is applied.
"""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from carq_cli.annotations import Point
from carq_cli.editing.mask_operations import contains_point, unite_masks
from carq_cli.mask import Mask
from carq_cli.prompts import Prompt, compute_bounding_box

MAX_REMOVED_FRACTION = 0.6
"""One negative click removes at most this fraction of the mask: half of two merged objects."""
SLIVER_RADIUS_RATIO = 0.015
"""Differences thinner than this radius, relative to the square root of the mask's area, are
disagreements about the outline. They do not connect a click's region to other regions."""
DISC_RADIUS_RATIO = 0.04
"""The radius, in the same unit, that a click changes if no prediction agrees with it."""
MAX_PART_GAP_RATIO = 0.25
MAX_PART_AREA_RATIO = 0.5
"""A selection is another object if both its distance from the mask, in the same unit, and its area
relative to the mask's exceed these limits."""

MaskDrawer = Callable[[Prompt], Mask | None]


def apply_clicks(mask: Mask, prompt: Prompt, draw_mask: MaskDrawer) -> Mask | None:
    """Return `mask` corrected by the clicks of `prompt`, using the predictions of `draw_mask`.

    A positive click only adds pixels, and a negative one only removes them. The exception is a
    track that is on the wrong object: if the positive clicks select a separate object, it replaces
    `mask`. The result is None if they lie outside `mask` and select nothing.
    """
    positives = [point for point in prompt.points if point.inside]
    negatives = [point for point in prompt.points if not point.inside]
    inner_clicks = [point for point in positives if contains_point(mask, point)]
    if positives and not inner_clicks:
        selected = draw_mask(prompt)
        if selected is None or _is_separate_object(selected, mask):
            return selected
    elif not negatives and inner_clicks == positives:
        # No click marks an error, so the prediction can only complete the mask.
        return unite_masks(mask, draw_mask(replace(prompt, hint_mask=mask)))
    for number, click in enumerate(prompt.points):
        if contains_point(mask, click) != click.inside:
            # Ignoring later clicks keeps a click's effect the same as more are added.
            clicks = (*inner_clicks, *(p for p in prompt.points[:number] if p not in inner_clicks))
            mask = _apply_click(mask, click, replace(prompt, points=clicks), draw_mask)
    return mask


def _apply_click(mask: Mask, click: Point, context: Prompt, draw_mask: MaskDrawer) -> Mask:
    """Return `mask` with the region at `click` added or removed. `context` has the other clicks.

    The region is the first acceptable one of: where a new prediction of the object differs from
    `mask`; the part that `click` selects alone; a disc. It never contains an opposite click.
    """
    pixels, scale = mask.to_array(), np.sqrt(mask.area)
    editable = pixels != click.inside
    opposite_clicks = [point for point in context.points if point.inside != click.inside]
    if click.inside:  # A box would cut off the missing part, whose extent is unknown.
        points = _find_innermost_point(pixels), *context.points, click
        object_prompt = replace(context, points=points, hint_mask=mask)
    else:
        points = *context.points, click
        object_prompt = replace(context, points=points, box=compute_bounding_box(mask))
    part_prompt = replace(context, points=(click._replace(inside=True),))
    for prompt, value in (object_prompt, click.inside), (part_prompt, True):
        if (predicted := draw_mask(prompt)) is None:
            continue
        candidates = editable & (predicted.to_array() == value)
        region = _select_region(candidates, click, round(SLIVER_RADIUS_RATIO * scale))
        if (
            region.any()
            and (click.inside or region.sum() <= MAX_REMOVED_FRACTION * mask.area)
            and not any(region[int(y), int(x)] for x, y, _ in opposite_clicks)
        ):
            return Mask.from_array(pixels ^ region)
    disc = np.zeros(pixels.shape, np.uint8)
    cv2.circle(disc, (int(click.x), int(click.y)), round(DISC_RADIUS_RATIO * scale), 1, cv2.FILLED)
    for x, y, _ in opposite_clicks:
        disc[int(y), int(x)] = 0
    corrected = pixels ^ (editable & disc.view(bool))
    return Mask.from_array(corrected) if corrected.any() else mask


def _select_region(pixels: np.ndarray, click: Point, sliver_radius: int) -> np.ndarray:
    """Return the connected region of `pixels` [H, W] at `click`, or no pixels if it has none.

    Connections thinner than `sliver_radius` are cut, unless `click` is on one.
    """
    x, y = int(click.x), int(click.y)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * sliver_radius + 1,) * 2)
    dense = np.ascontiguousarray(pixels, np.uint8)
    opened = cv2.morphologyEx(dense, cv2.MORPH_OPEN, kernel)
    _, components = cv2.connectedComponents(opened if opened[y, x] else dense)
    region = (components == components[y, x]) & pixels[y, x]
    return cv2.dilate(region.view(np.uint8), kernel).view(bool) & pixels


def _find_innermost_point(pixels: np.ndarray) -> Point:
    """Return a positive click on the pixel of `pixels` [H, W] that is furthest from its outline."""
    padded = np.pad(np.ascontiguousarray(pixels, np.uint8), 1)
    *_, (x, y) = cv2.minMaxLoc(cv2.distanceTransform(padded, cv2.DIST_L2, 3))
    return Point(x - 1, y - 1)


def _is_separate_object(selected: Mask, mask: Mask) -> bool:
    """Return whether `selected` is too large and too far from `mask` to be a missing part of it."""
    if selected.area < MAX_PART_AREA_RATIO * mask.area:
        return False
    outside = np.ascontiguousarray(~mask.to_array(), np.uint8)
    gap = cv2.distanceTransform(outside, cv2.DIST_L2, 3)[selected.to_array()].min()
    return bool(gap > max(MAX_PART_GAP_RATIO * np.sqrt(mask.area), 2))
