"""Heuristics for annotation errors. Each check searches all masks of a video for one type."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from carq_cli.inspection.mask_statistics import MaskStatistics, find_overlapping_intervals
from carq_cli.ops.numpy_boxes import (
    compute_box_area,
    compute_box_iou,
    compute_center_distance,
    compute_intersection_area,
)

DoubtType = Literal[
    "lost", "merged", "jump", "gap", "link", "swap", "break", "duplicate", "weak", "class"
]

MIN_SEVERITY = 0.15
"""Doubts below this severity are not reported."""
MIN_LOSS_SEVERITY = 0.9
"""`lost` and `merged` doubts are scaled to lie above this severity, and all others below it."""
MAX_BREAK_FRAMES = 50
"""The longest gap between one track's end and the start of a track that may continue it."""
AREA_TOLERANCE_PIXELS = 100
"""Added to both areas in a ratio, so that noise in small masks is not reported."""


@dataclass(frozen=True)
class Doubt:
    """A likely annotation error. Confirming track `id` in `frame` dismisses it."""

    frame: int
    """The frame's index in the source."""
    ids: tuple[int, ...]
    """All tracks involved. For a `break` or a `duplicate`, a merge would keep the first."""
    kind: DoubtType
    severity: float
    """From 0 to 1. It ranks doubts, and is not a probability."""
    text: str
    id: int
    """The track that the doubt is about."""
    box: tuple[int, int, int, int]
    """Left, top, right and bottom of that track's mask. For a loss, of its adjacent mask."""


def find_jumps_and_gaps(stats: MaskStatistics) -> Iterator[Doubt]:
    """Yield a doubt where a track in `stats` abruptly changes area, or returns after a gap."""
    rows, frames = stats.continued_rows, stats.video.frames
    before, after = stats.area[rows - 1], stats.area[rows]
    smaller, larger = np.minimum(before, after), np.maximum(before, after)
    change = 1 - (smaller + AREA_TOLERANCE_PIXELS) / (larger + AREA_TOLERANCE_PIXELS)
    motion = 1 - compute_box_iou(stats.box[rows - 1], stats.box[rows])
    labelled = np.cumsum([frame.labelled for frame in frames])
    missed = labelled[stats.position[rows]] - labelled[stats.position[rows - 1]] - 1
    # An object that enters or leaves the frame is expected to change its area.
    jump = change * (0.6 + 0.4 * motion) * np.where(stats.is_at_edge(rows), 0.5, 1) * (change > 0.3)
    gap = 0.15 + 0.3 * motion + 0.2 * change
    # `find_lost_objects` reports a prompted track's gap, unless the object left by an edge.
    prompted = np.flatnonzero((missed > 0) & stats.is_prompted[stats.track_index[rows]])
    gap[prompted] *= stats.is_leaving_frame(rows[prompted] - 1, 1)
    for k in np.flatnonzero(np.where(missed > 0, gap, jump) >= MIN_SEVERITY):
        id = stats.id[rows[k]]
        if missed[k] <= 0:
            text = f"the area of track {id} goes from {before[k]:.0f} to {after[k]:.0f} pixels"
            yield create_doubt(stats, rows[k], "jump", jump[k], text)
        elif id not in frames[stats.position[rows[k]] - 1].confirmed:
            text = f"track {id} is back after {format_frame_count(missed[k])} without a mask"
            yield create_doubt(stats, rows[k], "gap", gap[k], text)


def find_uncertain_links(stats: MaskStatistics) -> Iterator[Doubt]:
    """Yield a doubt for each low-confidence association within a track, unless it is confirmed."""
    for track, first, last in zip(stats.tracks, stats.first_rows, stats.last_rows, strict=True):
        for index, confidence in track.links:
            row = int(first + np.searchsorted(stats.frame_index[first : last + 1], index))
            if first < row <= last and not stats.confirmed[row] and 1 - confidence >= MIN_SEVERITY:
                text = (
                    f"track {track.id} may go on as another object: "
                    f"the link is {confidence:.0%} sure"
                )
                yield create_doubt(stats, row, "link", 0.8 * (1 - confidence), text)


