"""Builds videos and stills (one-frame videos) from per-image labels, as most tools store them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import NamedTuple

from carq_cli.annotations import Box, Category, Frame, Point, Track, Video
from carq_cli.attributes import assign_frame_values, get_attributes
from carq_cli.classes import normalize_class_name
from carq_cli.errors import WarningCallback
from carq_cli.labels import filenames, rle, sequences, shapes, sparse_frames
from carq_cli.labels.builders import TrackTable, add_mask_part, index_by_id
from carq_cli.labels.shapes import Shape, Size
from carq_cli.mask import Mask

UNTRACKED = -1
"""The track id of a shape that has none in its file."""


class Label(NamedTuple):
    """One shape with the track that it belongs to, whose `attributes` are the shape's."""

    track: Track
    shape: Shape


@dataclass(slots=True)
class ImageLabels:
    """The labels of one image. `index`, `name` and `time` are as in `Frame`."""

    index: int
    size: Size
    name: str | None = None
    time: float | None = None
    labels: list[Label] = field(default_factory=list)
    corrected_indices: tuple[int, ...] = ()
    """Indices into `labels` of the shapes that a user drew to correct a model's output."""

    def add_label(self, track: Track, shape: Shape | None, corrected: bool = False) -> None:
        """Append `shape` for `track`, unless it is empty. `corrected` marks a user's correction."""
        if shape:
            self.corrected_indices += (len(self.labels),) * corrected
            self.labels.append(Label(track, shape))

    @property
    def has_track_ids(self) -> bool:
        """Whether any label has a track id."""
        return any(label.track.id != UNTRACKED for label in self.labels)


class CategoryRegistry:
    """Categories by normalized class name, starting with `known`."""

    def __init__(self, known: Iterable[Category] = ()) -> None:
        self._by_name = {normalize_class_name(category.name): category for category in known}
        self._max_id = max([0, *(category.id for category in self)])

    def __iter__(self) -> Iterator[Category]:
        return iter(self._by_name.values())

    def get_or_add(self, name: str, is_stuff: bool = False, color: str | None = None) -> Category:
        """Return the category called `name`, adding it with the next id if it is new.

        `is_stuff` marks it as stuff, and `color` sets its color, for all later calls too.
        """
        if not (key := normalize_class_name(name)):
            raise ValueError("the class name is empty")
        if key not in self._by_name:
            self._max_id += 1
            self._by_name[key] = Category(self._max_id, name)
        if is_stuff:
            self._by_name[key] = replace(self._by_name[key], isthing=False)
        if color:
            self._by_name[key] = replace(self._by_name[key], color=color)
        return self._by_name[key]


def build_tracks_and_frames(
    images: Iterable[ImageLabels], categories: Iterable[Category]
) -> tuple[dict[int, Track], list[Frame]]:
    """Return the tracks by id and the frames in index order for `images`.

    Shapes of one track in one image are merged. An untracked shape of a class that `categories`
    marks as stuff joins that class's track.
    """
    ordered = [s for _, s in sorted(index_by_id(((s.index, s) for s in images), "frame").items())]
    stuff_track_ids = {category.id: 0 for category in categories if not category.isthing}
    for track, _ in (label for image in ordered for label in image.labels):
        if stuff_track_ids.get(track.category_id) == 0 and track.id > 0:
            stuff_track_ids[track.category_id] = track.id
    table, frames = TrackTable(), []
    has_attributes = any(label.track.attributes for image in ordered for label in image.labels)
    values: dict[int, dict[int, Mapping[str, str]]] = defaultdict(dict)
    for image in ordered:
        masks: dict[int, Mask] = {}
        boxes: dict[int, Box] = {}
        points: dict[int, tuple[Point, ...]] = {}
        keys = []
        for track, shape in image.labels:
            if track.id < 0 and track.category_id in stuff_track_ids:
                track = replace(track, id=stuff_track_ids[track.category_id])
            key = table.add_track(track) if track.id == UNTRACKED else table.get_or_add_track(track)
            keys.append(key)
            if has_attributes:
                values[key][image.index] = {**track.attributes, **values[key].get(image.index, {})}
            if isinstance(shape, Mask):
                add_mask_part(masks, key, shape)
            elif isinstance(shape, Box):
                lefts, tops, rights, bottoms = zip(shape, boxes.get(key, shape), strict=True)
                boxes[key] = Box(min(lefts), min(tops), max(rights), max(bottoms))
            else:
                points[key] = points.get(key, ()) + shape
        frame = Frame(image.index, masks, image.time, image.name, boxes=boxes, points=points)
        frames.append(
            replace(frame, confirmed=frozenset(keys[index] for index in image.corrected_indices))
        )
    tracks, frames = table.renumber_frames(frames)
    for key, (id, track) in enumerate(tracks.items()) if has_attributes else ():
        tracks[id] = assign_frame_values(track, values[key])
    return tracks, frames


def build_video(name: str, images: Sequence[ImageLabels], categories: Sequence[Category]) -> Video:
    """Build the video `name` from `images`. Raise ValueError if their sizes differ."""
    width, height = images[0].size
    rle.check_image_size(height, width)
    if mismatch := next((image for image in images if image.size != (width, height)), None):
        raise ValueError(
            f"{mismatch.name or f'frame {mismatch.index}'} is {mismatch.size[0]}×"
            f"{mismatch.size[1]}, not {width}×{height} like the other frames of {name}"
        )
    return Video(name, width, height, categories, *build_tracks_and_frames(images, categories))


