"""Parses YOLO's text rows. No row states its task, so one layout is chosen for a whole dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2
import numpy as np

from carq_cli.annotations import Track
from carq_cli.labels import shapes
from carq_cli.labels.builders import prefix_errors
from carq_cli.labels.image_labels import UNTRACKED
from carq_cli.labels.shapes import Shape, Size

YoloTask = Literal["detect", "segment", "obb", "pose"]
_MAX_POSE_VALUES = 2000
_EXPECTED_LAYOUTS = (
    "expected `class x y w h` or `class x1 y1 x2 y2 x3 y3 ...`, each with an optional `conf`, "
    "`id` or `conf id` at the end, or `class id x y w h`"
)


class Row(NamedTuple):
    """One line of a label file, before its columns are interpreted."""

    line_number: int
    class_id: int
    values: np.ndarray
    """The columns after the class."""
    ends_in_integer: bool
    """Whether the last column has no decimal point, or is a whole number above 1."""
    image_size: Size


@dataclass(frozen=True)
class RowLayout:
    """The meaning of the columns, shared by all rows of a dataset."""

    task: YoloTask | None = None
    """None if each row is a box or a polygon, according to its length."""
    keypoint_value_count: int = 0
    has_leading_id: bool = False
    has_score_and_id: bool = False
    """Whether two columns follow the coordinates in rows of an even number of values."""
    has_trailing_id: bool = False
    """Whether a single column after the coordinates is a track id. If not, it is a score."""


def parse_rows(text: str, image_size: Size) -> list[Row]:
    """Parse the non-blank lines of `text`, the labels of an image of `image_size`."""
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        if fields := line.split():
            with prefix_errors(f"line {line_number}"):
                try:
                    numbers = np.array(fields, float)
                except ValueError:
                    raise ValueError(f"not numbers and spaces; {_EXPECTED_LAYOUTS}") from None
                class_id, last = numbers[[0, -1]].tolist()
                if len(fields) < 5 or class_id < 0 or not class_id.is_integer():
                    raise ValueError(_EXPECTED_LAYOUTS)
                if not (np.abs(numbers) < 2**31).all():
                    raise ValueError("every value must be finite and below 2^31")
                is_integer = fields[-1].isdecimal() or (last > 1 and last.is_integer())
                rows.append(Row(line_number, int(class_id), numbers[1:], is_integer, image_size))
    return rows


def has_score_or_id(row: Row) -> bool:
    """Return whether the box or polygon `row` can have columns after its coordinates."""
    return len(row.values) % 2 == 1 or _can_end_in_score_and_id(row)


def choose_layout(
    files: Sequence[Sequence[Row]],
    task: YoloTask | None,
    keypoint_shape: tuple[int, int] | None,
    is_video_output: bool,
) -> RowLayout:
    """Return the layout that accounts for every row. Raise ValueError if it is ambiguous.

    `task` and `keypoint_shape` are from data.yaml. `is_video_output` says that the files are
    named as Ultralytics names its predictions for a video.
    """
    rows = [row for file in files for row in file]
    if task == "pose" and not keypoint_shape:
        raise ValueError("`task: pose` needs `kpt_shape: [keypoints, dimensions]` in data.yaml")
    if rows and all(len(row.values) == 5 and row.values[0].is_integer() for row in rows):
        return RowLayout("detect", has_leading_id=True)
    keypoint_value_count = keypoint_shape[0] * keypoint_shape[1] if keypoint_shape else 0
    if keypoint_shape:
        task = "pose"
    elif task is None and rows and _is_pose(rows):
        raise ValueError(
            "the rows could be boxes with keypoints or polygons; add `kpt_shape: [keypoints, "
            "dimensions]` or `task: segment` to data.yaml"
        )

    def has_one_extra(row: Row) -> bool:
        """Return whether `row` has an odd value count without keypoints: one score or id column."""
        return (len(row.values) - keypoint_value_count) % 2 == 1

    even_rows = [row for row in rows if not has_one_extra(row)]
    has_score_and_id = task != "segment" and task is not None
    if not has_score_and_id and even_rows and all(map(_can_end_in_score_and_id, even_rows)):
        # A last column of 1 is also the y of a vertex on the image's bottom edge.
        has_score_and_id = is_video_output or any(row.values[-1] > 1 for row in even_rows)
        if not has_score_and_id and task is None:
            if any(len(row.values) > 6 for row in even_rows):
                raise ValueError(
                    "every row ends in 1, which could be a track id or a coordinate; add "
                    "`task: segment` to data.yaml if it is a coordinate"
                )
            has_score_and_id = True
    has_pairs = has_score_and_id and any(
        len(row.values) > (8 if task == "obb" else 4) + keypoint_value_count for row in even_rows
    )
    odd_rows = [[row for row in file if has_one_extra(row)] for file in files]
    has_trailing_id = not has_pairs and _has_trailing_ids(odd_rows)
    layout = RowLayout(task, keypoint_value_count, False, has_score_and_id, has_trailing_id)
    if task is None and rows:
        _check_polygons(rows, layout)
    return layout


def _can_end_in_score_and_id(row: Row) -> bool:
    """Return whether `row` has 6 or more values, ending in a score in (0, 1] and an integer ≥ 1."""
    score, track_id = row.values[-2:]
    return len(row.values) >= 6 and row.ends_in_integer and track_id >= 1 and 0 < score <= 1


def _has_trailing_ids(files: Sequence[Sequence[Row]]) -> bool:
    """Return whether the last column of the rows in `files` is a track id, not a score.

    Ultralytics prints a score of 1 as `1`, so a 1 that repeats within a file is a score.
    """
    rows = [row for file in files for row in file]
    if any(row.ends_in_integer and row.values[-1] > 1 for row in rows):
        return True
    is_unique = all(len({row.values[-1] for row in file}) == len(file) for file in files)
    return is_unique and all(row.ends_in_integer for row in rows)


def _is_pose(rows: Sequence[Row]) -> bool:
    """Return whether `rows` have one length, and fit a box followed by its keypoints."""
    lengths = [len(row.values) for row in rows]
    if not 6 <= min(lengths) <= _MAX_POSE_VALUES or max(lengths) - min(lengths) > 1:
        return False
    values = np.stack([row.values[: min(lengths)] for row in rows])
    if min(lengths) == 6 and all(map(_can_end_in_score_and_id, rows)):
        return False
    if all(map(_is_outline, rows)):
        return False
    centers, half_sizes = values[:, None, :2], values[:, None, 2:4] / 2
    for dimension_count in 2, 3:
        count, remainder = divmod(values.shape[1] - 4, dimension_count)
        if not count or (remainder and count < 2):
            continue
        keypoints = values[:, 4 : 4 + count * dimension_count].reshape(len(rows), count, -1)
        if dimension_count == 3 and np.isin(keypoints[..., 2], (0, 1, 2)).all():
            return True
        points = keypoints[..., :2]
        is_inside = (np.abs(points - centers) <= half_sizes + 1e-3).all(2) | ~points.any(2)
        if is_inside.mean() >= 0.75 and (np.abs(centers - 0.5) + half_sizes < 0.55).all():
            return True
    return False


def _is_outline(row: Row) -> bool:
    """Return whether `row` traces an outline, which a box and its keypoints rarely do by chance.

    The fewer the vertices, the stricter the test.
    """
    points = row.values[: len(row.values) // 2 * 2].reshape(-1, 2) * row.image_size
    if len(points) > 5:
        return not _has_crossing_edges(points)
    if len(points) > 3 and _is_rectangle(points[:4]):
        return True
    return len(points) == 5 and cv2.isContourConvex(points.astype(np.float32))


def _has_crossing_edges(points: np.ndarray) -> bool:
    """Return whether the polygon `points` [n, 2] intersects itself."""
    edges = np.roll(points, -1, 0) - points
    offsets = points[None] - points[:, None]
    # sides[i, j] is the side of edge i that vertex j is on.
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    straddles = sides * np.roll(sides, -1, 1) < -1e-3
    return bool((straddles & straddles.T).any())


def _is_rectangle(corners: np.ndarray) -> bool:
    """Return whether the diagonals of `corners` [4, 2], in pixels, share midpoint and length."""
    first, second = np.linalg.norm(corners[:2] - corners[2:], axis=1)
    offset = np.linalg.norm(corners[0] + corners[2] - corners[1] - corners[3])
    return bool(max(abs(first - second), offset) <= 0.02 * first)


def _check_polygons(rows: Sequence[Row], layout: RowLayout) -> None:
    """Raise ValueError if `rows` may be `class x y w h id conf` or oriented boxes, not polygons."""
    coordinates = [_split_columns(row, layout)[0] for row in rows]
    if all(
        len(row_coordinates) == 6 and row_coordinates[4] >= 1 and row_coordinates[4].is_integer()
        for row_coordinates in coordinates
    ):
        raise ValueError(f"the rows look like `class x y w h id conf`; {_EXPECTED_LAYOUTS}")
    if any(len(row_coordinates) != 8 for row_coordinates in coordinates):
        return
    quads = [
        row_coordinates.reshape(4, 2) * row.image_size
        for row_coordinates, row in zip(coordinates, rows, strict=True)
    ]
    is_rotated = any(np.abs(quad[1] - quad[0]).min() > 0.5 for quad in quads)
    # Clipping at the image's edges distorts a few oriented boxes.
    if is_rotated and sum(map(_is_rectangle, quads)) >= 0.8 * len(quads):
        raise ValueError(
            "the rows are rotated rectangles, which could be oriented boxes or polygons; add "
            "`task: obb` or `task: segment` to data.yaml"
        )


def _split_columns(row: Row, layout: RowLayout) -> tuple[np.ndarray, float, float]:
    """Return the row's coordinates without keypoints, its score and its track id.

    The score defaults to 1, and the id to `UNTRACKED`.
    """
    values = row.values
    if layout.has_leading_id:
        return values[1:], 1.0, values[0]
    if layout.task in ("detect", "pose", "obb"):
        coordinate_count = 8 if layout.task == "obb" else 4
        expected_count = coordinate_count + layout.keypoint_value_count
        if not 0 <= len(values) - expected_count <= 2:
            raise ValueError(
                f"has {len(values)} values after the class; the task {layout.task} needs "
                f"{expected_count}, and optionally `conf`, `id` or `conf id`"
            )
        coordinates, extras = values[:coordinate_count], values[expected_count:]
    else:
        extra_count = len(values) % 2 or 2 * layout.has_score_and_id
        coordinates, extras = np.split(values, [len(values) - extra_count])
    if len(extras) == 2:
        return coordinates, extras[0], extras[1]
    if len(extras) == 1 and layout.has_trailing_id:
        return coordinates, 1.0, extras[0]
    return coordinates, extras[0] if len(extras) else 1.0, UNTRACKED


def convert_row(row: Row, layout: RowLayout) -> tuple[Track, Shape | None]:
    """Return the track and the shape, in pixels, of `row` under `layout`.

    An oriented box becomes its axis-aligned bounding box, and keypoints are left out.
    """
    coordinates, score, track_id = _split_columns(row, layout)
    if not 0 <= score <= 1:
        raise ValueError(f"the score {score:g} is not between 0 and 1; {_EXPECTED_LAYOUTS}")
    if track_id < UNTRACKED or track_id % 1:
        raise ValueError(f"the track id {track_id:g} is not a whole number; {_EXPECTED_LAYOUTS}")
    points = shapes.to_points(coordinates)
    if np.abs(points - 0.5).max() > 1:
        raise ValueError(f"coordinates must be fractions of the image size; {_EXPECTED_LAYOUTS}")
    track, points = Track(int(track_id), row.class_id, float(score)), points * row.image_size
    if len(points) == 2:
        return track, shapes.compute_bounding_box(
            (points[0] + points[1] * [[-0.5], [0.5]]).round(3)
        )
    if layout.task == "obb":
        return track, shapes.compute_bounding_box(points.round(3))
    return track, shapes.polygon_to_mask(points.round(2), row.image_size)
