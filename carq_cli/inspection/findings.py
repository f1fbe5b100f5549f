"""Ranks the doubts of all quality checks into one list."""

from collections import Counter
from dataclasses import replace

import numpy as np

from carq_cli.annotations import Video
from carq_cli.inspection.lookup import get_stuff_ids
from carq_cli.inspection.lost_objects import find_lost_objects
from carq_cli.inspection.mask_statistics import MaskStatistics, measure_masks
from carq_cli.inspection.quality_checks import TEMPORAL_CHECKS, WHOLE_TRACK_CHECKS, Doubt

SUPPRESSION_RADIUS_FRAMES = 5
"""A doubt suppresses less severe ones about the same tracks within this many frames."""
REPEAT_SEVERITY_DECAY = 0.85
"""The factor on a doubt's severity for each more severe one of the same type and tracks, so that
one flickering track does not fill the top of the list."""
_WHOLE_TRACK_TYPES = "class", "weak", "duplicate"


def doubts(video: Video, table: np.ndarray | None = None) -> list[Doubt]:
    """Return the likely annotation errors in `video`, most severe first.

    `table` is `measure_masks(video)`, if the caller already has it.
    """
    table = measure_masks(video) if table is None else table
    crowd_ids = {id for id, track in video.tracks.items() if track.iscrowd}
    table = table[~np.isin(table["id"], list(get_stuff_ids(video) | crowd_ids))]
    if not len(table):
        return []
    statistics = MaskStatistics(video, table)
    checks = [] if statistics.has_unrelated_frames else [find_lost_objects, *TEMPORAL_CHECKS]
    checks += WHOLE_TRACK_CHECKS
    candidates = [doubt for check in checks for doubt in check(statistics)]
    positions = {frame.index: position for position, frame in enumerate(video.frames)}
    offsets = range(-SUPPRESSION_RADIUS_FRAMES, SUPPRESSION_RADIUS_FRAMES + 1)
    selected, suppressed, counts = [], set[tuple[int, int]](), Counter[object]()
    for doubt in sorted(candidates, key=_get_sort_key):
        if doubt.kind not in _WHOLE_TRACK_TYPES:
            position = positions[doubt.frame]
            if all((id, position) in suppressed for id in doubt.ids):
                continue
            suppressed.update((id, position + offset) for id in doubt.ids for offset in offsets)
        severity = doubt.severity * REPEAT_SEVERITY_DECAY ** min(counts[doubt.ids, doubt.kind], 4)
        selected.append(replace(doubt, severity=round(severity, 3)))
        counts[doubt.ids, doubt.kind] += 1
    return sorted(selected, key=_get_sort_key)


def _get_sort_key(doubt: Doubt) -> tuple:
    """Return a key that sorts by descending severity, then by frame and track ids."""
    return -doubt.severity, doubt.frame, doubt.ids
