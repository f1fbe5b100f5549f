"""Reads the attribute columns of a CSV table for a result. The table changes nothing else."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from carq_cli.annotations import Box, Frame, Track, Video
from carq_cli.attributes import assign_frame_values, list_attribute_keys
from carq_cli.editing.label_attributes import build_attribute_labels, find_attribute_changes
from carq_cli.editing.label_matching import is_unchanged
from carq_cli.editing.label_rebase import find_merge_base
from carq_cli.editing.round_trip import FormatLosses
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats.davis import OBJECT_CATEGORY
from carq_cli.formats.tables import trajectory_reader
from carq_cli.formats.tables.cells import is_number
from carq_cli.formats.tables.trajectory_reader import TrajectoryRow
from carq_cli.inspection.lookup import get_object_ids
from carq_cli.results.changes import Change, TrackFrameEntry, find_frame_position, get_entry
from carq_cli.storage.files import read_text, wrap_read_errors

_UNKNOWN_BOX = Box(-9, -9, -8, -8)
"""Marks the presence of an object whose row has no box. It matches no mask."""


def read_table_labels(
    path: Path, video: Video, changes: Iterable[Change], on_warning: WarningCallback
) -> tuple[Video, Video] | None:
    """Return the merge base of `video` and the table `path`, and the base with its attributes.

    Rows are matched by frame and id. `changes` is as in `read_labels`. Return None if `path` is no
    table of `--to csv`, nor one of only frames, ids and attributes.
    """
    if path.suffix.lower() not in (".csv", ".tsv", ".txt") or not path.is_file():
        return None
    text = read_text(path)
    with wrap_read_errors(path):
        header = trajectory_reader.find_header(text)
        if not header or (header.has_boxes and not header.is_from_carq):
            return None
        header = header._replace(known_keys=list_attribute_keys(video.tracks.values()))
        rows = _select_video_rows(trajectory_reader.parse_rows(text, header), video)
        keys = header.find_attribute_columns()
    if not keys:
        on_warning(f"{path}: has no attribute columns, and its other columns are not applied")
    elif not header.is_from_carq:
        on_warning(f"{path}: has no boxes, so these columns are attributes: {', '.join(keys)}")
    table = replace(_build_video(rows, video), attribute_keys=frozenset(keys))
    base = find_merge_base(video, table, FormatLosses(), changes)
    matched_rows = [row for row in rows if _get_entry(base, row).is_present]
    if not matched_rows:
        raise CarqError(f"{path}: no row has the frame and id of an object of {video.name}")
    if skipped_count := len(rows) - len(matched_rows):
        line_number = next(row.line_number for row in rows if not _get_entry(base, row).is_present)
        on_warning(
            f"{path}: {skipped_count} rows, from line {line_number} on, have the frame and id of "
            "no object, and are skipped"
        )
        table = replace(_build_video(matched_rows, video), attribute_keys=frozenset(keys))
    indices = {frame.index for frame in table.frames}
    frames = [frame for frame in base.frames if frame.index in indices and get_object_ids(frame)]
    ids = {id: id for id in table.tracks}
    edits = find_attribute_changes(base, table, ids, _is_spreadsheet_copy)
    return base, build_attribute_labels(replace(base, frames=frames), base, edits)


def _select_video_rows(rows: Sequence[TrajectoryRow], video: Video) -> list[TrajectoryRow]:
    """Return the `rows` of `video`: those of the name whose boxes match it, or else of its name.

    Names alone do not suffice, since an export makes them unique and a spreadsheet reformats them.
    """
    groups = defaultdict(list)
    for row in rows:
        groups[row.video].append(row)

    def rank_name(name: str) -> tuple[bool, bool]:
        sample = groups[name][:: len(groups[name]) // 100 + 1]
        matches = (is_unchanged(TrackFrameEntry(box=r.box), _get_entry(video, r)) for r in sample)
        return 2 * sum(matches) > len(sample), name in ("", video.name)

    if not groups:
        raise ValueError("has no rows")
    name = max(groups, key=lambda name: (*rank_name(name), len(groups[name])))
    if not any(rank_name(name)):
        raise ValueError(f"has rows of {name!r}, but none of {video.name!r}")
    return groups[name]


def _get_entry(video: Video, row: TrajectoryRow) -> TrackFrameEntry:
    """Return the annotations of `video` for the frame and id of `row`."""
    position = find_frame_position(video, row.frame_index)
    return (
        TrackFrameEntry() if position is None else get_entry(video.frames[position], row.track_id)
    )


def _build_video(rows: Sequence[TrajectoryRow], video: Video) -> Video:
    """Return the boxes and attributes of `rows` as labels for `video`, without classes."""
    boxes: dict[int, dict[int, Box]] = defaultdict(dict)
    values = defaultdict[int, dict](dict)
    for row in rows:
        boxes[row.frame_index][row.track_id] = row.box or _UNKNOWN_BOX
        values[row.track_id][row.frame_index] = row.attributes
    tracks = {id: assign_frame_values(Track(id, OBJECT_CATEGORY.id), values[id]) for id in values}
    frames = [Frame(index, {}, boxes=boxes[index]) for index in sorted(boxes)]
    return Video(video.name, video.width, video.height, [OBJECT_CATEGORY], tracks, frames)


def _is_spreadsheet_copy(value: str, own_value: str) -> bool:
    """Return whether Excel or pandas saves `own_value` as `value`: TRUE for true, or 7 for 007."""
    if is_number(value) and is_number(own_value):
        numbers = (float(text.replace(",", ".")) for text in (value, own_value))
        return math.isclose(*numbers, rel_tol=1e-5 if "E" in value else 0)
    return value.lower() == own_value.lower() in ("true", "false")
