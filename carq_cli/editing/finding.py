"""Adds the other objects that look like one of a result's tracks."""

from collections.abc import Sequence
from dataclasses import replace

from carq_cli.annotations import Video
from carq_cli.editing.lookup import get_track
from carq_cli.editing.prediction_merging import combine
from carq_cli.editing.spreader import Spreader, open_footage
from carq_cli.errors import CarqError
from carq_cli.inspection.lookup import get_track_categories
from carq_cli.mask import Mask
from carq_cli.segmenters.examples.collection import (
    ExampleSet,
    load_samples,
    sample_deleted_objects,
    sample_objects,
)


def find_similar(video: Video, id: int, spreader: Spreader) -> Video:
    """Return `video` with a new track, of the same class, for each object like track `id`.

    Objects that have a track get no second one, and deleted ones are negative examples.
    """
    get_track(video, id)
    category = get_track_categories(video)[id]
    if not (samples := sample_objects([video], [id])):
        raise CarqError(f"{video.name}: track {id} is stuff, a crowd or hidden, so is no example")
    open_footage(video)  # Raises if it has moved.
    labelled = [
        *((category.id, sample) for sample in samples),
        *((None, sample) for sample in sample_deleted_objects([video])),
    ]
    example_set = ExampleSet([category], load_samples(labelled, video.name))
    class_ids = {i for i, track in video.tracks.items() if track.category_id == category.id}
    known_masks: dict[int, Sequence[Mask]] = {
        frame.index: [mask for i, mask in frame.masks.items() if i in class_ids]
        for frame in video.frames
        if frame.labelled
    }
    tracks, frames = spreader.find_objects(video, id, example_set, known_masks)
    if not tracks:
        return video
    found = replace(video, categories=[category], tracks=tracks, frames=frames)
    return combine(video, found, allow_nested=True)
