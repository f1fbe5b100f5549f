"""Migrating the `recipe.json` that a run of format version 1 (carq 0.1.0) stored."""

from typing import Any

PARTS_BY_V1_OBJECTIVE = {"masks": "mask head", "stuff": "stuff head"}
# The fields that keep their meaning in a recipe that trained DETR's decoder.
KEPT_FIELDS = ("task", "dataset", "root", "model", "steps", "seed", "validation", "validate_every")


def migrate_recipe(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the current form of a stored version 1 recipe, or any other `fields` unchanged."""
    from carq_cli.checkpoints.load import read_model_preset

    loss, network = fields.get("loss"), fields.get("network")
    # Recipes have no version field, but every stored one of version 1 has `loss.distil`.
    if not (isinstance(loss, dict) and "distil" in loss):
        return fields
    fields = fields | {"loss": _omit_keys(loss, "distil", "l1"), "hold_back": 0}
    if isinstance(network, dict):
        fields["network"] = _omit_keys(network, "adapter", "context_prior")
    if part := PARTS_BY_V1_OBJECTIVE.get(str(fields.get("objective"))):
        return fields | {"objective": "frames", "parts": [part]}
    if read_model_preset(str(fields.get("model", "coco"))) == "detr":
        return {key: fields[key] for key in KEPT_FIELDS if key in fields}
    return fields


def _omit_keys(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}
