"""Compares class names, and matches classes between a user, a model and a dataset."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from carq_cli.annotations import Category

SYNONYMS = [
    {"person", "pedestrian", "human", "people"},
    {"motorcycle", "motorbike"},
    {"bicycle", "bike"},
    {"airplane", "aeroplane"},
    {"frisbee", "flying disc"},
    {"cow", "cattle"},
    {"couch", "sofa"},
    {"tv", "television", "tvmonitor", "tv monitor", "tv/monitor"},
    {"potted plant", "pottedplant"},
    {"dining table", "diningtable"},
    {"hair drier", "hair dryer"},
    {"donut", "doughnut"},
    {"cell phone", "cellphone", "mobile phone"},
    {"microwave", "microwave oven"},
    {"pavement", "sidewalk"},
    {"rock", "stone"},
    {"stairs", "stair"},
    {"rug", "carpet"},
    {"vehicle", "vehical"},  # as OVIS spells it
    {"vegetation", "vegitation"},  # as Cityscapes-VPS spells it
]
FALLBACK_CLASSES = {
    "car": ("sedan", "vehicle"),
    "bus": ("vehicle",),
    "truck": ("vehicle",),
    "tree": ("vegetation",),
    "grass": ("terrain", "vegetation"),
    "sand": ("terrain",),
    "house": ("building",),
    "dining table": ("table",),
    "sports ball": ("ball",),
    "baseball bat": ("bat",),
    "laptop": ("computer",),
    "suitcase": ("traveling case",),
    "handbag": ("bag",),
    "backpack": ("bag",),
    "river": ("water",),
    "sea": ("water",),
    **{f"wall {material}": ("wall",) for material in ("brick", "stone", "tile", "wood")},
    "floor wood": ("floor",),
}
"""Substitutes for a class, in order of preference, if the dataset lacks it and its synonyms."""


def normalize_class_name(name: str) -> str:
    """Return the key of a class name. Two names are one class if their keys are equal.

    The key ignores case, Unicode composition, and whether spaces, `_` or `-` separate the words.
    """
    words = " ".join(unicodedata.normalize("NFC", name).casefold().split())
    return re.sub(r"(?<=[^\W_])[ _-]+(?=[^\W_])", " ", words)


def parse_color(text: str) -> str | None:
    """Return `text`, six hexadecimal digits after an optional `#`, as `#rrggbb`, or else None."""
    match = re.fullmatch(r"#?([0-9a-f]{6})", text.strip().lower())
    return f"#{match[1]}" if match else None


def find_categories(name: str, categories: Sequence[Category]) -> list[Category]:
    """Return the `categories` that match `name`, or else an alias or a synonym of it.

    For example, `people` matches `person`. The list is empty if nothing matches.
    """
    (names,) = _list_aliases([Category(0, name)])
    known = list(zip(categories, _list_aliases(categories), strict=True))
    return (
        [
            category
            for category in categories
            if normalize_class_name(category.name) == normalize_class_name(name)
        ]
        or [category for category, aliases in known if aliases & names]
        or [category for category, aliases in known if aliases & _add_synonyms(names)]
    )


@lru_cache
def map_classes(
    source_categories: tuple[Category, ...], target_categories: tuple[Category, ...]
) -> dict[int, int]:
    """Map ids in `source_categories` to ids in `target_categories`.

    Matches by name, then by synonym, then by `FALLBACK_CLASSES`. Unmatched ids are omitted. A stuff
    class never maps to a thing class.
    """
    if source_categories == target_categories:
        return {category.id: category.id for category in target_categories}
    targets = list(zip(target_categories, _list_aliases(target_categories), strict=True))
    mapping = {}
    for category, names in zip(source_categories, _list_aliases(source_categories), strict=True):
        allowed = [(c, known) for c, known in targets if category.isthing or not c.isthing]
        synonyms = _add_synonyms(names)
        fallbacks = [
            fallback for name in sorted(synonyms) for fallback in FALLBACK_CLASSES.get(name, ())
        ]
        candidate_names = [names, synonyms, *(_add_synonyms({name}) for name in fallbacks)]
        matches = [
            c
            for c, _ in allowed
            if normalize_class_name(c.name) == normalize_class_name(category.name) != "mouse"
        ]
        matches += [
            c for candidates in candidate_names for c, known in allowed if candidates & known
        ]
        if matches:
            mapping[category.id] = matches[0].id
    return mapping


def _list_aliases(categories: Sequence[Category]) -> list[set[str]]:
    """Return each category's normalized names.

    `table_or_desk` gives `table` and `desk`, and `sky-other-merged` gives `sky`.
    """
    keys = [normalize_class_name(category.name) for category in categories]
    # "mouse" is a device in COCO, which also has "keyboard", and an animal in YouTube-VIS.
    mouse = "computer mouse" if "keyboard" in keys else "mouse"
    return [
        {mouse}
        if name == "mouse"
        else set(re.sub(r"( (other|merged|stuff))+$", "", name).split(" or "))
        for name in keys
    ]


def _add_synonyms(names: set[str]) -> set[str]:
    """Return a new set of `names` and every group in `SYNONYMS` that contains one of them."""
    return names.union(*(group for group in SYNONYMS if group & names))
