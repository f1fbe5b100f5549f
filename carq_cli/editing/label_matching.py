"""Matches the frames and tracks of a label file to those of a result."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from carq_cli.annotations import Frame, Track, Video
from carq_cli.classes import normalize_class_name
from carq_cli.editing.class_edits import ensure_category
from carq_cli.editing.lookup import get_frame_position, get_next_track_id
from carq_cli.editing.mask_operations import compute_pair_iou
from carq_cli.editing.track_edits import rename
from carq_cli.formats.davis import OBJECT_CATEGORY
from carq_cli.inspection.lookup import get_object_ids, get_track_categories
from carq_cli.mask import Mask
from carq_cli.ops.numpy_boxes import compute_xywh_iou
from carq_cli.prompts import compute_bounding_box
from carq_cli.results.changes import TrackFrameEntry, find_frame_position, replace_entries

MIN_MATCH_IOU = 0.3
"""The minimum IoU with a track's mask at which a label without an id belongs to that track."""

FramesByPosition = Mapping[int, Frame]
"""A label file's frames, by their position in the result's `video.frames`."""


def select_labelled_frames(video: Video, labels: Video) -> FramesByPosition:
    """Return the frames of `labels` to apply, by position in `video.frames`.

    Many formats list unlabelled frames as empty. Empty frames are therefore included only if they
    would clear fewer frames of `video` than `labels` has frames with objects.
    """
    # A crowd that `video` lacks is an ignore region, and would hide the objects under it.
    crowd_ids = [{id for id, t in each.tracks.items() if t.iscrowd} for each in (labels, video)]
    ignored = dict.fromkeys(crowd_ids[0] - crowd_ids[1], TrackFrameEntry())
    frames = [replace_entries(f, ignored) if ignored else f for f in labels.frames if f.labelled]
    labelled = {get_frame_position(video, f.index): f for f in frames if get_object_ids(f)}
    empty = {
        position: frame
        for frame in frames
        if not get_object_ids(frame)
        and (position := find_frame_position(video, frame.index)) is not None
    }
    if len(labelled) > sum(bool(video.frames[position].masks) for position in empty):
        labelled |= empty
    return dict(sorted(labelled.items()))


def match_ids(video: Video, labels: Video, labelled: FramesByPosition) -> dict[int, int]:
    """Map each track id of `labels` that occurs in the `labelled` frames to an id in `video`.

    A label keeps its id, unless that track of `video` has another class and does not overlap it. An
    anonymous label takes the id of the mask that it overlaps most. The rest get new ids.
    """
    classes, label_classes = get_track_categories(video), get_track_categories(labels)
    ids: dict[int, int] = {}
    for position, label in labelled.items():
        frame = video.frames[position]
        anonymous_ids = {id for id in get_object_ids(label) if labels.tracks[id].anonymous}
        explicit_ids = get_object_ids(label) - anonymous_ids
        for id in explicit_ids - ids.keys():
            if (
                id not in classes
                or is_same_class(label_classes[id].name, classes[id].name)
                or compute_label_iou(label, id, frame.masks.get(id))
            ):
                ids[id] = id
        unmatched_ids = frame.masks.keys() - explicit_ids
        candidates = [
            (
                compute_label_iou(label, id, frame.masks[track_id]),
                is_same_class(label_classes[id].name, classes[track_id].name),
                id,
                track_id,
            )
            for id in anonymous_ids
            for track_id in unmatched_ids
        ]
        for iou, _, id, track_id in sorted(candidates, reverse=True):
            if iou >= MIN_MATCH_IOU and id not in ids and track_id in unmatched_ids:
                ids[id] = track_id
                unmatched_ids.remove(track_id)
    remaining_ids = {id for label in labelled.values() for id in get_object_ids(label)} - ids.keys()
    first_unused_id = max([get_next_track_id(video) - 1, *ids.values()]) + 1
    return ids | {id: new_id for new_id, id in enumerate(sorted(remaining_ids), first_unused_id)}


def apply_label_tracks(video: Video, labels: Video, ids: Mapping[int, int]) -> Video:
    """Return `video` with the new tracks and changed classes of `labels`, mapped through `ids`."""
    classes, label_classes = get_track_categories(video), get_track_categories(labels)
    for id, track_id in ids.items():
        category = label_classes[id]
        if track_id not in classes:
            video, category_id = ensure_category(video, category.name, category.isthing)
            video = replace(video, tracks={**video.tracks, track_id: Track(track_id, category_id)})
        elif not is_same_class(category.name, classes[track_id].name):
            video = rename(video, track_id, category.name)
    return video


def find_removed_ids(
    frame: Frame, label: Frame, ids: Mapping[int, int], listed_ids: set[int]
) -> set[int]:
    """Return the tracks whose mask in `frame` is deleted by `label`. `ids` is from `match_ids`.

    `listed_ids` are its values. Any other track loses a mask only if `label` confirms its absence.
    """
    absent_ids = label.confirmed - ids.keys() - frame.confirmed
    missing_ids = frame.masks.keys() - {ids[id] for id in get_object_ids(label)}
    return {id for id in missing_ids if id in absent_ids or id in listed_ids}


def is_unchanged(label: TrackFrameEntry, old: TrackFrameEntry) -> bool:
    """Return whether `label` is the mask, the box (±1 pixel) or the positive clicks of `old`."""
    if label.mask:
        return label.mask == old.mask
    if label.points and [p for p in label.points if p.inside] != [
        p for p in old.points or () if p.inside
    ]:
        return False
    if not label.box:
        return bool(label.points)
    old_box = old.box or (compute_bounding_box(old.mask) if old.mask else None)
    return old_box is not None and np.allclose(label.box, old_box, rtol=0, atol=1)


def compute_label_iou(label: Frame, id: int, mask: Mask | None) -> float:
    """Return the IoU of object `id` of `label` with `mask`.

    A box is compared with the box of `mask`. Clicks give 1 if a positive one is on `mask`, else 0.
    The result is 0 if `mask` is None.
    """
    if id in label.masks or not mask:
        return compute_pair_iou(label.masks.get(id), mask)
    if box := label.boxes.get(id):
        xywh = [box.left, box.top, box.right - box.left, box.bottom - box.top]
        return compute_xywh_iou(np.array(xywh), np.array(mask.box)).item()
    pixels = mask.to_array()
    clicks = [(int(y), int(x)) for x, y, inside in label.points[id] if inside]
    return any(0 <= y < mask.height and 0 <= x < mask.width and pixels[y, x] for y, x in clicks)


def is_same_class(label_name: str, name: str) -> bool:
    """Return whether the names are equal once normalized, or `label_name` is "object".

    That is the placeholder class of label PNGs, which matches any `name`.
    """
    return label_name == OBJECT_CATEGORY.name or normalize_class_name(
        label_name
    ) == normalize_class_name(name)
