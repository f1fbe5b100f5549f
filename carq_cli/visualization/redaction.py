"""Computes the regions that hide a video's objects, padded in space and time, and blurs them."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from carq_cli.annotations import Box, Frame, Video
from carq_cli.errors import CarqError
from carq_cli.labels.builders import get_whole_masks
from carq_cli.mask import crop_mask
from carq_cli.media.frame_range import get_playback_time

PADDING_FRACTION = 0.1
"""The margin around a region, as a fraction of the geometric mean of its width and height."""
MIN_PADDING_PIXELS = 6
NEIGHBOR_FRAME_COUNT = 2
"""A track's masks in this many frames before and after also apply, as a mask may miss a part."""
EXTENSION_SECONDS = 1.0
"""How long a track is extrapolated before its first frame and after its last."""
VELOCITY_SECONDS = 0.3
"""The interval over which the velocity of that extrapolation is measured."""
MAX_BLUR_CELLS = 4
"""A blurred region keeps at most this many samples along its longer side."""
MIN_BLUR_CELL_PIXELS = 16

Region = Sequence[np.ndarray]
"""Disjoint polygons, each int32 [N, 1, 2] of (x, y), that are padded as one object."""


class _Bridge(NamedTuple):
    """The region in which a track may be, in frame positions `start` up to `stop` that lack it."""

    start: int
    stop: int
    region: Region


def iter_regions(video: Video, footage_times: Mapping[int, float]) -> Iterator[list[Region]]:
    """Yield the regions to blur in each frame of `video`, all of whose frames must be labelled.

    `footage_times` gives the seconds, by frame index, of frames that have no time. Raise
    `CarqError` if an object has only points.
    """

    @lru_cache(2 * NEIGHBOR_FRAME_COUNT + 2)
    def get_outlines(position: int) -> dict[int, Region]:
        """Return the outlines by track id at `position`; none if that is outside the video."""
        return _find_outlines(video.frames[position]) if 0 <= position < len(video.frames) else {}

    bridges = sorted(_compute_bridges(video, footage_times), key=lambda bridge: -bridge.start)
    active_bridges: list[_Bridge] = []
    for position in range(len(video.frames)):
        while bridges and bridges[-1].start <= position:
            active_bridges.append(bridges.pop())
        active_bridges = [bridge for bridge in active_bridges if position < bridge.stop]
        window = range(position - NEIGHBOR_FRAME_COUNT, position + NEIGHBOR_FRAME_COUNT + 1)
        ids = get_outlines(position).keys()
        outlines = [each[id] for each in map(get_outlines, window) for id in ids & each.keys()]
        yield outlines + [bridge.region for bridge in active_bridges]


