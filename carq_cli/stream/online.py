"""Tracks a source that is read once, and yields each frame once, without a journal."""

from collections import deque
from collections.abc import Generator, Mapping
from contextlib import closing

from carq_cli.annotations import Frame, TrackedFrame
from carq_cli.media.source import FrameSource
from carq_cli.segmenters import read_no_frame, remap_frame_ids
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator


def track_online(
    source: FrameSource, settings: Settings, device: str
) -> Generator[TrackedFrame, None, None]:
    """Annotate the non-seekable `source` with `settings` on `device`, and yield frames in order.

    A frame is buffered only while one of its objects may still receive the id of a lost track.
    """
    segmenter = Annotator(settings, device).segmenter
    state = segmenter.create_state(source)
    category_names = {category.id: category.name for category in segmenter.categories}
    buffered: deque[TrackedFrame] = deque()
    # With no earlier frame to read, the segmenter revises none.
    with closing(segmenter.run_steps(source, state, read_no_frame)) as steps:
        for step in steps:
            classes = {
                id: category_names[category_id]
                for id, category_id in step.classes.items()
                if category_id in category_names and id not in step.tentative_ids
            }
            for frame in sorted(step.frames, key=lambda frame: frame.index):
                buffered.append(_convert_frame(frame, classes, {}))
            buffered = deque(_convert_frame(x, x.classes, step.merged_ids) for x in buffered)
            while buffered and step.unlinked_ids.isdisjoint(buffered[0].masks):
                yield buffered.popleft()
    if buffered:  # The end of the video decides the remaining links.
        id_mapping = segmenter.finalize_tracks(state).id_mapping
        first_ids = {finals[0]: id for id, finals in sorted(id_mapping.items(), reverse=True)}
        merged_ids = {id: first_ids[finals[0]] for id, finals in id_mapping.items()}
        yield from (_convert_frame(frame, frame.classes, merged_ids) for frame in buffered)


def _convert_frame(
    frame: Frame | TrackedFrame, classes: Mapping[int, str], merged_ids: Mapping[int, int]
) -> TrackedFrame:
    """Return the objects of `frame` whose ids are in `classes`, with `merged_ids` applied."""
    id_mapping = {id: [merged_ids.get(id, id)] for id in frame.masks if id in classes}
    remapped = remap_frame_ids(Frame(frame.index, frame.masks, scores=frame.scores), id_mapping)
    return TrackedFrame(
        frame.index,
        frame.time or 0.0,
        dict(remapped.masks),
        {new_id: classes[id] for id, (new_id,) in id_mapping.items()},
        dict(remapped.scores),
    )
