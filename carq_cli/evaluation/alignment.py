"""Pairing of each labelled ground-truth frame with its predicted frame."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, count
from typing import NamedTuple

from carq_cli.annotations import Frame, Video
from carq_cli.datasets.dataset import get_stem
from carq_cli.errors import CarqError
from carq_cli.formats.coco_video.frame_decoding import get_frame_columns
from carq_cli.labels.builders import LazyFrames


class _FrameRef(NamedTuple):
    """A frame's identity, without its masks."""

    position: int | None
    """In `Video.frames`. None for an empty frame that the file does not list."""
    frame_index: int
    name: str | None


def align_frames(truth: Video, predicted: Video, is_complete: bool) -> tuple[Video, Video]:
    """Return `truth` and `predicted` with only the labelled frames of `truth`, one to one.

    `is_complete` means that `truth` covers the whole video, so `predicted` must not be longer.
    Raise CarqError if a labelled frame has no prediction.
    """
    true_refs, predicted_refs = _list_labelled_frames(truth), _list_labelled_frames(predicted)
    predicted_indices = {ref.frame_index for ref in predicted_refs}
    if truth.open_ended:
        unlisted = predicted_indices - {ref.frame_index for ref in true_refs}
        true_refs += [_FrameRef(None, index, None) for index in unlisted]
        true_refs.sort(key=lambda ref: ref.frame_index)
    if (matches := _match_frames(true_refs, predicted_refs, is_complete)) is None:
        missing = [ref.frame_index for ref in true_refs if ref.frame_index not in predicted_indices]
        raise CarqError(
            f"{truth.name}: the {len(predicted_refs)} frames of the results do not pair with the "
            f"{len(true_refs)} labelled ones"
            + (f": they lack frame {missing[0]}, as after --stride or --end" if missing else "")
        )
    return _select_frames(truth, true_refs, true_refs), _select_frames(
        predicted, matches, true_refs
    )


def _list_labelled_frames(video: Video) -> list[_FrameRef]:
    """Return the position, frame index and name of each labelled frame of `video`."""
    columns = get_frame_columns(video.frames)
    refs = map(_FrameRef, count(), columns.indices, columns.names)
    return list(compress(refs, columns.labelled))


def _match_frames(
    true_refs: list[_FrameRef], predicted_refs: list[_FrameRef], is_complete: bool
) -> list[_FrameRef] | None:
    """Return the match of each of `true_refs`: by image name, else by index, else by position.

    Returns None if no method matches them all. `is_complete` is as in `align_frames`.
    """
    by_name = {get_stem(ref.name): ref for ref in predicted_refs if ref.name}
    if len(by_name) == len(predicted_refs) and all(get_stem(r.name) in by_name for r in true_refs):
        return [by_name[get_stem(ref.name)] for ref in true_refs]
    by_index = {ref.frame_index: ref for ref in predicted_refs}
    if all(ref.frame_index in by_index for ref in true_refs) and not (
        is_complete and true_refs and predicted_refs[-1].frame_index > true_refs[-1].frame_index
    ):
        return [by_index[ref.frame_index] for ref in true_refs]
    if is_complete and len(predicted_refs) == len(true_refs) == predicted_refs[-1].frame_index + 1:
        return predicted_refs  # The results number only the labelled frames.
    return None


def _select_frames(
    video: Video, refs: Sequence[_FrameRef], true_refs: Sequence[_FrameRef]
) -> Video:
    """Return `video` with only the frames `refs`, given the indices and names of `true_refs`."""

    def load_frame(ref_index: int) -> Frame:
        """Return the frame of `refs[ref_index]`, with its true frame's index and name."""
        position, (_, index, name) = refs[ref_index].position, true_refs[ref_index]
        frame = Frame(index, {}) if position is None else video.frames[position]
        is_unchanged = (frame.index, frame.name) == (index, name)
        return frame if is_unchanged else replace(frame, index=index, name=name)

    return replace(video, frames=LazyFrames(len(refs), load_frame))
