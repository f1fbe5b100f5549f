"""The frame range of each track of a draft, and the frame that shows its object best."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from carq_cli.annotations import Frame
from carq_cli.mask import Mask

WINDOW_FRAMES = 5
"""An anchor is the middle of so many consecutive masks, and has the quality of the worst."""
TRUNCATION_PENALTY = 0.5
"""The factor on the quality of a mask that touches the edge of the frame."""


@dataclass
class TrackSpan:
    category_id: int
    first_index: int
    last_index: int
    anchor_index: int
    """The object is prompted in this frame, and propagated both ways."""
    anchor_quality: float = 0.0
    """Zero for a track that only flickers."""


def find_track_spans(frames: Iterable[Frame], classes: Mapping[int, int]) -> dict[int, TrackSpan]:
    """Return each thing's span by id. An anchor's mask is large, confident and stable.

    `classes` maps track ids to category ids. Stuff has negative ids, and is left out.
    """
    spans: dict[int, TrackSpan] = {}
    windows = defaultdict[int, deque[tuple[int, float]]](lambda: deque(maxlen=WINDOW_FRAMES))
    previous_masks: Mapping[int, Mask] = {}
    for frame in frames:
        for id in (id for id in frame.masks if id > 0):
            span = spans.setdefault(id, TrackSpan(classes[id], *[frame.index] * 3))
            quality = _compute_quality(frame.masks[id], frame.scores[id], previous_masks.get(id))
            windows[id].append((frame.index, quality))
            span.last_index, worst = frame.index, min(quality for _, quality in windows[id])
            if worst > span.anchor_quality:
                span.anchor_index, span.anchor_quality = windows[id][WINDOW_FRAMES // 2][0], worst
        previous_masks = frame.masks
    return spans


def _compute_quality(mask: Mask, score: float, previous: Mask | None) -> float:
    """Return how suitable `mask` is as an anchor, or 0 if there is no `previous` frame's mask.

    The quality rises with its area, its `score` and the stability of its area since `previous`. It
    is lowered by `TRUNCATION_PENALTY` if the mask touches the frame's edge.
    """
    if previous is None:
        return 0.0
    left, top, width, height = mask.box
    is_inside = min(left, top, mask.width - left - width, mask.height - top - height) > 1
    stability = min(mask.area, previous.area) / max(mask.area, previous.area)
    # Scores cluster near 1, and the eighth power spreads them out.
    return float(mask.area**0.25 * score**8 * stability * (1 if is_inside else TRUNCATION_PENALTY))
