"""The files of a training run's directory, and the selection of its checkpoint."""

import logging
from contextlib import suppress
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from carq_cli.errors import CarqError
from carq_cli.storage.files import read_json

log = logging.getLogger(__name__)

RUN_VERSION = 3
MODEL_FILENAME, UNFINISHED_FILENAME = "model.safetensors", "unfinished.safetensors"
METADATA_FILENAME, RECIPE_FILENAME, STATE_FILENAME = "run.json", "recipe.json", "state.safetensors"


class RunMetadata(msgspec.Struct, forbid_unknown_fields=True):
    """The contents of run.json."""

    version: int
    data: str
    """The fingerprint of the training data."""
    finished: bool = False
    checkpoint_step: int | msgspec.UnsetType = msgspec.UNSET
    """The training step of model.safetensors, if an unfinished run wrote it. Only a migration sets
    this: a current run writes that file when it finishes."""


class _RecipeSteps(msgspec.Struct):
    steps: int


def read_run_metadata(directory: Path) -> RunMetadata | None:
    """Return the metadata of the run in `directory`, or None if it has no valid run.json."""
    try:
        metadata = read_json(directory / METADATA_FILENAME, RunMetadata)
    except CarqError:
        return None
    if metadata.version == 1:
        _migrate_metadata_v1(metadata, directory)
    return metadata


def _migrate_metadata_v1(metadata: RunMetadata, directory: Path) -> None:
    """Infer the progress of a version 1 run, which saved its model from step 0 onwards.

    A run whose state or recipe cannot be read counts as finished.
    """
    metadata.finished = True
    with suppress(CarqError, SafetensorError, OSError):
        step_count = read_completed_steps(directory)
        if step_count < read_json(directory / RECIPE_FILENAME, _RecipeSteps).steps:
            metadata.finished, metadata.checkpoint_step = False, step_count


def read_completed_steps(directory: Path) -> int:
    """Return the number of training steps in the saved state of the run in `directory`."""
    with safe_open(directory / STATE_FILENAME, "pt") as file:
        return int(file.get_tensor("done"))


def find_run_checkpoint(directory: Path) -> Path:
    """Return the path of the checkpoint in the run's `directory`.

    If training is unfinished, this logs a warning, or raises CarqError if no trained weights exist.
    """
    path, metadata = directory / MODEL_FILENAME, read_run_metadata(directory)
    if metadata is None or metadata.finished:
        return path
    if not path.exists() or metadata.checkpoint_step == 0:
        latest = (
            f", or give {directory / UNFINISHED_FILENAME}"
            if (directory / UNFINISHED_FILENAME).exists()
            else ""
        )
        raise CarqError(
            f"{directory}: its training has not finished; run it again to resume{latest}"
        )
    is_partial = metadata.checkpoint_step is not msgspec.UNSET
    weights = "the weights so far" if is_partial else "the earlier model"
    log.warning("%s: its training has not finished, so this uses %s", directory, weights)
    return path
