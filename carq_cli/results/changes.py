"""The reversible difference between two states of a video's annotations."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, replace
from operator import attrgetter

import msgspec

from carq_cli.annotations import Box, Category, DeletedTrack, Frame, Point, Track, Video
from carq_cli.mask import Mask


class TrackFrameEntry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The annotations of one track in one frame. The fields correspond to those of `Frame`."""

    mask: Mask | None = None
    score: float | None = None
    confirmed: bool = False
    box: Box | None = None
    points: tuple[Point, ...] | None = None
    covered: Mask | None = None

    @property
    def is_present(self) -> bool:
        """Whether the entry has a mask, a box, points or a covered mask."""
        return bool(self.mask or self.box or self.points or self.covered)


_ENTRY_FIELDS = {
    "masks": "mask",
    "scores": "score",
    "boxes": "box",
    "points": "points",
    "covered": "covered",
}
"""Maps each dictionary attribute of `Frame` to its field in `TrackFrameEntry`."""


def get_track_ids(frame: Frame) -> set[int]:
    """Return the ids of the tracks that have any annotation in `frame`."""
    return {*frame.masks, *frame.confirmed, *frame.boxes, *frame.points, *frame.covered}


def get_entry(frame: Frame, id: int) -> TrackFrameEntry:
    """Return the annotations of track `id` in `frame`."""
    fields = {
        field: getattr(frame, attribute).get(id) for attribute, field in _ENTRY_FIELDS.items()
    }
    return TrackFrameEntry(confirmed=id in frame.confirmed, **fields)


def replace_entries(frame: Frame, entries: Mapping[int, TrackFrameEntry]) -> Frame:
    """Return `frame` with the annotations of each track id in `entries` replaced."""
    attributes = {
        attribute: _update_mapping(
            getattr(frame, attribute), {id: getattr(e, field) for id, e in entries.items()}
        )
        for attribute, field in _ENTRY_FIELDS.items()
    }
    confirmed = frame.confirmed - entries.keys() | {id for id, e in entries.items() if e.confirmed}
    return replace(frame, confirmed=frozenset(confirmed), **attributes)  # type: ignore[arg-type]


def find_frame_position(video: Video, index: int) -> int | None:
    """Return the position in `video.frames` of the source frame `index`, or None."""
    position = bisect_left(video.frames, index, key=attrgetter("index"))
    return (
        position if position < len(video.frames) and video.frames[position].index == index else None
    )


