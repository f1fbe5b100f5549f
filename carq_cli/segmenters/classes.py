"""Selects the classes of a model to annotate."""

from collections.abc import Sequence
from difflib import get_close_matches

from carq_cli.annotations import Category
from carq_cli.classes import find_categories, normalize_class_name
from carq_cli.errors import UsageError
from carq_cli.settings import Settings

MOTS_CLASSES = ("car", "person", "pedestrian")
ZERO_SHOT_MODEL = "IDEA-Research/grounding-dino-tiny"


def select_categories(settings: Settings, model_categories: Sequence[Category]) -> list[Category]:
    """Return the `model_categories` that `settings.classes` names, or else those of the task.

    The model's order is kept. An unknown class raises `UsageError`.
    """
    eligible = [c for c in model_categories if c.isthing or settings.task == "vps"]
    requested: list[Category] = []
    for name in settings.classes:
        if not (matches := find_categories(name, model_categories)):
            raise UsageError(_describe_unknown_class(name, model_categories))
        if not any(category in eligible for category in matches):
            raise UsageError(f"--classes: {name} is stuff, which only --task vps labels")
        requested += matches
    if not requested and settings.task == "mots":
        requested = [c for c in eligible if normalize_class_name(c.name) in MOTS_CLASSES]
    # A model that has neither of the MOTS classes was trained to track its own.
    return [c for c in eligible if c in requested] or eligible


def _describe_unknown_class(name: str, model_categories: Sequence[Category]) -> str:
    """Return the error message for the unknown class `name`, suggesting similar class names."""
    suggestions = get_close_matches(
        normalize_class_name(name),
        [normalize_class_name(c.name) for c in model_categories],
        cutoff=0.75,
    )
    hint = (
        f"did you mean {' or '.join(suggestions)}?"
        if suggestions
        else "`carq info MODEL` lists its own."
    )
    return (
        f"--classes: the model has no class {name}; {hint} For any other, point at it with "
        f"--object NAME@FRAME:X,Y, or give a detector that reads text: --model {ZERO_SHOT_MODEL}"
    )
