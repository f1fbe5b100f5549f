"""Expands the paths that a user gives into one item for each video."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from carq_cli.batch.job import Job
from carq_cli.batch.output_directory import find_image_set_directory, find_result_directory
from carq_cli.batch.result_directory import ResultDirectory
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.media.container import VIDEO_SUFFIXES
from carq_cli.media.images import IMAGE_SUFFIXES, get_displayed_size, list_files, open_image
from carq_cli.media.multipage import list_pages
from carq_cli.storage.files import wrap_read_errors

# Labels, subtitles and notes, which are skipped without a message.
_METADATA_SUFFIXES = frozenset(
    {".csv", ".db", ".ini", ".json", ".jsonl", ".log", ".md", ".srt", ".txt", ".xml", ".yaml"}
)


class BatchItem(NamedTuple):
    input: Path
    output: Path
    """The parent of the input's result directory."""


def expand_inputs(paths: Iterable[Path], job: Job, on_warning: WarningCallback) -> list[BatchItem]:
    """Return one item for each distinct video in `paths`, searching directories recursively.

    An invalid path is kept, so that it gets a failed outcome. `on_warning` receives a summary of
    skipped files.
    """
    unique_items: dict[str, BatchItem] = {}
    for path in paths:
        items = _search_tree(path, job, on_warning) if path.is_dir() else []
        for item in items or [BatchItem(path, job.output)]:
            unique_items.setdefault(os.path.realpath(item.input), item)
    return list(unique_items.values())


def _search_tree(root: Path, job: Job, on_warning: WarningCallback) -> list[BatchItem]:
    """Return the inputs in and under `root`, and report the files that are skipped."""
    items: list[BatchItem] = []
    skipped: defaultdict[str, list[Path]] = defaultdict(list)
    visited: set[str] = set()

    def visit_directory(directory: Path, is_below_frames: bool) -> None:
        """Add the inputs in and under `directory` to `items`, and its other files to `skipped`.

        With `is_below_frames`, an ancestor holds frames, so images are skipped as possible masks.
        """
        if (real_path := os.path.realpath(directory)) in visited:  # through a symbolic link
            return
        visited.add(real_path)
        try:
            entries = _list_entries(directory)
            videos = [x for x in list_files(directory, VIDEO_SUFFIXES) if x in entries]
            images = [x for x in list_files(directory, IMAGE_SUFFIXES) if x in entries]
            # Images beside videos are frames only if they are too many to be covers or thumbnails.
            stems = {video.stem for video in videos}
            frames = [image for image in images if image.stem not in stems]
            if is_below_frames:
                skipped["images below a directory of frames, which may be masks"] += images
            elif len(frames) > len(videos):
                items.extend(_group_images(directory, frames, job, on_warning))
                is_below_frames = True
            else:
                skipped["images beside videos, which may be thumbnails"] += images
        except CarqError:  # as an input, it fails with the cause
            items.append(BatchItem(directory, job.output))
            return
        items.extend(BatchItem(video, job.output) for video in videos)
        for entry in sorted(entries.difference(videos, images)):
            if entry.is_dir():
                visit_directory(entry, is_below_frames)
            elif entry.suffix.lower() not in _METADATA_SUFFIXES:
                skipped["files without the suffix of a supported video or image"].append(entry)

    visit_directory(root, is_below_frames=False)
    for description, files in skipped.items():
        if files:
            suffix = f" and {len(files) - 1} more" * (len(files) > 1)
            on_warning(f"{root}: skipped {description}: {files[0].relative_to(root)}{suffix}")
    return items


def _list_entries(directory: Path) -> set[Path]:
    """Return the files and subdirectories that are neither hidden nor results of carq."""
    result = ResultDirectory(directory)
    outputs = set()
    if result.load_record():  # `-o` may put results beside inputs
        outputs = {*result.list_entries(), *(x.name for x in directory.glob("edited-*"))}
    with wrap_read_errors(directory):
        return {x for x in directory.iterdir() if x.name[0] != "." and x.name not in outputs}


def _group_images(
    directory: Path, images: list[Path], job: Job, on_warning: WarningCallback
) -> list[BatchItem]:
    """Return `directory` as one video if its `images` can be frames, or else each image.

    A directory that already has a result stays one video, unless `job.overwrite`. Separate images
    are subsampled by the job's stride, with a warning.
    """
    existing = None if job.overwrite else find_result_directory(job.output, directory)
    is_known = existing is not None and not existing.is_empty() and existing.is_claimed
    if is_known or not (reason := _find_frame_mismatch(images)):
        return [BatchItem(directory, job.output)]
    on_warning(f"{directory}: each image is annotated by itself, since {reason}")
    output = find_image_set_directory(job.output, directory)
    return [BatchItem(image, output) for image in images[:: job.settings.stride]]


def _find_frame_mismatch(images: list[Path]) -> str | None:
    """Return the reason why `images` cannot be the frames of one video, or None."""
    sizes: dict[tuple[int, int], str] = {}
    for file in images:
        with suppress(CarqError), open_image(file) as image:
            sizes.setdefault(get_displayed_size(image), file.name)
            if len(list_pages(image)) > 1:
                return f"{file.name} has frames of its own"
        if len(sizes) > 1:
            return f"{' and '.join(sizes.values())} differ in size"
    return None