def build_stills(images: Iterable[ImageLabels], categories: Sequence[Category]) -> list[Video]:
    """Build a one-frame video for each of `images`, named after its file."""
    return [
        build_video(
            PurePosixPath(image.name or "picture").stem, [replace(image, index=0)], categories
        )
        for image in images
    ]


class ImageSequence(NamedTuple):
    """Images that are frames of one video if track ids join them."""

    name: str
    images: list[ImageLabels]
    is_numbered: bool


def group_sequences(default_name: str, images: Sequence[ImageLabels]) -> list[ImageSequence]:
    """Group `images` by `split_sequences` and by image size, each group in frame order.

    `default_name` names a group that has neither a directory nor a distinguishing prefix.
    """
    paths = [PurePosixPath(image.name or "") for image in images]
    frame_sequences = sequences.split_sequences([image.name or "" for image in images])
    directory_counts = Counter(paths[sequence.indices[0]].parent for sequence in frame_sequences)
    groups = []
    for sequence in frame_sequences:
        directory = paths[sequence.indices[0]].parent
        name = (directory_counts[directory] > 1 and sequence.name) or directory.name or default_name
        by_size: dict[Size, list[ImageLabels]] = defaultdict(list)
        for index in sequence.indices:
            by_size[images[index].size].append(images[index])
        groups += [
            ImageSequence(name, members, sequence.is_numbered) for members in by_size.values()
        ]
    return groups


def build_videos(
    groups: Sequence[ImageSequence], images: Sequence[ImageLabels], categories: Sequence[Category]
) -> list[Video]:
    """Return a video for each of `groups` with track ids, and stills for the other images.

    The results are in the order of `images`.
    """
    positions = {id(image): position for position, image in enumerate(images)}
    videos: dict[int, Video] = {}
    for name, group, _ in groups:
        group_positions = [positions[id(image)] for image in group]
        if len(group) > 1 and any(image.has_track_ids for image in group):
            videos[min(group_positions)] = build_video(name, group, categories)
        else:
            videos.update(zip(group_positions, build_stills(group, categories), strict=True))
    return [videos[position] for position in sorted(videos)]


def assign_frame_indices(images: Sequence[ImageLabels]) -> None:
    """Set each image's `index` to the frame index in its name, or else to its rank in frame
    order."""
    files = [image.name or "" for image in images]
    if indices := filenames.parse_frame_indices(files):
        for index, image in zip(indices, images, strict=True):
            image.index = index
    else:
        for rank, position in enumerate(sequences.sort_frames(files)):
            images[position].index = rank


def select_labelled_images(
    images: Sequence[ImageLabels],
    on_warning: WarningCallback,
    reviewed_indices: Collection[int] = (),
) -> list[ImageLabels]:
    """Return the `images` that count as labelled, and warn about the others.

    The frames in `reviewed_indices` count even without shapes. Raise ValueError if none remains.
    """
    labelled_indices = {
        *sparse_frames.fill_stride_gaps({image.index for image in images if image.labels}),
        *reviewed_indices,
    }
    selected = [image for image in images if image.index in labelled_indices]
    if not selected:
        raise ValueError("nothing in it is labelled")
    if skipped_count := len(images) - len(selected):
        on_warning(
            f"{skipped_count} of the {len(images)} frames have no shapes, and count as unlabelled"
        )
    return selected


def unify_categories(videos: Sequence[Video]) -> list[Video]:
    """Give all `videos` one list of categories, with one entry for each class name."""
    first = videos[0].categories if videos else ()
    names_are_unique = len({normalize_class_name(category.name) for category in first}) == len(
        first
    )
    if names_are_unique and all(video.categories == first for video in videos):
        return list(videos)
    by_name: dict[str, Category] = {}
    used_ids: set[int] = set()
    for category in (category for video in videos for category in video.categories):
        if normalize_class_name(category.name) not in by_name:
            id = max(used_ids) + 1 if category.id in used_ids else category.id
            by_name[normalize_class_name(category.name)] = replace(category, id=id)
            used_ids.add(id)
    categories, renumbered = list(by_name.values()), []
    for video in videos:
        ids = {c.id: by_name[normalize_class_name(c.name)].id for c in video.categories}
        tracks = {id: replace(t, category_id=ids[t.category_id]) for id, t in video.tracks.items()}
        renumbered.append(replace(video, categories=categories, tracks=tracks))
    return renumbered


def join_stills(name: str, stills: Sequence[Video]) -> Video:
    """Join `stills` as the frames of one video `name`. No track spans two frames."""
    stills, images = unify_categories(stills), []
    for still in stills:
        frame = still.frames[0]
        labels = []
        for key, shape in shapes.iter_shapes(frame):
            attributes = get_attributes(still.tracks[key], frame.index)
            track = replace(still.tracks[key], id=UNTRACKED, attributes=attributes)
            labels.append(Label(replace(track, attribute_ranges=()), shape))
        images.append(ImageLabels(0, (still.width, still.height), frame.name, labels=labels))
    assign_frame_indices(images)
    video = build_video(name, images, stills[0].categories)
    return replace(video, attribute_keys=stills[0].attribute_keys)