def find_id_swaps(stats: MaskStatistics) -> Iterator[Doubt]:
    """Yield a doubt where two tracks in `stats` each fit the other's previous box about as well."""
    rows = stats.continued_rows
    after, before = stats.box[rows], stats.box[rows - 1]
    own_iou = compute_box_iou(before, after)
    swept = np.hstack([np.minimum(before, after)[:, :2], np.maximum(before, after)[:, 2:]])
    for a, b in stats.find_horizontal_overlaps(rows, swept):
        cross_iou = np.minimum(
            compute_box_iou(before[a], after[b]), compute_box_iou(before[b], after[a])
        )
        severity = cross_iou / (cross_iou + (own_iou[a] + own_iou[b]) / 2 + 0.1)
        for k in np.flatnonzero(severity >= 0.4):
            ids = stats.id[rows[[a[k], b[k]]]]
            text = f"tracks {ids[0]} and {ids[1]} may have swapped"
            yield create_doubt(stats, rows[a[k]], "swap", severity[k], text, ids)


def find_track_breaks(stats: MaskStatistics) -> Iterator[Doubt]:
    """Yield a doubt for each track in `stats` that starts near, and soon after, another's end.

    The later track must outlast the earlier one, which therefore does not end with the video.
    """
    track_count, best_matches = len(stats.tracks), dict[int, tuple[float, int]]()
    positions = stats.position[np.concatenate([stats.last_rows, stats.first_rows])]
    for lower, upper in find_overlapping_intervals(positions, positions + MAX_BREAK_FRAMES):
        is_end_and_start = (lower < track_count) & (upper >= track_count)
        a, b = lower[is_end_and_start], upper[is_end_and_start] - track_count
        end, start = stats.last_rows[a], stats.first_rows[b]
        gap = stats.position[start] - stats.position[end]
        areas = np.sort([compute_box_area(stats.box[end]), compute_box_area(stats.box[start])], 0)
        severity = (
            np.exp(-compute_center_distance(stats.box[end], stats.box[start]) / (1 + abs(gap) / 10))
            * (areas[0] / areas[1]) ** 0.25
            * (1 - abs(gap) / (2 * MAX_BREAK_FRAMES))
            * np.where(stats.category_ids[a] == stats.category_ids[b], 1, 0.5)
            * np.where(stats.is_at_edge(end) & stats.is_at_edge(start), 0.5, 1)
        )
        is_later = (stats.position[stats.first_rows[a]] < stats.position[start]) & (gap > -5)
        is_later &= stats.position[stats.last_rows[b]] > stats.position[end]
        is_deliberate = stats.ends_at_split[a] | stats.starts_at_split[b]
        for k in np.flatnonzero(is_later & (severity >= MIN_SEVERITY) & ~is_deliberate):
            best_matches[start[k]] = max(best_matches.get(start[k], (0, 0)), (severity[k], end[k]))
    for row, (max_severity, end_row) in best_matches.items():
        ids = stats.id[[end_row, row]]
        if stats.video.frames[stats.position[row]].confirmed.isdisjoint(ids.tolist()):
            text = f"track {ids[1]} starts where track {ids[0]} ended, and may be the same object"
            yield create_doubt(stats, row, "break", max_severity, text, ids)


def find_duplicate_tracks(stats: MaskStatistics) -> Iterator[Doubt]:
    """Yield a doubt for each track in `stats` whose box is inside another's in most of its frames.

    Tracks of different classes must also have a high box IoU.
    """
    batches = [np.zeros((0, 2), int)]
    for lower, upper in stats.find_horizontal_overlaps(np.arange(len(stats.box)), stats.box):
        a, b = np.where(stats.area[lower] < stats.area[upper], (lower, upper), (upper, lower))
        intersection_area = compute_intersection_area(stats.box[a], stats.box[b])
        is_inside = intersection_area > 0.8 * compute_box_area(stats.box[a])
        a, b = a[is_inside], b[is_inside]
        class_a, class_b = stats.category_ids[stats.track_index[[a, b]]]
        min_iou = np.where(class_a == class_b, 0.1, 0.7)
        batches.append(
            np.column_stack([a, b])[compute_box_iou(stats.box[a], stats.box[b]) > min_iou]
        )
    rows = np.concatenate(batches)
    rows = rows[np.argsort(rows[:, 0])]
    pairs, first, counts = np.unique(
        stats.track_index[rows], return_index=True, return_counts=True, axis=0
    )
    fractions = counts / stats.row_counts[pairs[:, 0]]
    for k in np.flatnonzero((fractions > 0.5) & ~stats.has_confirmed_mask[pairs[:, 0]]):
        inner_id, outer_id = stats.id[rows[first[k]]]
        duration = format_frame_count(counts[k])
        text = f"track {inner_id} lies on track {outer_id} for {duration}, and may repeat it"
        row, severity = rows[first[k], 0], 0.7 * fractions[k]
        yield create_doubt(stats, row, "duplicate", severity, text, [outer_id, inner_id])


