"""Adds or corrects a track from a prompt in one frame."""

from dataclasses import replace
from functools import partial

from carq_cli.annotations import Frame, Track, Video
from carq_cli.editing.class_edits import ensure_category
from carq_cli.editing.click_correction import apply_clicks
from carq_cli.editing.layers import (
    MIN_NESTED_COVERAGE,
    LayerOrder,
    find_covering_ids,
    find_small_ids,
    get_whole_mask,
    insert_mask,
    remove_mask,
)
from carq_cli.editing.lookup import get_frame_position, get_next_track_id, get_track
from carq_cli.editing.mask_operations import compute_coverage, contains_point, find_overlapping_ids
from carq_cli.editing.spreader import Spreader
from carq_cli.editing.spreading import propagate_correction
from carq_cli.editing.track_edits import set_full_score
from carq_cli.errors import CarqError
from carq_cli.mask import Mask
from carq_cli.prompts import Prompt, validate_prompt_bounds
from carq_cli.results.changes import TrackFrameEntry


def add(video: Video, name: str, prompt: Prompt, spreader: Spreader | None) -> Video:
    """Return `video` with a new track of class `name`, drawn and propagated as in `fix`.

    `prompt.id` is ignored. A track that is drawn on a raised one joins its layer, to be visible.
    """
    if not (prompt.mask or prompt.box or _has_positive_click(prompt)):
        raise CarqError(f"{video.name}: to add {name}, give a box or a click on it")
    video, category_id = ensure_category(video, name)
    prompt = replace(prompt, id=get_next_track_id(video))
    mask = draw_prompt(video, prompt, spreader)
    masks = video.frames[get_frame_position(video, prompt.frame)].masks
    layers = [
        video.tracks[id].layer
        for id in find_overlapping_ids(mask, masks)
        if compute_coverage(mask, masks[id]) > MIN_NESTED_COVERAGE
    ]
    track = Track(prompt.id, category_id, layer=max([0, *layers]))
    video = replace(video, tracks={**video.tracks, track.id: track})
    return fix(video, replace(prompt, mask=mask), spreader)


def fix(video: Video, prompt: Prompt, spreader: Spreader | None, propagate: bool = True) -> Video:
    """Return `video` with track `prompt.id` corrected in `prompt.frame` and in both directions.

    An empty `prompt` confirms that the object is absent. A box or a click needs `spreader` to draw
    it. If `spreader` is None or `propagate` is false, only the prompt's frame changes.
    """
    id, position = get_track(video, prompt.id).id, get_frame_position(video, prompt.frame)
    frames, order = list(video.frames), LayerOrder.from_video(video)
    frame = replace(frames[position], labelled=True)
    if prompt.is_absent:
        frames[position] = remove_mask(frame, id, TrackFrameEntry(confirmed=True), order)
        return replace(video, frames=frames)
    mask = draw_prompt(video, prompt, spreader)
    entry = TrackFrameEntry(mask, 1.0, confirmed=True)
    frames[position] = insert_mask(
        frame, id, entry, order, _find_upper_ids(frame, prompt, mask, order)
    )
    corrected = set_full_score(replace(video, frames=frames), id)
    if spreader and propagate:
        return propagate_correction(corrected, id, position, spreader, original=video)
    return corrected


def draw_prompt(video: Video, prompt: Prompt, spreader: Spreader | None) -> Mask:
    """Return the whole mask that `prompt` gives track `prompt.id`, which need not be in `video`.

    Clicks without a box correct the track's mask locally, if it has one in that frame. Raise
    `CarqError` if `prompt` has no mask, and `spreader` is None or finds nothing.
    """
    check_prompt(video, prompt)
    if prompt.mask:
        return prompt.mask
    if spreader is None:
        raise CarqError(f"{video.name}: a box or a click needs a spreader to draw it")
    old_mask = get_whole_mask(video.frames[get_frame_position(video, prompt.frame)], prompt.id)
    if old_mask and not prompt.box:
        mask = apply_clicks(old_mask, prompt, partial(spreader.draw_mask, video))
    elif prompt.box or _has_positive_click(prompt):
        mask = spreader.draw_mask(video, prompt)
    else:
        raise CarqError(
            f"{video.name}: track {prompt.id} has no mask in frame {prompt.frame} to trim"
        )
    if mask is None:
        raise CarqError(
            f"{video.name}: found nothing at the prompt in frame {prompt.frame}; "
            "give a box, or more clicks"
        )
    return mask


def check_prompt(video: Video, prompt: Prompt) -> None:
    """Raise `CarqError` if the frame, coordinates or mask size of `prompt` do not fit `video`."""
    get_frame_position(video, prompt.frame)
    validate_prompt_bounds(prompt, video.width, video.height, f"{video.name}: frame {prompt.frame}")
    if prompt.mask and (prompt.mask.width, prompt.mask.height) != (video.width, video.height):
        raise CarqError(f"{video.name}: the mask is not {video.width}×{video.height}")


def _has_positive_click(prompt: Prompt) -> bool:
    return any(point.inside for point in prompt.points)


def _find_upper_ids(frame: Frame, prompt: Prompt, mask: Mask, order: LayerOrder) -> set[int]:
    """Return the tracks of `frame` that stay above `mask`, drawn for `prompt`, unless it is nested.

    Without a box, those are the tracks that are above it now. A predicted mask also goes beneath
    much smaller objects, and beneath confirmed masks that cover less than half of it. A positive
    click on a track overrides all of these.
    """
    ids = set() if prompt.box else set(find_covering_ids(frame, prompt.id))
    if prompt.box or prompt.points:
        ids |= find_small_ids(frame, mask, order)
        ids |= {
            id
            for id in frame.confirmed & frame.masks.keys()
            if compute_coverage(mask, frame.masks[id]) < 0.5
        }
    clicks = [point for point in prompt.points if point.inside]
    return {id for id in ids if not any(contains_point(frame.masks[id], click) for click in clicks)}
