"""Restores what a format lost in an export, so that only a user's edits differ from the result.

Each function takes the result as `video`, and a file's `labels` in the result's frame indices.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

from carq_cli.annotations import Frame, Video
from carq_cli.classes import normalize_class_name
from carq_cli.editing.label_matching import (
    MIN_MATCH_IOU,
    compute_label_iou,
    is_unchanged,
    match_ids,
    select_labelled_frames,
)
from carq_cli.editing.mask_operations import subtract_masks, unite_masks
from carq_cli.formats import davis, mot, mots
from carq_cli.formats.cvat.markup import resize_to_stored_size
from carq_cli.formats.detect import LabelFile
from carq_cli.inspection.lookup import get_object_ids, get_track_categories
from carq_cli.labels import shapes
from carq_cli.labels.builders import map_frames, remap_track_ids
from carq_cli.labels.image_labels import CategoryRegistry
from carq_cli.labels.polygons import mask_to_polygon
from carq_cli.mask import Mask, are_disjoint, compute_mask_iou, intersect_masks
from carq_cli.results.changes import find_frame_position, get_entry
from carq_cli.sources import orientation


@dataclass(frozen=True)
class FormatLosses:
    """How a format changes a result that is written in it and read back."""

    has_polygons: bool = False
    has_stored_size: bool = False
    """Whether masks are resized to the footage's non-square pixels."""
    drops_overlaps: bool = False
    drops_empty_frames: bool = False
    """Whether a frame with no objects looks like one that was not exported."""
    drops_class_names: bool = False
    has_mots_ids: bool = False
    max_track_id: int | None = None
    """Tracks may be renumbered if the result has a larger id."""


def get_format_losses(file: LabelFile, labels: Video) -> FormatLosses:
    """Return what the format of `file`, which contains `labels`, loses in an export."""
    match file.format:
        case "yolo":
            return FormatLosses(has_polygons=True)
        case "cvat":
            content = file.path.read_bytes()
            has_polygons = content.count(b"<polygon") > content.count(b"<mask")
            return FormatLosses(has_polygons, has_stored_size=True, drops_empty_frames=True)
        case "mot":
            has_names = (
                labels.categories != [mot.PEDESTRIAN] or file.path.with_name("labels.txt").is_file()
            )
            return FormatLosses(drops_empty_frames=True, drops_class_names=not has_names)
        case "mots" | "png" if file.format == "mots" or mots.are_mots_ids(labels.tracks):
            is_text = file.format == "mots"
            return FormatLosses(
                drops_overlaps=True,
                drops_empty_frames=is_text,
                drops_class_names=is_text and not mots.get_legend_path(file.path).is_file(),
                has_mots_ids=True,
                max_track_id=mots.MAX_INSTANCE_ID,
            )
        case "png":
            return FormatLosses(drops_overlaps=True, max_track_id=davis.MAX_BENCHMARK_OBJECTS)
    # A training set of several videos offsets each one's ids.
    is_set = file.format in ("coco", "panoptic") and len(file.videos) > 1
    return FormatLosses(
        drops_overlaps=file.format == "panoptic", max_track_id=0 if is_set else None
    )


def restore_labels(video: Video, labels: Video, losses: FormatLosses) -> Video:
    """Return `labels` with the result's own ids, classes and masks where they were not edited."""
    labels = replace(labels, frames=list(labels.frames))
    exported = _simulate_export(video, losses)
    copies = {
        position: list(_find_copies(label, exported.frames[own_position], losses))
        for position, label in enumerate(labels.frames)
        if (own_position := find_frame_position(video, label.index)) is not None
    }
    copy_counts = Counter(pair for pairs in copies.values() for pair in pairs)
    ids, anonymous_ids = _restore_ids(video, labels, copy_counts, losses)
    classes, label_classes = get_track_categories(video), get_track_categories(labels)
    frames = list(labels.frames)
    for position, pairs in copies.items():
        label = frames[position]
        masks = dict(label.masks)
        own_masks = video.frames[find_frame_position(video, label.index) or 0].masks
        # Different masks can have the same copy. The last one assigned is the likeliest source.
        pairs.sort(
            key=lambda p: (
                normalize_class_name(classes[p[1]].name)
                == normalize_class_name(label_classes[p[0]].name),
                ids[p[0]] == p[1],
            )
        )
        for label_id, own_id in pairs:
            if label_id in masks:
                masks[label_id] = own_masks[own_id]
        frames[position] = replace(label, masks=masks)
    tracks = {
        ids[id]: replace(track, id=ids[id], anonymous=id in anonymous_ids)
        for id, track in labels.tracks.items()
    }
    labels = replace(
        labels, tracks=tracks, frames=[remap_track_ids(frame, ids) for frame in frames]
    )
    return _restore_classes(video, labels, losses, is_copy=bool(copy_counts))


