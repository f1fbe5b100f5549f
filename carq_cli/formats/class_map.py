"""Fixes the class names and ids of an export, whatever its sources call and number them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from carq_cli.annotations import Category, Video
from carq_cli.classes import find_categories, normalize_class_name
from carq_cli.errors import CarqError
from carq_cli.storage.files import read_text, read_yaml, wrap_read_errors


class _ClassMapFile(msgspec.Struct):
    names: list[str] | dict[int, str]
    merge: dict[str, list[str] | str] = {}


@dataclass(frozen=True)
class ClassMap:
    """The classes of an export, in the order of their ids."""

    categories: Sequence[Category]
    ids_by_name: Mapping[str, int]
    """By normalized name: each class's own, and those of the classes that are merged into it."""
    path: Path | None = None
    """The file that it was read from. None if it is from `--classes`."""

    @classmethod
    def from_file(cls, path: Path) -> "ClassMap":
        """Read a data.yaml, or a text file with one class per line, whose ids count from 0."""
        with wrap_read_errors(path):
            is_yaml = path.suffix.lower() in (".yaml", ".yml")
            file = read_yaml(path, _ClassMapFile) if is_yaml else _parse_lines(read_text(path))
            names = dict(enumerate(file.names)) if isinstance(file.names, list) else file.names
            categories = [Category(id, name.strip()) for id, name in sorted(names.items())]
            if not categories:
                raise ValueError("lists no classes")
            return cls(categories, _index_names(categories, file.merge), path)

    @classmethod
    def from_names(cls, names: Iterable[str], declared: Sequence[Category]) -> "ClassMap":
        """Number `names` from 1. Each must match a `declared` category, whose spelling it takes."""
        categories: list[Category] = []
        ids_by_name: dict[str, int] = {}
        for name in names:
            match = find_categories(name, declared)[0]
            id = ids_by_name.setdefault(normalize_class_name(match.name), len(categories) + 1)
            if id > len(categories):
                categories.append(Category(id, match.name))
            ids_by_name.setdefault(normalize_class_name(name), id)
        return cls(categories, ids_by_name)

    def find_id(self, name: str) -> int | None:
        """Return the id of the class called `name`, or None."""
        return self.ids_by_name.get(normalize_class_name(name))

    def bind_sources(self, declared: Sequence[Category], used: Sequence[Category]) -> "ClassMap":
        """Return the map with the synonyms, colors and `isthing` of the `declared` categories.

        Raise `CarqError` if it lacks one of `used`, the categories of the exported tracks.
        """
        known = [Category(id, name) for name, id in self.ids_by_name.items()]
        ids_by_name = {
            normalize_class_name(category.name): matches[0].id
            for category in declared
            if (matches := find_categories(category.name, known))
        }
        bound = replace(self, ids_by_name=ids_by_name)
        if missing := sorted({c.name for c in used if bound.find_id(c.name) is None}):
            raise CarqError(
                f"{self.path}: has no class {', '.join(map(repr, missing))}; list it, merge it "
                "into a listed class, or leave it out with --classes"
            )
        members = defaultdict(list)
        for category in (*used, *declared):
            members[bound.find_id(category.name)].append(category)
        categories = [
            replace(
                category,
                isthing=next((member.isthing for member in members[category.id]), True),
                color=next((member.color for member in members[category.id] if member.color), None),
            )
            for category in self.categories
        ]
        return replace(bound, categories=categories)

    def check_yolo_ids(self, existing_names: Sequence[str]) -> None:
        """Raise `CarqError` unless a YOLO set that has `existing_names` can have the file's ids."""
        if [category.id for category in self.categories] != list(range(len(self.categories))):
            raise CarqError(f"{self.path}: YOLO needs class ids that count from 0 without gaps")
        for category, name in zip(self.categories, existing_names, strict=False):
            if normalize_class_name(category.name) != normalize_class_name(name):
                raise CarqError(
                    f"{self.path}: class {category.id} is {category.name!r}, but it is {name!r} "
                    "in the labels that the output directory holds; export to another directory"
                )

    def apply_to(self, video: Video) -> Video:
        """Return `video` with the map's categories, which must cover all of its tracks."""
        used = video.get_used_categories(video.tracks.values())
        ids = {c.id: self.ids_by_name[normalize_class_name(c.name)] for c in used}
        tracks = {
            id: replace(track, category_id=ids[track.category_id], runner_up=None)
            for id, track in video.tracks.items()
        }
        return replace(video, categories=self.categories, tracks=tracks, has_fixed_classes=True)

    def get_exported_names(self, categories: Iterable[Category]) -> dict[str, str]:
        """Return the exported name by source name, for those of `categories` that the map has."""
        names = {category.id: category.name for category in self.categories}
        return {c.name: names[id] for c in categories if (id := self.find_id(c.name)) is not None}


def _parse_lines(text: str) -> _ClassMapFile:
    """Parse lines of `NAME`, or of `NAME = OTHER, OTHER` to merge other classes into `NAME`."""
    lines = [line.partition("=") for line in text.rstrip().splitlines()]
    return _ClassMapFile(
        [name for name, _, _ in lines], {name: others for name, _, others in lines if others}
    )


def _index_names(
    categories: Sequence[Category], merge: Mapping[str, list[str] | str]
) -> dict[str, int]:
    """Return `ClassMap.ids_by_name`. `merge` gives, by class, a list or comma-separated names.

    Raise ValueError for an empty or repeated name, a negative id, or an unlisted class in `merge`.
    """
    ids: dict[str, int] = {}

    def add_name(name: str, id: int) -> None:
        if ids.setdefault(key := normalize_class_name(name), id) != id:
            raise ValueError(f"{name.strip()!r} is both class {ids[key]} and class {id}")

    for category in categories:
        if category.id < 0 or not category.name:
            problem = "has a negative id" if category.name else "has an empty name or line"
            raise ValueError(f"class {category.id} {problem}")
        add_name(category.name, category.id)
    listed_ids = dict(ids)
    for name, others in merge.items():
        if (id := listed_ids.get(normalize_class_name(name))) is None:
            raise ValueError(f"`merge` has the class {name!r}, which `names` does not list")
        for other in filter(str.strip, others.split(",") if isinstance(others, str) else others):
            add_name(other, id)
    return ids
