"""Reads a file of labels for a result, and decides what its omissions mean."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from carq_cli.annotations import Frame, Video
from carq_cli.attributes import reindex_attribute_ranges
from carq_cli.classes import normalize_class_name
from carq_cli.editing.label_attributes import restore_flag_values
from carq_cli.editing.label_matching import (
    FramesByPosition,
    is_unchanged,
    match_ids,
    select_labelled_frames,
)
from carq_cli.editing.label_rebase import find_merge_base, rebase_labels
from carq_cli.editing.lookup import check_same_size
from carq_cli.editing.round_trip import (
    FormatLosses,
    find_hidden_ids,
    get_format_losses,
    restore_labels,
    restore_mapped_classes,
)
from carq_cli.editing.table_import import read_table_labels
from carq_cli.errors import CarqError, WarningCallback, ignore_warning
from carq_cli.formats import davis, detect
from carq_cli.inspection.lookup import get_object_ids, get_track_categories
from carq_cli.labels import filenames
from carq_cli.results.changes import Change, find_frame_position, get_entry
from carq_cli.results.export_log import ExportRecord
from carq_cli.sources import pairing


def read_labels(
    path: Path,
    video: Video,
    on_warning: WarningCallback = ignore_warning,
    exports: Sequence[ExportRecord] = (),
    changes: Iterable[Change] = (),
) -> Video:
    """Read the labels of `video` from a file or directory of any format, for `apply_labels`.

    `exports` is `Result.exports`. A track that the file omits is deleted only if they show that
    the file once held it. `changes` is `Result.iter_changes_since_export()`. Those that the file
    predates are not reverted.
    """
    base, labels = read_table_labels(Path(path), video, changes, on_warning) or _read_shape_labels(
        Path(path), video, on_warning, exports, changes
    )
    if base is video:
        return labels
    on_warning(f"{path}: predates some edits of the result, which are kept; --undo reverts one")
    return rebase_labels(base, labels, video)


def _read_shape_labels(
    path: Path,
    video: Video,
    on_warning: WarningCallback,
    exports: Sequence[ExportRecord],
    changes: Iterable[Change],
) -> tuple[Video, Video]:
    """Return the merge base of `video` and the labels at `path`, and the labels of that base.

    The parameters are those of `read_labels`.
    """
    files = list(detect.iter_label_files(path, video.source, on_warning, with_negatives=False))
    labels = _pair_labels(files, video, path, on_warning)
    check_same_size(video, labels)
    losses = get_format_losses(files[0], labels)
    class_aliases = frozenset(pair for record in exports for pair in record.class_names.items())
    if class_aliases and losses.has_mots_ids:  # A class map changes the numbers too.
        losses = replace(losses, drops_class_names=False)
    labels = replace(labels, frames=list(labels.frames))
    base = find_merge_base(video, labels, losses, changes)
    labels = restore_labels(base, labels, losses)
    labels = restore_flag_values(base, restore_mapped_classes(base, labels, class_aliases))
    return base, _resolve_omissions(base, labels, losses, exports, path, on_warning)


def _resolve_omissions(
    video: Video,
    labels: Video,
    losses: FormatLosses,
    exports: Sequence[ExportRecord],
    path: Path,
    on_warning: WarningCallback,
) -> Video:
    """Return `labels`, read from `path`, lacking only the shapes of `video` that a user deleted.

    A track that the file omits entirely is confirmed absent only if every matching export held it
    and the file has an unedited track. Otherwise it is kept, with a warning.
    """
    labelled = select_labelled_frames(video, labels)
    ids = match_ids(video, labels, labelled)
    listed_ids = video.tracks.keys() & ids.values()
    matching_exports = [
        export
        for export in exports
        if listed_ids <= export.track_ids
        and all(
            export.has_frame(frame.index) for frame in labelled.values() if get_object_ids(frame)
        )
    ]
    if losses.drops_empty_frames:
        frames = [
            f
            for f in labels.frames
            if get_object_ids(f) or _was_exported(video, f, matching_exports)
        ]
        labels = replace(labels, frames=frames)
        labelled = select_labelled_frames(video, labels)
    hidden_ids = {
        position: find_hidden_ids(label, video.frames[position]) if losses.drops_overlaps else set()
        for position, label in labelled.items()
    }
    visible_ids = {id for p in labelled for id in video.frames[p].masks.keys() - hidden_ids[p]}
    omitted_ids = _filter_by_format(video, labels, visible_ids - listed_ids - ids.keys())
    if omitted_ids and _has_unchanged_track(video, labelled, ids, hidden_ids) and matching_exports:
        deleted_ids = omitted_ids.intersection(*(export.track_ids for export in matching_exports))
        labels = _confirm_absence(labels, deleted_ids)
        omitted_ids -= deleted_ids
    if omitted_ids:
        id_list = ", ".join(map(str, sorted(omitted_ids)[:10])) + ", …" * (len(omitted_ids) > 10)
        on_warning(f"{path}: tracks that it omits are kept ({id_list}); --delete ID removes one")
    return _add_hidden_masks(video, labels, hidden_ids)


def _pair_labels(
    files: list[detect.LabelFile], video: Video, path: Path, on_warning: WarningCallback
) -> Video:
    """Return the labels of `video` among `files`, read from `path`, in its frame indices."""
    candidates = [labels for file in files for labels in file.videos]
    if not video.source:
        return _pair_without_footage(candidates, video, path)
    if not pairing.has_outdated_indices(video):
        return detect.choose_labels(files, path, video.source, on_warning)
    if not any(frame.name for labels in candidates for frame in labels.frames):
        return _pair_without_footage(candidates, video, path)
    labels = detect.choose_labels(files, path, video.source, on_warning)
    indices = {frame.name: frame.index for frame in video.frames}
    for frame in labels.frames:
        if frame.name not in indices and get_object_ids(frame):
            raise CarqError(f"{path}: labels {frame.name}, which is not a frame of {video.name}")
    frames = [
        replace(f, index=indices[f.name]) if f.name in indices else None for f in labels.frames
    ]
    labels = reindex_attribute_ranges(labels, frames)
    return replace(labels, frames=sorted(filter(None, frames), key=lambda frame: frame.index))


def _pair_without_footage(candidates: Sequence[Video], video: Video, path: Path) -> Video:
    """Return the one of `candidates`, read from `path`, that labels `video`, in its frame indices.

    Frames are paired by index or, if named, by the names that an export of `video` gives them.
    Raise `CarqError` if the candidate or a frame cannot be determined.
    """
    candidates = [labels for labels in candidates if labels.name == video.name] or candidates
    if len(candidates) == 1:
        frames = list(candidates[0].frames)
        if not any(frame.name for frame in frames):
            return candidates[0]
        indices = {
            stem: frame.index
            for pattern in ("frame_{:06d}", davis.STEM_PATTERN)
            for frame, stem in filenames.iter_frames_with_stems(video, pattern)
        }
        prefix = f"{filenames.get_directory_name(video)}_"
        indices = {prefix + stem: index for stem, index in indices.items()} | indices
        stems = [PurePosixPath(frame.name or "").stem for frame in frames]
        if len({indices[stem] for stem in stems if stem in indices}) == len(frames):
            frames = [replace(f, index=indices[s]) for f, s in zip(frames, stems, strict=True)]
            return replace(reindex_attribute_ranges(candidates[0], frames), frames=frames)
    raise CarqError(f"{path}: pairing it with {video.name} needs the footage; pass --footage")


def _was_exported(video: Video, label: Frame, matching_exports: Sequence[ExportRecord]) -> bool:
    """Return whether `video` labels the frame of `label`, and all `matching_exports` held it."""
    position = find_frame_position(video, label.index)
    is_labelled = position is not None and video.frames[position].labelled
    return is_labelled and all(export.has_frame(label.index) for export in matching_exports)


def _filter_by_format(video: Video, labels: Video, ids: set[int]) -> set[int]:
    """Return those of the track `ids` of `video` that the format of `labels` could have stored.

    That excludes crowds, stuff of a class that `labels` lacks, and all tracks if `labels` is DAVIS
    and `video` has too many for it.
    """
    if labels.categories == [davis.OBJECT_CATEGORY] and len(video.tracks) >= davis.VOID_ID:
        return set()
    classes = get_track_categories(video)
    class_names = {normalize_class_name(c.name) for c in labels.categories}
    return {
        id
        for id in ids
        if not video.tracks[id].iscrowd
        and (classes[id].isthing or normalize_class_name(classes[id].name) in class_names)
    }


def _has_unchanged_track(
    video: Video,
    labelled: FramesByPosition,
    ids: Mapping[int, int],
    hidden_ids: Mapping[int, set[int]],
) -> bool:
    """Return whether some track is the same in `video` and in all `labelled` frames.

    A file with only edited tracks is a set of corrections, not a copy of the result.
    """
    unchanged_ids = video.tracks.keys() & ids.values()
    for position, label in labelled.items():
        frame = video.frames[position]
        entries = {ids[i]: get_entry(label, i) for i in get_object_ids(label)}
        unchanged_ids -= frame.masks.keys() - entries.keys() - hidden_ids[position]
        unchanged_ids -= {
            id for id, e in entries.items() if not is_unchanged(e, get_entry(frame, id))
        }
    return bool(unchanged_ids)


def _confirm_absence(labels: Video, ids: set[int]) -> Video:
    """Return `labels` with the tracks `ids` confirmed absent in every frame."""
    frames = [replace(frame, confirmed=frame.confirmed | ids) for frame in labels.frames]
    return replace(labels, frames=frames)


def _add_hidden_masks(video: Video, labels: Video, hidden_ids: Mapping[int, set[int]]) -> Video:
    """Return `labels` with the masks of `video` that an export dropped as fully overlapped.

    `hidden_ids` holds their track ids by position in `video.frames`. Only tracks that `labels`
    lists are added, and a mask in `labels` takes precedence.
    """
    hidden_masks = {
        video.frames[position].index: {
            id: video.frames[position].masks[id] for id in ids & labels.tracks.keys()
        }
        for position, ids in hidden_ids.items()
    }
    frames = [replace(f, masks={**hidden_masks.get(f.index, {}), **f.masks}) for f in labels.frames]
    return replace(labels, frames=frames)