class Change(msgspec.Struct, omit_defaults=True):
    """One edit. Each value is a (before, after) pair, in which None means absent."""

    categories: dict[int, tuple[Category | None, Category | None]] = {}
    tracks: dict[int, tuple[Track | None, Track | None]] = {}
    frames: dict[int, dict[int, tuple[TrackFrameEntry, TrackFrameEntry]]] = {}
    """By frame index, then by track id."""
    labelled: dict[int, tuple[bool, bool]] = {}
    """By frame index."""
    deleted_tracks: dict[int, tuple[DeletedTrack | None, DeletedTrack | None]] = {}
    max_removed_track_id: tuple[int, int] | None = None

    @classmethod
    def from_videos(cls, before: Video, after: Video) -> "Change":
        """Compute the change from `before` to `after`, which must have the same frame indices.

        Frames that are the same object in both are skipped without comparison.
        """
        categories = _diff_categories(before.categories, after.categories)
        # A track whose class has a new name or color is listed, so that views of it are updated.
        restyled_ids = {
            id
            for id, (old, new) in categories.items()
            if old and new and (old.name, old.color) != (new.name, new.color)
        }
        tracks = {id: (t, t) for id, t in after.tracks.items() if t.category_id in restyled_ids}
        change = cls(categories, tracks | _diff_mappings(before.tracks, after.tracks))
        change.deleted_tracks = _diff_mappings(before.deleted_tracks, after.deleted_tracks)
        if before.max_removed_track_id != after.max_removed_track_id:
            change.max_removed_track_id = before.max_removed_track_id, after.max_removed_track_id
        for old, new in zip(before.frames, after.frames, strict=True):
            if old is not new:
                pairs = {
                    i: (get_entry(old, i), get_entry(new, i))
                    for i in get_track_ids(old) | get_track_ids(new)
                }
                if changed := {id: pair for id, pair in pairs.items() if pair[0] != pair[1]}:
                    change.frames[old.index] = changed
                if old.labelled != new.labelled:
                    change.labelled[old.index] = old.labelled, new.labelled
        return change

    def __bool__(self) -> bool:
        return bool(self.categories or self.tracks or self.frames or self.labelled)

    @property
    def created(self) -> list[int]:
        """The ids of the tracks that the change adds."""
        return [id for id, (before, _) in self.tracks.items() if before is None]

    @property
    def removed(self) -> list[int]:
        """The ids of the tracks that the change deletes."""
        return [id for id, (_, after) in self.tracks.items() if after is None]

    @property
    def track_ids(self) -> set[int]:
        """The ids of all tracks that the change affects."""
        return set(self.tracks).union(*self.frames.values())

    def iter_masks(self) -> Iterator[Mask]:
        """Yield every mask in the change, before and after."""
        entries = (e for pairs in self.frames.values() for pair in pairs.values() for e in pair)
        yield from (mask for entry in entries for mask in (entry.mask, entry.covered) if mask)
        for pair in self.deleted_tracks.values():
            yield from (mask for track in pair if track for mask in track.masks.values())

    def conflicts_with(self, other: "Change") -> bool:
        """Return whether the result could depend on the order of this change and `other`."""
        return bool(
            self.track_ids & other.track_ids
            or self.frames.keys() & other.frames.keys()
            or (self.categories and other.tracks)
            or (other.categories and self.tracks)
            or (self.max_removed_track_id and other.tracks)
            or (other.max_removed_track_id and self.tracks)
        )

    def to_inverse(self) -> "Change":
        """Return the change that undoes this one."""
        frames = {index: _swap_pairs(pairs) for index, pairs in self.frames.items()}
        return Change(
            _swap_pairs(self.categories),
            _swap_pairs(self.tracks),
            frames,
            _swap_pairs(self.labelled),
            _swap_pairs(self.deleted_tracks),
            self.max_removed_track_id and self.max_removed_track_id[::-1],
        )

    def apply_to_video(self, video: Video) -> Video:
        """Return `video` with the change applied.

        A mask or class that differs from the change's "before" value is left unchanged. So a manual
        edit of the file survives an undo, and replaying a change is idempotent. Scores are not
        compared, since files round them.
        """
        categories = {c.id: c for c in self._add_and_modify_categories(video.categories)}
        tracks = dict(video.tracks)
        for id, (old, new) in self.tracks.items():
            if new and new.category_id in categories:
                tracks |= _apply_track_change(tracks.get(id), old, new)
        frames = list(video.frames)
        for index in self.frames.keys() | self.labelled.keys():
            if (position := find_frame_position(video, index)) is not None:
                frames[position] = self._apply_to_frame(frames[position], tracks)
        if removed := set(self.removed):
            ids_with_masks = {id for frame in frames for id in removed.intersection(frame.masks)}
            tracks = _update_mapping(tracks, dict.fromkeys(removed - ids_with_masks))
        used_category_ids = {track.category_id for track in tracks.values()}
        for id, (_, new_category) in self.categories.items():
            if not new_category and id not in used_category_ids:
                categories.pop(id, None)
        deleted_tracks = {id: new for id, (_, new) in self.deleted_tracks.items()}
        if self.max_removed_track_id:
            video = replace(video, max_removed_track_id=self.max_removed_track_id[1])
        return replace(
            video,
            deleted_tracks=_update_mapping(video.deleted_tracks, deleted_tracks),
            categories=list(categories.values()) if self.categories else video.categories,
            tracks=dict(sorted(tracks.items())) if self.created else tracks,
            frames=frames,
        )

    def _add_and_modify_categories(self, categories: Sequence[Category]) -> list[Category]:
        """Return `categories`, in their order, with those that the change adds or modifies."""
        updated = []
        for category in categories:
            old, new = self.categories.get(category.id, (None, None))
            updated.append(new if new and category == old else category)
        ids = {category.id for category in categories}
        for old, new in self.categories.values():
            if new and not old and new.id not in ids:
                earlier = (position for position, c in enumerate(updated, 1) if c.id < new.id)
                updated.insert(max(earlier, default=0), new)
        return updated

    def _apply_to_frame(self, frame: Frame, tracks: Mapping[int, Track]) -> Frame:
        """Return `frame` with the change's entries and `labelled` flag for its index applied.

        An entry is skipped if its id is not in `tracks`, or if its mask is not the "before" mask.
        """
        entries = {
            id: new
            for id, (old, new) in self.frames.get(frame.index, {}).items()
            if id in tracks and frame.masks.get(id) == old.mask
        }
        if frame.index in self.labelled:
            frame = replace(frame, labelled=self.labelled[frame.index][1])
        return replace_entries(frame, entries)


def _apply_track_change(current: Track | None, old: Track | None, new: Track) -> dict[int, Track]:
    """Return `{new.id: track}`: `current` with the fields that differ between `old` and `new`.

    If `current` and `old` are both None, the track is `new`. The result is empty if only one is
    None, or if `current` no longer has the class of `old`.
    """
    if current is None or old is None:
        return {new.id: new} if current is old else {}
    fields = {key: value for key, value in asdict(new).items() if value != getattr(old, key)}
    return {new.id: replace(current, **fields)} if current.category_id == old.category_id else {}


def _diff_categories(
    before: Sequence[Category], after: Sequence[Category]
) -> dict[int, tuple[Category | None, Category | None]]:
    """Return (old, new) by id for each category that differs, even in a field that `==` omits."""
    if before is after:
        return {}
    old, new = ({c.id: c for c in categories} for categories in (before, after))
    fields = ({id: astuple(c) for id, c in categories.items()} for categories in (old, new))
    return {id: (old.get(id), new.get(id)) for id in _diff_mappings(*fields)}


def _diff_mappings[T](
    before: Mapping[int, T], after: Mapping[int, T]
) -> dict[int, tuple[T | None, T | None]]:
    """Return (old, new) for each key whose value differs. A missing value is None."""
    pairs = ((id, before.get(id), after.get(id)) for id in {**before, **after})
    return {id: (old, new) for id, old, new in pairs if old is not new and old != new}


def _swap_pairs[T](pairs: Mapping[int, tuple[T, T]]) -> dict[int, tuple[T, T]]:
    return {key: (after, before) for key, (before, after) in pairs.items()}


def _update_mapping[T](mapping: Mapping[int, T], values: Mapping[int, T | None]) -> dict[int, T]:
    """Merge `values` into `mapping`, sorted by key. A value of None deletes its key."""
    merged = {**mapping, **values}
    return {id: value for id in sorted(merged) if (value := merged[id]) is not None}
