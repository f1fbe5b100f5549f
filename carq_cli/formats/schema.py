"""The schema that COCO's JSON dialects share, and the headers that carq adds to its files."""

import codecs
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import msgspec

from carq_cli.annotations import Category, Footage, Frame, Track, Video
from carq_cli.attributes import RESERVED_KEYS
from carq_cli.classes import parse_color
from carq_cli.labels import rle
from carq_cli.labels.builders import index_by_id, map_frames
from carq_cli.mask import Mask
from carq_cli.sources import provenance
from carq_cli.storage.files import check_relative_path, wrap_read_errors

VERSION = 3
"""Version 3 only adds optional keys, which a reader of version 2 would drop in an edit."""

Id = int | str
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Score = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]  # which rules out NaN
Flag = bool | float  # pandas writes 1.0


class Rle(msgspec.Struct, gc=False):
    """A COCO run-length mask. `size` is (height, width)."""

    size: tuple[int, int]
    counts: str | list[int]


Segmentation = Rle | list[list[float]] | None


class CategoryEntry(msgspec.Struct):
    id: int
    name: str
    isthing: Flag = True
    color: Any = None
    mots_class: Annotated[int, msgspec.Meta(ge=1, lt=2**20)] | None = None

    def to_category(self) -> Category:
        """Return the entry as a `Category`. A `color` that is not RGB or `#rrggbb` is ignored."""
        match self.color:
            case [int(red), int(green), int(blue)]:
                color = parse_color(f"{red:02x}{green:02x}{blue:02x}")
            case str(text):
                color = parse_color(text)
            case _:
                color = None
        return Category(self.id, self.name, bool(self.isthing), color, self.mots_class)


class VideoHeader(msgspec.Struct, kw_only=True):
    """A video's size and footage, and why it is incomplete if decoding stopped early."""

    name: str | None = None
    width: int | None = None
    height: int | None = None
    source: str | None = None
    source_digest: str | None = None
    incomplete: str | None = None
    max_removed_track_id: Index = 0
    confirmed_tracks: dict[Index, list[int]] = {}
    """`Frame.confirmed` by frame index, in the formats that have no field for it."""


class ListedVideoHeader(VideoHeader):
    """One entry of a file's `videos`."""

    id: Id


class ImageEntry(msgspec.Struct):
    """One entry of a file's `images`."""

    id: Id
    file_name: str
    width: int
    height: int
    video_id: Id | None = None
    frame_index: Index | None = None
    time: float | None = None

    def to_frame(self, position: int, masks: Mapping[int, Mask]) -> Frame:
        """Return a frame with `masks`, at index `position` if the entry has no `frame_index`."""
        name = check_relative_path(self.file_name)
        if self.frame_index is None:
            return Frame(position, masks, name=name)
        return Frame(self.frame_index, masks, self.time, name)


class AnyEntry(msgspec.Struct, gc=False):
    """The fields that identify the dialect of an annotation or a result."""

    image_id: Id | None = None
    video_id: Id | None = None
    file_name: str | None = None
    segments_info: msgspec.Raw = msgspec.Raw()
    annotations: msgspec.Raw = msgspec.Raw()


class AnyFile(msgspec.Struct):
    """The fields that identify the dialect of a file."""

    annotations: list[AnyEntry] | None = None
    categories: list[msgspec.Raw] | None = None
    images: list[msgspec.Raw] | None = None
    video: msgspec.Raw = msgspec.Raw()
    videos: msgspec.Raw = msgspec.Raw()
    shapes: msgspec.Raw = msgspec.Raw()

    @property
    def is_panoptic(self) -> bool:
        """Whether any annotation has `segments_info` or, as in VIPSeg, nested `annotations`."""
        return any(entry.segments_info or entry.annotations for entry in self.annotations or [])


class _VersionHeader(msgspec.Struct):
    format_version: int = 0


def load_document[T](path: Path, schema: type[T]) -> T:
    """Decode the JSON file `path` as `schema`.

    Raise `CarqError` if it is invalid, or if its `format_version` is above `VERSION`.
    """
    with wrap_read_errors(path):
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8)  # A str can take 4× the memory.
        if not text or text.isspace():
            raise ValueError("the file is empty")
        try:
            if re.match(rb"\s*{", text):
                check_version(
                    msgspec.json.decode(text, type=_VersionHeader, strict=False).format_version
                )
            return msgspec.json.decode(text, type=schema, strict=False)
        except msgspec.DecodeError as error:
            text.decode()  # Raises UnicodeDecodeError if the encoding is the cause.
            if not (match := re.fullmatch(r"(.*) \(byte (\d+)\)", str(error))):
                raise
            # Quote the text: a byte offset would not reveal a NaN, which `json.dump` writes.
            before, after = text[: int(match[2])].decode(), text[int(match[2]) :].decode()
            line_number, excerpt = before.count("\n") + 1, after[:20].partition("\n")[0]
            raise ValueError(f"{match[1]} on line {line_number}, at `{excerpt}`") from error


