"""A run's directory: its recipe, its model, the state to resume from, and its logs."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load

from carq_cli.checkpoints import runs
from carq_cli.checkpoints.load import ARCHITECTURES
from carq_cli.checkpoints.runs import RUN_VERSION, RunMetadata, read_run_metadata
from carq_cli.checkpoints.store import read_checkpoint, save_checkpoint, write_tensors
from carq_cli.errors import CarqError
from carq_cli.storage.directories import acquire_lock, create_output_directory
from carq_cli.storage.files import write_atomically, write_bytes_atomically
from carq_cli.storage.migrations import check_stored_version
from carq_cli.training.log import TrainingLog
from carq_cli.training.recipe import Recipe, resolve_recipe
from carq_cli.training.run_migration import (
    inherit_stored_defaults,
    migrate_run,
    read_stored_recipe,
    remove_untrained_model,
)
from carq_cli.training.trainer import Trainer

FIELDS_CHANGEABLE_ON_RESUME = {
    *("steps", "min_epochs", "steps_per_frame", "accumulate", "save_seconds", "workers"),
    *("validation", "validate_every", "check_every", "patience"),
}


class RunDirectory:
    """The files of the run at `path`.

    Stored files are replaced only after a step has succeeded, and the model only when the run ends.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.cache_directory = path, path / ".carq-cache"
        self.model_path = path / runs.MODEL_FILENAME
        self.unfinished_model_path = path / runs.UNFINISHED_FILENAME
        self.recipe_path = path / runs.RECIPE_FILENAME
        self.state_path = path / runs.STATE_FILENAME
        self.metadata_path = path / runs.METADATA_FILENAME
        self.log = TrainingLog(path)

    @contextmanager
    def acquire_lock(self, recipe: Recipe, overwrite: bool) -> Iterator[None]:
        """Lock the directory, and check that `recipe` may be trained in it, given `overwrite`.

        A run that fails with no state to resume from leaves no files or directories.
        """
        lock_path = self.path / ".carq-lock"
        error_message = f"{self.path}: another process is training here"
        with create_output_directory(self.path):
            held_lock = acquire_lock(FileLock(lock_path), 0, error_message)
            try:
                with held_lock:
                    self._check_contents(recipe, overwrite)
                    with self._remove_stale_files(overwrite):
                        yield
            finally:
                if not self.state_path.exists():
                    with suppress(OSError):  # Windows cannot delete an open file.
                        lock_path.unlink()

    @contextmanager
    def _remove_stale_files(self, overwrite: bool) -> Iterator[None]:
        """Delete the cache unless the run can resume, and on exit the logs if there are no
        weights."""
        if overwrite or not self.state_path.exists():
            shutil.rmtree(self.cache_directory, ignore_errors=True)
        try:
            yield
        finally:
            if not self.unfinished_model_path.exists():
                shutil.rmtree(self.cache_directory, ignore_errors=True)
            if not (self.state_path.exists() or self.model_path.exists()):
                for path in self._list_run_files():
                    path.unlink(missing_ok=True)

    def _list_run_files(self) -> list[Path]:
        """Return the paths of the files that a run writes, except its final model and its cache."""
        return [
            self.unfinished_model_path,
            self.state_path,
            self.recipe_path,
            *self.log.paths,
            self.metadata_path,
        ]

    def _check_contents(self, recipe: Recipe, overwrite: bool) -> None:
        """Raise if training `recipe` here would replace a file that it must not."""
        is_builtin = recipe.model in ("coco", *ARCHITECTURES)
        own_paths = [
            path.resolve() for path in (self.path, self.model_path, self.unfinished_model_path)
        ]
        if not is_builtin and Path(recipe.model).resolve() in own_paths:
            raise CarqError(f"{self.path}: holds the model to start from; give another -o")
        if (metadata := read_run_metadata(self.path)) is None:
            if existing_names := [path.name for path in self._list_run_files() if path.exists()]:
                raise CarqError(
                    f"{self.path}: is not a training run, and its {existing_names[0]} would be "
                    "replaced; give another -o"
                )
            if self.model_path.exists():
                # Raises unless it is a carq checkpoint.
                read_checkpoint(self.model_path)
        else:
            check_stored_version(self.path, metadata.version, RUN_VERSION)
        if not overwrite and self.model_path.exists() and not self.state_path.exists():
            raise self._make_resume_error("holds a model that cannot be resumed")

    def _make_resume_error(self, cause: str) -> CarqError:
        """Return the error for a run that cannot resume because of `cause`, with the remedies."""
        return CarqError(f"{self.path}: {cause}; give another -o, or --overwrite to start again")

    def reconcile_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` as the stored run continues it. Raise if a fixed field differs."""
        if not self.state_path.exists():
            return recipe
        stored = read_stored_recipe(self.recipe_path)
        recipe = inherit_stored_defaults(recipe, stored)
        keys = (key for key in Recipe.__struct_fields__ if key not in FIELDS_CHANGEABLE_ON_RESUME)
        if changed_keys := [key for key in keys if getattr(stored, key) != getattr(recipe, key)]:
            raise self._make_resume_error(f"was trained with a different {', '.join(changed_keys)}")
        return recipe

    def restore_trainer(self, trainer: Trainer) -> bool:
        """Load the stored state, if any, into `trainer`. Return False if the run is complete."""
        if not self.state_path.exists() or (metadata := read_run_metadata(self.path)) is None:
            return True
        try:
            # Read into memory, because Windows cannot replace a memory-mapped file.
            state = load(self.state_path.read_bytes())
        except SafetensorError as error:
            raise self._make_resume_error(f"its {self.state_path.name} is damaged") from error
        metadata, state = migrate_run(metadata, state, trainer, self.model_path.exists())
        if metadata.data != trainer.objective.data_fingerprint:
            raise self._make_resume_error("was trained on other data")
        if not trainer.is_compatible_state(state):
            cause = f"its {self.state_path.name} has other tensors than this recipe trains"
            raise self._make_resume_error(cause)
        trainer.load_state(state)
        if trainer.is_finished and metadata.finished and self.model_path.exists():
            return False
        if resolve_recipe({}, self.recipe_path).validation != trainer.recipe.validation:
            # The best loss was measured on other data.
            trainer.best_weights, trainer.best_loss = {}, math.inf
        return True

    def start_run(self, trainer: Trainer, start_step: int) -> None:
        """Write the metadata and the recipe of `trainer`, which has continued from `start_step`."""
        remove_untrained_model(self.path)
        if not start_step:
            self.state_path.unlink(missing_ok=True)
            self.unfinished_model_path.unlink(missing_ok=True)
        self._write_metadata(trainer, finished=False)
        _write_json(self.recipe_path, trainer.recipe)
        self.log.truncate_after_step(start_step)

    @contextmanager
    def save_on_success(self, trainer: Trainer) -> Iterator[None]:
        """Write the current state and weights of `trainer`, and commit them if the body
        succeeds."""
        # The state has its own copy of the weights, so a kill between the two renames is harmless.
        with (
            write_atomically(self.unfinished_model_path) as model_path,
            write_atomically(self.state_path) as state_path,
        ):
            write_tensors(state_path, trainer.get_state())
            save_checkpoint(trainer.objective.network, model_path)
            yield

    def finish_run(self, trainer: Trainer) -> None:
        """Save the final state of `trainer`, then load its best weights and save them as the
        model."""
        write_tensors(self.state_path, trainer.get_state())
        if trainer.recipe.patience:
            trainer.objective.network.load_state_dict(trainer.best_weights, strict=False)
        save_checkpoint(trainer.objective.network, self.model_path)
        self._write_metadata(trainer, finished=True)
        self.unfinished_model_path.unlink(missing_ok=True)

    def _write_metadata(self, trainer: Trainer, finished: bool) -> None:
        """Write run.json: the format version, the data fingerprint of `trainer`, and `finished`."""
        metadata = RunMetadata(RUN_VERSION, trainer.objective.data_fingerprint, finished)
        _write_json(self.metadata_path, metadata)


def _write_json(path: Path, value: Any) -> None:
    """Write `value` atomically to `path` as indented JSON."""
    write_bytes_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")
