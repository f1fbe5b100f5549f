"""Records which tracks and frames each export of a result contained.

No format stores why a track or a frame is missing. With these records, `carq edit --labels`
distinguishes what a user deleted in another tool from what a filter dropped.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from carq_cli.annotations import Video
from carq_cli.results.history import EditHistory
from carq_cli.storage.files import METADATA_DIRECTORY, write_bytes_atomically
from carq_cli.storage.migrations import read_versioned_json

VERSION = 1
_DIRECTORY = METADATA_DIRECTORY / "exports"
_RESULT_FILE_NAME = "annotations.json"


class ExportRecord(msgspec.Struct, frozen=True):
    """The tracks and frames in one export."""

    track_ids: frozenset[int]
    frame_indices: frozenset[int] | None = None
    """None if the export held every labelled frame."""
    step_id: int = 0
    """The id of the last edit in the export, or 0 if there was none."""
    class_names: dict[str, str] = {}
    """With a class map or `--classes`: each class's name in the export, by its own name."""
    version: int = VERSION

    @classmethod
    def from_video(cls, video: Video, is_strided: bool) -> "ExportRecord":
        """Describe the exported `video`. Its frames are listed only if `is_strided`."""
        indices = frozenset(frame.index for frame in video.frames) if is_strided else None
        return cls(frozenset(video.tracks), indices)

    def has_frame(self, index: int) -> bool:
        """Return whether the export contained the frame `index`."""
        return self.frame_indices is None or index in self.frame_indices


def write_export_record(annotations: Path, record: ExportRecord) -> None:
    """Store `record` beside `annotations`, if that is a result. Equal records share a file."""
    if annotations.name != _RESULT_FILE_NAME:
        return
    if steps := EditHistory(annotations).get_stacks()[0]:
        record = msgspec.structs.replace(record, step_id=steps[-1].id)
    content = msgspec.json.encode(record, order="deterministic")
    path = annotations.resolve().parent / _DIRECTORY / hashlib.sha256(content).hexdigest()[:16]
    # A read-only result can be exported too.
    with suppress(OSError):
        write_bytes_atomically(path.with_suffix(".json"), content)


def read_export_records(annotations: Path) -> list[ExportRecord]:
    """Return the records of all exports of `annotations`, if that file is a result."""
    if annotations.name != _RESULT_FILE_NAME:
        return []
    paths = sorted((annotations.resolve().parent / _DIRECTORY).glob("[!.]*.json"))
    return [read_versioned_json(path, ExportRecord, VERSION) for path in paths]
