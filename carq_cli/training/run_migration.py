"""Resuming a run of format version 1 (carq 0.1.0) or 2 (carq 0.2.0)."""

import logging
from pathlib import Path

from msgspec.structs import replace
from torch import Tensor

from carq_cli.checkpoints import runs
from carq_cli.checkpoints.runs import RunMetadata
from carq_cli.training.objectives.sample_counts import get_probe_sample_limit
from carq_cli.training.recipe import Recipe, read_recipe, resolve_recipe
from carq_cli.training.trainer import Trainer

log = logging.getLogger(__name__)


def inherit_stored_defaults(recipe: Recipe, stored: Recipe) -> Recipe:
    """Return `recipe` with the values of a run's `stored` recipe that it leaves to a default.

    These defaults depend on the run's first `steps`, or on the release that started it.
    """
    if recipe.hold_back == Recipe().hold_back:  # Version 1 held nothing back.
        recipe = replace(recipe, hold_back=stored.hold_back)
    if recipe.objective != "frames":
        return recipe
    if recipe.dataset == "synthetic" and not stored.network:  # Version 2 had no preset size.
        recipe = replace(recipe, network={})
    return replace(
        recipe,
        parts=tuple(x for x in recipe.parts if x != "crop classifier" or x in stored.parts),
        steps_per_frame=recipe.steps_per_frame if stored.steps_per_frame else 0,
        probe_samples=recipe.probe_samples or stored.probe_samples,
    )


def read_stored_recipe(path: Path) -> Recipe:
    """Read a run's recipe at `path`, with the values that version 2 used but omitted."""
    stored = resolve_recipe({}, path)
    if stored.objective != "frames":
        return stored
    return replace(
        stored,
        network=read_recipe(path).get("network", {}),  # Without the keys of later presets.
        probe_samples=stored.probe_samples or get_probe_sample_limit(stored),
    )


def migrate_run(
    metadata: RunMetadata, state: dict[str, Tensor], trainer: Trainer, has_model: bool
) -> tuple[RunMetadata, dict[str, Tensor]]:
    """Return a run's `metadata` and `state` in the current format, for the untrained `trainer`.

    No file is changed. Version 1 fine-tuned other tensors of the default family: such a run
    restarts if it is unfinished, and cannot take more steps if it is finished. `has_model` is
    whether the model file exists.
    """
    if metadata.version != 1:
        return metadata, state
    fingerprint = trainer.objective.data_fingerprint
    if metadata.data != fingerprint:
        log.warning("an older carq started this run, so its data is assumed to be unchanged")
    if not trainer.is_compatible_state(state):
        if not metadata.finished:
            log.warning("an older carq trained other weights in this run, so it starts again")
            state = trainer.get_state()
        elif has_model and int(state["done"]) >= trainer.recipe.steps:
            state = trainer.get_state() | {"done": state["done"]}
    return RunMetadata(runs.RUN_VERSION, fingerprint, metadata.finished), state


def remove_untrained_model(directory: Path) -> None:
    """Delete the model of a version 1 run in `directory` that saved no step.

    Version 1 wrote the model before training. Now that file's presence means a finished model.
    """
    metadata = runs.read_run_metadata(directory)
    is_unfinished = metadata and metadata.version == 1 and not metadata.finished
    if is_unfinished and not runs.read_completed_steps(directory):
        (directory / runs.MODEL_FILENAME).unlink(missing_ok=True)
