"""The edits that change a track's position in the layer order."""

from dataclasses import replace

from msgspec import structs

from carq_cli.annotations import Video
from carq_cli.editing.layers import LayerOrder, get_whole_mask, insert_mask
from carq_cli.editing.lookup import find_track_positions, get_track
from carq_cli.editing.mask_operations import find_overlapping_ids
from carq_cli.labels.builders import get_whole_masks
from carq_cli.results.changes import get_entry


def raise_track(video: Video, id: int) -> Video:
    """Return `video` with track `id` above every other track, in all frames."""
    return _set_layer(video, id, max(_list_other_layers(video, id), default=0) + 1)


def lower_track(video: Video, id: int) -> Video:
    """Return `video` with track `id` beneath every other track, in all frames."""
    return _set_layer(video, id, min(_list_other_layers(video, id), default=0) - 1)


def _list_other_layers(video: Video, id: int) -> list[int]:
    return [track.layer for track in video.tracks.values() if track.id != id]


def _set_layer(video: Video, id: int, layer: int) -> Video:
    """Return `video` with track `id` in `layer`, and the frames where it overlaps flattened."""
    video = replace(video, tracks={**video.tracks, id: replace(get_track(video, id), layer=layer)})
    frames, order = list(video.frames), LayerOrder.from_video(video)
    for position in find_track_positions(video, id):
        frame = frames[position]
        mask = get_whole_mask(frame, id)
        if len(find_overlapping_ids(mask, get_whole_masks(frame))) > 1:
            entry = structs.replace(get_entry(frame, id), mask=mask, covered=None)
            frames[position] = insert_mask(frame, id, entry, order)
    return replace(video, frames=frames)
