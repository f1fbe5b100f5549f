"""Collects the examples of `--example` and `--examples`, without importing PyTorch."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np

from carq_cli.annotations import Box, Category, Frame, Video
from carq_cli.classes import find_categories, normalize_class_name
from carq_cli.errors import CarqError, UsageError
from carq_cli.formats.detect import read_videos
from carq_cli.mask import Mask, compute_mask_iou
from carq_cli.media.frames import open_annotated_source
from carq_cli.media.source import DecodedFrame, FrameSource
from carq_cli.prompts import Prompt, parse_object_spec, validate_prompt_bounds
from carq_cli.results.changes import find_frame_position
from carq_cli.segmenters.prompts import describe_missing_frame
from carq_cli.settings import Settings

MAX_FRAMES_PER_CLASS, MAX_EXAMPLES_PER_FRAME = 5, 3
"""The limits on what is sampled from labels, for each class."""
MIN_AREA_RATIO = 0.5
"""An unconfirmed mask with less of its track's median area is probably occluded, or wrong."""
MAX_DELETED_TRACKS, SAMPLES_PER_DELETED_TRACK = 8, 3
MAX_NEGATIVE_IOU = 0.3
"""A deleted mask that overlaps a remaining one more was a duplicate, and is no negative example."""


class Example(NamedTuple):
    category_id: int | None
    """None for a negative example."""
    prompt: Prompt
    context: str
    """Starts each error message."""
    image: np.ndarray | None = None
    """The prompt's frame. None for an `--example` until the first input has been read."""


@dataclass(frozen=True)
class ExampleSet:
    categories: Sequence[Category]
    examples: Sequence[Example]

    @cached_property
    def digest(self) -> str:
        """A digest of the class names, prompts and pixels, independent of their files' paths."""
        hasher = hashlib.sha256(ascii([(c.id, c.name) for c in self.categories]).encode())
        for category_id, prompt, _, image in self.examples:
            fields = category_id, prompt.mask and prompt.mask.counts, prompt.box, prompt.points
            hasher.update(msgspec.json.encode(fields, enc_hook=float))
            hasher.update(b"" if image is None else image.tobytes())
        return hasher.hexdigest()

    def list_unread_examples(self) -> list[Example]:
        """Return the examples whose frame has not been read."""
        return [example for example in self.examples if example.image is None]

    def read_frames(self, source: FrameSource) -> Self:
        """Return this set with its unread frames taken from `source`, unless that is a pipe.

        Raises `UsageError` for an example that lies outside its frame, or after the last frame.
        """
        for _, prompt, context, _ in (unread := self.list_unread_examples()):
            validate_prompt_bounds(prompt, source.width, source.height, f"{source.name}: {context}")
        if not source.seekable:
            return self
        indices = {example.prompt.frame for example in unread}
        return self.attach_frames(_seek_frames(source, indices), source.name)

    def attach_frames(self, decoded_frames: Iterable[DecodedFrame], source_name: str) -> Self:
        """Return this set with its unread frames taken from `decoded_frames`, which has all."""
        images = {frame.index: frame.pixels for frame in decoded_frames}
        for _, prompt, context, _ in self.list_unread_examples():
            if prompt.frame not in images:
                raise UsageError(
                    f"{source_name}: {context}: {describe_missing_frame(prompt.frame)}"
                )
        examples = [
            each._replace(image=images[each.prompt.frame]) if each.image is None else each
            for each in self.examples
        ]
        return replace(self, examples=examples)


def collect_examples(settings: Settings) -> ExampleSet:
    """Return the examples of `settings.examples`, and those of `settings.example` as unread.

    Those of a class that `settings.classes` omits become negative examples.
    """
    categories: dict[str, Category] = {}

    def get_category_id(name: str) -> int:
        """Return the id of the class `name`, and add the class if it is new."""
        new = Category(len(categories) + 1, name)
        return categories.setdefault(normalize_class_name(name), new).id

    examples = []
    if settings.examples is not None:
        videos = read_videos(Path(settings.examples))
        if not (samples := sample_objects(videos)):
            raise CarqError(f"{settings.examples}: labels no object that could be an example")
        negatives = sample_deleted_objects(videos)
        labelled = [(get_category_id(sample.name), sample) for sample in samples]
        examples = load_samples([*labelled, *((None, x) for x in negatives)], settings.examples)
    for spec in settings.example:
        name, prompts = parse_object_spec("--example", spec, 0)
        for prompt in prompts:
            if not (prompt.box or any(point.inside for point in prompt.points)):
                raise UsageError(
                    f"--example {spec}: each frame needs a box or a click on the object"
                )
            examples.append(Example(get_category_id(name), prompt, f"--example {spec}"))
    selected = _select_categories(list(categories.values()), settings.classes)
    selected_ids = {category.id for category in selected}
    return ExampleSet(
        selected,
        [x if x.category_id in selected_ids else x._replace(category_id=None) for x in examples],
    )


class LabelSample(NamedTuple):
    """One object of class `name` in one frame of `video`."""

    video: Video
    name: str
    prompt: Prompt


