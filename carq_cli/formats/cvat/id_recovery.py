"""Recovers the track ids that CVAT's export for images drops."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from carq_cli.annotations import Box
from carq_cli.labels.image_labels import ImageLabels, Label
from carq_cli.mask import Mask
from carq_cli.ops.numpy_boxes import compute_xywh_iou


def assign_ids_by_overlap(images: Sequence[ImageLabels]) -> None:
    """Assign a track id to each label in `images`, consecutive frames of a video, in place.

    A label continues a track of the previous frame if they have the same class, their box IoU is
    above 0.5, and neither has another such match.
    """
    track_count = 0
    for previous, image in pairwise([ImageLabels(0, (0, 0)), *images]):
        matches = dict(_match_unique_overlaps(image.labels, previous.labels))
        for index, (track, shape) in enumerate(image.labels):
            track_count += index not in matches
            id = previous.labels[matches[index]].track.id if index in matches else track_count
            image.labels[index] = Label(replace(track, id=id, anonymous=True), shape)


def _match_unique_overlaps(
    current: Sequence[Label], previous: Sequence[Label]
) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of `current` and `previous` labels that match only each other.

    A match has the same class and a box IoU above 0.5. Yield nothing for over a million pairs.
    """
    if not current or not previous or len(current) * len(previous) > 10**6:
        return
    boxes = (np.array([*map(_get_xywh_box, labels)]) for labels in (current, previous))
    classes = ([label.track.category_id for label in labels] for labels in (current, previous))
    is_match = (compute_xywh_iou(*boxes) > 0.5) & np.equal.outer(*classes)
    is_unique = is_match & (is_match.sum(0) == 1) & (is_match.sum(1, keepdims=True) == 1)
    yield from ((row, column) for row, column in np.argwhere(is_unique).tolist())


def _get_xywh_box(label: Label) -> Sequence[float]:
    """Return the label's (left, top, width, height). Points have an empty box."""
    if isinstance(shape := label.shape, Mask):
        return shape.box
    return shape.xywh if isinstance(shape, Box) else (0, 0, 0, 0)
