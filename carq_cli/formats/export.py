"""Converts annotations between formats, without loading a model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from carq_cli import formats
from carq_cli.annotations import Category, Video
from carq_cli.errors import UsageError, WarningCallback, ignore_warning
from carq_cli.formats import detect, footage_copies, redacted, trajectories, yolo_reader
from carq_cli.formats.class_map import ClassMap
from carq_cli.formats.filters import (
    Filters,
    require_masks_lazily,
    select_frames,
    select_labelled_frames,
)
from carq_cli.formats.training_set import write_training_set
from carq_cli.formats.training_set.duplicates import list_distinct_positions
from carq_cli.formats.training_set.split import SPLIT_NAMES
from carq_cli.formats.video_collection import VideoCollection, find_all_label_paths
from carq_cli.labels import filenames
from carq_cli.results.export_log import ExportRecord, write_export_record
from carq_cli.sources import pairing, provenance
from carq_cli.storage.destination import DEFAULT_EXPORT_DIRECTORY, ExportDestination
from carq_cli.storage.staging import walk_files


def export(
    source: Path | Sequence[Path],
    to: str,
    output: Path | None = None,
    filters: Filters = Filters(),
    footage: Path | None = None,
    overwrite: bool = False,
    on_warning: WarningCallback = ignore_warning,
    val: float | None = None,
    class_name: str | None = None,
    drop_duplicates: bool = False,
) -> Path:
    """Convert the labels in `source` to the format `to`, as `carq export` does.

    `output` is a file or directory, by default under `carq-export`. `filters` selects tracks and
    frames. `footage` locates the video or images if they have moved. `overwrite` allows replacing
    files that were edited or came from another source. `val` is the fraction of frames to put in a
    training set's validation split. `class_name` names the objects of labels that have no classes.
    `drop_duplicates` omits a training set's near-duplicate frames.

    Return the file or directory that another tool should open.
    """
    spec = formats.get_writer_spec(to)
    if val is not None and not 0 < val < 1:
        raise UsageError("--val must be between 0 and 1, such as 0.2")
    if (val is not None or drop_duplicates) and to not in formats.TRAINING_SET_FORMATS:
        option = "--drop-duplicates" if val is None else "--val"
        raise UsageError(f"{option} is for {', '.join(formats.TRAINING_SET_FORMATS)}")
    if to == "redacted":
        filters = redacted.remove_unsafe_filters(filters, on_warning)
    label_paths = find_all_label_paths([source] if isinstance(source, Path) else source)
    declared_categories: dict[Category, None] = {}
    used_categories: dict[Category, None] = {}
    kept_categories: dict[Category, None] = {}
    records: dict[Path, ExportRecord] = {}
    class_map = ClassMap.from_file(filters.class_map) if filters.class_map else None
    distinct_positions: dict[Path, list[list[int]]] = {}

    def read_filtered_videos(file: Path) -> list[Video]:
        """Read and filter the videos in `file`, and collect their categories and export record."""
        videos = detect.read_videos(file, footage, class_name, on_warning)
        for video in videos:
            declared_categories.update(dict.fromkeys(video.categories))
            used_categories.update(dict.fromkeys(video.get_used_categories(video.tracks.values())))
        videos = [filters.filter_video(replace(video, deleted_tracks={})) for video in videos]
        if drop_duplicates:
            if file not in distinct_positions:  # A large file is read more than once.
                distinct_positions[file] = [list_distinct_positions(v, on_warning) for v in videos]
            videos = list(map(select_frames, videos, distinct_positions[file]))
        if len(videos) == 1 and not spec.is_rendering and file not in records:
            is_strided = filters.stride > 1 or drop_duplicates
            records[file] = ExportRecord.from_video(videos[0], is_strided)
        return (
            videos if spec.keeps_boxes else [require_masks_lazily(video, file) for video in videos]
        )

    videos, footage_paths = VideoCollection(label_paths, read_filtered_videos), []
    for video in videos.scan_videos():
        if spec.needs_footage:
            provenance.require_source(video)
        if video.incomplete:
            on_warning(f"{video.name} is incomplete: {video.incomplete}")
        footage_paths += [video.source] if video.source else []
        kept_categories.update(dict.fromkeys(video.get_used_categories(video.tracks.values())))
    source_name = str(label_paths[0]) if len(videos) > 1 else videos[0].name
    filters.check_classes(source_name, [*declared_categories], [*used_categories])
    output_name = spec.output_name
    if to in formats.FOOTAGE_COPY_FORMATS:
        footage_copies.require_objects(
            source_name, filters.classes, [*kept_categories], [*used_categories]
        )
        for video in videos if to == "redacted" else ():
            redacted.check_classes_annotated(video, filters.classes)
        output_name = footage_copies.choose_output_name(to, videos, output)
    elif class_map or filters.classes:
        class_map = class_map or ClassMap.from_names(filters.classes, [*declared_categories])
        videos.class_map = class_map.bind_sources([*declared_categories], [*kept_categories])
        class_names = videos.class_map.get_exported_names(kept_categories)
        records = {file: structs.replace(r, class_names=class_names) for file, r in records.items()}

    suffix, has_several_videos = Path(output_name).suffix, len(videos) > 1
    if output is None:
        output = DEFAULT_EXPORT_DIRECTORY / (
            "" if has_several_videos else filenames.get_directory_name(videos[0])
        )
        if not suffix or (to in formats.TRAINING_SET_FORMATS and (has_several_videos or val)):
            output /= Path(output_name).stem
    is_file_output = bool(suffix) and output.suffix.lower() == suffix and not output.is_dir()
    has_main_file = bool(suffix) and (to == "csv" or not (has_several_videos or val))
    if is_file_output and not has_main_file:
        raise UsageError(f"with {'--val' if val else 'several videos'}, -o must be a directory")
    destination = ExportDestination(
        output if is_file_output else output / output_name, label_paths, overwrite
    )
    # A panoptic file's PNGs are in the directory named after its stem.
    sidecars = (file.with_suffix("") for file in label_paths if file.suffix == ".json")
    destination.protect_paths([*label_paths, *sidecars, *set(footage_paths)])
    with destination.stage_files() as staging_directory:
        if to in formats.TRAINING_SET_FORMATS and not is_file_output:
            _export_training_set(videos, to, val, destination, staging_directory, on_warning)
        elif to in formats.FOOTAGE_COPY_FORMATS:
            _export_footage_copies(videos, to, destination, staging_directory, on_warning)
        elif to == "csv":
            trajectories.write_table(videos, staging_directory / destination.path.name, on_warning)
        else:
            _export_each_video(videos, to, destination, staging_directory, on_warning)
    for file, record in records.items():
        write_export_record(file, record)
    return destination.path if has_main_file else output


def _export_training_set(
    videos: VideoCollection,
    to: str,
    val: float | None,
    destination: ExportDestination,
    staging_directory: Path,
    on_warning: WarningCallback,
) -> None:
    """Write `videos` to `staging_directory` as one training set in the format `to`."""
    existing_class_names: Sequence[str] = ()
    existing_splits = [
        split
        for split in SPLIT_NAMES
        if not destination.owned_files.issuperset(
            walk_files(destination.directory / "images" / split)
        )
    ]
    if to == "yolo" and (data_yaml := destination.directory / "data.yaml").is_file():
        destination.allow_replacement(data_yaml)
        # Label files that remain in the directory must keep their class indices.
        if not destination.owned_files.issuperset(walk_files(destination.directory / "labels")):
            existing_class_names = yolo_reader.read_class_names(data_yaml)
    if to == "yolo" and videos.class_map and videos.class_map.path:
        videos.class_map.check_yolo_ids(existing_class_names)
    formats.warn_dropped_data(to, on_warning)
    write_training_set(
        videos,
        to,
        staging_directory,
        lambda text: on_warning(f"{to}: {text}"),
        val,
        existing_class_names,
        lambda video_index, files: destination.assign_source(
            videos.get_source_path(video_index), files
        ),
        existing_splits,
    )


def _export_footage_copies(
    videos: VideoCollection,
    to: str,
    destination: ExportDestination,
    staging_directory: Path,
    on_warning: WarningCallback,
) -> None:
    """Write each of `videos` to `staging_directory` in the format `to`; by name if several."""
    for video_index, video in enumerate(videos):
        suffix = footage_copies.list_suffixes(to, video)[0]
        if len(videos) > 1:
            path = staging_directory / (filenames.get_directory_name(video) + suffix)
        else:
            path = staging_directory / (destination.path.name if suffix else "")
        if not suffix:
            path.mkdir(exist_ok=True)
        formats.write_unstaged(to, pairing.align_with_source(video), path, on_warning)
        destination.assign_source(videos.get_source_path(video_index), walk_files(path))
    destination.limit_cleanup_to({entry.name for entry in staging_directory.iterdir()})


def _export_each_video(
    videos: VideoCollection,
    to: str,
    destination: ExportDestination,
    staging_directory: Path,
    on_warning: WarningCallback,
) -> None:
    """Write each of `videos` to `staging_directory` separately, in the format `to`."""
    spec = formats.get_writer_spec(to)
    for video_index, video in enumerate(videos):
        subdirectory = filenames.get_directory_name(video) if len(videos) > 1 else ""
        directory = staging_directory / ("" if spec.shares_directory else subdirectory)
        directory.mkdir(exist_ok=True)
        if spec.needs_footage:
            video = pairing.align_with_source(video)
        if to == "coco-video":  # Other tools ignore `frame_labelled`.
            video = select_labelled_frames(video)
        path = directory / (destination.path.name if Path(spec.output_name).suffix else "")
        formats.write_unstaged(to, video, path, on_warning)
        destination.assign_source(
            videos.get_source_path(video_index), walk_files(staging_directory / subdirectory)
        )
        if spec.references_footage:
            provenance.save_footage_location(video, destination.directory / subdirectory)
    legend_directories = [destination.path.stem] if to == "mots" else []
    destination.limit_cleanup_to(
        {*legend_directories, *(e.name for e in staging_directory.iterdir())}
    )
