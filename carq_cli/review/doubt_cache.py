"""Stores a result's doubts, so that they are computed once for each state of the result."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version

from msgspec import Struct

from carq_cli.annotations import Video
from carq_cli.errors import CarqError
from carq_cli.inspection.quality_checks import Doubt
from carq_cli.results.history import EditHistory
from carq_cli.review.catalog import CatalogEntry, ResultCounts
from carq_cli.review.store import DocumentKey

_DOUBTS_KEY: DocumentKey = "properties", "doubts"


class _CachedDoubts(Struct):
    stamp: str
    """Identifies the annotations, and the version of carq that inspected them."""
    counts: ResultCounts
    class_names: list[str]
    doubts: list[Doubt]


def load_doubts(
    entry: CatalogEntry, compute_doubts: Callable[[], tuple[Video, list[Doubt]]]
) -> list[Doubt]:
    """Return the doubts of `entry`, and update its `counts` and `class_names`.

    Unless they are cached, `compute_doubts` returns the current annotations and their doubts.
    """
    history = EditHistory(entry.annotations_path)
    stamp = f"{_get_version()} {history.get_origin_stamp()} {history.get_revision()}"
    cached = None
    with suppress(CarqError):  # Another version of carq may have cached other fields.
        cached = entry.store.read_document(_DOUBTS_KEY, _CachedDoubts)
    if cached is None or cached.stamp != stamp:
        video, doubts = compute_doubts()
        counts = ResultCounts(len(video.frames), len(video.tracks), len(doubts))
        cached = _CachedDoubts(stamp, counts, list_class_names(video), doubts)
        with suppress(CarqError, OSError):  # A read-only result can be viewed too.
            entry.store.write_documents({_DOUBTS_KEY: cached})
    entry.counts, entry.class_names = cached.counts, cached.class_names
    return cached.doubts


def list_class_names(video: Video) -> list[str]:
    """Return the names of the classes that have a track in `video`."""
    return [category.name for category in video.get_used_categories(video.tracks.values())]


@cache
def _get_version() -> str:
    return version("carq-cli")
