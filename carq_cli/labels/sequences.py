"""Groups image names into frame sequences, for formats that do not list their videos."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

from carq_cli.media.ordering import argsort_stems

_UPLOAD_PREFIX = re.compile(r"^(?:[0-9a-f]{8}(?:-|__))+(?![0-9a-f]{4}-[0-9a-f]{4}-)")
ROBOFLOW_SUFFIX = re.compile(r"_(?:jpe?g|png)\.rf\.\w+$")
_FIELD = re.compile(
    r"(?P<hash>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![0-9a-z])(?=[0-9a-f]*\d[a-f])[0-9a-f]{8,}(?![0-9a-z]))"
    r"|(?P<clock>(?:(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d[-_ tT]?|(?=\d\d[-:.h]\d\d[-:.m]))"
    r"(?P<hour>[0-2]\d)[-_:.h]?(?P<minute>[0-5]\d)[-_:.m]?(?P<second>[0-5]\d)"
    r"|(?P<epoch>1\d{9}))(?!\d)(?:\.\d+)?"
    r"|\d+(?:\.\d+)?"
)
"""A part of a stem that may vary: a UUID or hash, a clock time, or a number."""
_MAX_FRAME_INTERVAL_SECONDS = 5
"""Clock times that are closer than this are times of frames, not start times of two videos."""


class FrameSequence(NamedTuple):
    """The names that form one video."""

    name: str
    """The text that the names share around the frame number, without the word `frame`."""
    indices: list[int]
    """Indices into the list of names, in frame order."""
    is_numbered: bool
    """False for the names of a directory that have no number. These keep their given order."""


def split_sequences(names: Sequence[str]) -> list[FrameSequence]:
    """Group the `names` that are in one directory and differ only in their frame number."""
    stems = _get_original_stems(names)
    fields = [list(_FIELD.finditer(stem)) for stem in stems]
    templates: dict[tuple[PurePosixPath, str | None], list[int]] = defaultdict(list)
    for index, (name, stem) in enumerate(zip(names, stems, strict=True)):
        is_numbered = any(not field["hash"] for field in fields[index])
        template = _FIELD.sub(lambda field: "/" if field["hash"] else "\0", stem.casefold())
        templates[PurePosixPath(name).parent, template if is_numbered else None].append(index)
    sequences = []
    for (_, shared_template), indices in templates.items():
        if shared_template is None:
            sequences.append(FrameSequence("", indices, is_numbered=False))
            continue
        ordered = [indices[rank] for rank in sort_frames([names[index] for index in indices])]
        sequences += _split_clips({index: fields[index] for index in ordered})
    return sequences


def sort_frames(names: Sequence[str]) -> list[int]:
    """Return the indices that sort `names`, the frames of one video, ignoring hashes.

    Names without numbers keep their order.
    """
    stems = [_FIELD.sub(lambda f: "" if f["hash"] else f[0], s) for s in _get_original_stems(names)]
    is_numbered = any(character.isdecimal() for stem in stems for character in stem)
    return argsort_stems(stems) if is_numbered else list(range(len(names)))


def is_one_sequence(names: Sequence[str]) -> bool:
    """Return whether `names` are numbered frames of a single video."""
    return [sequence.is_numbered for sequence in split_sequences(names)] == [True]


def _get_original_stems(names: Sequence[str]) -> list[str]:
    """Return the stems of `names`, without the affixes that Roboflow and Label Studio add.

    Label Studio's upload prefix is removed only if each name has a different one.
    """
    stems = [ROBOFLOW_SUFFIX.sub("", PurePosixPath(name).stem) for name in names]
    prefixes = {match[0] for stem in stems if (match := _UPLOAD_PREFIX.match(stem))}
    # Dates such as 20240101- also match the prefix, but are not random.
    if len(prefixes) == len(stems) and not all(prefix[:8].isdecimal() for prefix in prefixes):
        return [_UPLOAD_PREFIX.sub("", stem) for stem in stems]
    return stems


def _split_clips(fields: dict[int, list[re.Match[str]]]) -> Iterator[FrameSequence]:
    """Split names of one template into sequences by their other fields, as the 1 in `cam1_0007`.

    `fields` holds each name's `_FIELD` matches by its index, in frame order. If no two names share
    their other fields and the frame numbers differ, all form one sequence.
    """
    clock_times = sorted(
        {_parse_clock(f) for members in fields.values() for f in members if f["clock"]}
    )
    has_frame_times = any(b - a < _MAX_FRAME_INTERVAL_SECONDS for a, b in pairwise(clock_times))
    clips: dict[str, list[int]] = defaultdict(list)
    frame_numbers = set()
    for index, members in fields.items():
        frame_field = max((field for field in members if not field["hash"]), key=_rank_frame_field)
        clock = next((f for f in members if f["clock"] and has_frame_times), frame_field)
        start, stem = min(clock.start(), frame_field.start()), frame_field.string
        prefix = re.sub(r"(?i)frame[-_ ]?$", "", stem[:start]).rstrip("-_. ")
        clips[prefix + stem[frame_field.end() :]].append(index)
        frame_numbers.add(stem[start : frame_field.end()])
    # If no two names share their other fields, these vary per frame, as in `frame12_t0.48`.
    if 1 < len(fields) == len(clips) and len(frame_numbers) > 1:
        clips = {"": list(fields)}
    return (FrameSequence(name.strip("-_. "), members, True) for name, members in clips.items())


def _rank_frame_field(field: re.Match[str]) -> tuple[bool, bool, int]:
    """Return a sort key whose maximum is the frame number: the field after the word `frame`, or
    else the last one that is not a camera number."""
    prefix = field.string[: field.start()].casefold().rstrip("-_ ")
    return prefix.endswith("frame"), not prefix.endswith(("cam", "camera")), field.start()


def _parse_clock(field: re.Match[str]) -> int:
    """Return the time in `field` as seconds since midnight, or since the Unix epoch."""
    if field["epoch"]:
        return int(field["epoch"])
    return 3600 * int(field["hour"]) + 60 * int(field["minute"]) + int(field["second"])
