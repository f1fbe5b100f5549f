"""Finds the frames whose image and labels nearly repeat those of an earlier frame."""

import numpy as np

from carq_cli.annotations import Frame, Video
from carq_cli.attributes import get_attributes
from carq_cli.errors import WarningCallback
from carq_cli.formats.filters import select_frames
from carq_cli.formats.training_set.images import decode_frames
from carq_cli.mask import compute_mask_iou
from carq_cli.ops.numpy_boxes import compute_box_iou
from carq_cli.ops.optical_flow import compute_changed_fraction, create_thumbnail
from carq_cli.sources import pairing

MAX_CHANGED_FRACTION = 0.01
"""The fraction of a near duplicate's pixels that may differ visibly."""
MIN_DUPLICATE_IOU = 0.8
"""Applies to each object, because a small one can move far and change few pixels."""


def list_distinct_positions(video: Video, on_warning: WarningCallback) -> list[int]:
    """Return the positions of the labelled frames of `video`, without near duplicates.

    Each frame is compared with the last one kept, so a slow change adds up. A frame that a user
    corrected is always kept. Raise `CarqError` if the footage is missing.
    """
    positions = [position for position, frame in enumerate(video.frames) if frame.labelled]
    video = pairing.align_with_source(select_frames(video, positions))
    kept_positions = []
    reference: tuple[Frame, np.ndarray] | None = None
    for position, frame, decoded_frame in zip(
        positions, video.frames, decode_frames(video), strict=True
    ):
        thumbnail = create_thumbnail(decoded_frame.pixels)
        if (
            reference is None
            or frame.confirmed
            or compute_changed_fraction(reference[1], thumbnail) > MAX_CHANGED_FRACTION
            or not _has_similar_labels(video, reference[0], frame)
        ):
            kept_positions.append(position)
            reference = frame, thumbnail
    if dropped_count := len(positions) - len(kept_positions):
        on_warning(
            f"{video.name}: drops near-duplicate frames ({dropped_count} of {len(positions)})"
        )
    return kept_positions


def _has_similar_labels(video: Video, first: Frame, second: Frame) -> bool:
    """Return whether two frames of `video` have the same objects and attributes, nearly unmoved."""
    if first.masks.keys() != second.masks.keys() or first.boxes.keys() != second.boxes.keys():
        return False
    mask_iou = compute_mask_iou(first.masks.values(), [second.masks[id] for id in first.masks])
    box_iou = (compute_box_iou(box, second.boxes[id]) for id, box in first.boxes.items())
    tracks = (video.tracks[id] for id in (*first.masks, *first.boxes))
    return min([1, *mask_iou.diagonal(), *box_iou]) >= MIN_DUPLICATE_IOU and all(
        get_attributes(track, first.index) == get_attributes(track, second.index)
        for track in tracks
    )