def probe_document(path: Path) -> AnyFile | list[AnyEntry]:
    """Decode only the fields of the JSON file `path` that identify its dialect."""
    schema: Any = AnyFile | list[AnyEntry]
    return load_document(path, schema)


def check_version(version: int) -> None:
    """Raise `ValueError` if a file's format `version` is above `VERSION`."""
    if version > VERSION:
        raise ValueError(f"format version {version} is newer than this carq reads; upgrade carq")


def check_segmentations(segmentations: Iterable[Segmentation]) -> dict[str, int]:
    """Validate the compressed RLEs in one batch, and return each valid string's pixel count."""
    return rle.check_counts_batch(entry.counts for entry in segmentations if isinstance(entry, Rle))


def to_mask(
    segmentation: Segmentation, height: int, width: int, pixel_counts: Mapping[str, int]
) -> Mask | None:
    """Convert an RLE or polygons to a mask of `height` × `width`, or to None if there is none.

    `pixel_counts`, from `check_segmentations`, lists the RLE strings already validated.
    """
    if not isinstance(segmentation, Rle):
        return rle.from_polygons(segmentation, height, width) if segmentation else None
    if segmentation.size != (height, width):
        rows, columns = segmentation.size
        raise ValueError(f"the mask is {columns}×{rows}, but the frame is {width}×{height}")
    return rle.from_counts(segmentation.counts, height, width, pixel_counts)


def to_categories(entries: Sequence[CategoryEntry]) -> dict[int, Category]:
    """Return the categories of `entries` by id. Raise `ValueError` for a duplicate id."""
    return index_by_id(((entry.id, entry.to_category()) for entry in entries), "category")


def to_attributes(values: Any) -> dict[str, str]:
    """Return the attributes in the JSON object `values`, without empty and reserved ones.

    A value that is not a string becomes its JSON text. Anything but an object has no attributes.
    """
    if not isinstance(values, dict):
        return {}
    return {
        key: value if isinstance(value, str) else msgspec.json.encode(value).decode()
        for key, value in values.items()
        if key and key not in RESERVED_KEYS and value not in ("", None)
    }


def to_video(
    header: VideoHeader,
    info: Any,
    categories: Mapping[int, Category],
    tracks: Mapping[int, Track],
    frames: Sequence[Frame],
) -> Video:
    """Build a video from its validated `header`, the file's `info`, and its contents."""
    height, width = header.height or 0, header.width or 0
    rle.check_image_size(height, width)
    if header.source and "\0" in header.source:
        raise ValueError(f"the source {header.source!r} is not a path")

    def add_confirmed_ids(frame: Frame) -> Frame:
        """Return `frame` with the tracks that `header` lists for it marked as confirmed."""
        ids = tracks.keys() & header.confirmed_tracks.get(frame.index, ())
        return replace(frame, confirmed=frame.confirmed | ids)

    if header.confirmed_tracks:
        frames = map_frames(frames, add_confirmed_ids)
    return Video(
        header.name or "video",
        width,
        height,
        list(categories.values()),
        tracks,
        frames,
        None,
        info if isinstance(info, dict) else {},
        header.incomplete,
        Footage(PureWindowsPath(header.source).name, header.source_digest)
        if header.source
        else None,
        max_removed_track_id=header.max_removed_track_id,
    )


def build_file_header(video: Video) -> dict[str, Any]:
    """Return the `format_version`, `info` and `categories` of a file that holds `video`."""
    return {
        "format_version": VERSION,
        "info": _strip_absolute_paths(video.info),
        "categories": [_build_category_entry(category) for category in video.categories],
    }


def _build_category_entry(category: Category) -> dict[str, Any]:
    """Return the JSON fields of `category`. Its color is red, green and blue, as in COCO."""
    entry = category.to_dict() | {"isthing": int(category.isthing)}
    if category.color:
        entry["color"] = list(bytes.fromhex(category.color[1:]))
    if category.mots_class:
        entry["mots_class"] = category.mots_class
    return entry


def _strip_absolute_paths(value: Any) -> Any:
    """Reduce each absolute path in `value` to its last component, as annotations get shared."""
    if isinstance(value, Mapping):
        return {key: _strip_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strip_absolute_paths(item) for item in value]
    if isinstance(value, str | Path) and PureWindowsPath(value).root:  # It parses both separators.
        return PureWindowsPath(value).name
    return value


def build_video_header(video: Video) -> dict[str, Any]:
    """Return the JSON fields of the `VideoHeader` for `video`, with its `length` in frames."""
    footage = provenance.describe_footage(video)
    return {
        "name": video.name,
        "width": video.width,
        "height": video.height,
        "length": len(video.frames),
        "source": footage and footage.name,
        "source_digest": footage and footage.digest,
        "incomplete": video.incomplete,
    } | ({"max_removed_track_id": video.max_removed_track_id} if video.max_removed_track_id else {})
