"""Writes COCO-video in one pass over the frames, with one block of them in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.json import encode

from carq_cli.annotations import Frame, Track, Video
from carq_cli.errors import WarningCallback
from carq_cli.formats import schema
from carq_cli.formats.spool import SpooledJsonLists, open_spool
from carq_cli.labels import filenames
from carq_cli.mask import Mask, compute_mask_areas, compute_mask_boxes
from carq_cli.storage.files import encode_json

MAX_SINGLE_PART_FRAMES = 2000
"""A video of more frames is written in parts."""
FRAMES_PER_PART = 200
"""Shorter parts pad each track with fewer nulls, and decode faster on random access."""
_FRAMES_PER_BLOCK = 100


def write_coco_video(video: Video, path: Path, on_warning: WarningCallback) -> None:
    """Write `video` to the COCO-video file `path`, in parts if it is long."""
    length, frames = len(video.frames), iter(video.frames)
    is_multipart = length > MAX_SINGLE_PART_FRAMES
    starts = range(0, length, FRAMES_PER_PART) if is_multipart else [0]
    video_header, directory = schema.build_video_header(video), filenames.get_directory_name(video)
    written_ids: set[int] = set()
    annotation_count = 0
    with open_spool(path.parent) as annotations, path.open("wb") as file:
        file.write(encode_json(schema.build_file_header(video))[:-1] + b',\n"videos":[')
        for part_id, start in enumerate(starts, 1):
            part_length = min(FRAMES_PER_PART, length - start) if is_multipart else length
            with open_spool(path.parent) as spool:
                # TrackEval takes a video's name from the directory of its first file.
                part_directory = f"{directory}_part{part_id:04d}" if is_multipart else directory
                part = _PartEncoder(video, part_directory, part_length, SpooledJsonLists(spool))
                part.add_frames(islice(frames, part_length))
                fields = {"id": part_id, **video_header, "length": part_length}
                fields |= {"part_of": 1} if is_multipart else {}
                if part_id == 1 and video.deleted_tracks:
                    fields["deleted_tracks"] = _build_deleted_tracks(video)
                file.write(b",\n" * (part_id > 1))
                file.writelines(part.encode_video_entry(fields))
                ids = part.track_ids & video.tracks.keys()
                if start == starts[-1]:  # Tracks with no frames go in the last part.
                    ids |= video.tracks.keys() - written_ids
                for id in sorted(ids) if is_multipart else video.tracks:
                    annotation_count += 1
                    fields = (
                        {"id": annotation_count, "track_id": id} if is_multipart else {"id": id}
                    )
                    fields |= {
                        "video_id": part_id,
                        **_build_track_fields(video.tracks[id], id not in written_ids),
                    }
                    annotations.append_bytes("", b",\n" if annotation_count > 1 else b"\n")
                    for chunk in part.encode_track_entry(id, fields):
                        annotations.append_bytes("", chunk)
                written_ids |= ids
        file.write(b'],\n"annotations":[')
        file.writelines(annotations.iter_chunks(""))
        file.write(b"]}\n")


def _build_deleted_tracks(video: Video) -> dict[int, dict[str, Any]]:
    """Return the JSON of `video.deleted_tracks`."""
    return {
        id: asdict(track) | {"masks": {index: mask.rle for index, mask in track.masks.items()}}
        for id, track in video.deleted_tracks.items()
    }


def _build_track_fields(track: Track, is_first_part: bool) -> dict[str, Any]:
    """Return the JSON fields of `track`. Only its first part has the lists, which can be long."""
    ranges = [item._asdict() for item in track.attribute_ranges] if is_first_part else []
    links = track.links if is_first_part and track.links else None
    optional_fields = {
        "runner_up": track.runner_up,
        "links": links,
        "occlusion_rate": track.occlusion,
        "layer": track.layer or None,
        "attributes": dict(track.attributes) or None,
        "attribute_ranges": ranges or None,
    }
    return {
        "category_id": track.category_id,
        "score": float(track.score),
        "iscrowd": int(track.iscrowd),
        **{key: value for key, value in optional_fields.items() if value is not None},
    }


class _PartEncoder:
    """Transposes the frames of one `videos` entry into per-frame lists for it and its tracks."""

    def __init__(self, video: Video, directory: str, length: int, lists: SpooledJsonLists) -> None:
        self._video, self._directory, self._length, self._lists = video, directory, length, lists
        self._sparse_fields: dict[int, dict[str, Any]] = defaultdict(dict)
        self._has_frame_names = self._has_unlabelled_frames = False
        self.track_ids: set[int] = set()

    def add_frames(self, frames: Iterator[Frame]) -> None:
        """Consume the part's `frames`, one block at a time."""
        for start in range(0, self._length, _FRAMES_PER_BLOCK):
            block = list(islice(frames, _FRAMES_PER_BLOCK))
            self._append_frame_columns(start, block)
            masks: dict[int, dict[int, Mask]] = defaultdict(dict)
            scores: dict[int, dict[int, float]] = defaultdict(dict)
            track_boxes: dict[int, dict[int, list[float]]] = defaultdict(dict)
            for position, frame in enumerate(block, start):
                for id, mask in frame.masks.items():
                    masks[id][position] = mask
                for id, score in frame.scores.items():
                    scores[id][position] = float(score)
                for id, box in frame.boxes.items():
                    track_boxes[id][position] = [*map(float, box.xywh)]
                self._add_sparse_fields(frame)
            for id, track_masks in masks.items():
                rles = {position: mask.rle for position, mask in track_masks.items()}
                areas = compute_mask_areas(track_masks.values())
                boxes = compute_mask_boxes(track_masks.values()).tolist()
                self._append_values((id, "segmentations"), rles)
                self._append_values((id, "areas"), dict(zip(track_masks, areas, strict=True)))
                track_boxes[id].update(zip(track_masks, boxes, strict=True))
            for key, tracks in ("bboxes", track_boxes), ("scores", scores):
                for id, values in tracks.items():
                    self._append_values((id, key), values)
            self.track_ids.update(masks, scores, self._sparse_fields)

    def encode_video_entry(self, fields: dict[str, Any]) -> Iterator[bytes]:
        """Yield the JSON of the `videos` entry in chunks: `fields`, then the frame lists."""
        keys = ["file_names", "frame_indices", "frame_times"]
        keys += ["frame_names"] * self._has_frame_names
        keys += ["frame_labelled"] * self._has_unlabelled_frames
        return self._encode_entry(None, fields, keys)

    def encode_track_entry(self, id: int, fields: dict[str, Any]) -> Iterator[bytes]:
        """Yield the JSON of track `id` in chunks: `fields`, then its per-frame lists."""
        size = {"width": self._video.width, "height": self._video.height, "length": self._length}
        keys = ["segmentations", "bboxes", "areas"] + ["scores"] * ((id, "scores") in self._lists)
        return self._encode_entry(id, fields | size | self._sparse_fields.get(id, {}), keys)

    def _encode_entry(
        self, id: int | None, fields: dict[str, Any], keys: list[str]
    ) -> Iterator[bytes]:
        """Yield a JSON object in chunks: `fields`, then the spooled lists named `keys`.

        The lists are those of track `id`, or of the `videos` entry if `id` is None.
        """
        yield encode_json(fields)[:-1]
        for key in keys:
            yield b',"%b":' % key.encode()
            yield from self._lists.iter_chunks((id, key), self._length)
        yield b"}"

    def _append_frame_columns(self, start: int, block: Sequence[Frame]) -> None:
        """Spool the names, indices, times and labelled flags of `block`, from position `start`."""
        prefix = f"{filenames.get_directory_name(self._video)}/"
        files = (
            filenames.get_image_name(self._video, frame).removeprefix(prefix) for frame in block
        )
        columns: dict[str, list[Any]] = {
            "file_names": [f"{self._directory}/{file}" for file in files],
            "frame_indices": [int(frame.index) for frame in block],
            "frame_times": [frame.time for frame in block],
            "frame_names": [frame.name for frame in block],
            "frame_labelled": [frame.labelled for frame in block],
        }
        for key, values in columns.items():
            self._lists.append_values((None, key), start, encode_json(values)[1:-1], len(block))
        self._has_frame_names |= any(frame.name is not None for frame in block)
        self._has_unlabelled_frames |= not all(frame.labelled for frame in block)

    def _add_sparse_fields(self, frame: Frame) -> None:
        """Collect the confirmations, boxes, points and covered masks of `frame`, by track id."""
        index = int(frame.index)
        for id in frame.confirmed:
            self._sparse_fields[id].setdefault("confirmed_frames", []).append(index)
        for id, box in frame.boxes.items():
            self._sparse_fields[id].setdefault("given_boxes", {})[index] = list(map(float, box))
        for id, points in frame.points.items():
            clicks = [[float(x), float(y), bool(inside)] for x, y, inside in points]
            self._sparse_fields[id].setdefault("given_points", {})[index] = clicks
        for id, mask in frame.covered.items():
            self._sparse_fields[id].setdefault("covered", {})[index] = mask.rle

    def _append_values(self, key: tuple[int, str], values: Mapping[int, Any]) -> None:
        """Append `values`, keyed by frame position, to the list `key`: (track id, field name)."""
        span = range(min(values), max(values) + 1)
        self._lists.append_values(
            key, span.start, encode([*map(values.get, span)])[1:-1], len(span)
        )
