"""Collects the prompts of `--object` and `--labels`, without importing PyTorch."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from carq_cli.annotations import Box, Category, Track, Video
from carq_cli.classes import normalize_class_name
from carq_cli.errors import CarqError, UsageError
from carq_cli.formats.detect import read_footage_labels, read_videos
from carq_cli.media.source import FrameSource
from carq_cli.prompts import Prompt, parse_object_spec, validate_prompt_bounds
from carq_cli.settings import Settings

MIN_DENSE_MASK_FRAMES = 5
"""A track with fewer masks is propagated beyond them, not treated as fully labelled."""


@dataclass(frozen=True)
class PromptSet:
    """The prompts for one source, with their tracks and classes."""

    categories: Sequence[Category] = ()
    tracks: Mapping[int, Track] = field(default_factory=dict)
    prompts: Sequence[Prompt] = ()
    """At most one for a track in a frame."""
    confirmed: Mapping[int, frozenset[int]] = field(default_factory=dict)
    """By frame index, as `Frame.confirmed`."""


def collect_prompts(settings: Settings, source: FrameSource) -> PromptSet:
    """Return the prompts of `settings.labels` and `settings.objects` for `source`.

    Raises `CarqError` for a prompt outside the source's frames or bounds.
    """
    prompt_set = PromptSet()
    if settings.labels is not None:
        path = Path(settings.labels)
        prompt_set = convert_labels_to_prompts(_load_labels(path, source), str(path), source)
    categories, tracks, prompts = (
        list(prompt_set.categories),
        dict(prompt_set.tracks),
        list(prompt_set.prompts),
    )
    for spec in settings.objects:
        id, context = max(tracks, default=0) + 1, f"--object {spec}"
        name, track_prompts = parse_object_spec("--object", spec, id)
        for prompt in track_prompts:
            validate_prompt_bounds(prompt, source.width, source.height, f"{source.name}: {context}")
        if not _has_frame(source, track_prompts[-1].frame):
            raise UsageError(
                f"{source.name}: {context}: {describe_missing_frame(track_prompts[-1].frame)}"
            )
        if not (
            category := next(
                (
                    c
                    for c in categories
                    if normalize_class_name(c.name) == normalize_class_name(name)
                ),
                None,
            )
        ):
            category = Category(max((c.id for c in categories), default=0) + 1, name)
            categories.append(category)
        tracks[id] = Track(id, category.id)
        prompts += track_prompts
    return PromptSet(categories, tracks, prompts, prompt_set.confirmed)


def convert_labels_to_prompts(labels: Video, context: str, source: FrameSource) -> PromptSet:
    """Convert every mask, box and click in `labels` to a prompt for `source`.

    Absence prompts are added where a densely labelled track ends. `context` starts each error
    message.
    """
    track_prompts: dict[int, dict[int, Prompt]] = defaultdict(dict)
    confirmed = {}
    for frame in labels.frames:
        for id in sorted({*frame.masks, *frame.boxes, *frame.points, *frame.confirmed}):
            if mask := frame.masks.get(id):
                track_prompts[id][frame.index] = Prompt(id, frame.index, mask)
            elif not labels.tracks[id].iscrowd:  # A box around a region to ignore is no object.
                box, points = frame.boxes.get(id), frame.points.get(id, ())
                track_prompts[id][frame.index] = Prompt(id, frame.index, None, box, points)
        confirmed[frame.index] = frozenset(frame.masks) | frame.confirmed
    prompted_indices = [
        p.frame for prompts in track_prompts.values() for p in prompts.values() if not p.is_absent
    ]
    if not prompted_indices:
        raise CarqError(f"{context}: labels nothing in {source.name}")
    if not _has_frame(source, max(prompted_indices)):
        raise CarqError(f"{context}: {describe_missing_frame(max(prompted_indices))}")

    dense_ranges, prompts = _find_densely_labelled_tracks(track_prompts), []
    for id, frames in track_prompts.items():
        for index, prompt in frames.items():
            location = f"{context}: object {id} in frame {index}"
            prompts.append(_clip_prompt(prompt, source, location, may_exit=id in dense_ranges))
        adjacent_indices = {index + step for index in frames for step in (-1, 1)} - frames.keys()
        is_crowd = labels.tracks[id].iscrowd
        prompts += [
            Prompt(id, index)
            for index in adjacent_indices
            if is_crowd or index in dense_ranges.get(id, ())
        ]
    return PromptSet(
        labels.categories, {id: labels.tracks[id] for id in track_prompts}, prompts, confirmed
    )


def _load_labels(path: Path, source: FrameSource) -> Video:
    """Read the labels at `path` that belong to `source`."""
    if source.path:
        return read_footage_labels(path, source.path)
    # A pipe has no name or images to pair labels with.
    if len(videos := read_videos(path)) != 1:
        raise CarqError(
            f"{path}: labels {len(videos)} videos or images, and a pipe or arrays need one"
        )
    return videos[0]


def _find_densely_labelled_tracks(
    track_prompts: Mapping[int, Mapping[int, Prompt]],
) -> dict[int, Container[int]]:
    """Return, for each track labelled frame by frame, the frames where no label means absent.

    `track_prompts` is by track id, then frame index. A file of boxes omits only empty frames. Masks
    are costly to draw, so a frame without any was probably skipped.
    """

    def is_mostly_consecutive(indices: Collection[int]) -> bool:
        """Return whether more than half of `indices` are adjacent to another of them."""
        return 2 * sum(i - 1 in indices or i + 1 in indices for i in indices) > len(indices)

    labelled = {
        p.frame for frames in track_prompts.values() for p in frames.values() if not p.is_absent
    }
    if len(labelled) < 3 or not is_mostly_consecutive(labelled):
        return {}
    span = range(min(labelled), max(labelled) + 1)
    if len(track_prompts) == sum(map(len, track_prompts.values())):  # No id lasts beyond a frame.
        return dict.fromkeys(track_prompts, span)
    dense_ranges: dict[int, Container[int]] = {}
    for id, frames in track_prompts.items():
        has_only_boxes = all(prompt.box or prompt.is_absent for prompt in frames.values())
        if has_only_boxes and (len(frames) == 1 or is_mostly_consecutive(frames)):
            dense_ranges[id] = span
        elif len(frames) >= MIN_DENSE_MASK_FRAMES and is_mostly_consecutive(frames):
            dense_ranges[id] = labelled
    return dense_ranges


def _clip_prompt(prompt: Prompt, source: FrameSource, context: str, may_exit: bool) -> Prompt:
    """Clip the box of `prompt` to the frame of `source`, and validate the prompt.

    If `may_exit` is set, a box entirely outside the frame becomes an absence prompt.
    """
    if (mask := prompt.mask) and (mask.width, mask.height) != (source.width, source.height):
        raise CarqError(
            f"{context}: is {mask.width}×{mask.height}, not {source.width}×{source.height}"
        )
    if box := prompt.box:
        left, top = max(box.left, 0), max(box.top, 0)
        right, bottom = min(box.right, source.width), min(box.bottom, source.height)
        if left <= right and top <= bottom:
            prompt = replace(prompt, box=Box(left, top, right, bottom))
        if may_exit and (left >= right or top >= bottom):
            return Prompt(prompt.id, prompt.frame)
    validate_prompt_bounds(prompt, source.width, source.height, context)
    return prompt


def _has_frame(source: FrameSource, index: int) -> bool:
    """Return whether `source` has frame `index`. True for a pipe, whose length is unknown."""
    if not source.seekable:
        return True
    return index < 2**32 and next(source.pictures(after=index - 1), None) is not None


def describe_missing_frame(index: int) -> str:
    """Return the error message for a prompt in frame `index`, past the end of the video."""
    return f"the video ends before frame {index}; frames are counted from 0"
