"""The training loop, which is the same for every objective."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from carq_cli.errors import CarqError, UsageError
from carq_cli.progress import create_progress_bar
from carq_cli.training.distributed import ProcessGroup, join_process_group
from carq_cli.training.objectives.base import Objective
from carq_cli.training.objectives.clips import build_clip_objective
from carq_cli.training.objectives.frames import build_frame_objective
from carq_cli.training.objectives.propagation import PropagationObjective
from carq_cli.training.recipe import Recipe
from carq_cli.training.run import RunDirectory
from carq_cli.training.trainer import Trainer

log = logging.getLogger(__name__)

DEFAULT_GPU_WORKER_COUNT = 4
# The path is the run's cache directory, which survives a kill and is deleted when the run ends.
OBJECTIVE_BUILDERS: dict[str, Callable[[Recipe, Path, torch.device], Objective]] = {
    "clips": build_clip_objective,
    "frames": build_frame_objective,
    "propagation": PropagationObjective,
}


def run_training(
    recipe: Recipe,
    output_directory: Path,
    device: str = "auto",
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Any] | None:
    """Train `recipe` on `device` into `output_directory`, resuming unless `overwrite` is set.

    `quiet` hides the progress. Returns the last log entry, or None on ranks other than 0.
    """
    run = RunDirectory(output_directory)
    with join_process_group(device) as group:
        if recipe.batch % (microbatch_count := group.world_size * recipe.accumulate):
            raise UsageError(
                f"batch ({recipe.batch}) must be a multiple of processes × accumulate "
                f"({microbatch_count})"
            )
        if group.rank:
            if trainer := _prepare_trainer(recipe, run, group, overwrite):
                _run_loop(trainer, run, quiet=True)
            return None
        try:
            with run.acquire_lock(recipe, overwrite), run.log.capture_messages(quiet):
                if trainer := _prepare_trainer(recipe, run, group, overwrite):
                    _run_loop(trainer, run, quiet)
                return (run.log.read_entries() or [{"step": 0}])[-1]
        except OSError as error:
            raise CarqError(
                f"{error.filename or output_directory}: {error.strerror or error}"
            ) from error


def _prepare_trainer(
    recipe: Recipe, run: RunDirectory, group: ProcessGroup, overwrite: bool
) -> Trainer | None:
    """Build the trainer and restore its stored state. Return None if the run is complete."""
    with group.run_rank_zero_first():
        recipe = recipe if overwrite else run.reconcile_recipe(recipe)
        torch.manual_seed(recipe.seed)
        objective = OBJECTIVE_BUILDERS[recipe.objective](recipe, run.cache_directory, group.device)
    trainer = Trainer(objective, recipe, group)
    if not (overwrite or run.restore_trainer(trainer)):
        log.info("this run has finished already; --overwrite starts it again")
        return None
    # The initial weights are a candidate too, since training may make the loss worse.
    if objective.held_back_samples and not trainer.best_weights:
        trainer.compute_held_back_loss()
    return trainer


def _iter_batches(trainer: Trainer) -> Iterator[list[Any]]:
    """Yield this process's samples for each remaining step of `trainer`."""
    recipe, group = trainer.recipe, trainer.group
    index_ranges = (
        range(step * recipe.batch + group.rank, (step + 1) * recipe.batch, group.world_size)
        for step in range(trainer.completed_steps, recipe.steps)
    )
    default_workers = DEFAULT_GPU_WORKER_COUNT if group.device.type == "cuda" else 0
    for batch in DataLoader(
        trainer.objective.samples,
        batch_sampler=map(list, index_ranges),
        num_workers=default_workers if recipe.workers is None else recipe.workers,
        collate_fn=list,
        worker_init_fn=_ignore_disconnects,
    ):
        if trainer.is_finished:
            return
        yield batch


def _ignore_disconnects(worker_id: int) -> None:
    """Suppress the traceback of a loader worker whose parent stops while reading a batch."""

    def report_error(error_type: type[BaseException], *details: Any) -> None:
        """Print an uncaught exception, unless it is a ConnectionError or an EOFError."""
        if not issubclass(error_type, ConnectionError | EOFError):
            sys.__excepthook__(error_type, *details)

    sys.excepthook = report_error


