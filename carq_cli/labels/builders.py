"""Helpers that the readers use to build a `Video`: track ids, lazy frames and error context."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from carq_cli.annotations import Frame, Track
from carq_cli.mask import Mask, merge_masks

T = TypeVar("T")
MAX_FRAME_COUNT = 2_000_000


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Re-raise a ValueError or OverflowError as a ValueError that starts with `location`.

    `location` names an entry of a file, such as `line 3`. The caller adds the file's path.
    """
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{location}: {error}") from error


def check_frame_count(frame_count: int) -> int:
    """Return `frame_count`, or raise ValueError if it is outside 0 to `MAX_FRAME_COUNT`."""
    if not 0 <= frame_count <= MAX_FRAME_COUNT:
        raise ValueError(f"frame numbers must be between 0 and {MAX_FRAME_COUNT:,}")
    return frame_count


def index_by_id[T](entries: Iterable[tuple[Any, T]], entry_type: str) -> dict[Any, T]:
    """Build a dict from (id, entry) pairs. A duplicate id is a ValueError naming `entry_type`."""
    table: dict[Any, T] = {}
    for key, entry in entries:
        if key in table:
            raise ValueError(f"{entry_type} {key} is listed twice")
        table[key] = entry
    return table


def get_entry[T](table: Mapping[Any, T], key: object, entry_type: str) -> T:
    """Return `table[key]`, or raise a ValueError that names `entry_type` and `key`."""
    if key not in table:
        raise ValueError(f"there is no {entry_type} {key!r}")
    return table[key]


class TrackTable:
    """Collects the tracks of a video and gives them unique, positive ids.

    Tracks are referred to by temporary keys until `assign_ids` or `renumber_frames` is called. A
    track keeps its id from the file, unless that is below 1 or belongs to an earlier track.
    """

    def __init__(self) -> None:
        self._tracks: list[Track] = []
        self._keys: dict[tuple[int, int, bool], int] = {}

    def add_track(self, track: Track) -> int:
        """Add `track` as a new track, and return its key."""
        self._tracks.append(track)
        return len(self._tracks) - 1

    def get_or_add_track(self, track: Track) -> int:
        """Return the key of the track with the id, class and crowd flag of `track`; add it if
        new."""
        identity = track.id, track.category_id, track.iscrowd
        if identity not in self._keys:
            self._keys[identity] = self.add_track(track)
        return self._keys[identity]

    def assign_ids(self) -> tuple[dict[int, Track], list[int]]:
        """Return the tracks by final id, and the list of final ids indexed by key."""
        tracks: dict[int, Track] = {}
        max_id = max([0, *(track.id for track in self._tracks)])
        for track in self._tracks:
            if track.id < 1 or track.id in tracks:
                max_id += 1
                track = replace(track, id=max_id, anonymous=True)
            tracks[track.id] = track
        return tracks, list(tracks)

    def renumber_frames(self, frames: Iterable[Frame]) -> tuple[dict[int, Track], list[Frame]]:
        """Return the tracks by final id, and `frames` with their keys replaced by those ids."""
        tracks, ids = self.assign_ids()
        by_key = dict(enumerate(ids))
        return tracks, [remap_track_ids(frame, by_key) for frame in frames]


def remap_track_ids(frame: Frame, id_map: Mapping[int, int]) -> Frame:
    """Return `frame` with each track id replaced by `id_map[id]`, dropping unmapped tracks."""

    def remap_keys(values: Mapping[int, T]) -> dict[int, T]:
        return {id_map[id]: value for id, value in values.items() if id in id_map}

    return replace(
        frame,
        masks=remap_keys(frame.masks),
        scores=remap_keys(frame.scores),
        confirmed=frozenset(id_map[id] for id in frame.confirmed if id in id_map),
        boxes=remap_keys(frame.boxes),
        points=remap_keys(frame.points),
        covered=remap_keys(frame.covered),
    )


def get_whole_masks(frame: Frame) -> dict[int, Mask]:
    """Return the visible and hidden pixels of each track in `frame`, by id."""
    return {**frame.masks} | {
        id: merge_masks([frame.masks[id], covered]) if id in frame.masks else covered
        for id, covered in frame.covered.items()
    }


def add_mask_part(masks: dict[int, Mask], key: int, mask: Mask | None) -> None:
    """Merge `mask` into `masks[key]` in place. Do nothing if `mask` is None."""
    if mask is not None:
        masks[key] = merge_masks([masks[key], mask]) if key in masks else mask


class LazyFrames(Sequence[Frame]):
    """A sequence of `length` frames, each computed by `load_frame(position)` on every access."""

    def __init__(self, length: int, load_frame: Callable[[int], Frame]) -> None:
        self._positions, self._load_frame = range(length), load_frame

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle for spawned data loader workers. `load_frame` is usually a closure."""
        import cloudpickle

        return _unpickle_lazy_frames, (len(self), cloudpickle.dumps(self._load_frame))

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Frame]:
        return map(self._load_frame, self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._load_frame(position) for position in self._positions[index]]
        return self._load_frame(self._positions[index])


def _unpickle_lazy_frames(length: int, load: bytes) -> LazyFrames:
    return LazyFrames(length, pickle.loads(load))


def map_frames(frames: Sequence[Frame], transform: Callable[[Frame], Frame]) -> Sequence[Frame]:
    """Return a lazy sequence that applies `transform` to each of `frames`."""
    return LazyFrames(len(frames), lambda position: transform(frames[position]))
