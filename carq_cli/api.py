"""`track` and `export` of the Python API, which take the commands' options as keywords."""

from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Unpack

from numpy.typing import ArrayLike

from carq_cli.annotations import TrackedFrame
from carq_cli.errors import CarqError, UsageError, ignore_warning
from carq_cli.settings import AnyPath, Settings, SettingsKeywords, to_tuple


def track(
    arrays: Iterable[ArrayLike],
    *,
    frame_rate: float = 25,
    device: str = "auto",
    **settings: Unpack[SettingsKeywords],
) -> Generator[TrackedFrame, None, None]:
    """Segment and track the objects in `arrays`, and yield one frame for each array, in order.

    `arrays` are RGB uint8 [H, W, 3], of one size, at `frame_rate` frames per second. They are
    read on demand and may be endless. `device` and `settings` are as in `segment`; `start`, `end`
    and `stride` skip arrays. No file is written.

    An invalid array raises `CarqError`, after the frames before it have been yielded.
    """
    from carq_cli.media.arrays import ArraySource
    from carq_cli.stream.online import track_online

    parsed_settings = Settings.from_keywords(**settings)
    if not 0 < frame_rate < float("inf"):
        raise UsageError(f"frame_rate must be a positive number, not {frame_rate}")

    def generate_frames() -> Generator[TrackedFrame, None, None]:
        """Yield the tracked frames of `arrays`, then raise `CarqError` if an array was invalid."""
        source = ArraySource(arrays, frame_rate)
        if source.width:
            yield from track_online(source, parsed_settings, device)
        if source.incomplete:
            raise CarqError(f"{source.name}: {source.incomplete}")

    return generate_frames()


def export(
    sources: AnyPath | Iterable[AnyPath],
    to: str,
    output: AnyPath | None = None,
    *,
    classes: str | Iterable[str] = (),
    class_map: AnyPath | None = None,
    min_score: float | None = None,
    min_length: int = 0,
    stride: int = 1,
    val: float | None = None,
    drop_duplicates: bool = False,
    class_name: str | None = None,
    footage: AnyPath | None = None,
    overwrite: bool = False,
    on_warning: Callable[[str], None] | None = None,
) -> Path:
    """Convert the annotations in `sources` to the format `to`, as `carq export` does.

    The keywords are the command's options; `class_name` is `--class`. `on_warning` receives what
    the format drops. Returns the file or directory written, by default under `carq-export/`.
    """
    from carq_cli.formats.export import export as export_with_filters
    from carq_cli.formats.filters import Filters

    return export_with_filters(
        list(map(Path, to_tuple(sources))),
        to,
        None if output is None else Path(output),
        Filters(
            to_tuple(classes),
            min_score,
            min_length,
            stride,
            None if class_map is None else Path(class_map),
        ),
        None if footage is None else Path(footage),
        overwrite,
        on_warning or ignore_warning,
        val,
        class_name,
        drop_duplicates,
    )
