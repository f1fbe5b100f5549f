"""Edits of a result's class list. A class keeps its id and its MOTS number through all of them."""

import unicodedata
from dataclasses import replace

from carq_cli.annotations import Category, Video
from carq_cli.classes import normalize_class_name, parse_color
from carq_cli.editing.lookup import check_storable_text
from carq_cli.errors import CarqError
from carq_cli.formats.mots import assign_class_numbers


def ensure_category(video: Video, name: str, isthing: bool = True) -> tuple[Video, int]:
    """Return `video` with a category `name`, added with `isthing` if it is new, and its id."""
    name = _clean_class_name(video, name)
    if category := find_category(video, name):
        return video, category.id
    category = Category(max((c.id for c in video.categories), default=0) + 1, name, isthing)
    return replace(video, categories=[*video.categories, category]), category.id


def find_category(video: Video, name: str) -> Category | None:
    """Return the category of `video` that is called `name`, or None."""
    key = normalize_class_name(name)
    return next((c for c in video.categories if normalize_class_name(c.name) == key), None)


def add_class(video: Video, name: str, color: str | None = None) -> Video:
    """Return `video` with the class `name`, which may exist already, and its `color` if given."""
    video, _ = ensure_category(video, name)
    return set_class_color(video, name, color) if color else video


def set_class_color(video: Video, name: str, color: str | None) -> Video:
    """Return `video` with `color`, as `#RRGGBB`, for the class `name`. None removes its color."""
    category, parsed_color = _get_category(video, name), parse_color(color or "")
    if color and not parsed_color:
        raise CarqError(f"{video.name}: the color {color!r} is not #RRGGBB, such as #ff8800")
    return _replace_category(video, replace(category, color=parsed_color))


def rename_class(video: Video, old_name: str, name: str) -> Video:
    """Return `video` with the class `old_name` called `name`, or merged into the class `name`."""
    video, name = _fix_mots_classes(video), _clean_class_name(video, name)
    category = _get_category(video, old_name)
    target = find_category(video, name) or category
    tracks = {
        id: replace(track, category_id=target.id, runner_up=None)
        for id, track in video.tracks.items()
        if track.category_id == category.id
    }
    video = replace(video, tracks={**video.tracks, **tracks})
    if target.id == category.id:
        return _replace_category(video, replace(category, name=name))
    return remove_class(video, old_name)


def remove_class(video: Video, name: str) -> Video:
    """Return `video` without the class `name`. Raise `CarqError` if a track has it."""
    video, category = _fix_mots_classes(video), _get_category(video, name)
    if ids := [id for id, track in video.tracks.items() if track.category_id == category.id]:
        raise CarqError(
            f"{video.name}: track {ids[0]} has the class {category.name!r}; rename or delete the "
            "tracks of a class before removing it"
        )
    tracks = {
        id: replace(track, runner_up=None)
        for id, track in video.tracks.items()
        if track.runner_up and track.runner_up[0] == category.id
    }
    categories = [c for c in video.categories if c.id != category.id]
    return replace(video, categories=categories, tracks={**video.tracks, **tracks})


def _get_category(video: Video, name: str) -> Category:
    """Return the category of `video` that is called `name`, or raise `CarqError`."""
    if category := find_category(video, name):
        return category
    used_names = sorted(c.name for c in video.get_used_categories(video.tracks.values()))
    raise CarqError(
        f"{video.name}: there is no class {name!r}; it holds {', '.join(used_names) or 'no tracks'}"
    )


def _clean_class_name(video: Video, name: str) -> str:
    """Return `name` composed and stripped. Raise `CarqError` if `video` cannot have that class."""
    if not (name := unicodedata.normalize("NFC", name).strip()):
        raise CarqError(f"{video.name}: a class needs a name")
    if not find_category(video, name):
        check_storable_text(video, name, "a class name")
    return name


def _replace_category(video: Video, category: Category) -> Video:
    """Return `video` with `category` instead of its category of the same id."""
    categories = [category if c.id == category.id else c for c in video.categories]
    return replace(video, categories=categories)


def _fix_mots_classes(video: Video) -> Video:
    """Return `video` with each category's MOTS number stored: it depends on names and order."""
    numbers = assign_class_numbers(video.categories)
    categories = [replace(c, mots_class=numbers[c.id]) for c in video.categories]
    return replace(video, categories=categories)
