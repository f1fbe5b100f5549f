"""Queries on the tracks of a video or a frame."""

from carq_cli.annotations import Category, Frame, Video

SPLIT_CONFIDENCE = 1.0
"""A split gives both parts a link with this confidence, at the first frame of the later part."""


def get_object_ids(frame: Frame) -> set[int]:
    """Return the ids of the tracks that have a mask, a box or clicks in `frame`."""
    return {*frame.masks, *frame.boxes, *frame.points}


def get_track_categories(video: Video) -> dict[int, Category]:
    """Return the category of each track of `video`, by track id."""
    categories = {category.id: category for category in video.categories}
    return {id: categories[track.category_id] for id, track in video.tracks.items()}


def get_stuff_ids(video: Video) -> set[int]:
    """Return the ids of the tracks of `video` whose category is stuff."""
    return {id for id, category in get_track_categories(video).items() if not category.isthing}
