"""What CVAT's two XML dialects share: safe parsing, quoting, shapes and the `<meta>` element."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from carq_cli.annotations import Box, Point, Video
from carq_cli.attributes import OCCLUDED_KEY, get_attributes, is_occluded, list_attribute_keys
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats import schema
from carq_cli.sources import orientation
from carq_cli.storage.files import encode_json

STUFF_Z_ORDER = -100
"""The `z_order` that marks stuff. Unlike an attribute, every CVAT task preserves it."""
# `track_id` is declared but never written: it is the user's way to move a mask to another track.
DECLARED_ATTRIBUTES = {
    "track_id": ("text", ""),
    "score": ("text", "1"),
    "iscrowd": ("checkbox", "false"),
    "stuff": ("checkbox", "false"),
}

_CHUNK_CHARACTERS = 1 << 18
_ILLEGAL_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_TEXT_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"})
_ATTRIBUTE_ESCAPES = str.maketrans({'"': "&quot;", "\t": "&#9;", "\n": "&#10;"})


def iter_root_children(path: Path) -> Iterator[ElementTree.Element]:
    """Yield the root's children in the XML file `path`, with one in memory at a time.

    Raise `ValueError` for invalid XML, a DOCTYPE, or a root other than `<annotations>`.
    """
    parser: Any = ElementTree.XMLPullParser(["start", "end"])
    parents: list[ElementTree.Element] = []
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(_CHUNK_CHARACTERS).lstrip()
        # Only a DOCTYPE declares entities, which can expand to gigabytes or read other files.
        if "<!DOCTYPE" in text:
            raise ValueError("has a DOCTYPE, which CVAT never writes and carq does not read")
        try:
            while text:
                parser.feed(text)
                for event, element in parser.read_events():
                    if event == "start":
                        parents.append(element)
                    elif parents.pop() is not None and len(parents) == 1:
                        yield element
                        parents[0].remove(element)
                    if parents and parents[0].tag != "annotations":
                        raise ValueError("not CVAT XML, whose root is <annotations>")
                text = file.read(_CHUNK_CHARACTERS) if parents else ""
            parser.close()
        except ElementTree.ParseError as error:
            raise ValueError(f"not valid XML: {error}") from error


def escape_text(text: str) -> str:
    """Escape `text` as XML content. Characters that XML forbids become U+FFFD."""
    return _ILLEGAL_XML_CHARACTERS.sub("\ufffd", text).translate(_TEXT_ESCAPES)


def quote_attribute(text: str) -> str:
    """Escape `text` as an XML attribute value, with its double quotes."""
    return f'"{escape_text(text).translate(_ATTRIBUTE_ESCAPES)}"'


def resize_to_stored_size(video: Video) -> Video:
    """Resize `video` to its footage's stored size, since CVAT ignores the pixel aspect ratio."""
    if video.source and video.source.is_file():
        with suppress(CarqError):  # CVAT could not open unreadable footage either.
            display_size, stored_size = orientation.probe_sizes(video.source)
            if display_size == (video.width, video.height):
                return orientation.resize_labels(video, stored_size)
    return video


def format_box_or_points(shape: Box | tuple[Point, ...]) -> tuple[str, str]:
    """Return the XML tag and coordinate attributes of `shape`. Negative points are dropped."""
    if isinstance(shape, Box):
        return "box", 'xtl="{}" ytl="{}" xbr="{}" ybr="{}"'.format(*shape)
    return "points", 'points="{}"'.format(";".join(f"{x},{y}" for x, y, inside in shape if inside))


class ShapeAttributeFormatter:
    """Formats the XML between a shape's coordinates and its closing tag, for `video`."""

    def __init__(self, video: Video) -> None:
        self._tracks = video.tracks
        self._stuff_ids = {category.id for category in video.categories if not category.isthing}
        # CVAT carries an omitted value over from the previous key frame, so none is omitted.
        self._empty_values = {
            id: dict.fromkeys(list_attribute_keys([track]), "")
            for id, track in self._tracks.items()
        }

    def format_attributes(self, track_id: int, frame_index: int) -> str:
        """Return the XML for the shape of track `track_id` in the frame `frame_index`."""
        track = self._tracks[track_id]
        is_stuff = track.category_id in self._stuff_ids
        values = self._empty_values[track_id] | get_attributes(track, frame_index)
        occluded = values.get(OCCLUDED_KEY, "")
        if occluded in ("", "true"):  # The flag alone stores these.
            values.pop(OCCLUDED_KEY, None)
        return (
            f'occluded="{is_occluded(occluded):d}" z_order="{STUFF_Z_ORDER * is_stuff}">'
            f'<attribute name="score">{track.score}</attribute>'
            + '<attribute name="iscrowd">true</attribute>' * track.iscrowd
            + '<attribute name="stuff">true</attribute>' * is_stuff
            + "".join(
                f"<attribute name={quote_attribute(key)}>{escape_text(value)}</attribute>"
                for key, value in values.items()
            )
        )


def _format_labels(video: Video, keys: Sequence[str]) -> str:
    """Return a `<label>` for each class of `video`, declaring carq's attributes and `keys`."""
    mutable_keys = {item.key for track in video.tracks.values() for item in track.attribute_ranges}
    attributes = DECLARED_ATTRIBUTES | dict.fromkeys(keys, ("text", ""))
    attributes_xml = "".join(
        f"<attribute><name>{escape_text(key)}</name><mutable>{key in mutable_keys}</mutable>"
        f"<input_type>{input_type}</input_type>"
        f"<default_value>{default}</default_value><values>{default}</values></attribute>"
        for key, (input_type, default) in attributes.items()
    )
    return "".join(
        f"\n<label><name>{escape_text(category.name)}</name>"
        + (f"<color>{category.color}</color>" if category.color else "")
        + f"<attributes>{attributes_xml}</attributes></label>"
        for category in video.categories
    )


@contextmanager
def open_document(
    video: Video, stored_video: Video, path: Path, task_xml: str, on_warning: WarningCallback
) -> Iterator[IO[str]]:
    """Write the header for `video` to `path`, yield the file for its shapes, and close the root.

    `stored_video` is from `resize_to_stored_size`. `task_xml` gives the task's mode and frame
    range. `on_warning` receives the labels that the CVAT task must define.
    """
    keys = [key for key in list_attribute_keys(video.tracks.values()) if key != OCCLUDED_KEY]
    labels_xml = _format_labels(video, keys)
    video_header = schema.build_video_header(video)
    if confirmed_tracks := {f.index: sorted(f.confirmed) for f in video.frames if f.confirmed}:
        video_header["confirmed_tracks"] = confirmed_tracks
    carq_metadata = encode_json({**schema.build_file_header(video), "video": video_header}).decode()
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(
            '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
            f"<meta><task><name>{escape_text(video.name)}</name>{task_xml}"
            f"<original_size><width>{stored_video.width}</width>"
            f"<height>{stored_video.height}</height>"
            f"</original_size><labels>{labels_xml}\n</labels></task>\n"
            f"<carq>{escape_text(carq_metadata)}</carq></meta>\n"
        )
        yield file
        file.write("</annotations>\n")
    if label_names := [c.name for c in video.get_used_categories(video.tracks.values())]:
        on_warning(f"the CVAT task needs the labels {json.dumps(label_names, ensure_ascii=False)}")
    if keys:
        on_warning(f"its labels need the text attributes {json.dumps(keys, ensure_ascii=False)}")
