"""A result directory's record: its input, its settings and the files that carq wrote in it."""

from collections import Counter
from pathlib import Path, PurePath
from typing import Any, Self

import msgspec

from carq_cli.annotations import Video
from carq_cli.errors import CarqError
from carq_cli.media.images import list_input_files
from carq_cli.storage.digests import compute_files_digest, compute_stat_digest
from carq_cli.storage.files import write_bytes_atomically
from carq_cli.storage.migrations import migrate_record, read_versioned_json

VERSION = 2


class ResultRecord(msgspec.Struct):
    """The contents of `.carq/record.json`. The field names are stored keys."""

    version: int
    input: str
    """The input's absolute path, percent-encoded. Empty for a pipe."""
    route: str
    """The input's path relative to the result directory, valid when both are moved together."""
    job: str = ""
    """The id of the job that started this result, or empty if none has."""
    by_hand: bool = False
    """Whether the result was created empty, without a model."""
    input_stamp: str = ""
    input_digest: str = ""
    labels_digest: str = ""
    model_stamp: str = ""
    model_fingerprint: str = ""
    """Empty if no model ran, or if the record was migrated from version 1."""
    settings: dict[str, Any] = {}
    incomplete: str | None = None
    frames: int = 0
    classes: dict[str, int] = {}
    stuff: list[str] | None = None
    files: dict[str, list[str]] = {}
    """Relative paths by format. A file is listed before it is published, so none is untracked."""
    digests: dict[str, str] = {}
    """By format, the digest of its files as written, where that is known."""
    revision: int = 0
    """The edit history revision that the summary and the other formats include."""

    @property
    def is_summary_outdated(self) -> bool:
        """Whether `classes` may include stuff, as in version 1. Only annotations.json has the stuff
        flags that `update_summary` needs, so the record's migration cannot separate them."""
        return self.stuff is None and self.settings.get("task") == "vps"

    def record_input(self, input: Path) -> None:
        """Store the stat digest and the content digest of `input`."""
        files = list_input_files(input)
        self.input_stamp, self.input_digest = (
            compute_stat_digest(files),
            compute_files_digest(files),
        )

    def has_input_changed(self, input: Path) -> bool:
        """Return whether `input` has changed. It is read only if its stat digest differs."""
        files = list_input_files(input)
        return (
            compute_stat_digest(files) != self.input_stamp
            and compute_files_digest(files) != self.input_digest
        )

    def update_summary(self, video: Video) -> None:
        """Set the frame count, the track count of each class and the stuff names from `video`."""
        categories = {category.id: category for category in video.categories}
        track_categories = [categories[track.category_id] for track in video.tracks.values()]
        self.frames = len(video.frames)
        self.classes = dict(
            Counter(
                category.name for category in track_categories if category.isthing
            ).most_common()
        )
        self.stuff = list(
            dict.fromkeys(category.name for category in track_categories if not category.isthing)
        )

    def copy_for_subdirectory(self) -> Self:
        """Return the record for a subdirectory that holds only the annotations."""
        return msgspec.structs.replace(self, route=self.route and f"../{self.route}", files={})


def read_record(path: Path) -> ResultRecord | None:
    """Read the record at `path`, or return None if there is none."""
    if not path.exists():
        return None
    record = read_versioned_json(path, ResultRecord, VERSION, migrate_record)
    # --overwrite deletes these, and a result directory is untrusted input.
    for name in (PurePath(name) for names in record.files.values() for name in names):
        if name.anchor or ".." in name.parts:
            raise CarqError(f"{path}: lists {name}, which is outside its directory")
    return record


def write_record(record: ResultRecord, path: Path) -> None:
    """Write `record` to `path` atomically."""
    write_bytes_atomically(path, msgspec.json.encode(record))
