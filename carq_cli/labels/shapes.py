"""Geometry of label shapes: masks, boxes and clicks. Coordinates are (x, y) in pixels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from carq_cli.annotations import Box, Frame, Point
from carq_cli.labels import rle
from carq_cli.mask import Mask

Shape = Mask | Box | tuple[Point, ...]
Size = tuple[int, int]
"""Width and height."""


def iter_shapes(frame: Frame) -> Iterator[tuple[int, Shape]]:
    """Yield (track id, shape) for each mask, box and set of clicks in `frame`."""
    yield from frame.masks.items()
    yield from frame.boxes.items()
    yield from frame.points.items()


def get_xywh_boxes(frame: Frame) -> dict[int, tuple[float, float, float, float]]:
    """Return (left, top, width, height) by track id in `frame`: its box, or else its mask's box."""
    explicit_boxes = {id: box.xywh for id, box in frame.boxes.items()}
    return {**{id: mask.box for id, mask in frame.masks.items()}, **explicit_boxes}


def to_points(numbers: Sequence[float] | np.ndarray) -> np.ndarray:
    """Convert `numbers`, flat or in pairs, to points [n ≥ 1, 2]. Raise ValueError if invalid."""
    flat = np.asarray(numbers, float).ravel()
    if not len(flat) or len(flat) % 2 or not (np.abs(flat) < 1e9).all():
        raise ValueError("a shape needs pairs of finite coordinates")
    return flat.reshape(-1, 2)


def polygon_to_mask(points: np.ndarray, size: Size) -> Mask | None:
    """Rasterize the polygon `points` [n, 2] in a frame of `size`. Return None if it is empty."""
    return rle.from_polygons([points.ravel().tolist()], size[1], size[0])


def compute_bounding_box(points: np.ndarray) -> Box | None:
    """Return the bounding box of `points` [n, 2], or None if it has no area."""
    box = Box(*points.min(0).tolist(), *points.max(0).tolist())
    return box if box.left < box.right and box.top < box.bottom else None


def get_corners(origin: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Return the corners [4, 2] of the rectangle at top left `origin` with the size `extent`."""
    return origin + extent * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def to_clicks(points: np.ndarray) -> tuple[Point, ...]:
    """Convert `points` [n, 2] to positive clicks."""
    return tuple(Point(x, y) for x, y in points.tolist())


def sample_ellipse(x: float, y: float, half_width: float, half_height: float) -> np.ndarray:
    """Return 128 points [128, 2] on the axis-aligned ellipse with center (`x`, `y`)."""
    angles = np.linspace(0, 2 * math.pi, 128, endpoint=False)
    return to_points([x, y]) + to_points([half_width, half_height]) * np.stack(
        [np.cos(angles), np.sin(angles)], 1
    )


def paste_mask(pixels: np.ndarray, left: int, top: int, size: Size) -> Mask | None:
    """Paste boolean `pixels` [h, w] at (`left`, `top`) in a frame of `size`, clipped to the frame.

    Return None if no set pixel is inside the frame.
    """
    rle.check_image_size(size[1], size[0])
    rows = slice(max(-top, 0), max(size[1] - top, 0))
    columns = slice(max(-left, 0), max(size[0] - left, 0))
    if not (clipped := pixels[rows, columns]).any():
        return None
    return Mask.from_crop(clipped, max(left, 0), max(top, 0), size[1], size[0])


def rotate_points(
    points: np.ndarray, degrees: float, center: np.ndarray | None = None
) -> np.ndarray:
    """Rotate `points` [n, 2] clockwise by `degrees` about `center`, by default their mean."""
    if not degrees:
        return points
    angle, center = np.radians(degrees), points.mean(0) if center is None else center
    cos, sin = np.cos(angle), np.sin(angle)
    return to_points(((points - center) @ [[cos, sin], [-sin, cos]] + center).round(9))
