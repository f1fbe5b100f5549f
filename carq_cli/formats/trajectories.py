"""Writes trajectories as CSV: the position, shape and speed of each object in each frame."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from carq_cli.annotations import Box, Frame, Track, Video
from carq_cli.attributes import get_attributes, list_attribute_keys
from carq_cli.errors import WarningCallback
from carq_cli.formats.tables.text_cells import FIXED_COLUMNS, escape_cell, to_column_name
from carq_cli.labels.constraints import iter_labelled_frames
from carq_cli.mask import Mask
from carq_cli.media.frames import read_missing_times
from carq_cli.ops.region_properties import RegionProperties, compute_region_properties

_ROWS_PER_BATCH = 1000
"""Enough to amortize NumPy's calls, and few enough for their arrays to stay in the CPU's cache."""
_DECIMALS, _TIME_DECIMALS = 4, 6


def write_csv(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write the trajectories of `video` to the CSV file `path`."""
    write_table([video], path, on_warning)


def write_table(videos: Sequence[Video], path: Path, on_warning: WarningCallback) -> None:
    """Write the trajectories of all `videos` to the CSV file `path`, one batch at a time."""
    keys = list_attribute_keys(track for video in videos for track in video.tracks.values())
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(",".join(map(_quote_cell, [*FIXED_COLUMNS, *map(to_column_name, keys)])) + "\n")
        for video in videos:
            formatter = _RowFormatter(video, keys)
            for frames in _iter_frame_batches(video):
                file.write(formatter.format_rows(frames))
            if formatter.has_missing_times and len(video.frames) > 1:
                on_warning(f"csv: `time` and `speed` are empty: {video.name} has no frame times")
            if formatter.has_dropped_points:
                on_warning("csv: drops objects that have only points")


def _iter_frame_batches(video: Video) -> Iterator[list[Frame]]:
    """Yield the labelled frames of `video` in lists of about `_ROWS_PER_BATCH` objects."""
    frames, row_count = [], 0
    for frame in iter_labelled_frames(video):
        frames.append(frame)
        row_count += max(len(frame.masks) + len(frame.boxes), 1)
        if row_count >= _ROWS_PER_BATCH:
            yield frames
            frames, row_count = [], 0
    yield frames


class _RowFormatter:
    """Formats successive batches of the frames of `video`, with a column for each attribute key."""

    def __init__(self, video: Video, attribute_keys: Sequence[str]) -> None:
        self._video, self._attribute_keys = video, attribute_keys
        self._footage_times = read_missing_times(video)
        names = {category.id: category.name for category in video.categories}
        self._track_cells = {
            id: f"{id},{_format_text(names[track.category_id])}"
            for id, track in video.tracks.items()
        }
        self._last_rows: dict[int, int] = {}
        """By track id, the row in `_last_positions` of each object in the last frame."""
        self._last_positions = np.empty((3, 0))
        """The time, x and y of the last batch's rows."""
        self.has_missing_times = self.has_dropped_points = False

    def format_rows(self, frames: Sequence[Frame]) -> str:
        """Return a line for each object in `frames`, which follow those of the previous call."""
        tracks, video_cell = self._video.tracks, _format_text(self._video.name)
        prefixes, suffixes, times, scores, previous_rows = [], [], [], [], []
        shapes: list[Mask | Box] = []
        first_row = self._last_positions.shape[1]
        for frame in frames:
            objects: dict[int, Mask | Box] = {**frame.boxes, **frame.masks}
            self.has_dropped_points |= not frame.points.keys() <= objects.keys()
            time = self._footage_times.get(frame.index) if frame.time is None else frame.time
            self.has_missing_times |= time is None
            time_cell = "" if time is None else round(time, _TIME_DECIMALS)
            frame_cells, ids = f"{video_cell},{frame.index},{time_cell},", sorted(objects)
            previous_rows += [self._last_rows.get(id, -1) for id in ids]
            self._last_rows = {id: row for row, id in enumerate(ids, first_row + len(shapes))}
            shapes += [objects[id] for id in ids]
            times += [time] * len(ids)
            scores += [frame.scores.get(id, tracks[id].score) for id in ids]
            prefixes += [frame_cells + self._track_cells[id] for id in ids]
            suffixes += [self._format_attributes(tracks[id], frame.index) for id in ids]
        if not shapes:
            return ""
        properties = _measure_shapes(shapes)
        positions = np.array([times, properties.x, properties.y], float)
        # Index −1 selects the column of NaN, for an object that was not in the previous frame.
        history = np.hstack([self._last_positions, positions, np.full((3, 1), np.nan)])
        duration, *displacement = positions - history[:, previous_rows]
        speed = np.hypot(*displacement) / np.where(duration > 0, duration, np.nan)
        self._last_rows = {id: row - first_row for id, row in self._last_rows.items()}
        self._last_positions = positions
        numbers = _format_numbers([np.array(scores, float), *properties, speed])
        return "".join(map("{},{}{}\n".format, prefixes, numbers, suffixes))

    def _format_attributes(self, track: Track, frame_index: int) -> str:
        """Return the attribute cells of `track` in frame `frame_index`, each after a comma."""
        if not self._attribute_keys:
            return ""
        values = get_attributes(track, frame_index)
        return "".join(f",{_format_text(values.get(key, ''))}" for key in self._attribute_keys)


def _measure_shapes(shapes: Sequence[Mask | Box]) -> RegionProperties:
    """Return the properties of `shapes`. A box has a center and bounds; the others are NaN."""
    masks = [shape for shape in shapes if isinstance(shape, Mask)]
    if len(masks) == len(shapes):
        return compute_region_properties(masks)
    table = np.full((len(shapes), len(RegionProperties._fields)), np.nan)
    columns = RegionProperties(*table.T)
    is_mask = np.array([isinstance(shape, Mask) for shape in shapes])
    if masks:
        table[is_mask] = np.transpose(compute_region_properties(masks))
    left, top, width, height = np.transpose([s.xywh for s in shapes if isinstance(s, Box)])
    columns.x[~is_mask], columns.y[~is_mask] = left + (width - 1) / 2, top + (height - 1) / 2
    columns.left[~is_mask], columns.top[~is_mask] = left, top
    columns.width[~is_mask], columns.height[~is_mask] = width, height
    return columns


def _format_numbers(columns: Sequence[np.ndarray]) -> list[str]:
    """Return the comma-separated values of each row of `columns`, rounded. NaN is an empty cell."""
    rows = list(zip(*(column.round(_DECIMALS).tolist() for column in columns), strict=True))
    # msgspec formats floats several times faster than Python does.
    return msgspec.json.encode(rows).decode()[2:-2].replace("null", "").split("],[")


@lru_cache(1024)
def _format_text(text: str) -> str:
    """Return `text` as a CSV cell that no spreadsheet evaluates."""
    return _quote_cell(escape_cell(text))


def _quote_cell(text: str) -> str:
    """Return `text`, in quotes if it contains a character that any CSV dialect treats specially."""
    return '"{}"'.format(text.replace('"', '""')) if re.search('[",;\t\r\n]', text) else text