def restore_mapped_classes(
    video: Video, labels: Video, class_aliases: Collection[tuple[str, str]]
) -> Video:
    """Return `labels` with the classes of `video` where a class map renamed or renumbered them.

    `class_aliases` are (name in the result, name in an export) pairs.
    """
    if not class_aliases:
        return labels
    own_classes, label_classes = get_track_categories(video), get_track_categories(labels)
    categories, tracks = CategoryRegistry(labels.categories), dict(labels.tracks)
    for id, own_id in match_ids(video, labels, select_labelled_frames(video, labels)).items():
        own, label = own_classes.get(own_id), label_classes[id]
        if own and ((own.name, label.name) in class_aliases or label.name == f"class {label.id}"):
            tracks[id] = replace(tracks[id], category_id=categories.get_or_add(own.name).id)
    return replace(labels, categories=list(categories), tracks=tracks)


def find_hidden_ids(label: Frame, frame: Frame) -> set[int]:
    """Return the tracks of `frame` whose every pixel went to an overlapping mask of `label`."""
    if not (overlaps := _find_overlaps(label, frame)):
        return set()
    return {id for id, mask in frame.masks.items() if not subtract_masks(mask, [overlaps])}


def _simulate_export(video: Video, losses: FormatLosses) -> Video:
    """Return `video` with its masks as they are read back."""
    exported = resize_to_stored_size(video) if losses.has_stored_size else video
    if losses.has_polygons:
        trace = partial(_trace_polygons, size=(exported.width, exported.height))
        exported = replace(exported, frames=map_frames(exported.frames, trace))
    return orientation.resize_labels(exported, (video.width, video.height))


def _trace_polygons(frame: Frame, size: shapes.Size) -> Frame:
    """Return `frame` with each mask converted to a polygon and rasterized again at `size`."""
    polygons = {
        id: shapes.polygon_to_mask(mask_to_polygon(mask), size) for id, mask in frame.masks.items()
    }
    return replace(frame, masks={id: mask for id, mask in polygons.items() if mask})


def _find_overlaps(label: Frame, frame: Frame) -> Mask | None:
    """Return the pixels that are in two or more masks of `frame`, and in any mask of `label`.

    Return None if there are no such pixels.
    """
    if not label.masks or are_disjoint(frame.masks.values()):
        return None
    masks = list(frame.masks.values())
    ious = compute_mask_iou(masks, masks)
    pairs = (pair for pair in combinations(range(len(masks)), 2) if ious[pair])
    shared = unite_masks(*(intersect_masks(masks[first], masks[second]) for first, second in pairs))
    owned = unite_masks(*label.masks.values())
    return intersect_masks(shared, owned) if shared and owned else None


def _find_copies(label: Frame, frame: Frame, losses: FormatLosses) -> Iterator[tuple[int, int]]:
    """Yield (id in `label`, id in `frame`) for each shape that is an unedited copy.

    A mask is a copy if it is equal or, with `losses.drops_overlaps`, lacks only pixels that several
    masks of `frame` share. A box or clicks are compared only with the track of the same id.
    """
    for id in (label.boxes.keys() | label.points.keys()) - label.masks.keys():
        if is_unchanged(get_entry(label, id), get_entry(frame, id)):
            yield id, id
    overlaps = _find_overlaps(label, frame) if losses.drops_overlaps else None
    label_ids, own_ids = list(label.masks), list(frame.masks)
    rows, columns = compute_mask_iou(label.masks.values(), frame.masks.values()).nonzero()
    for row, column in zip(rows, columns, strict=True):
        mask, own_mask = label.masks[label_ids[row]], frame.masks[own_ids[column]]
        if mask == own_mask or (
            overlaps
            and not subtract_masks(mask, [own_mask])
            and not subtract_masks(own_mask, [mask, overlaps])
        ):
            yield label_ids[row], own_ids[column]


