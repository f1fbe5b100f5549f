"""Reads and writes MOTS, as text (`frame id class height width rle`) and as 16-bit PNGs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.classes import normalize_class_name
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats import mot, png
from carq_cli.labels import filenames, rle, sparse_frames
from carq_cli.labels.builders import (
    LazyFrames,
    TrackTable,
    add_mask_part,
    check_frame_count,
    prefix_errors,
)
from carq_cli.labels.constraints import (
    OverlapResolver,
    compact_ids,
    iter_labelled_frames,
    select_thing_tracks,
)
from carq_cli.mask import Mask, merge_masks
from carq_cli.storage.files import read_text, wrap_read_errors

CAR_CLASS, PEDESTRIAN_CLASS, IGNORE_CLASS = 1, 2, 10
IGNORE_ID = IGNORE_CLASS * 1000
MAX_INSTANCE_ID = 999
MAX_PNG_CLASS = 64
"""The highest class number for which every MOTS id fits in 16 bits."""
_DEFAULT_CLASS_NAMES = {CAR_CLASS: "car", PEDESTRIAN_CLASS: "pedestrian", IGNORE_CLASS: "ignore"}
_STANDARD_CLASS_NUMBERS = {
    "car": CAR_CLASS,
    "person": PEDESTRIAN_CLASS,
    "pedestrian": PEDESTRIAN_CLASS,
}


def read_mots(
    path: Path,
    first_frame_number: int = 0,
    frame_count: int | None = None,
    size: tuple[int, int] | None = None,
) -> Video:
    """Read the text file `path` as a sequence in which every frame is labelled.

    The file's frames count from `first_frame_number`. `frame_count` and `size` (width, height)
    default to those of its rows. The ignore region is a crowd track of `IGNORE_CLASS`.
    """
    video = read_rows(path, first_frame_number, frame_count, size)
    frames_by_index = {frame.index: frame for frame in video.frames}
    frame_count = max(frames_by_index, default=-1) + 1 if frame_count is None else frame_count
    return replace(
        video, frames=LazyFrames(frame_count, lambda i: frames_by_index.get(i) or Frame(i, {}))
    )


def is_mots_text(path: Path) -> bool:
    """Return whether the first row of `path` is five integers and an RLE string, not a box."""
    with wrap_read_errors(path), path.open(encoding="utf-8-sig") as lines:
        row = next((line for line in lines if line.strip()), "")
    return re.fullmatch(r"(\d+\s+){5}(?![\d.]+$)\S+", row.strip()) is not None


def get_first_frame_number(path: Path) -> int:
    """Return 1 if `path` is in a MOTS20 sequence, whose frames count from 1, and otherwise 0."""
    return int(mot.is_in_sequence(path))


def get_legend_path(path: Path) -> Path:
    """Return the file whose line N names class N of the MOTS text `path`, if it needs one."""
    return path.with_suffix("") / "labels.txt"


def read_standalone_text(path: Path, on_warning: WarningCallback) -> Video:
    """Read the text file `path` outside a benchmark, inferring the labelled frames from rows."""
    sequence = filenames.get_sequence_directory(path)
    video = read_rows(path, get_first_frame_number(path), None, None)
    frames_by_index = {frame.index: frame for frame in video.frames}
    indices, is_dense = sparse_frames.find_labelled_frames(
        frames_by_index, mot.is_in_sequence(path), on_warning
    )
    frames = LazyFrames(
        len(indices), lambda i: frames_by_index.get(indices[i]) or Frame(indices[i], {})
    )
    name = sequence.name if sequence else video.name
    if names := filenames.read_class_names(get_legend_path(path)):
        labels = _DEFAULT_CLASS_NAMES | dict(enumerate(names, 1))
        categories = [replace(c, name=labels.get(c.id, c.name)) for c in video.categories]
        video = replace(video, categories=categories)
    return replace(video, name=name, frames=frames, open_ended=is_dense)


def read_rows(
    path: Path, first_frame_number: int, frame_count: int | None, size: tuple[int, int] | None
) -> Video:
    """Read only the frames of `path` that have rows. The parameters are those of `read_mots`."""
    table = TrackTable()
    masks: dict[int, dict[int, Mask]] = defaultdict(dict)
    with wrap_read_errors(path):
        lines = [line.split() for line in read_text(path).splitlines()]
        checked = rle.check_counts_batch(fields[-1] for fields in lines if fields)
        for number, fields in enumerate(lines, 1):
            if not fields:
                continue
            with prefix_errors(f"line {number}"):
                if len(fields) != 6 or not "".join(fields[:5]).isdecimal():
                    raise ValueError("expected `frame id class height width rle`")
                frame, track, category, height, width = map(int, fields[:5])
                size = size or (width, height)
                if size != (width, height):
                    raise ValueError(f"the mask is {width}×{height}, not {size[0]}×{size[1]}")
                if frame < first_frame_number or (
                    frame_count is not None and frame >= first_frame_number + frame_count
                ):
                    raise ValueError(f"frame {frame} is outside the sequence")
                frame_masks = masks[check_frame_count(frame - first_frame_number)]
                key = table.get_or_add_track(
                    Track(track, category, iscrowd=category == IGNORE_CLASS)
                )
                if key in frame_masks and category != IGNORE_CLASS:
                    raise ValueError(f"id {track} appears twice in frame {frame}")
                add_mask_part(frame_masks, key, rle.from_counts(fields[5], height, width, checked))
        if size is None:
            raise ValueError("holds no masks, so its frame size is unknown")
    tracks, frames = table.renumber_frames(
        Frame(index, frame_masks) for index, frame_masks in sorted(masks.items())
    )
    return Video(
        path.stem, *size, _build_categories(tracks.values(), _DEFAULT_CLASS_NAMES), tracks, frames
    )


def read_png(directory: Path, size: tuple[int, int] | None = None) -> Video:
    """Read the MOTS PNGs in `directory`, which must have `size` (width, height) if it is given."""
    return from_label_maps(directory, *png.read_directory(directory, size))


def are_mots_ids(values: Iterable[int]) -> bool:
    """Return whether all `values` can be class × 1000 + instance, not plain object numbers."""
    return all(value >= 1000 for value in values)


def from_label_maps(directory: Path, size: tuple[int, int], frames: Sequence[Frame]) -> Video:
    """Build a video named after `directory` from decoded `frames`, whose ids are MOTS ids.

    Line N of labels.txt names class N. Class 10 is the ignore region unless it has another name.
    """
    labels = _read_class_names(directory)
    crowd_class = IGNORE_CLASS if labels[IGNORE_CLASS].lower() in ("ignore", "ignored") else None
    tracks = {
        k: Track(k, k // 1000, iscrowd=k // 1000 == crowd_class) for k in png.collect_ids(frames)
    }
    return Video(
        directory.resolve().name, *size, _build_categories(tracks.values(), labels), tracks, frames
    )


def _read_class_names(directory: Path) -> dict[int, str]:
    """Return the class names by number for the PNGs in `directory`.

    They are from labels.txt there or in a parent instances/, and otherwise MOTS's defaults.
    """
    path, parent = directory / "labels.txt", directory.resolve().parent
    if not path.is_file() and parent.name == "instances":
        path = parent / "labels.txt"
    if not (names := filenames.read_class_names(path)):
        return _DEFAULT_CLASS_NAMES
    return {IGNORE_CLASS: _DEFAULT_CLASS_NAMES[IGNORE_CLASS], **dict(enumerate(names, 1))}


def _build_categories(tracks: Iterable[Track], labels: Mapping[int, str]) -> list[Category]:
    """Return a category for each class in `labels` or `tracks`, except an unused ignore class."""
    numbers = {
        number for number, name in labels.items() if (number, name) != (IGNORE_CLASS, "ignore")
    }
    numbers |= {track.category_id for track in tracks}
    return [Category(number, labels.get(number, f"class {number}")) for number in sorted(numbers)]


def is_standard_class(category: Category) -> bool:
    """Return whether `category` is car or person, with the number that MOTS gives it."""
    return _STANDARD_CLASS_NUMBERS.get(normalize_class_name(category.name)) == category.id


def assign_class_numbers(categories: Sequence[Category]) -> dict[int, int]:
    """Return the MOTS class number by id for `categories`.

    Car is 1 and person is 2. Another category keeps its `mots_class` if that is free. The rest
    follow in order, from 3, skipping `IGNORE_CLASS`.
    """
    numbers = {
        category.id: number
        for category in categories
        if (number := _STANDARD_CLASS_NUMBERS.get(normalize_class_name(category.name)))
    }
    for category in categories:
        if category.mots_class and category.mots_class not in (IGNORE_CLASS, *numbers.values()):
            numbers.setdefault(category.id, category.mots_class)
    last_number = max([PEDESTRIAN_CLASS, *numbers.values()])
    for category in categories:
        if category.id not in numbers:
            last_number += 2 if last_number + 1 == IGNORE_CLASS else 1
            numbers[category.id] = last_number
    return numbers


def _assign_mots_ids(
    tracks: Mapping[int, Track], classes: Mapping[int, int]
) -> dict[int, tuple[int, int]]:
    """Return (MOTS id, class number) by track id. `classes` maps category ids to class numbers.

    A MOTS id is class number × 1000 + instance, and every crowd gets `IGNORE_ID`. Track ids are
    kept if all already have that form.
    """
    objects = {key: classes[t.category_id] for key, t in tracks.items() if not t.iscrowd}
    ids = dict.fromkeys(tracks.keys() - objects.keys(), (IGNORE_ID, IGNORE_CLASS))
    if all(key // 1000 == number for key, number in objects.items()):
        return ids | {key: (key, number) for key, number in objects.items()}
    # Each further thousand goes past every class's range, so it cannot read as another class.
    step = 1000 * (max(classes.values()) // 1000 + 1)
    for key, instance in compact_ids(objects, MAX_INSTANCE_ID).items():
        thousands, rest = divmod(instance, 1000)
        ids[key] = (thousands * step + objects[key]) * 1000 + rest, objects[key]
    return ids


def write_mots(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write the labelled frames of `video` as MOTS text at `path`, with a legend if needed."""
    tracks, classes = select_thing_tracks(video, on_warning), assign_class_numbers(video.categories)
    ids, resolve_overlaps = _assign_mots_ids(tracks, classes), OverlapResolver(tracks, on_warning)
    used = video.get_used_categories(track for track in tracks.values() if not track.iscrowd)
    if others := [c for c in used if normalize_class_name(c.name) not in _STANDARD_CLASS_NUMBERS]:
        _write_class_names(get_legend_path(path), used, classes)
        class_list = ", ".join(f"{classes[c.id]} is {c.name}" for c in others)
        on_warning(f"names only car and person; of the other classes, {class_list}")
    has_skipped_frames = False
    with path.open("w", encoding="ascii", newline="\n") as out:
        for position, frame in enumerate(iter_labelled_frames(video)):
            has_skipped_frames = frame.index > position
            rows: dict[tuple[int, int], list[Mask]] = defaultdict(list)
            for key, mask in resolve_overlaps(frame).items():
                rows[ids[key]].append(mask)
            for (track, number), parts in sorted(rows.items()):
                counts = merge_masks(parts).counts
                out.write(f"{frame.index} {track} {number} {video.height} {video.width} {counts}\n")
    if has_skipped_frames:
        on_warning("cannot tell an unlabelled frame from one with no objects")


