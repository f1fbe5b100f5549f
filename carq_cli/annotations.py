"""The annotation types that every reader, writer and metric uses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from carq_cli.mask import Mask

Task = Literal["vis", "vps", "mots"]


class Box(NamedTuple):
    """A rectangle in pixels. `right` and `bottom` are exclusive."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_xywh(cls, left: float, top: float, width: float, height: float) -> "Box":
        """Create a box from its top left corner and its size, in pixels."""
        return cls(left, top, left + width, top + height)

    @property
    def xywh(self) -> tuple[float, float, float, float]:
        """(left, top, width, height), the order of COCO and `Mask.box`."""
        return self.left, self.top, self.right - self.left, self.bottom - self.top


class Point(NamedTuple):
    """A click at pixel coordinates (`x`, `y`)."""

    x: float
    y: float
    inside: bool = True
    """True for a click on the object, False for a negative click."""


class Footage(NamedTuple):
    """Identifies a video's source file by name and content digest, which survive a move."""

    name: str
    digest: str | None = None


@dataclass(frozen=True, slots=True)
class Category:
    """A class. `isthing` is True for countable objects and False for stuff, such as sky."""

    id: int
    name: str
    isthing: bool = True
    color: str | None = field(default=None, compare=False)
    """The display color that a user chose, as lower-case `#rrggbb`."""
    mots_class: int | None = field(default=None, compare=False)
    """The class number in MOTS, if it was fixed before an edit of the class list."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that identify the class, which are all that a model stores."""
        return {"id": self.id, "name": self.name, "isthing": self.isthing}


class AttributeRange(NamedTuple):
    """The `value` of the attribute `key` from frame index `first` to `last`, both inclusive."""

    key: str
    first: int
    last: int
    value: str
    """Empty if the attribute is unset in these frames."""


@dataclass(frozen=True, slots=True)
class Track:
    """One object, or one stuff class, over a video. Ids start at 1: 0 is void in label maps."""

    id: int
    category_id: int
    score: float = 1.0
    iscrowd: bool = False
    runner_up: tuple[int, float] | None = None
    """The id of the second most likely category, and its fraction of the class votes."""
    links: tuple[tuple[int, float], ...] = ()
    """(frame index, confidence from 0 to 1) for each uncertain association in the track. A
    confidence of 1 at the track's start, or after its end, marks where a user split it."""
    occlusion: float | None = None
    """The occluded fraction of the object, from 0 to 1, if the dataset labels it."""
    anonymous: bool = field(default=False, compare=False)
    """Whether the reader generated the id because the file had none."""
    layer: int = field(default=0, kw_only=True)
    """Where masks overlap, the track in the higher layer is visible."""
    attributes: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The text of each attribute that applies to the whole track, by key."""
    attribute_ranges: tuple[AttributeRange, ...] = ()
    """Values that override `attributes` in some frames. Sorted, and disjoint for each key."""


@dataclass(frozen=True, slots=True)
class Frame:
    """The annotations of one frame."""

    index: int
    """Position in the source, from 0."""
    masks: Mapping[int, Mask]
    """By track id. Empty masks are omitted."""
    time: float | None = None
    """Seconds from the source's first frame."""
    name: str | None = None
    """The image file, relative to the video's `source` directory."""
    labelled: bool = True
    """False for a frame that a sparsely labelled dataset skips."""
    scores: Mapping[int, float] = field(default_factory=dict)
    """The model's confidence in each mask, by track id."""
    confirmed: frozenset[int] = frozenset()
    """Ids of the tracks whose mask or absence in this frame a user drew or confirmed."""
    boxes: Mapping[int, Box] = field(default_factory=dict)
    """By track id: objects that are labelled with a box."""
    points: Mapping[int, tuple[Point, ...]] = field(default_factory=dict)
    """By track id: objects that are labelled with clicks."""
    covered: Mapping[int, Mask] = field(default_factory=dict)
    """By track id: the pixels of its whole mask that other tracks hide. `masks` has the rest."""


@dataclass(frozen=True, slots=True)
class DeletedTrack:
    """A sample of a track that a user deleted, which identifies its object if it is found again."""

    category_id: int
    first: int
    last: int
    """The inclusive range of the track's frame indices."""
    masks: Mapping[int, Mask]
    """Evenly spaced whole masks, by frame index."""


@dataclass(frozen=True, slots=True)
class TrackedFrame:
    """The objects in one array of `carq_cli.track`. Each dictionary is keyed by track id."""

    index: int
    """The array's position in the input, from 0."""
    time: float
    """Seconds from the first array."""
    masks: dict[int, Mask]
    classes: dict[int, str]
    """The name of each object's most likely class so far."""
    scores: dict[int, float]
    """The model's confidence in each mask that it predicted."""


@dataclass(frozen=True, slots=True)
class Video:
    """The annotations of one video or image. `width` and `height` are in pixels."""

    name: str
    width: int
    height: int
    categories: Sequence[Category]
    tracks: Mapping[int, Track]
    frames: Sequence[Frame]
    """May be read from disk on demand: iterate over it rather than keeping a list."""
    source: Path | None = None
    """The annotated video file, image or directory of frames."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """How the annotations were made: `model` and `settings`."""
    incomplete: str | None = None
    """The reason why part of the source could not be read, or None."""
    footage: Footage | None = field(default=None, compare=False)
    """The source that the annotation file names. `source` is None unless it was found."""
    open_ended: bool = False
    """Whether frames before and after `frames` are scored as empty: MOT and MOTS text omit them."""
    max_removed_track_id: int = field(default=0, compare=False)
    """The highest id that an edit has removed. New tracks get higher ids."""
    deleted_tracks: Mapping[int, DeletedTrack] = field(default_factory=dict, compare=False)
    """By the id that each track had."""
    attribute_keys: frozenset[str] = field(default=frozenset(), compare=False)
    """The attributes that the label file has a field for, even if no track has a value."""
    has_fixed_classes: bool = field(default=False, compare=False)
    """Whether a class map set `categories`, so that a writer must list the unused ones too."""

    def get_used_categories(self, tracks: Iterable[Track]) -> list[Category]:
        """Return the categories that `tracks` refer to, in the order of `self.categories`."""
        used = {track.category_id for track in tracks}
        return [category for category in self.categories if category.id in used]

    def get_exported_categories(self, tracks: Iterable[Track]) -> list[Category]:
        """Return all categories if `has_fixed_classes`, and otherwise those of `tracks`."""
        return list(self.categories) if self.has_fixed_classes else self.get_used_categories(tracks)
