"""The propagator's association loss, backpropagated through all frames of a rollout."""

import torch
from torch import Tensor

from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.caroq.tokens import Tokens, advance_rows, gather_rows, select_rows
from carq_cli.training.objectives.propagation.samples import Rollout

# Most associations are easy. Those after a missed frame decide the ids, so they weigh more.
REAPPEARANCE_WEIGHT = 3


def compute_propagator_losses(propagator: Propagator, batch: Rollout) -> dict[str, Tensor]:
    """Run `propagator` over `batch` [L, B, ...] with teacher forcing, and return its losses.

    "own" is the negative log-likelihood of the final association, and "alone" that of the initial
    one, before queries compete. Each query is updated with its true token, whatever it predicted.
    """
    frames = [Tokens(*columns) for columns in zip(*batch.tokens, strict=True)]
    queries = propagator.initialize_queries(
        gather_rows(frames[0], batch.target_indices[0].clamp(min=0))
    )
    queries, bank = queries._replace(valid=batch.assigned[0]), frames[:1]
    total, count = queries.content.sum() * torch.zeros(2, device=batch.target_indices.device), 1
    for tokens, camera, elapsed, target_indices, assigned in list(
        zip(frames, *batch[1:], strict=True)
    )[1:]:
        queries = advance_rows(queries, camera, elapsed)
        bank = [advance_rows(x, camera, elapsed) for x in propagator.trim_bank(bank)]
        association = propagator(queries, bank, tokens, elapsed)

        target = torch.where(target_indices < 0, tokens.valid.shape[1], target_indices)[..., None]
        is_supervised = queries.valid & tokens.valid.any(1, keepdim=True)
        weight = is_supervised * torch.where(
            queries.unseen > 1.5 * elapsed[:, None], REAPPEARANCE_WEIGHT, 1
        )
        log_likelihoods = torch.stack(
            [
                x.gather(2, target)[..., 0]
                for x in (association.log_probabilities, association.initial_log_probabilities)
            ]
        )
        total = total - (log_likelihoods * weight).sum((1, 2))
        count = count + int(is_supervised.sum())

        new_queries = propagator.initialize_queries(
            gather_rows(tokens, target_indices.clamp(min=0))
        )
        updated_queries = propagator.update_queries(
            queries, association, tokens, torch.where(assigned, target_indices, -1)
        )
        queries = select_rows(assigned & ~queries.valid, new_queries, updated_queries)
        bank = [*bank, tokens]
    return {"own": total[0] / count, "alone": 0.3 * total[1] / count}
