"""A video's masks as a NumPy table, so that the quality checks are vectorized over all frames."""

from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np

from carq_cli.annotations import Frame, Video
from carq_cli.inspection.lookup import SPLIT_CONFIDENCE
from carq_cli.labels.builders import get_whole_masks
from carq_cli.mask import compute_mask_areas, compute_mask_boxes
from carq_cli.ops.numpy_boxes import xywh_to_xyxy

_ROW_DTYPE = np.dtype(
    [
        ("id", np.int64),
        ("position", np.int64),
        ("area", np.float32),
        ("box", np.float32, 4),
        ("score", np.float32),
        ("confirmed", bool),
        ("drawn", bool),
    ]
)
PairBatches = Iterator[tuple[np.ndarray, np.ndarray]]
"""Batches of index pairs, each as two arrays [K]."""
_BATCH_ROW_COUNT = 250
"""Small enough that Python's garbage collector rarely has to traverse the whole video."""
EXIT_FRAME_COUNT, EXIT_AREA_RATIO = 10, 0.5
"""An object at the edge is leaving if its centre would be outside after this many frames, or if
less than this fraction of its largest area is left."""
MAX_UNRELATED_TRACK_LENGTH = 1.5
"""In unrelated photographs, the mean number of masks in a track is below this."""
MAX_UNRELATED_FRAME_FRACTION = 0.5
"""Or, of the photographs with masks, less than this fraction continue an earlier track."""


def measure_masks(video: Video, ids: Collection[int] | None = None) -> np.ndarray:
    """Return a structured array with a row for each mask of `video`, or of its tracks in `ids`.

    `position` indexes `video.frames`, `box` is left, top, right, bottom in pixels, and `score`
    defaults to the track's. A `drawn` mask is a user's own, not a model's that was confirmed.
    A mask includes its hidden pixels, so that drawing another object on top raises no doubt.
    """
    tracks = video.tracks
    requested_ids = set(tracks) if ids is None else tracks.keys() & ids
    records = (
        (id, position, mask, frame.scores.get(id, tracks[id].score), *_get_flags(frame, id))
        for position, frame in enumerate(video.frames)
        if frame.covered or not requested_ids.isdisjoint(frame.masks)
        for id, mask in (get_whole_masks(frame) if frame.covered else frame.masks).items()
        if id in requested_ids
    )
    parts = [np.zeros(0, _ROW_DTYPE)]
    while batch := list(islice(records, _BATCH_ROW_COUNT)):
        parts.append(rows := np.zeros(len(batch), _ROW_DTYPE))
        rows["id"], rows["position"], masks, rows["score"], rows["confirmed"], rows["drawn"] = zip(
            *batch, strict=True
        )
        rows["area"], rows["box"] = compute_mask_areas(masks), compute_mask_boxes(masks)
    table = np.concatenate(parts)
    table["box"] = xywh_to_xyxy(table["box"])
    return table


def _get_flags(frame: Frame, id: int) -> tuple[bool, bool]:
    """Return whether the mask of track `id` in `frame` is confirmed, and whether it is drawn."""
    return (confirmed := id in frame.confirmed), confirmed and frame.scores.get(id) == 1


def _was_made_from_prompts(video: Video) -> bool:
    """Return whether `video` is a result of `segment --object` or `segment --labels`."""
    settings = video.info.get("settings")
    return isinstance(settings, dict) and bool(settings.get("objects") or settings.get("labels"))


def update_measurements(table: np.ndarray, video: Video, ids: Collection[int]) -> np.ndarray:
    """Return `table` with the rows of the tracks `ids` measured again in `video`, at its end."""
    return np.concatenate([table[~np.isin(table["id"], list(ids))], measure_masks(video, ids)])