def _run_step(trainer: Trainer, batch: list[Any], run: RunDirectory) -> dict[str, Any]:
    """Train on `batch`, evaluate the held-back loss if it is due, and return the log entry."""
    try:
        losses = trainer.run_step(batch)
    except FloatingPointError as error:
        path = run.unfinished_model_path
        hint = f"; {path} has the last good weights" if path.exists() else ""
        raise CarqError(
            f"the loss is not finite at step {trainer.completed_steps + 1}{hint}. "
            'Try a lower `rate`, or `precision = "fp32"`'
        ) from error
    entry: dict[str, Any] = {"step": trainer.completed_steps, "losses": losses}
    is_check_due = trainer.is_finished or trainer.completed_steps % trainer.recipe.check_every == 0
    if is_check_due and trainer.objective.held_back_samples:
        entry["held_back"] = trainer.compute_held_back_loss()
    return entry


def _run_loop(trainer: Trainer, run: RunDirectory, quiet: bool) -> None:
    """Run the remaining steps of `trainer`. Rank 0 also logs, validates and saves to `run`."""
    recipe, start_step, last_save_time = trainer.recipe, trainer.completed_steps, time.monotonic()
    is_rank_zero = trainer.group.rank == 0
    with create_progress_bar(
        desc="training", total=recipe.steps, initial=start_step, unit="step", disable=quiet or None
    ) as bar:
        for batch in _iter_batches(trainer):
            # Weights are saved only after they have given a finite loss.
            can_save = is_rank_zero and trainer.completed_steps > start_step
            is_save_due = can_save and time.monotonic() - last_save_time >= recipe.save_seconds
            with run.save_on_success(trainer) if is_save_due else nullcontext():
                entry = _run_step(trainer, batch, run)
            if not is_rank_zero:
                continue
            if trainer.completed_steps == start_step + 1:
                run.start_run(trainer, start_step)
            _log_step(trainer, entry, run)
            if is_save_due:
                run.log.write_plot()
                last_save_time = time.monotonic()
            bar.set_postfix(loss=f"{sum(entry['losses'].values()):.3f}", refresh=False)
            bar.update()
    if is_rank_zero:
        _finish_training(trainer, run)


def _log_step(trainer: Trainer, entry: dict[str, Any], run: RunDirectory) -> None:
    """Append `entry` to the log of `run`, with validation scores if they are due."""
    recipe, step = trainer.recipe, trainer.completed_steps
    if not trainer.is_finished and step % (recipe.validate_every or recipe.steps) == 0:
        entry = entry | _compute_scores(trainer)
    run.log.append_entry(entry)
    if step % recipe.check_every == 0 or "scores" in entry:
        log.info("%s", _format_entry(entry, recipe.steps))


def _finish_training(trainer: Trainer, run: RunDirectory) -> None:
    """Save the final model to `run`, and add its step and scores to the last log entry."""
    run.finish_run(trainer)
    kept = {"kept": trainer.best_step} if trainer.best_weights and trainer.recipe.patience else {}
    if kept and trainer.best_step < trainer.completed_steps:
        log.info("keeping step %d, after which the held-back loss did not improve", kept["kept"])
    scores = _compute_scores(trainer) if trainer.recipe.validate_every else {}
    run.log.update_last_entry(kept | scores)
    run.log.write_plot()


def _compute_scores(trainer: Trainer) -> dict[str, Any]:
    """Validate the network, and return the log entry's "scores" and "per_class", if any."""
    objective = trainer.objective
    if objective.score_network is None:
        return {}
    report = objective.score_network(objective.eval().network)
    objective.train()
    scores = {name: x for name, x in report.scores.items() if x is not None}
    return {"scores": scores, "per_class": report.per_class}


def _format_entry(entry: dict[str, Any], step_count: int) -> str:
    """Return the progress line of a log `entry`: step, total loss, any held-back loss, scores."""
    values = {"loss": sum(entry["losses"].values()), "held back": entry.get("held_back")}
    parts = (f"{k} {x:.3f}" for k, x in (values | entry.get("scores", {})).items() if x is not None)
    return f"step {entry['step']} of {step_count}: {', '.join(parts)}"
