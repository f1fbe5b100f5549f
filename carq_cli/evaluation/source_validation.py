"""The check that results belong to the video that they are scored against."""

import re
from pathlib import Path

from carq_cli.annotations import Video
from carq_cli.datasets.dataset import Dataset, get_first_frame_path
from carq_cli.errors import CarqError
from carq_cli.sources import provenance


def check_result_source(
    dataset: Dataset, truth: Video, predicted: Video, path: Path, has_stored_name: bool
) -> Video:
    """Return `predicted`, or raise CarqError if its footage or name is not that of `truth`.

    `has_stored_name` is true if `predicted.name` was stored in the file `path`, and false if it was
    derived from the file's name.
    """
    is_same = _compare_footage(truth, predicted)
    if is_same is False:
        raise CarqError(f"{path}: was made from other footage than that of {truth.name}")
    if is_same or _collect_names(truth) & _collect_names(predicted):
        return predicted
    are_names_reliable = has_stored_name and _has_reliable_name(dataset, truth)
    if are_names_reliable or _is_sibling_sequence(truth, predicted.name):
        raise CarqError(f"{path}: holds the results of {predicted.name}, not of {truth.name}")
    return predicted


def _compare_footage(truth: Video, predicted: Video) -> bool | None:
    """Return whether both videos annotate the same footage, or None if that is unknown."""
    frame_path = get_first_frame_path(truth)
    if frame_path and frame_path == get_first_frame_path(predicted):
        return True
    sources = [truth.source] if truth.source else []
    if frame_path and frame_path.parent.is_relative_to(sources[0].resolve()):
        sources.append(frame_path.parent)
    matches = {provenance.is_annotated_from(predicted, path) for path in dict.fromkeys(sources)}
    matches.add(provenance.has_same_footage(truth, predicted))
    return True if True in matches else False if False in matches else None


def _collect_names(video: Video) -> set[str]:
    """Return the name of `video` and the file stem of its footage."""
    footage = video.source.name if video.source else video.footage and video.footage.name
    return {video.name, Path(footage).stem} if footage else {video.name}


def _has_reliable_name(dataset: Dataset, truth: Video) -> bool:
    """Return whether `truth` is named after its video. Other tools often use a task's name."""
    is_listed = (v.name == truth.name and len(v.frames) > 1 for v in dataset.videos_by_id.values())
    return dataset.is_benchmark or truth.footage is not None or any(is_listed)


def _is_sibling_sequence(truth: Video, name: str) -> bool:
    """Return whether `name` is a directory beside that of `truth`, or differs only in digits."""
    if re.sub(r"\d", "0", name) == re.sub(r"\d", "0", truth.name):
        return True
    directories = (truth.source, truth.source.parent) if truth.source else ()
    return any(path.name == truth.name and (path.parent / name).is_dir() for path in directories)
