"""Resolves the track ids and frame indices that an edit names, with errors for the user.

A frame's *index* is its number in the source. Its *position* is its offset in `video.frames`.
"""

import re
from bisect import bisect_left

from carq_cli.annotations import Track, Video
from carq_cli.errors import CarqError
from carq_cli.results.changes import find_frame_position

_UNSTORABLE_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
"""Those that XML or UTF-8 would not preserve."""


def get_track(video: Video, id: int) -> Track:
    """Return track `id` of `video`, or raise `CarqError`."""
    if id not in video.tracks:
        raise CarqError(f"{video.name}: there is no track {id}; `carq info` lists the tracks")
    return video.tracks[id]


def get_frame_position(video: Video, index: int) -> int:
    """Return the position in `video.frames` of source frame `index`, or raise `CarqError`."""
    if (position := find_frame_position(video, index)) is not None:
        return position
    position = bisect_left(video.frames, index, key=lambda frame: frame.index)
    neighbors = video.frames[max(position - 1, 0) : position + 1]
    nearest = " or ".join(str(frame.index) for frame in neighbors)
    raise CarqError(f"{video.name}: frame {index} is not in the result; the nearest is {nearest}")


def find_track_positions(video: Video, id: int) -> list[int]:
    """Return the positions in `video.frames` that have a shape or confirmation for track `id`."""
    return [
        position
        for position, f in enumerate(video.frames)
        if id in f.masks or id in f.confirmed or id in f.covered or id in f.boxes or id in f.points
    ]


def get_next_track_id(video: Video) -> int:
    """Return the id that the next new track of `video` gets. No track has had it."""
    return max([video.max_removed_track_id, *video.tracks]) + 1


def check_same_size(video: Video, labels: Video) -> None:
    """Raise `CarqError` unless `labels` has the frame size of `video`."""
    if (labels.width, labels.height) != (video.width, video.height):
        raise CarqError(
            f"{video.name}: is {video.width}×{video.height}, "
            f"but {labels.name}'s labels are for {labels.width}×{labels.height}"
        )


def check_storable_text(video: Video, text: str, subject: str) -> None:
    """Raise `CarqError`, naming `video` and `subject`, if a label file cannot store `text`."""
    if match := _UNSTORABLE_CHARACTERS.search(text):
        raise CarqError(f"{video.name}: {subject} cannot contain the character {match[0]!a}")
