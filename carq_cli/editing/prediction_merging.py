"""Merges a model's annotations into a result that already has a user's tracks."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from carq_cli.annotations import Frame, Video
from carq_cli.editing.class_edits import ensure_category
from carq_cli.editing.layers import (
    LayerOrder,
    insert_mask,
    is_confirmed_absent,
)
from carq_cli.editing.lookup import check_same_size, get_next_track_id
from carq_cli.editing.mask_operations import (
    compute_coverage,
    compute_pair_iou,
    find_overlapping_ids,
    unite_masks,
)
from carq_cli.labels.builders import get_whole_masks
from carq_cli.mask import compute_mask_iou
from carq_cli.results.changes import TrackFrameEntry, find_frame_position, replace_entries

MIN_SAME_OBJECT_OVERLAP = 0.5
"""A predicted mask repeats existing masks if its IoU with one, or its coverage, is above this."""


def combine(video: Video, automatic: Video, allow_nested: bool = False) -> Video:
    """Return `video` with the new objects of `automatic` added beneath its own, under new ids.

    A track is skipped if, in half of its frames, existing masks mostly cover it or a user deleted
    it. With `allow_nested`, one that lies inside an object of another class is added above it.
    """
    check_same_size(video, automatic)
    frames_by_position = {
        position: frame
        for frame in automatic.frames
        if (position := find_frame_position(video, frame.index)) is not None
    }
    category_ids = {}
    video = replace(video, categories=video.categories or automatic.categories)
    for category in automatic.categories:
        video, category_ids[category.id] = ensure_category(video, category.name, category.isthing)
    classes = {id: category_ids[track.category_id] for id, track in automatic.tracks.items()}
    kept_ids = _find_new_ids(video, frames_by_position, classes, allow_nested)
    new_ids = {id: new_id for new_id, id in enumerate(kept_ids, get_next_track_id(video))}
    tracks = dict(video.tracks)
    for id, new_id in new_ids.items():
        track = automatic.tracks[id]
        runner_up = track.runner_up and (category_ids[track.runner_up[0]], track.runner_up[1])
        tracks[new_id] = replace(track, id=new_id, category_id=classes[id], runner_up=runner_up)
    video = replace(video, tracks=tracks)
    frames, order = list(video.frames), LayerOrder.from_video(video)
    for position, frame in frames_by_position.items():
        entries = {
            new_ids[id]: TrackFrameEntry(mask, frame.scores.get(id))
            for id, mask in frame.masks.items()
            if id in new_ids
        }
        if entries:
            frames[position] = _insert_beneath(frames[position], entries, order)
    return replace(video, frames=frames)


def _insert_beneath(
    frame: Frame, entries: Mapping[int, TrackFrameEntry], order: LayerOrder
) -> Frame:
    """Return `frame` with `entries` added beneath its things and confirmed masks, unless nested."""
    upper_ids = frame.masks.keys() - order.stuff_ids | frame.confirmed
    isolated = {id: e for id, e in entries.items() if not find_overlapping_ids(e.mask, frame.masks)}
    frame = replace_entries(frame, isolated)
    for id in sorted(entries.keys() - isolated.keys()):
        frame = insert_mask(frame, id, entries[id], order, upper_ids)
    return frame


def _find_new_ids(
    video: Video, predictions: Mapping[int, Frame], classes: Mapping[int, int], allow_nested: bool
) -> list[int]:
    """Return the predicted tracks that are neither in `video` nor deleted from it.

    `predictions` is by position in `video.frames`. `classes` maps each predicted id to a category
    of `video`.
    """
    matched_ids, unmatched_frames = defaultdict(set), defaultdict(list)
    frame_counts = Counter[int]()
    for position, prediction in predictions.items():
        frame_counts.update(prediction.masks.keys())
        frame = video.frames[position]
        masks = get_whole_masks(frame)
        for id, mask in prediction.masks.items():
            overlapping = {
                other_id: masks[other_id]
                for other_id in find_overlapping_ids(mask, masks)
                if not allow_nested
                or video.tracks[other_id].category_id == classes[id]
                or compute_pair_iou(mask, masks[other_id]) > MIN_SAME_OBJECT_OVERLAP
            }
            if compute_coverage(mask, unite_masks(*overlapping.values())) > MIN_SAME_OBJECT_OVERLAP:
                matched_ids[id].add(
                    max(overlapping, key=lambda i: compute_pair_iou(mask, masks[i]))
                )
            else:
                unmatched_frames[id].append(frame)
    deleted_ranges = _find_deleted_ranges(video, predictions)

    def is_deleted(id: int, frame: Frame) -> bool:
        """Return whether a user deleted the object of the predicted track `id` from `frame`."""
        return any(frame.index in indices for indices in deleted_ranges[id]) or any(
            is_confirmed_absent(frame, other_id) for other_id in frame.confirmed & matched_ids[id]
        )

    return [
        id
        for id in classes
        if sum(not is_deleted(id, frame) for frame in unmatched_frames[id]) > frame_counts[id] / 2
    ]


def _find_deleted_ranges(
    video: Video, predictions: Mapping[int, Frame]
) -> Mapping[int, list[range]]:
    """Return, by predicted id, the frame ranges of the deleted tracks of `video` that it matches.

    It matches a track if it overlaps half of the samples in whose frames it has a mask.
    """
    ranges, masks_by_index = defaultdict(list), {f.index: f.masks for f in predictions.values()}
    for track in video.deleted_tracks.values():
        sample_counts, match_counts = Counter[int](), Counter[int]()
        for index, sample in track.masks.items():
            masks = masks_by_index.get(index, {})
            ious = zip(masks, compute_mask_iou([sample], masks.values())[0], strict=True)
            sample_counts.update(masks.keys())
            match_counts.update(id for id, iou in ious if iou > MIN_SAME_OBJECT_OVERLAP)
        for id, match_count in match_counts.items():
            if match_count >= sample_counts[id] / 2:
                ranges[id].append(range(track.first, track.last + 1))
    return ranges