def _write_class_names(
    path: Path, categories: Sequence[Category], numbers: Mapping[int, int]
) -> None:
    """Write `path`, whose line N names the one of `categories` that `numbers`, by id, maps to N."""
    names = {numbers[c.id]: " ".join(c.name.split()) for c in categories}
    lines = (
        names.get(number) or _DEFAULT_CLASS_NAMES.get(number, f"class {number}")
        for number in range(1, max([PEDESTRIAN_CLASS, *names]) + 1)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _assign_png_class_numbers(
    categories: Sequence[Category], used: Sequence[Category], on_warning: WarningCallback
) -> dict[int, int]:
    """Return `assign_class_numbers(categories)`, lowered where a PNG cannot store one of `used`.

    Such a category takes the highest number up to `MAX_PNG_CLASS` that is free, if there is one.
    """
    numbers = assign_class_numbers(categories)
    taken_numbers = {*_DEFAULT_CLASS_NAMES, *(numbers[category.id] for category in used)}
    free_numbers = (number for number in range(MAX_PNG_CLASS, 0, -1) if number not in taken_numbers)
    overflowing = [category for category in used if numbers[category.id] > MAX_PNG_CLASS]
    for category, number in zip(overflowing, free_numbers, strict=False):
        on_warning(
            f"{category.name} is class {number}, as a PNG cannot store {numbers[category.id]}"
        )
        numbers[category.id] = number
    return numbers


def write_png(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write the labelled frames of `video` as 16-bit PNGs and labels.txt in `path`/instances/."""
    tracks = select_thing_tracks(video, on_warning)
    used = video.get_used_categories(track for track in tracks.values() if not track.iscrowd)
    classes = _assign_png_class_numbers(video.categories, used, on_warning)
    ids, resolve_overlaps = _assign_mots_ids(tracks, classes), OverlapResolver(tracks, on_warning)
    if any(key > 0xFFFF for key, _ in ids.values()):
        raise CarqError(
            f"{video.name}: MOTS PNGs hold at most 999 tracks and 63 classes; "
            "filter the tracks, or write `mots` text"
        )
    directory = path / "instances"
    listed = video.categories if video.has_fixed_classes else []
    # `used` comes last, because its name applies to a number that it took from an unused class.
    _write_class_names(directory / "labels.txt", [*listed, *used], classes)
    for frame, stem in filenames.iter_frames_with_stems(video):
        masks = ((ids[key][0], mask) for key, mask in resolve_overlaps(frame).items())
        png.save_label_map(directory / f"{stem}.png", video, np.uint16, masks)
