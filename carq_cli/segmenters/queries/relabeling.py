"""Applying the tracker's corrections of ids to frames that were already annotated."""

from collections.abc import Sequence
from dataclasses import replace

from carq_cli.annotations import Frame
from carq_cli.segmenters import FrameReader, remap_frame_ids
from carq_cli.segmenters.queries.interpolation import KeyFrame
from carq_cli.tracking.correction import IdExchange


def relabel_frames(
    frames: Sequence[Frame], read_frame: FrameReader, exchange: IdExchange
) -> list[Frame]:
    """Return `frames`, which include the latest one, and earlier ones that `exchange` changes."""
    revised = {frame.index: frame for frame in frames}
    for index in range(exchange.first_index, max(revised) + 1):
        frame = revised.get(index) or read_frame(index)
        if frame and not exchange.new_ids.keys().isdisjoint(frame.masks):
            id_mapping = {id: [exchange.new_ids.get(id, id)] for id in frame.masks}
            revised[index] = remap_frame_ids(frame, id_mapping)
    return list(revised.values())


def relabel_keyframe(keyframe: KeyFrame, exchange: IdExchange) -> KeyFrame:
    """Return `keyframe`, which is the latest one, with the ids of `exchange`."""
    new_ids = exchange.new_ids
    return replace(
        keyframe,
        claims=[replace(mask, id=new_ids.get(mask.id, mask.id)) for mask in keyframe.claims],
    )