def blur_regions(image: np.ndarray, regions: Iterable[Region]) -> None:
    """Pad `regions` and blur them in the RGB `image` [H, W, 3], in place."""
    coverage = np.zeros(image.shape[:2], np.uint8)
    min_padding = max(MIN_PADDING_PIXELS, min(coverage.shape) // 100)
    for region in regions:
        _, _, width, height = cv2.boundingRect(np.concatenate(region))
        padding = max(round(PADDING_FRACTION * (width * height) ** 0.5), min_padding)
        cv2.fillPoly(coverage, region, 1)
        cv2.polylines(coverage, region, True, 1, 2 * padding + 1)
    # A connected component is at least as large as each object in it, so its blur suffices.
    for outline in cv2.findContours(coverage, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        left, top, width, height = cv2.boundingRect(outline)
        window = np.s_[top : top + height, left : left + width]
        cv2.copyTo(blur_image(image[window]), coverage[window], image[window])


def blur_image(image: np.ndarray) -> np.ndarray:
    """Return `image` [H, W, 3] interpolated from the mean colors of a few cells.

    Unlike a convolution, this discards the detail, so deconvolution cannot restore it.
    """
    height, width = image.shape[:2]
    cell_size = max(max(width, height) / MAX_BLUR_CELLS, MIN_BLUR_CELL_PIXELS)
    grid_size = max(round(width / cell_size), 1), max(round(height / cell_size), 1)
    cells = cv2.resize(image, grid_size, interpolation=cv2.INTER_AREA)
    return cv2.resize(cells, (width, height), interpolation=cv2.INTER_CUBIC)


def _find_outlines(frame: Frame) -> dict[int, Region]:
    """Return the outer contours of each track's mask in `frame`, or else its box."""
    outlines = {id: _compute_box_hull([box]) for id, box in frame.boxes.items()}
    for id, mask in get_whole_masks(frame).items():
        pixels, left, top = crop_mask(mask)
        contours, _ = cv2.findContours(
            pixels.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top)
        )
        # A thick line is slow to draw for each vertex. The padding exceeds the 1 pixel of error.
        outlines[id] = [cv2.approxPolyDP(contour, 1, True) for contour in contours]
    return outlines


def _compute_box_hull(boxes: Sequence[Sequence[float]]) -> Region:
    """Return the convex hull of `boxes`, each (left, top, right, bottom)."""
    corners = np.array(boxes)[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
    # OpenCV draws in 16.16 fixed point.
    return [cv2.convexHull(corners.round().clip(-(2**15) + 1, 2**15 - 1).astype(np.int32))]


def _compute_bridges(video: Video, footage_times: Mapping[int, float]) -> Iterator[_Bridge]:
    """Yield the bridges before, within the gaps of, and after each track of `video`."""
    times, rows = [], defaultdict[int, array[float]](lambda: array("d"))
    for position, frame in enumerate(video.frames):
        boxes = {id: Box.from_xywh(*mask.box) for id, mask in get_whole_masks(frame).items()}
        boxes = {**frame.boxes, **boxes}
        if ids := frame.points.keys() - boxes.keys():
            raise CarqError(
                f"{video.name}: track {min(ids)} has only points in frame {frame.index}, and "
                "redaction needs a mask or a box"
            )
        times.append(get_playback_time(frame.index, footage_times.get(frame.index, frame.time)))
        for id, box in boxes.items():
            rows[id].extend((position, *box))
    has_times = bool(footage_times or (video.frames and video.frames[0].time is not None))
    frame_times = np.array(times)
    for values in rows.values():
        table = np.reshape(values, (-1, 5))
        # Images without times may be unrelated photographs, in which a track has one frame.
        max_extension = len(times) if has_times else len(table) - 1
        yield from _bridge_track(table[:, 0].astype(int), table[:, 1:], frame_times, max_extension)


def _bridge_track(
    positions: np.ndarray, boxes: np.ndarray, frame_times: np.ndarray, max_extension: int
) -> Iterator[_Bridge]:
    """Yield the bridges of a track that has `boxes` [N, 4] at the frame `positions` [N].

    `frame_times` are the seconds of all frames. Each end is extended by up to `max_extension`
    frames.
    """
    times = frame_times[positions]

    def extrapolate_box(row: int, direction: int, seconds: float) -> list[np.ndarray]:
        """Return box `row`, and where it is `seconds` later (`direction` 1) or earlier (−1)."""
        side = "right" if direction > 0 else "left"
        other = np.searchsorted(times, times[row] - direction * VELOCITY_SECONDS, side)
        other = np.clip(other - (direction > 0), 0, len(times) - 1)
        interval = abs(times[row] - times[other])
        scale = min(seconds, EXTENSION_SECONDS) / interval if interval else 0
        return [boxes[row], boxes[row] + (boxes[row] - boxes[other]) * scale]

    first, last = positions[0], positions[-1]
    start = np.searchsorted(frame_times, times[0] - EXTENSION_SECONDS)
    start = max(min(start, first - NEIGHBOR_FRAME_COUNT), first - max_extension)
    yield _Bridge(start, first, _compute_box_hull(extrapolate_box(0, -1, EXTENSION_SECONDS)))
    for row in np.flatnonzero(np.diff(positions) > 1):
        seconds = times[row + 1] - times[row]
        ends = extrapolate_box(row, 1, seconds) + extrapolate_box(row + 1, -1, seconds)
        yield _Bridge(positions[row] + 1, positions[row + 1], _compute_box_hull(ends))
    stop = np.searchsorted(frame_times, times[-1] + EXTENSION_SECONDS, "right")
    stop = min(max(stop, last + 1 + NEIGHBOR_FRAME_COUNT), last + 1 + max_extension)
    yield _Bridge(last + 1, stop, _compute_box_hull(extrapolate_box(-1, 1, EXTENSION_SECONDS)))
