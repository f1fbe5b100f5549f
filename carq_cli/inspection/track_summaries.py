"""A summary of each track: the frames in which it is visible, and those that are confirmed."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

from carq_cli.annotations import Video
from carq_cli.formats.coco_video.frame_decoding import MultipartFrames, get_frame_columns
from carq_cli.inspection.lookup import get_object_ids, get_track_categories


@dataclass(frozen=True)
class TrackSummary:
    id: int
    name: str
    """The class name."""
    score: float
    runs: list[tuple[int, int]]
    """The first and last index of each run of consecutive frames in which the track is visible."""
    frames: int
    """The number of frames in which the track is visible."""
    confirmed: list[int]
    """The indices of the frames in which its mask or its absence is confirmed."""

    @property
    def gaps(self) -> list[tuple[int, int]]:
        """The first and last frame index of each gap between two runs."""
        return [(before[1] + 1, after[0] - 1) for before, after in pairwise(self.runs)]


def summarise(video: Video, ids: Collection[int] | None = None) -> dict[int, TrackSummary]:
    """Return a summary by id of each track of `video`, or of those in `ids`.

    An unlabelled frame does not interrupt a run.
    """
    requested_ids = set(video.tracks) if ids is None else video.tracks.keys() & ids
    positions: dict[int, list[int]] = {id: [] for id in requested_ids}
    confirmed: dict[int, list[int]] = {id: [] for id in requested_ids}
    if isinstance(frames := video.frames, MultipartFrames):
        for id, part_positions, part_confirmed in frames.iter_track_parts():
            if id in requested_ids:
                positions[id] += part_positions
                confirmed[id] += part_confirmed
    else:
        frames = list(frames)
        for position, frame in enumerate(frames):
            if frame.boxes or frame.points or not requested_ids.isdisjoint(frame.masks):
                for id in requested_ids & get_object_ids(frame):
                    positions[id].append(position)
            for id in frame.confirmed and requested_ids & frame.confirmed:
                confirmed[id].append(frame.index)
    columns, classes = get_frame_columns(frames), get_track_categories(video)
    ranks = [0, *accumulate(columns.labelled)]
    return {
        id: TrackSummary(
            id,
            classes[id].name,
            track.score,
            _find_runs(positions[id], ranks, columns.indices),
            len(positions[id]),
            confirmed[id],
        )
        for id, track in video.tracks.items()
        if id in requested_ids
    }


def _find_runs(positions: list[int], ranks: list[int], indices: list[int]) -> list[tuple[int, int]]:
    """Return the first and last frame index of each run in the ascending `positions`.

    By position, `ranks` counts the earlier labelled frames, and `indices` holds the frame's index.
    """
    gaps = [(a, b) for a, b in pairwise(positions) if ranks[b] > ranks[a + 1]]
    bounds = [indices[p] for p in chain(positions[:1], *gaps, positions[-1:])]
    return list(zip(bounds[::2], bounds[1::2], strict=True))
