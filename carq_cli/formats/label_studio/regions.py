"""Converts Label Studio's regions, whose coordinates are percentages of the image size."""

import msgspec
import numpy as np

from carq_cli.formats import schema
from carq_cli.labels import rle, shapes
from carq_cli.labels.shapes import Shape, Size


class Keyframe(msgspec.Struct):
    """A box of a video track."""

    frame: schema.Index
    """From 1, at the frame rate of the labelling configuration."""
    x: float
    y: float
    width: float
    height: float
    rotation: float = 0.0
    enabled: bool = True
    """Whether the object stays visible after this frame."""
    time: float | None = None
    auto: bool = False
    """Whether the exporter interpolated it."""


class Geometry(msgspec.Struct, rename="camel"):
    """The `value` of a result: the fields of all region types."""

    x: float = 0.0
    y: float = 0.0
    width: float = 0.0
    height: float = 0.0
    radius_x: float = 0.0
    radius_y: float = 0.0
    rotation: float = 0.0
    points: list[tuple[float, float]] = []
    rle: list[int] = []
    sequence: list[Keyframe] = []
    frames_count: schema.Index | None = None
    duration: float | None = None


def convert_rectangle(values: np.ndarray, size: Size) -> Shape | None:
    """Return the bounding box, in pixels of an image of `size`, of a rotated rectangle.

    `values` is x, y, width and height in percent, and the rotation in degrees about (x, y).
    """
    origin, extent = shapes.to_points(values[:4]) * size / 100
    return shapes.compute_bounding_box(
        shapes.rotate_points(shapes.get_corners(origin, extent), values[4], origin)
    )


def convert_region(region_type: str, geometry: Geometry, size: Size) -> Shape | None:
    """Convert `geometry` to a shape in an image of `size`. Return None if it is empty.

    `region_type` is the tag's name without its `labels` suffix.
    """
    g, scale = geometry, np.array(size) / 100
    match region_type:
        case "rectangle":
            return convert_rectangle(np.array([g.x, g.y, g.width, g.height, g.rotation]), size)
        case "polygon":
            return shapes.polygon_to_mask(shapes.to_points(np.array(g.points)) * scale, size)
        case "ellipse":
            outline = shapes.sample_ellipse(g.x, g.y, g.radius_x, g.radius_y) * scale
            return shapes.polygon_to_mask(shapes.rotate_points(outline, g.rotation), size)
        case "keypoint":
            return shapes.to_clicks(shapes.to_points([g.x, g.y]) * scale)
        case "brush" | "magicwand":
            return shapes.paste_mask(_decode_brush(bytes(g.rle), size), 0, 0, size)
    raise ValueError(
        f"the type {region_type!r} is not supported; expected a rectangle, polygon, ellipse, "
        "keypoint, brush or videorectangle"
    )


def _decode_brush(data: bytes, size: Size) -> np.ndarray:
    """Return booleans [H, W] from a bit stream of run-length encoded RGBA bytes."""
    width, height = size
    rle.check_image_size(height, width)
    bits, offset = "".join(f"{byte:08b}" for byte in data), 0

    def read_bits(count: int) -> int:
        nonlocal offset
        offset += count
        if offset > len(bits):
            raise ValueError("the brush's `rle` is truncated")
        return int(bits[offset - count : offset], 2)

    value_count, value_bits = read_bits(32), read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    if value_count != 4 * width * height or value_bits > 8:
        raise ValueError(f"the brush's `rle` is not of a {width}×{height} image")
    values = bytearray()
    while len(values) < value_count:
        is_repeated, length = read_bits(1), read_bits(length_bits[read_bits(2)]) + 1
        if is_repeated:
            values += bytes([read_bits(value_bits)]) * length
        else:
            values += bytes(read_bits(value_bits) for _ in range(length))
    alpha = np.frombuffer(values, np.uint8)[3:value_count:4].reshape(height, width)
    return alpha > alpha.max() // 2  # The edges are antialiased.
