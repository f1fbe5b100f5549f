"""Splits frames into training and validation, keeping near-duplicate frames on one side."""

import hashlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from carq_cli.classes import normalize_class_name
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats.training_set.metadata import VideoMetadata

GAP_SECONDS = 2
SPLIT_NAMES = ("train", "val", "test")


class FrameSelection(NamedTuple):
    """Some frames of one video, by their positions in `Video.frames`."""

    video_index: int
    positions: Sequence[int]


def split_frames(
    metadata: Sequence[VideoMetadata], val: float | None, on_warning: WarningCallback
) -> dict[str, list[FrameSelection]]:
    """Assign the videos' labelled frames to splits, and return the selections by split name.

    `val` is the fraction of frames for validation; if None, the sources' splits are kept. Whole
    videos are held out if there are several. A single video is split in time, with a gap.
    `on_warning` receives the classes that `val` leaves in one split only.
    """
    splits: dict[str, list[FrameSelection]] = defaultdict(list)
    has_source_splits = len({item.split_name for item in metadata} - {None}) > 1
    for video_index, item in enumerate(metadata):
        keeps_split = (
            has_source_splits
            and item.split_name in SPLIT_NAMES
            and (val is None or item.split_name == "test")
        )
        splits[str(item.split_name) if keeps_split else "train"].append(
            FrameSelection(video_index, list(item.frame_keys))
        )
    if val is None:
        return dict(splits)
    splits |= _hold_out_frames(metadata, splits.pop("train"), val, on_warning)
    _warn_missing_classes(metadata, splits, on_warning)
    return dict(splits)


def _hold_out_frames(
    metadata: Sequence[VideoMetadata],
    selections: Sequence[FrameSelection],
    val: float,
    on_warning: WarningCallback,
) -> dict[str, list[FrameSelection]]:
    """Divide the whole videos `selections` into train and val, with the fraction `val` in val."""
    splits: dict[str, list[FrameSelection]] = defaultdict(list)
    # Two results of the same footage stay together.
    keys = [
        metadata[video_index].digest or metadata[video_index].name for video_index, _ in selections
    ]
    frame_counts: Counter[str] = Counter()
    class_names: dict[str, set[str]] = defaultdict(set)
    for key, selection in zip(keys, selections, strict=True):
        frame_counts[key] += len(selection.positions)
        class_names[key].update(metadata[selection.video_index].class_spans)
    if len(+frame_counts) > 1:
        validation_keys = _choose_validation_keys(+frame_counts, class_names, val)
        for key, selection in zip(keys, selections, strict=True):
            splits["val" if key in validation_keys else "train"].append(selection)
        return dict(splits)
    longest = max(
        (metadata[video_index] for video_index, _ in selections), key=lambda item: len(item.times)
    )
    end, start = _find_split_gap(longest, val)
    on_warning(f"leaves a gap in {longest.name} before validation: {start - end} of its frames")
    for video_index, positions in selections:
        times = metadata[video_index].times
        train_end, val_start = (
            bisect_right(times, longest.times[position - 1]) for position in (end, start)
        )
        if metadata[video_index] is longest:  # Its times may have duplicates.
            train_end, val_start = end, start
        splits["train"].append(FrameSelection(video_index, positions[:train_end]))
        splits["val"].append(FrameSelection(video_index, positions[val_start:]))
    return dict(splits)


def _choose_validation_keys(
    frame_counts: Counter[str], class_names: Mapping[str, set[str]], val: float
) -> set[str]:
    """Choose videos with about the fraction `val` of all frames, in their keys' hash order.

    If that leaves a class of several videos in one split, the choice is stratified.
    """
    order = sorted(frame_counts, key=lambda key: hashlib.sha256(ascii(key).encode()).digest())
    validation_keys, remaining_frames = set[str](), val * frame_counts.total()
    for key in order:
        if frame_counts[key] < 2 * remaining_frames and len(validation_keys) < len(order) - 1:
            validation_keys.add(key)
            remaining_frames -= frame_counts[key]
    validation_keys = validation_keys or {min(order, key=frame_counts.__getitem__)}
    video_counts = Counter(name for key in order for name in class_names[key])
    validation_counts = Counter(name for key in validation_keys for name in class_names[key])
    if all(
        count == 1 or 0 < validation_counts[name] < count for name, count in video_counts.items()
    ):
        return validation_keys
    # Importing SciPy's solver takes longer than a small export.
    from carq_cli.formats.training_set.stratification import stratify_videos

    is_validation = stratify_videos(
        [class_names[key] for key in order],
        [frame_counts[key] for key in order],
        [key in validation_keys for key in order],
        val,
    )
    return set(compress(order, is_validation))


def _warn_missing_classes(
    metadata: Sequence[VideoMetadata],
    splits: Mapping[str, Sequence[FrameSelection]],
    on_warning: WarningCallback,
) -> None:
    """Pass to `on_warning` the classes that train lacks, and those that val lacks."""
    names = {normalize_class_name(c.name): c.name for item in metadata for c in item.categories}
    for split_name in "train", "val":
        # A selection starts or ends where its video does, so it overlaps a span only at its frames.
        present_keys = {
            key
            for video_index, positions in splits[split_name]
            for key, (first, last) in metadata[video_index].class_spans.items()
            if positions and first <= positions[-1] and last >= positions[0]
        }
        if missing_names := sorted(names[key] for key in names.keys() - present_keys):
            on_warning(
                f"{split_name} has no {', '.join(missing_names)}; add videos with "
                f"{'these classes' if missing_names[1:] else 'this class'}"
            )


def _find_split_gap(video: VideoMetadata, val: float) -> tuple[int, int]:
    """Return the end of training and the start of validation, as indices of labelled frames.

    The gap between them is at most a tenth of the frames, and shifts to avoid corrected ones.
    """
    frame_count = len(video.times)
    if frame_count < 3:
        raise CarqError(f"{video.name}: --val needs three labelled frames, or a second video")
    frame_rate = (frame_count - 1) / max(video.times[-1] - video.times[0], 1e-6)
    gap = max(min(round(GAP_SECONDS * frame_rate), frame_count // 10), 1)
    max_end = frame_count - gap - 1
    ideal_end = min(max(round((1 - val) * (frame_count - gap)), 1), max_end)
    ends = range(max(ideal_end - gap, 1), min(ideal_end + gap, max_end) + 1)
    end = min(ends, key=lambda i: (sum(video.is_corrected[i : i + gap]), abs(i - ideal_end)))
    return end, end + gap
