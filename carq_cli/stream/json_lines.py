"""Encodes annotations as the JSON lines of `--stream`."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from carq_cli.annotations import Category, Frame, Video
from carq_cli.segmenters import Step

if TYPE_CHECKING:
    from carq_cli.stream.driver import Driver, IdMapping

JsonLine = dict[str, Any]
"""Holds only JSON-serializable values."""


class JsonLineEncoder:
    """Encodes the frames of one video, whose classes are `categories`."""

    def __init__(self, categories: Iterable[Category]) -> None:
        self._class_names = {category.id: category.name for category in categories}
        self._seen_ids: set[int] = set()

    def encode_step(self, step: Step, new_indices: set[int]) -> Iterator[JsonLine]:
        """Yield a line for each frame of `step`; those not in `new_indices` are `revised`."""
        for frame in step.frames:
            yield self._encode_frame(
                "frame" if frame.index in new_indices else "revised", frame, step.classes
            )

    def encode_journal(self, driver: "Driver") -> Iterator[JsonLine]:
        """Yield a line for each frame that an interrupted run left in the journal of `driver`."""
        if not driver.frame_count:
            return
        final_tracks = driver.segmenter.finalize_tracks(deepcopy(driver.state))
        classes = {
            id: final_tracks.tracks[ids[0]].category_id
            for id, ids in final_tracks.id_mapping.items()
            if ids
        }
        for index in driver.journal.list_frame_indices():
            if frame := driver.journal.read_frame(index):
                yield self._encode_frame("frame", frame, classes)

    def encode_video(self, video: Video) -> Iterator[JsonLine]:
        """Yield a line for each frame of the finished `video`."""
        classes = {id: track.category_id for id, track in video.tracks.items()}
        return (self._encode_frame("frame", frame, classes) for frame in video.frames)

    def encode_summary(self, video: Video, id_mapping: "IdMapping") -> JsonLine:
        """Return the last line: the tracks of `video`, and each streamed id's final id.

        An id that `id_mapping` drops maps to None.
        """
        tracks = [
            {"id": id, "class": self._class_names[track.category_id], "score": float(track.score)}
            for id, track in video.tracks.items()
        ]
        ids = {str(id): next(iter(id_mapping.get(id, ())), None) for id in sorted(self._seen_ids)}
        return {"ids": ids, "tracks": tracks}

    def _encode_frame(self, key: str, frame: Frame, classes: Mapping[int, int]) -> JsonLine:
        """Return the line of `frame`, with its index under `key`. `classes` is `Step.classes`."""
        self._seen_ids.update(frame.masks)
        objects = [
            {
                "id": id,
                "class": self._class_names.get(classes[id]) if id in classes else None,
                "score": float(frame.scores[id]) if id in frame.scores else None,
                "bbox": list(mask.box),
                "area": mask.area,
                "segmentation": mask.rle,
            }
            for id, mask in frame.masks.items()
        ]
        return {key: frame.index, "time": frame.time, "objects": objects}
