"""Writes CVAT for video: tracks of polygons, because CVAT has no tracks of masks."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from carq_cli.annotations import Video
from carq_cli.errors import WarningCallback
from carq_cli.formats.cvat import markup
from carq_cli.formats.spool import open_spool
from carq_cli.labels import sparse_frames
from carq_cli.labels.builders import map_frames
from carq_cli.labels.constraints import drop_crowd_tracks, iter_labelled_frames
from carq_cli.labels.polygons import mask_to_polygon
from carq_cli.labels.shapes import Shape, iter_shapes
from carq_cli.mask import Mask
from carq_cli.media.frames import open_source


def write_cvat_video(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write the tracks of `video`, except crowds, to the XML file `path`."""
    tracks = drop_crowd_tracks(video.tracks, on_warning)
    labels = {c.id: markup.quote_attribute(c.name) for c in video.categories}
    stored_video = markup.resize_to_stored_size(video)
    formatter = markup.ShapeAttributeFormatter(video)
    indices = [frame.index for frame in iter_labelled_frames(video)] or [0]
    step, stop = sparse_frames.compute_stride(indices), indices[-1]
    # A CVAT track has one shape type, so an object has a CVAT track for each (track id, tag).
    previous_shapes: dict[tuple[int, str], str] = {}
    cvat_tracks: dict[tuple[int, str], None] = {}
    with open_spool(path.parent) as spool:

        def append_shape(
            cvat_track: tuple[int, str], coordinates: str, index: int, outside: bool
        ) -> None:
            """Spool a key frame at frame `index` for `cvat_track`, which is (track id, XML tag)."""
            track_id, tag = cvat_track
            text = f'<{tag} frame="{index}" keyframe="1" outside="{outside:d}" {coordinates} '
            text += formatter.format_attributes(track_id, index)
            spool.append_bytes(cvat_track, f"{text}</{tag}>\n".encode())
            cvat_tracks[cvat_track] = None

        last_index = indices[0]
        for frame in iter_labelled_frames(stored_video):
            formatted = (
                (track_id, *_format_shape(shape))
                for track_id, shape in iter_shapes(frame)
                if track_id in tracks
            )
            current_shapes = {
                (track_id, tag): coordinates for track_id, tag, coordinates in formatted
            }
            # CVAT extends a shape until an `outside` key frame, which must be a frame of the
            # task, and so a multiple of `step` after the previous one.
            for cvat_track, coordinates in previous_shapes.items():
                if cvat_track not in current_shapes or frame.index > last_index + step:
                    append_shape(cvat_track, coordinates, last_index + step, outside=True)
            for cvat_track, coordinates in current_shapes.items():
                append_shape(cvat_track, coordinates, frame.index, outside=False)
            previous_shapes, last_index = current_shapes, frame.index
        if previous_shapes and _has_frame(video, last_index + step, on_warning):
            stop = last_index + step
            for cvat_track, coordinates in previous_shapes.items():
                append_shape(cvat_track, coordinates, stop, outside=True)
        task_xml = (
            f"<size>{(stop - indices[0]) // step + 1}</size><mode>interpolation</mode>"
            f"<start_frame>{indices[0]}</start_frame><stop_frame>{stop}</stop_frame>"
            f"<frame_filter>{f'step={step}' * (step > 1)}</frame_filter>"
        )
        # The frames are read back without names, so the footage's digest must not depend on them.
        unnamed = replace(video, frames=map_frames(video.frames, partial(replace, name=None)))
        with markup.open_document(unnamed, stored_video, path, task_xml, on_warning) as file:
            # CVAT renumbers tracks, but keeps their groups.
            spare_id, written_ids = max(tracks, default=0), set()
            for track_id, tag in sorted(cvat_tracks):
                spare_id += track_id in written_ids
                cvat_id = spare_id if track_id in written_ids else track_id
                file.write(
                    f'<track id="{cvat_id}" source="auto" '
                    f'label={labels[tracks[track_id].category_id]} group_id="{track_id}">\n'
                )
                file.writelines(chunk.decode() for chunk in spool.iter_chunks((track_id, tag)))
                file.write("</track>\n")
                written_ids.add(track_id)
    if indices[0] or step > 1 or stop > last_index:
        on_warning(
            f"the CVAT task needs all frames, or start {indices[0]}, stop {stop} and step {step}"
        )


def _format_shape(shape: Shape) -> tuple[str, str]:
    """Return the XML tag and coordinate attributes of `shape`. A mask becomes a polygon."""
    if not isinstance(shape, Mask):
        return markup.format_box_or_points(shape)
    points = ";".join(f"{x},{y}" for x, y in mask_to_polygon(shape).tolist())
    return "polygon", f'points="{points}"'


def _has_frame(video: Video, index: int, on_warning: WarningCallback) -> bool:
    """Return whether the footage has the frame `index`. CVAT rejects shapes beyond its end.

    Return False without decoding if the run had no `end` setting, and with a warning if the footage
    is missing.
    """
    settings = video.info.get("settings")
    if isinstance(settings, dict) and settings.get("end") is None:
        return False
    if video.source is None or not video.source.exists():
        on_warning("tracks on the last frame are left open; with the footage, carq can close them")
        return False
    return next(open_source(video.source).pictures(after=index - 1), None) is not None
