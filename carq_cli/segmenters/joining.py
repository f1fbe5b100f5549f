"""Joins two tracks where propagation carried an object from one into the other."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from carq_cli.annotations import Frame
from carq_cli.segmenters import FinalTracks

MIN_LINK_IOU = 0.5
"""The IoU at which a propagated mask has run into another track's."""
MAX_SHARED_FRAMES = 2
"""Tracks visible together in more frames are two objects. One behind a pole shows on both sides."""


class TrackLink(NamedTuple):
    iou: float
    frame_index: int
    ids: tuple[int, int]
    """Provisional."""


def select_links(links: Collection[TrackLink], frames: Iterable[Frame]) -> list[TrackLink]:
    """Return the `links` whose tracks are not visible together in `frames`, highest IoU first."""
    ids, visible = {id for link in links for id in link.ids}, defaultdict[int, set[int]](set)
    for frame in frames if links else ():
        for id in ids & frame.masks.keys():
            visible[id].add(frame.index)
    selected = []
    for link in sorted(links, reverse=True):
        first, second = (visible[id] for id in link.ids)
        if first is not second and len(first & second) <= MAX_SHARED_FRAMES:
            first |= second
            visible.update({id: first for id, indices in visible.items() if indices is second})
            selected.append(link)
    return selected


def join_tracks(
    identities: FinalTracks, links: Sequence[TrackLink], visible_ids: Collection[int]
) -> FinalTracks:
    """Merge the later track of each link into the earlier, and renumber the tracks from 1.

    A track is dropped unless one of its provisional ids is in `visible_ids`.
    """
    tracks = dict(identities.tracks)
    track_ids = {id: track_id for id, (track_id,) in identities.id_mapping.items()}
    for iou, frame_index, ids in links:
        kept, removed = sorted(track_ids[id] for id in ids)
        first, second = tracks[kept], tracks.pop(removed)
        merged_links = tuple(sorted([*first.links, *second.links, (frame_index, iou)]))
        tracks[kept] = replace(first, score=max(first.score, second.score), links=merged_links)
        track_ids = {id: kept if old == removed else old for id, old in track_ids.items()}
    remaining = sorted({track_id for id, track_id in track_ids.items() if id in visible_ids})
    new_ids = {old: new for new, old in enumerate(remaining, 1)}
    return FinalTracks(
        {new: replace(tracks[old], id=new) for old, new in new_ids.items()},
        {id: [new_ids[old]] for id, old in track_ids.items() if old in new_ids},
    )