class MaskStatistics:
    """The columns [N] of `table`, from `measure_masks(video)`, sorted by track and then frame."""

    def __init__(self, video: Video, table: np.ndarray) -> None:
        self.video, table = video, table[np.lexsort((table["position"], table["id"]))]
        self.id, self.position, self.area, self.box, self.score, self.confirmed, drawn = (
            np.ascontiguousarray(table[name]) for name in _ROW_DTYPE.names or ()
        )
        self.frame_index = np.array([frame.index for frame in video.frames])[self.position]
        is_first = np.diff(self.id, prepend=-1) != 0
        self.continued_rows = np.flatnonzero(~is_first & ~self.confirmed)
        """The unconfirmed rows whose preceding row is of the same track."""
        self.track_index = is_first.cumsum() - 1
        """Each row's index into the attributes below, which have one item per track."""
        self.first_rows = np.flatnonzero(is_first)
        self.row_counts = np.diff(self.first_rows, append=len(table))
        self.last_rows = self.first_rows + self.row_counts - 1
        self.tracks = [video.tracks[id] for id in self.id[is_first].tolist()]
        self.category_ids = np.array([track.category_id for track in self.tracks])
        self.has_confirmed_mask = np.logical_or.reduceat(self.confirmed, self.first_rows)
        self.max_areas = np.maximum.reduceat(self.area, self.first_rows)
        self.is_prompted = np.logical_or.reduceat(drawn, self.first_rows)
        """Whether a user pointed out or redrew the object."""
        if _was_made_from_prompts(video):  # A detector's tracks, if any were added, score less.
            self.is_prompted |= [track.score == 1 for track in self.tracks]
        self.starts_at_split, self.ends_at_split = self._find_splits()
        """Whether a user's split made the track's start, and its end."""
        self.has_unrelated_frames = self._are_frames_unrelated()

    def _find_splits(self) -> np.ndarray:
        """Return flags [2, T]: whether each track starts at a split, and whether it ends at one."""
        flags = np.zeros((2, len(self.tracks)), bool)
        for k, track in enumerate(self.tracks):
            for index, confidence in track.links:
                if confidence == SPLIT_CONFIDENCE:
                    flags[0, k] |= index <= self.frame_index[self.first_rows[k]]
                    flags[1, k] |= index > self.frame_index[self.last_rows[k]]
        return flags

    def _are_frames_unrelated(self) -> bool:
        """Return whether the frames are separate photographs, through which few tracks continue.

        The frames of a video file count too if most of them have masks, as in a time lapse.
        """
        frames = self.video.frames
        frame_count = len(np.unique(self.position))
        has_short_tracks = len(self.id) < MAX_UNRELATED_TRACK_LENGTH * len(self.tracks)
        if not frames[0].name:
            return has_short_tracks and frame_count > len(frames) / 2
        # Frames are counted too, since one burst of a crowd can outweigh many other photographs.
        continued_frame_count = len(np.unique(np.delete(self.position, self.first_rows)))
        return (
            has_short_tracks or continued_frame_count < MAX_UNRELATED_FRAME_FRACTION * frame_count
        )

    def get_neighbor_rows(self, rows: np.ndarray, offset: int) -> np.ndarray:
        """Return `rows` [K] plus `offset`, each clipped to the rows of its own track."""
        track_index = self.track_index[rows]
        return np.clip(rows + offset, self.first_rows[track_index], self.last_rows[track_index])

    def is_at_edge(self, rows: np.ndarray, shift: np.ndarray | float = 0) -> np.ndarray:
        """Return whether the box of each of `rows` [K] is within two pixels of the frame's edge.

        `shift` [K, 2] moves the boxes first.
        """
        at_far_edge = self.box[rows, 2:] + shift >= (self.video.width - 2, self.video.height - 2)
        return ((self.box[rows, :2] + shift <= 2) | at_far_edge).sum(1) > 0

    def is_leaving_frame(self, rows: np.ndarray, direction: int) -> np.ndarray:
        """Return whether the object of each of `rows` [K] exits by an edge in `direction`, ±1."""
        previous = self.get_neighbor_rows(rows, -direction)
        center, previous_center = (
            self.box[each].reshape(-1, 2, 2).mean(1) for each in (rows, previous)
        )
        frame_counts = abs(self.position[rows] - self.position[previous]).clip(1)
        velocity = (center - previous_center) / frame_counts[:, None]
        center = center + EXIT_FRAME_COUNT * velocity
        is_outside = ((center < 0) | (center > (self.video.width, self.video.height))).any(1)
        is_partial = self.area[rows] < EXIT_AREA_RATIO * self.max_areas[self.track_index[rows]]
        is_at_edge = self.is_at_edge(rows) | self.is_at_edge(rows, velocity)
        return is_at_edge & (is_outside | is_partial)

    def find_horizontal_overlaps(self, rows: np.ndarray, box: np.ndarray) -> PairBatches:
        """Yield index pairs into `rows` [K] that share a frame and overlap in x by `box` [K, 4]."""
        origin = self.position[rows] * (self.video.width + 1.0)
        return find_overlapping_intervals(origin + box[:, 0], origin + box[:, 2])


def find_overlapping_intervals(starts: np.ndarray, ends: np.ndarray) -> PairBatches:
    """Yield the index pairs, lower first, of overlapping closed intervals `starts`, `ends` [N]."""
    order = np.argsort(starts)
    starts, ends, active = starts[order], ends[order], np.arange(len(order))
    for offset in range(1, len(order)):
        active = active[active + offset < len(order)]
        active = active[starts[active + offset] <= ends[active]]
        if not len(active):
            return
        first, second = order[active], order[active + offset]
        yield np.minimum(first, second), np.maximum(first, second)
