"""The optimization step, and the training state that a run resumes from."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from carq_cli.errors import CarqError, UsageError
from carq_cli.training.distributed import ProcessGroup
from carq_cli.training.memory_limit import limit_memory
from carq_cli.training.objectives.base import Objective
from carq_cli.training.recipe import Recipe

log = logging.getLogger(__name__)

# Embeddings are looked up, not multiplied, so weight decay would only erase them.
EMBEDDING_SUFFIXES = ("queries", "positions", "table", "level_embedding", "age_bias")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The fraction by which the held-back loss must fall to count as an improvement.
MIN_RELATIVE_IMPROVEMENT = 0.01


def select_autocast_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype for the recipe's `precision` on `device`. "auto" is 16-bit only on CUDA."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


class Trainer:
    """Minimizes an objective with AdamW, and tracks the weights with the best held-back loss."""

    def __init__(self, objective: Objective, recipe: Recipe, group: ProcessGroup) -> None:
        recipe = msgspec.structs.replace(recipe, **objective.recipe_overrides)
        self.min_steps = math.ceil(recipe.min_epochs * objective.epoch_length / recipe.batch)
        recipe = msgspec.structs.replace(recipe, steps=max(recipe.steps, self.min_steps))
        self.objective, self.recipe, self.group = objective.to(group.device).train(), recipe, group
        self.completed_steps, self.microbatch_count = 0, recipe.accumulate
        named_parameters = objective.network.named_parameters()
        self.parameters = {
            name: parameter
            for name, parameter in named_parameters
            if parameter.requires_grad and parameter.numel()
        }
        if not self.parameters:
            raise UsageError(f"this model has nothing to train in {', '.join(recipe.parts)}")
        parameter_groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            prefix = max(filter(name.startswith, recipe.rates), key=len, default="")
            decay = (
                recipe.weight_decay
                if parameter.ndim > 1 and not name.endswith(EMBEDDING_SUFFIXES)
                else 0
            )
            parameter_groups.setdefault(
                (recipe.rate * recipe.rates.get(prefix, 1), decay), []
            ).append(parameter)
            # Every process must reduce the same gradients, whichever parameters its samples use.
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer = torch.optim.AdamW(
            [
                {"params": params, "peak": rate, "weight_decay": decay}
                for (rate, decay), params in parameter_groups.items()
            ],
            fused=True,
        )
        self.dtype = select_autocast_dtype(recipe.precision, group.device)
        self.scaler = torch.GradScaler(group.device.type, enabled=self.dtype == torch.float16)
        # The weights with the lowest held-back loss so far.
        self.best_weights: dict[str, Tensor] = {}
        self.best_loss, self.best_step = math.inf, 0

    @property
    def is_finished(self) -> bool:
        """Whether the step limit or the early stopping condition has been reached."""
        is_stalled = (
            self.completed_steps - self.best_step
            >= self.recipe.patience * self.recipe.check_every
            > 0
        )
        stops_early = (
            bool(self.best_weights) and is_stalled and self.completed_steps >= self.min_steps
        )
        return self.completed_steps >= self.recipe.steps or stops_early

    def run_step(self, samples: Sequence[Any]) -> dict[str, float]:
        """Update the weights from `samples`, which are this process's share of a batch.

        Returns the mean of each loss over the whole batch. Raises `FloatingPointError`, without
        updating the weights, if a loss or the gradient is not finite.
        """
        while (losses := self._accumulate_gradients(samples)) is None:
            self._reduce_memory_use(len(samples))
        mean_losses = self.group.reduce_mean(torch.stack([*losses.values()]))
        self.group.average_in_place(
            [x.grad for x in self.parameters.values() if x.grad is not None]
        )
        self.scaler.unscale_(self.optimizer)
        gradient_norm = nn.utils.clip_grad_norm_(self.parameters.values(), self.recipe.max_norm)
        # With fp16, gradients occasionally overflow by design, and the scaler skips the step.
        if not (
            mean_losses.isfinite().all() and (gradient_norm.isfinite() or self.scaler.is_enabled())
        ):
            raise FloatingPointError
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * self.recipe.compute_rate_factor(self.completed_steps)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.completed_steps += 1
        return dict(zip(losses, mean_losses.tolist(), strict=True))

    def _compute_losses(self, samples: Sequence[Any]) -> dict[str, Tensor]:
        """Return the objective's losses on `samples` by name, under autocast unless in float32."""
        with torch.autocast(self.group.device.type, self.dtype, self.dtype != torch.float32):
            return self.objective(list(samples))

    def _accumulate_gradients(self, samples: Sequence[Any]) -> dict[str, Tensor] | None:
        """Backpropagate `samples` in microbatches. Return mean losses, or None if out of memory."""
        seed = np.random.SeedSequence([self.recipe.seed, self.completed_steps, self.group.rank])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self.optimizer.zero_grad(set_to_none=False)
        totals: dict[str, Tensor] = {}
        try:
            for microbatch in (
                samples[index :: self.microbatch_count] for index in range(self.microbatch_count)
            ):
                with limit_memory(self.group.device, not self.objective.recompute_activations):
                    fraction = len(microbatch) / len(samples)
                    losses = {
                        name: x.float() * fraction
                        for name, x in self._compute_losses(microbatch).items()
                    }
                    if (loss := torch.stack([*losses.values()]).sum()).requires_grad:
                        self.scaler.scale(loss).backward()
                totals = {name: totals.get(name, 0) + x.detach() for name, x in losses.items()}
        except torch.OutOfMemoryError:
            return None
        return totals

    def _reduce_memory_use(self, sample_count: int) -> None:
        """Double the microbatch count, up to `sample_count`, or else recompute activations."""
        if self.microbatch_count < sample_count:
            self.microbatch_count = min(2 * self.microbatch_count, sample_count)
            log.info("to fit in memory, a step takes %d passes", self.microbatch_count)
        elif not self.objective.recompute_activations:
            self.objective.recompute_activations = True
            log.info("to fit in memory, activations are recomputed")
        else:
            raise CarqError(
                f"{self.group.device} has too little free memory for one sample; lower "
                "`sampling.sizes` in the recipe"
            )

    @torch.no_grad()
    def compute_held_back_loss(self) -> float:
        """Return the mean loss of the held-back samples, and keep the weights if it improved."""
        samples = self.objective.eval().held_back_samples
        torch.manual_seed(self.recipe.seed)
        losses = [sum(self._compute_losses([samples[n]]).values()) for n in range(len(samples))]
        loss = self.group.reduce_mean(torch.stack(losses).float().mean()).item()  # type: ignore[arg-type]
        self.objective.train()
        if loss < (1 - MIN_RELATIVE_IMPROVEMENT) * self.best_loss:
            self.best_weights = {
                name: x.to("cpu", copy=True) for name, x in self._get_mutable_tensors().items()
            }
            self.best_loss, self.best_step = loss, self.completed_steps
        return loss

    def _get_mutable_tensors(self) -> dict[str, Tensor]:
        """Return the network's trainable parameters and its buffers, by name."""
        tensors = self.parameters | dict(self.objective.network.named_buffers())
        return {name: x.detach() for name, x in tensors.items()}

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors of `state.safetensors`: everything that changes between steps."""
        state = {"done": torch.tensor(self.completed_steps)}
        if self.best_weights:
            state["check"] = torch.tensor([self.best_loss, self.best_step], dtype=torch.float64)
        state |= {f"best/{name}": x for name, x in self.best_weights.items()}
        for key, value in self.scaler.state_dict().items():
            state[f"scaler/{key}"] = torch.from_numpy(np.array(value))
        state |= {f"network/{name}": x for name, x in self._get_mutable_tensors().items()}
        for name, x in self.parameters.items():
            state |= {f"adam/{name}/{k}": v for k, v in self.optimizer.state.get(x, {}).items()}
        return state

    def is_compatible_state(self, state: dict[str, Tensor]) -> bool:
        """Return whether the network tensors in `state` have this trainer's names and shapes."""
        expected_shapes = {
            f"network/{name}": x.shape for name, x in self._get_mutable_tensors().items()
        }
        return expected_shapes == {k: x.shape for k, x in state.items() if k.startswith("network/")}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore `state`, as returned by `get_state`."""

        def select_by_prefix(prefix: str) -> dict[str, Tensor]:
            """Return the tensors of `state` whose keys start with `prefix`, with it removed."""
            return {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}

        self.completed_steps, self.best_weights = int(state["done"]), select_by_prefix("best/")
        if self.best_weights:
            self.best_loss, self.best_step = float(state["check"][0]), int(state["check"][1])
        self.objective.network.load_state_dict(select_by_prefix("network/"), strict=False)
        if scaler := {key: x.item() for key, x in select_by_prefix("scaler/").items()}:
            self.scaler.load_state_dict(scaler)
        for name, x in self.parameters.items():
            moments = select_by_prefix(f"adam/{name}/")
            self.optimizer.state[x] = {key: value.to(x.device) for key, value in moments.items()}
