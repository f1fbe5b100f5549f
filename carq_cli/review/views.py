"""Serializes results and jobs into the JSON objects that the page reads."""

from collections import Counter
from collections.abc import Iterable

from carq_cli.annotations import Category, Frame, Video
from carq_cli.attributes import get_attributes
from carq_cli.editing import TrackSummary
from carq_cli.editing.layers import LayerOrder, list_layers
from carq_cli.formats import TRAINING_SET_FORMATS, WRITERS
from carq_cli.review.catalog import Catalog, CatalogEntry
from carq_cli.review.commands import JsonObject
from carq_cli.review.dispatch import find_undoable_job
from carq_cli.review.exporting import get_default_directory
from carq_cli.review.jobs import BackgroundJob
from carq_cli.review.session import ReviewSession
from carq_cli.review.workspace import Workspace
from carq_cli.storage.digests import compute_path_digest
from carq_cli.visualization.overlay import STUFF_COLORS, generate_color


def serialize_catalog(catalog: Catalog) -> JsonObject:
    """Return the results of `catalog`: those that are not done first, then by most doubts."""
    results = [_serialize_entry(entry) for entry in catalog.entries.values()]
    results.sort(key=lambda result: (result["done"], -(result["doubtCount"] or 0)))
    return {
        "name": catalog.root.resolve().name,
        "isDirectory": catalog.is_directory,
        "queueKey": compute_path_digest(catalog.root)[:16],
        "classNames": sorted({name for e in catalog.entries.values() for name in e.class_names}),
        "results": results,
    }


def serialize_status(session: ReviewSession, workspace: Workspace) -> JsonObject:
    """Return what the page polls: the revision, the jobs, and what undo and redo would do."""
    # The jobs are read first, so that a finished job is sent with the revision that it made.
    jobs = [_serialize_job(job) for job in session.queue.list_jobs(workspace.entry)]
    workspace.result.refresh()
    revision = workspace.revision
    undo, redo = (stack[-1].label if stack else None for stack in workspace.history.get_stacks())
    job = find_undoable_job(workspace, session.queue)
    return {
        "revision": revision,
        "modelReady": session.models.is_follower_loaded,
        "done": workspace.entry.is_done,
        "undo": f"Cancel: {job.title}" if job else undo,
        "redo": redo,
        "jobs": jobs,
    }


def serialize_video(workspace: Workspace) -> JsonObject:
    """Return the properties of the video that no edit changes, and the export options."""
    video, frame_rate = workspace.result.video, workspace.images.frame_rate
    indices, times, names, _ = workspace.images.columns
    return {
        "name": video.name,
        "width": video.width,
        "height": video.height,
        "incomplete": video.incomplete,
        "indices": indices,
        "times": [
            index / frame_rate if time is None else time
            for index, time in zip(indices, times, strict=True)
        ],
        "names": names if any(names) else None,
        "exportDirectory": str(get_default_directory(video)),
        "formats": {
            name: {"drops": writer.dropped_data, "splits": name in TRAINING_SET_FORMATS}
            for name, writer in WRITERS.items()
        },
    }


def serialize_result(workspace: Workspace) -> JsonObject:
    """Return the revision, tracks and classes of `workspace`."""
    # The revision is read first, so that the page requests again after a concurrent edit.
    revision, summaries = workspace.revision, workspace.result.summaries
    video = workspace.result.video
    categories = {category.id: category for category in video.categories}
    counts = Counter(track.category_id for track in video.tracks.values())
    return {
        "revision": revision,
        "frames": len(video.frames),
        "tracks": [
            _serialize_track(summaries[id], video, categories[video.tracks[id].category_id])
            for id in sorted(summaries.keys() & video.tracks.keys())
        ],
        "classes": [
            {"name": c.name, "color": _get_color(c), "isThing": c.isthing, "count": counts[c.id]}
            for c in sorted(video.categories, key=lambda category: category.name)
        ],
    }


def serialize_history(workspace: Workspace) -> JsonObject:
    """Return the steps that can be undone, oldest first, and redone, next first."""
    steps: JsonObject = {"undo": [], "redo": []}
    for id, label, is_undone in workspace.result.list_history():
        steps["redo" if is_undone else "undo"].append({"id": id, "label": label})
    return steps


def serialize_masks(video: Video, frames: Iterable[Frame]) -> list[list[JsonObject]]:
    """Return the whole masks of each of `frames` of `video`, from the bottom layer to the top."""
    order = LayerOrder.from_video(video)
    return [
        [
            {"id": id, "mask": mask.counts}
            | ({"attributes": x} if (x := get_attributes(video.tracks[id], frame.index)) else {})
            for id, mask in list_layers(frame, order)
        ]
        for frame in frames
    ]


def _serialize_entry(entry: CatalogEntry) -> JsonObject:
    frame_count, track_count, doubt_count = entry.counts or (None, None, None)
    return {
        "key": entry.key,
        "name": entry.name,
        "done": entry.is_done,
        "frameCount": frame_count,
        "trackCount": track_count,
        "doubtCount": doubt_count,
        "error": entry.error,
    }


def _serialize_job(job: BackgroundJob) -> JsonObject:
    return {
        "id": job.spec.id,
        "title": job.title,
        "command": job.spec.command,
        "status": job.status,
        "done": job.done,
        "total": job.total,
        "message": job.reply.message,
        "created": job.reply.created,
        "download": job.download_path and job.download_path.name,
        "conflict": job.has_file_conflict,
    }


def _serialize_track(summary: TrackSummary, video: Video, category: Category) -> JsonObject:
    """Return the fields of `summary`, with its track's attributes and its color by id."""
    track = video.tracks[summary.id]
    return vars(summary) | {
        "isThing": category.isthing,
        "color": _format_color(generate_color(track.id))
        if category.isthing
        else _get_color(category),
        "attributes": dict(track.attributes),
        "attribute_ranges": track.attribute_ranges,
    }


def _get_color(category: Category) -> str:
    """Return the color that the user chose for `category`, or else its default, as #rrggbb."""
    default = (not category.isthing and STUFF_COLORS.get(category.name)) or None
    return category.color or _format_color(default or generate_color(category.id))


def _format_color(color: Iterable[int]) -> str:
    return f"#{bytes(color).hex()}"
