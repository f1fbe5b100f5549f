"""Parses, interpolates and rasterizes the shapes in CVAT's XML."""

from dataclasses import dataclass
from xml.etree.ElementTree import Element

import msgspec
import numpy as np

from carq_cli.formats import schema
from carq_cli.labels import rle, shapes
from carq_cli.labels.shapes import Shape, Size


class _MaskAttributes(msgspec.Struct):
    rle: str
    left: int
    top: int
    width: schema.Index
    height: schema.Index


@dataclass(frozen=True)
class Geometry:
    """A CVAT shape, in pixels."""

    shape_type: str
    """polygon, box, points or mask."""
    points: np.ndarray
    """[n, 2]. For a mask, its top left corner."""
    pixels: np.ndarray | None = None
    """For a mask, its boolean crop: [height, width]."""
    rotation: float = 0
    """Degrees clockwise about the center. `points` are given before the rotation."""

    def to_shape(self, size: Size) -> Shape | None:
        """Return the mask, box or points in an image of `size` (width, height); None if empty."""
        if self.pixels is not None:
            left, top = self.points[0].astype(int).tolist()
            return shapes.paste_mask(self.pixels, left, top, size)
        points = shapes.rotate_points(self.points, self.rotation)
        if self.shape_type == "polygon":
            return shapes.polygon_to_mask(points, size)
        return (
            shapes.compute_bounding_box(points)
            if self.shape_type == "box"
            else shapes.to_clicks(points)
        )

    def interpolate_to(self, other: "Geometry", fraction: float) -> "Geometry":
        """Return the shape at `fraction` (0 to 1) of the way from this one to `other`.

        Polygons with different vertex counts are matched by position along the perimeter. Shapes
        that cannot be interpolated are returned unchanged.
        """
        if self.shape_type != other.shape_type or self.shape_type == "mask":
            return self
        start, end = self.points, other.points
        if len(start) != len(end):
            if self.shape_type != "polygon":
                return self
            fractions = np.union1d(
                _compute_perimeter_fractions(start), _compute_perimeter_fractions(end)
            )[:-1]
            start, end = _sample_perimeter(start, fractions), _sample_perimeter(end, fractions)
        shortest_rotation = (other.rotation - self.rotation + 180) % 360 - 180
        rotation = self.rotation + fraction * shortest_rotation
        return Geometry(self.shape_type, start + fraction * (end - start), rotation=rotation)


def _compute_perimeter_fractions(points: np.ndarray) -> np.ndarray:
    """Return each vertex's position along the closed polygon `points`, from 0 to 1: [n + 1]."""
    edge_lengths = np.hypot(*(np.roll(points, -1, 0) - points).T) + 1e-9
    return np.append(0, edge_lengths.cumsum()) / edge_lengths.cumsum()[-1]


def _sample_perimeter(points: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the points at `fractions` of the perimeter of the polygon `points`: [m, 2]."""
    closed = np.vstack([points, points[:1]])
    return np.stack(
        [np.interp(fractions, _compute_perimeter_fractions(points), axis) for axis in closed.T], 1
    )


def parse_geometry(element: Element) -> Geometry | None:
    """Parse the shape `element`. Return None for a skeleton with no visible joint.

    Ellipses become polygons, cuboids become boxes, and polylines and skeletons become points.
    """

    def parse_numbers(*keys: str) -> list[float]:
        if missing := [key for key in keys if key not in element.attrib]:
            raise ValueError(f"a <{element.tag}> has no `{missing[0]}`")
        text = ",".join(element.attrib[key] for key in keys)
        return [float(number) for number in text.replace(";", ",").split(",")]

    rotation = float(element.get("rotation") or 0)
    match element.tag:
        case "polygon":
            return Geometry("polygon", shapes.to_points(parse_numbers("points")))
        case "ellipse":
            outline = shapes.sample_ellipse(*parse_numbers("cx", "cy", "rx", "ry")[:4])
            return Geometry("polygon", outline, rotation=rotation)
        case "box":
            corners = parse_numbers("xtl", "ytl", "xbr", "ytl", "xbr", "ybr", "xtl", "ybr")
            return Geometry("box", shapes.to_points(corners), rotation=rotation)
        case "cuboid":
            keys = (a + c + face for face in "12" for c in ("tl", "tr", "br", "bl") for a in "xy")
            return Geometry("box", shapes.to_points(parse_numbers(*keys)))
        case "points" | "polyline":
            return Geometry("points", shapes.to_points(parse_numbers("points")))
        case "skeleton":
            joints = [
                parse_geometry(j) for j in element.iterfind("points") if j.get("outside") != "1"
            ]
            visible_points = [joint.points for joint in joints if joint]
            return Geometry("points", np.vstack(visible_points)) if visible_points else None
        case "mask":
            box = msgspec.convert(element.attrib, _MaskAttributes, strict=False)
            rle.check_image_size(box.height, box.width)
            runs = rle.check_run_lengths(list(map(int, box.rle.split(","))), box.height, box.width)
            pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(box.height, box.width)
            return Geometry("mask", shapes.to_points([box.left, box.top]), pixels)
    raise ValueError(f"<{element.tag}> is not one of CVAT's shapes")