def find_weak_tracks(stats: MaskStatistics) -> Iterator[Doubt]:
    """Yield a doubt for each short or low-scoring track in `stats`: a likely false positive."""
    scores = np.add.reduceat(stats.score.clip(0, 1), stats.first_rows) / stats.row_counts
    frames = stats.video.frames
    stride = (frames[-1].index - frames[0].index + 1) / len(frames)
    brevity = 0.5 ** (stats.row_counts * stride / 10) * (stats.row_counts < len(frames) / 2)
    # A track that a split or either end of the video truncates may be of any length.
    is_truncated = stats.starts_at_split | stats.ends_at_split
    is_truncated |= stats.position[stats.first_rows] == 0
    is_truncated |= stats.position[stats.last_rows] == len(frames) - 1
    brevity *= ~(is_truncated | stats.has_unrelated_frames)
    severity = 1 - scores**2 * (1 - brevity / 2)
    is_verified = stats.has_confirmed_mask | stats.is_prompted
    for k in np.flatnonzero((severity >= 2 * MIN_SEVERITY) & ~is_verified):
        id, score, count = stats.tracks[k].id, stats.tracks[k].score, stats.row_counts[k]
        text = f"track {id} may be false: it is seen in {format_frame_count(count)}"
        text += ", mostly with low confidence" if scores[k] < min(score, 0.95) - 0.05 else ""
        text += f", and scores {score:.2f}" if score < 0.95 else ""
        yield create_doubt(stats, stats.first_rows[k] + count // 2, "weak", severity[k], text)


def find_uncertain_classes(stats: MaskStatistics) -> Iterator[Doubt]:
    """Yield a doubt for each unconfirmed track in `stats` whose runner-up class has many votes."""
    names = {category.id: category.name for category in stats.video.categories}
    for k in np.flatnonzero(~stats.has_confirmed_mask):
        track, row = stats.tracks[k], (stats.first_rows[k] + stats.last_rows[k]) // 2
        other_id, share = track.runner_up or (track.category_id, 0)
        if other_id in names and other_id != track.category_id and 1.5 * share >= MIN_SEVERITY:
            name = names[track.category_id]
            text = f"track {track.id} is {name}, but {share:.0%} of the votes say {names[other_id]}"
            yield create_doubt(stats, row, "class", 1.5 * share, text)


TEMPORAL_CHECKS = find_jumps_and_gaps, find_uncertain_links, find_id_swaps, find_track_breaks
"""The checks that compare a frame with its neighbors."""
WHOLE_TRACK_CHECKS = find_duplicate_tracks, find_weak_tracks, find_uncertain_classes


def create_doubt(
    stats: MaskStatistics,
    row: int,
    doubt_type: DoubtType,
    severity: float,
    text: str,
    ids: Iterable[int] | None = None,
    frame_index: int | None = None,
) -> Doubt:
    """Return a doubt about the mask in `row`, with `severity` scaled to the range of `doubt_type`.

    `ids` and `frame_index` default to the track and the frame of that mask.
    """
    is_loss = doubt_type in ("lost", "merged")
    severity_range = (MIN_LOSS_SEVERITY + 0.01, 1) if is_loss else (0, MIN_LOSS_SEVERITY)
    severity = float(np.interp(severity, (0, 1), severity_range))
    id, box = int(stats.id[row]), tuple(stats.box[row].astype(int).tolist())
    frame_index = int(stats.frame_index[row]) if frame_index is None else frame_index
    involved_ids = (id,) if ids is None else tuple(map(int, ids))
    return Doubt(frame_index, involved_ids, doubt_type, severity, text, id, box)


def format_frame_count(count: int | np.integer) -> str:
    """Return "1 frame", "2 frames" and so on."""
    return f"{count} frame{'s' * int(count != 1)}"
