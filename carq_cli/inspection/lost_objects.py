"""Finds where a prompted object is lost, or merges with another. A user has said that it exists."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from carq_cli.inspection.mask_statistics import MaskStatistics
from carq_cli.inspection.quality_checks import Doubt, create_doubt, format_frame_count
from carq_cli.ops.numpy_boxes import compute_box_coverage, compute_box_iou

MIN_DENSE_MASK_COUNT = 5
"""A track with this many masks, all confirmed, was labelled frame by frame, and is complete."""
MAX_REMAINING_AREA_RATIO = 0.4
"""A mask that shrinks to this fraction of its area in one frame may have been absorbed."""
MIN_ABSORBED_BOX_COVERAGE, MIN_ABSORBED_AREA_RATIO, MIN_GROWTH_RATIO = 0.3, 0.5, 0.15
"""A track absorbs an object if it covers the first fraction of the object's last box, and has grown
by the second fraction of the object's lost area and by the third of its own area."""
GROWTH_FRAME_COUNT = 3
"""Growth is measured from the smallest of this many previous masks."""
MIN_CONTINUATION_IOU = 0.3
"""With this box IoU, a track that starts as another ends continues it, which is a `break`."""


def find_lost_objects(stats: MaskStatistics) -> Iterator[Doubt]:
    """Yield a `lost` or `merged` doubt where a prompted track in `stats` has no mask any more.

    Propagation runs both ways, so the frames before a track's first mask count too.
    """
    confirmed_counts = np.add.reduceat(stats.confirmed, stats.first_rows)
    is_dense = confirmed_counts >= np.maximum(stats.row_counts, MIN_DENSE_MASK_COUNT)
    rows = np.flatnonzero((stats.is_prompted & ~is_dense)[stats.track_index])
    if not len(rows):
        return
    finder = _LossFinder(stats)
    for direction in 1, -1:
        yield from finder.find_losses(rows, direction)


class _LossFinder:
    """Counts in labelled frames: a rank is an index into `self.frames`, which are those."""

    def __init__(self, stats: MaskStatistics) -> None:
        self.stats = stats
        is_labelled = np.array([frame.labelled for frame in stats.video.frames])
        is_labelled[stats.position] = True
        self.frames = [stats.video.frames[position] for position in np.flatnonzero(is_labelled)]
        self.rank = (is_labelled.cumsum() - 1)[stats.position]
        self._rows_by_rank = np.argsort(self.rank)
        self._rank_starts = np.searchsorted(
            self.rank[self._rows_by_rank], np.arange(len(self.frames) + 1)
        )
        self._absent_ranks = defaultdict[int, list[int]](list)
        for rank, frame in enumerate(self.frames):
            for id in frame.confirmed and frame.confirmed - {*frame.masks, *frame.covered}:
                self._absent_ranks[id].append(rank)

    def find_losses(self, rows: np.ndarray, direction: int) -> Iterator[Doubt]:
        """Yield a doubt for each of `rows` [K] whose object vanishes in `direction`, 1 or -1."""
        stats, ranks = self.stats, self.rank[rows]
        following = stats.get_neighbor_rows(rows, direction)
        has_following = following != rows
        stops = np.where(has_following, self.rank[following], len(self.frames) * (direction > 0))
        stops -= ~has_following & (direction < 0)
        missing_counts = abs(stops - ranks) - 1
        # A gap between two masks is reported once, at its start.
        is_missing = (missing_counts > 0) & ((direction > 0) | ~has_following)
        is_shrunken = (
            (missing_counts == 0)
            & (stats.area[following] < MAX_REMAINING_AREA_RATIO * stats.area[rows])
            & ~stats.confirmed[following]
        )
        is_candidate = (is_missing | is_shrunken) & ~stats.is_leaving_frame(rows, direction)
        is_split = stats.ends_at_split if direction > 0 else stats.starts_at_split
        is_candidate &= has_following | ~is_split[stats.track_index[rows]]
        for k in np.flatnonzero(is_candidate):
            row, id, count = rows[k], int(stats.id[rows[k]]), missing_counts[k]
            if self._has_confirmed_absence(id, *sorted((ranks[k], stops[k]))):
                continue
            rank = ranks[k] + direction
            others = self._rows_by_rank[self._rank_starts[rank] : self._rank_starts[rank + 1]]
            others = others[stats.id[others] != id]
            lost_area = stats.area[row] - (0 if count else stats.area[following[k]])
            absorbing_id = self._find_absorbing_id(row, lost_area, others, direction)
            index, fraction = self.frames[rank].index, count / len(self.frames)
            side = "from here on" if direction > 0 else "up to here"
            text = f"has no mask in {format_frame_count(count)} {side}" if count else "has shrunk"
            if absorbing_id is not None:
                text = f"track {id} may have merged with track {absorbing_id}: it {text}"
                ids = id, absorbing_id
                yield create_doubt(stats, row, "merged", (1 + fraction) / 2, text, ids, index)
            elif count and not self._has_continuation(row, others, direction):
                text = f"track {id} is lost: it {text}"
                yield create_doubt(stats, row, "lost", fraction, text, frame_index=index)

    def _has_confirmed_absence(self, id: int, first_rank: int, stop_rank: int) -> bool:
        """Return whether track `id` is confirmed absent from `first_rank` up to `stop_rank`."""
        ranks = self._absent_ranks[id]
        return bisect_left(ranks, first_rank) < bisect_left(ranks, stop_rank)

    def _find_absorbing_id(
        self, row: int, lost_area: float, others: np.ndarray, direction: int
    ) -> int | None:
        """Return the track id among the rows `others` [K] that has grown over `row`, or None.

        Its mask must be unconfirmed, cover part of the box of `row`, and have gained a share of
        `lost_area` pixels over the last `GROWTH_FRAME_COUNT` masks in `direction`, 1 or -1.
        """
        stats = self.stats
        previous = [
            stats.get_neighbor_rows(others, -direction * offset)
            for offset in range(1, GROWTH_FRAME_COUNT + 1)
        ]
        old_areas = stats.area[previous].min(0)
        min_growth = np.maximum(MIN_ABSORBED_AREA_RATIO * lost_area, MIN_GROWTH_RATIO * old_areas)
        has_grown = (stats.area[others] - old_areas >= min_growth) & ~stats.confirmed[others]
        coverage = compute_box_coverage(stats.box[row], stats.box[others]) * has_grown
        if coverage.max(initial=0) < MIN_ABSORBED_BOX_COVERAGE:
            return None
        return int(stats.id[others[coverage.argmax()]])

    def _has_continuation(self, row: int, others: np.ndarray, direction: int) -> bool:
        """Return whether one of the rows `others` [K] starts a track at the box of `row`."""
        stats = self.stats
        starting = others[stats.get_neighbor_rows(others, -direction) == others]
        ious = compute_box_iou(stats.box[row], stats.box[starting])
        return bool((ious >= MIN_CONTINUATION_IOU).any())