def _restore_ids(
    video: Video, labels: Video, copy_counts: Counter[tuple[int, int]], losses: FormatLosses
) -> tuple[dict[int, int], set[int]]:
    """Return a map from each track id of `labels` to an id for `video`, and the unmatched ids.

    MOTS ids are decoded, and renumbered ids are recovered from `copy_counts`, the number of
    unedited shapes by (label id, track id). The unmatched labels, which include the anonymous ones
    unless copies identify them, map to unused ids.
    """
    ids = {id: id for id, track in labels.tracks.items() if not track.anonymous}
    if losses.has_mots_ids:
        ids = _decode_mots_ids(video, labels, ids, is_copy=bool(copy_counts))
    if losses.max_track_id is not None and max(video.tracks, default=0) > losses.max_track_id:
        matches = _match_by_copies(video, labels, copy_counts, ids)
        if not matches or any(ids.get(id) != own_id for id, own_id in matches.items()):
            ids = matches
    anonymous_ids = labels.tracks.keys() - ids.keys()
    first_unused_id = max([0, *video.tracks, *ids.values()]) + 1
    unused_ids = {id: new for new, id in enumerate(sorted(anonymous_ids), first_unused_id)}
    return ids | unused_ids, anonymous_ids


def _decode_mots_ids(
    video: Video, labels: Video, ids: Mapping[int, int], is_copy: bool
) -> dict[int, int]:
    """Map each MOTS id in `ids`, class × 1000 + instance, to its instance number.

    An id maps to itself if it is already a track of `video`, or if its instance is 0 or shared with
    another id. Unless `labels` `is_copy` of `video`, it also does if its label never overlaps the
    track of that number: another tool's ids match only by coincidence.
    """
    instances = {id: id % 1000 for id in ids if id not in video.tracks and id % 1000}
    if not is_copy:
        instances = _filter_overlapping(video, labels, instances)
    use_counts = Counter(instances.get(id, id) for id in ids)
    return {id: instances[id] if use_counts[instances.get(id, 0)] == 1 else id for id in ids}


def _filter_overlapping(video: Video, labels: Video, ids: Mapping[int, int]) -> dict[int, int]:
    """Return the items of `ids`, label id to track id, with `MIN_MATCH_IOU` in some frame.

    The IoU is between the shape in `labels` and the mask in `video`.
    """
    return {
        id: ids[id]
        for label in labels.frames
        if (position := find_frame_position(video, label.index)) is not None
        for id in get_object_ids(label) & ids.keys()
        if compute_label_iou(label, id, video.frames[position].masks.get(ids[id])) >= MIN_MATCH_IOU
    }


def _match_by_copies(
    video: Video, labels: Video, copy_counts: Counter[tuple[int, int]], ids: Mapping[int, int]
) -> dict[int, int]:
    """Map track ids of `labels` one to one to those of `video`, highest `copy_counts` first.

    `copy_counts` is by (label id, track id). Crowds and labels without a copy are left out. Ties go
    to the pairs in `ids`, then to the lower ids, since renumbering keeps their order.
    """
    matches: dict[int, int] = {}
    matched_ids: set[int] = set()
    for id, own_id in sorted(
        copy_counts, key=lambda p: (-copy_counts[p], ids.get(p[0]) != p[1], p)
    ):
        is_crowd = labels.tracks[id].iscrowd or video.tracks[own_id].iscrowd
        if not is_crowd and id not in matches and own_id not in matched_ids:
            matches[id] = own_id
            matched_ids.add(own_id)
    return matches


def _restore_classes(video: Video, labels: Video, losses: FormatLosses, is_copy: bool) -> Video:
    """Return `labels` with the class names of `video` where MOT or MOTS did not store them.

    Other formats' labels are unchanged. Unless `labels` `is_copy` of `video`, a track's class is
    used only if its mask overlaps the label with its id.
    """
    if not (losses.has_mots_ids or losses.drops_class_names):
        return labels
    own_classes, categories, tracks = get_track_categories(video), CategoryRegistry(), {}
    if not is_copy:
        overlapping_ids = _filter_overlapping(video, labels, {id: id for id in own_classes})
        own_classes = {id: own_classes[id] for id in overlapping_ids}
    numbers = mots.assign_class_numbers(video.categories)
    for id, category in get_track_categories(labels).items():
        if not losses.has_mots_ids:
            category = own_classes.get(id, category)
        elif mots.is_standard_class(category) or (losses.drops_class_names and is_copy):
            candidates = [own_classes[id]] if id in own_classes else []
            candidates += video.categories
            category = next((c for c in candidates if numbers[c.id] == category.id), category)
        tracks[id] = replace(labels.tracks[id], category_id=categories.get_or_add(category.name).id)
    return replace(labels, categories=list(categories), tracks=tracks)
