"""The schema of COCO instances, from carq, CVAT, Datumaro, Roboflow, Label Studio or mmtracking."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from carq_cli.annotations import Category, Track
from carq_cli.attributes import OCCLUDED_KEY, RESERVED_KEYS
from carq_cli.formats import schema
from carq_cli.formats.schema import Id
from carq_cli.labels import rle, shapes
from carq_cli.labels.builders import index_by_id
from carq_cli.labels.image_labels import UNTRACKED
from carq_cli.labels.shapes import Shape, Size

_DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]


class CvatAttributes(msgspec.Struct, gc=False):
    """CVAT's built-in attributes, and those that carq declares for a task."""

    occluded: Any = None
    track_id: int | str | None = None
    iscrowd: Any = False
    stuff: Any = False
    rotation: float | str = 0


class CocoAnnotation(msgspec.Struct, gc=False):
    """One entry of `annotations`."""

    image_id: Id
    category_id: int | None = None
    id: Id | None = None
    segmentation: schema.Rle | list[list[float] | float] | None = None
    bbox: list[float] | None = None
    keypoints: list[float] | None = None
    track_id: int | None = None
    instance_id: int | None = None
    score: schema.Score | None = None
    iscrowd: schema.Flag | None = None
    attributes: dict[str, Any] | list[Any] | None = None

    @property
    def cvat_attributes(self) -> CvatAttributes:
        """`attributes`, or the defaults if it is missing or is a list."""
        values = self.attributes if isinstance(self.attributes, dict) else {}
        return msgspec.convert(values, CvatAttributes, strict=False)

    def to_track(self, category: Category, has_crowds: bool) -> Track:
        """Return the annotation's track in `category`, with the id `UNTRACKED` if it has none.

        `iscrowd` is used only if `has_crowds`; otherwise CVAT's attribute is.
        """
        built_in, attributes = self.cvat_attributes, schema.to_attributes(self.attributes)
        if built_in.occluded is False:
            del attributes[OCCLUDED_KEY]
        candidate_ids = self.track_id, self.instance_id, built_in.track_id
        id = next((int(id) for id in candidate_ids if id or id == 0), UNTRACKED)
        is_crowd = self.iscrowd if has_crowds else built_in.iscrowd is True
        score = 1.0 if self.score is None else self.score
        return Track(id, category.id, score, bool(is_crowd), attributes=attributes)

    def to_shape(self, size: Size, pixel_counts: dict[str, int]) -> Shape | None:
        """Return the annotation's mask, else its box, else its visible keypoints, else None.

        `size` is the image's (width, height). `pixel_counts` is from `schema.check_segmentations`.
        """
        if isinstance(self.segmentation, schema.Rle):
            return schema.to_mask(self.segmentation, size[1], size[0], pixel_counts)
        parts = self.segmentation or []
        polygons = [part for part in parts if isinstance(part, list) and part]
        polygons += (
            [flat_polygon] if (flat_polygon := [x for x in parts if isinstance(x, float)]) else []
        )
        if any(len(polygon) not in (2, 4) for polygon in polygons):  # Some tools put the box there.
            return rle.from_polygons(polygons, size[1], size[0])
        if self.bbox and len(self.bbox) != 4:
            raise ValueError("`bbox` must be left, top, width and height")
        if self.bbox:
            corners = shapes.get_corners(*shapes.to_points(self.bbox))
            if box := shapes.compute_bounding_box(
                shapes.rotate_points(corners, float(self.cvat_attributes.rotation or 0))
            ):
                return box
        visible_points = [
            point[:2] for point in np.reshape(self.keypoints or [], (-1, 3)) if point[2]
        ]
        return (
            shapes.to_clicks(shapes.to_points(np.array(visible_points))) if visible_points else None
        )


class CocoImage(msgspec.Struct, gc=False):
    """One entry of `images`."""

    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None
    video_id: Id | None = None
    frame_index: schema.Index | None = None
    frame_id: int | None = None
    time: float | None = None

    @property
    def index(self) -> int | None:
        """The frame index in its video, or None. mmtracking gives stills the `frame_id` −1."""
        if self.frame_index is None and (self.frame_id or 0) >= 0:
            return self.frame_id
        return self.frame_index


class CocoCategory(schema.CategoryEntry):
    supercategory: Any = None


class CocoFile(msgspec.Struct):
    """A COCO instances file."""

    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoAnnotation] | None = None
    video: schema.VideoHeader | None = None
    videos: list[schema.ListedVideoHeader] | None = None
    format_version: int = 0
    info: Any = None
    licenses: Any = None

    @property
    def is_from_cvat(self) -> bool:
        """Whether carq did not write the file, and any annotation has CVAT's `occluded` flag."""
        return not self.format_version and OCCLUDED_KEY in self.attribute_keys

    @property
    def attribute_keys(self) -> frozenset[str]:
        """The keys in the `attributes` of any annotation, even with an empty value."""
        dicts = (e.attributes for e in self.annotations or [] if isinstance(e.attributes, dict))
        return frozenset().union(*dicts) - RESERVED_KEYS

    @property
    def has_crowds(self) -> bool:
        """Whether `iscrowd` marks crowds. Datumaro, and so CVAT, sets it on every brush mask."""
        marks_all_masks = self.licenses == _DATUMARO_LICENSES and all(
            a.iscrowd for a in self.annotations or []
        )
        return not (self.is_from_cvat or marks_all_masks)

    def get_categories(self) -> dict[int, Category]:
        """Return the categories by id, without Roboflow's placeholder supercategory."""
        entries = self.annotations or []
        used_ids = {entry.category_id for entry in entries}
        stuff_ids = {entry.category_id for entry in entries if entry.cvat_attributes.stuff is True}
        supercategories = [c.supercategory for c in self.categories]
        categories = (
            replace(c.to_category(), isthing=bool(c.isthing) and c.id not in stuff_ids)
            for c in self.categories
            if c.id in used_ids or c.supercategory != "none" or c.name not in supercategories
        )
        return index_by_id(((category.id, category) for category in categories), "category")