def sample_objects(
    videos: Sequence[Video], ids: Collection[int] | None = None
) -> list[LabelSample]:
    """Return a few objects of each thing class in `videos`, or only of the tracks `ids`.

    Frames that a user confirmed come first, and the rest are spread over the videos.
    """
    # By class, then by video number and frame position: the ids and whether they are confirmed.
    frames_by_class = defaultdict[str, dict[tuple[int, int], dict[int, bool]]](dict)
    for number, video in enumerate(videos):
        names = {category.id: category.name for category in video.categories if category.isthing}
        for id, position, is_confirmed in _list_usable_objects(video):
            track = video.tracks[id]
            if track.category_id in names and not track.iscrowd and (ids is None or id in ids):
                frames = frames_by_class[names[track.category_id]]
                frames.setdefault((number, position), {})[id] = is_confirmed
    samples = []
    for name, frames in frames_by_class.items():
        keys = sorted(frames)
        chosen = _spread_items([k for k in keys if any(frames[k].values())], MAX_FRAMES_PER_CLASS)
        others = [key for key in keys if key not in chosen]
        chosen += _spread_items(others, MAX_FRAMES_PER_CLASS - len(chosen))
        use_counts = defaultdict[tuple[int, int], int](int)
        for number, position in chosen:
            video, objects = videos[number], frames[number, position]
            ranked = sorted((not objects[id], use_counts[number, id], id) for id in objects)
            for *_, id in ranked[:MAX_EXAMPLES_PER_FRAME]:
                use_counts[number, id] += 1
                prompt = _get_prompt(video, video.frames[position], id)
                samples.append(LabelSample(video, name, prompt))
    return samples


def sample_deleted_objects(videos: Sequence[Video]) -> list[LabelSample]:
    """Return a few masks of the tracks that a user deleted from `videos`."""
    tracks = []
    for video in videos:
        for id, track in video.deleted_tracks.items():
            indices = [i for i, mask in track.masks.items() if _is_negative(video, i, mask)]
            if indices := _spread_items(indices, SAMPLES_PER_DELETED_TRACK):
                tracks.append(
                    [LabelSample(video, "", Prompt(id, i, track.masks[i])) for i in indices]
                )
    return [sample for track in _spread_items(tracks, MAX_DELETED_TRACKS) for sample in track]


def load_samples(samples: Sequence[tuple[int | None, LabelSample]], context: str) -> list[Example]:
    """Return an example for each category id and sample, with the pixels of its frame."""
    images: dict[tuple[int, int], np.ndarray] = {}
    examples = []
    for category_id, (video, _, prompt) in samples:
        if video.source is None:
            name = video.footage.name if video.footage else f"the footage of {video.name}"
            raise CarqError(f"{context}: examples need their frames, and {name} was not found")
        location = f"{context}: object {prompt.id} in frame {prompt.frame} of {video.name}"
        validate_prompt_bounds(prompt, video.width, video.height, location)
        if (key := (id(video), prompt.frame)) not in images:
            images[key] = next(open_annotated_source(video).pictures(after=prompt.frame - 1)).pixels
        examples.append(Example(category_id, prompt, location, images[key]))
    return examples


def _list_usable_objects(video: Video) -> Iterator[tuple[int, int, bool]]:
    """Yield the track id, frame position and confirmation of each object that can be an example."""
    areas = defaultdict[int, list[tuple[int, int]]](list)
    for position, frame in enumerate(video.frames):
        for id in {*frame.masks, *frame.boxes, *frame.points}:
            if id in frame.masks and id not in frame.confirmed:
                areas[id].append((position, frame.masks[id].area))
            elif not _get_prompt(video, frame, id).is_absent:
                yield id, position, id in frame.confirmed
    for id, pairs in areas.items():
        min_area = MIN_AREA_RATIO * np.median([area for _, area in pairs])
        yield from ((id, position, False) for position, area in pairs if area >= min_area)


def _get_prompt(video: Video, frame: Frame, id: int) -> Prompt:
    """Return the mask of track `id` in `frame`, or else its clicks and its box, clipped."""
    if mask := frame.masks.get(id):
        return Prompt(id, frame.index, mask)
    if box := frame.boxes.get(id):
        box = Box(*np.clip(box, 0, (video.width, video.height) * 2).tolist())
        box = box if min(box.xywh[2:]) > 0 else None
    points = frame.points.get(id, ())
    has_object = box or any(point.inside for point in points)
    return Prompt(id, frame.index, None, box, points if has_object else ())


def _is_negative(video: Video, index: int, mask: Mask) -> bool:
    """Return whether `video` has frame `index`, and no object there matches the deleted `mask`."""
    if (position := find_frame_position(video, index)) is None:
        return False
    ious = compute_mask_iou([mask], video.frames[position].masks.values())
    return bool(ious.max(initial=0) <= MAX_NEGATIVE_IOU)


def _select_categories(categories: list[Category], names: Sequence[str]) -> list[Category]:
    """Return the `categories` that `names` select, or all of them if there are no names."""
    selected = set()
    for name in names:
        if not (matches := find_categories(name, categories)):
            known = ", ".join(category.name for category in categories)
            raise UsageError(f"--classes: no example has the class {name!r}; they have {known}")
        selected.update(matches)
    return [category for category in categories if category in selected or not names]


def _seek_frames(source: FrameSource, indices: Iterable[int]) -> Iterator[DecodedFrame]:
    """Yield the first frame of `source` from each of `indices` on, if there is one."""
    for index in indices:
        if index < 2**32 and (frame := next(source.pictures(after=index - 1), None)):
            yield frame


def _spread_items[T](items: Sequence[T], count: int) -> list[T]:
    """Return up to `count` of `items`, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * k + 1) * len(items) // (2 * count)] for k in range(count)]
