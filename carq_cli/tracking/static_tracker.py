"""The tracker's update with its state in fixed-shape tensors, for an exported graph.

Optical flow, linking and confirmation are left to the caller.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from carq_cli.model.caroq.propagator import Propagator, mark_assigned_tokens
from carq_cli.model.caroq.tokens import (
    Queries,
    Tokens,
    advance_rows,
    concatenate_rows,
    gather_rows,
    select_rows,
)
from carq_cli.tracking.config import TrackerConfig


class StaticTrackerState(NamedTuple):
    """The state between frames. It is all zeros before a video's first frame."""

    queries: Queries
    ids: Tensor
    """[1, N]: each query's track id, from 1."""
    assigned_id_count: Tensor
    """[1]: the number of ids assigned so far."""
    bank: tuple[Tokens, ...]


def create_initial_state(
    propagator: Propagator, tokens: Tokens, config: TrackerConfig
) -> StaticTrackerState:
    """Return the all-zero state for frames whose detections have the shapes of `tokens`."""
    empty_tokens = Tokens(*map(torch.zeros_like, tokens))
    rows = gather_rows(
        propagator.initialize_queries(empty_tokens),
        torch.zeros(1, config.max_query_count, dtype=torch.long),
    )
    queries = Queries(*map(torch.zeros_like, rows))
    bank = (empty_tokens,) * (propagator.config.context - 1)
    return StaticTrackerState(queries, torch.zeros_like(queries.score), torch.zeros(1), bank)


def update_tracks(
    propagator: Propagator,
    state: StaticTrackerState,
    tokens: Tokens,
    camera: Tensor,
    elapsed: Tensor,
    config: TrackerConfig,
) -> tuple[Tensor, StaticTrackerState]:
    """Return the track id [1, M] of each of `tokens`, or 0 for none, and the next state.

    `camera` [1, 3] is the zoom and shift since the previous frame, `elapsed` [1] seconds ago.
    """
    is_active = state.queries.valid & (state.queries.unseen < config.lost_timeout_seconds)
    queries = advance_rows(state.queries._replace(valid=is_active), camera, elapsed)
    bank = [advance_rows(frame, camera, elapsed) for frame in state.bank]
    thresholds = torch.where(is_active, config.compute_match_thresholds(queries.unseen, elapsed), 1)
    assignment, _, updated = propagator.match_tokens(queries, bank, tokens, elapsed, thresholds)

    token_count = tokens.valid.shape[1]
    is_new = (
        tokens.valid
        & (tokens.score >= config.min_start_score)
        & ~mark_assigned_tokens(assignment, token_count)
    )
    ids = ((assignment[..., None] == torch.arange(token_count)) * state.ids[..., None]).sum(1)
    ids = ids + is_new * (state.assigned_id_count + is_new.float().cumsum(1))

    new_queries = propagator.initialize_queries(tokens)._replace(valid=is_new)
    queries = concatenate_rows(updated, new_queries)
    rows = torch.where(queries.valid, -queries.unseen, -1e9).topk(config.max_query_count).indices
    queries = gather_rows(queries, rows)
    # An empty slot would otherwise accumulate camera motion until it overflowed.
    queries = select_rows(queries.valid, queries, Queries(*map(torch.zeros_like, queries)))
    query_ids = torch.cat([state.ids, ids], 1).gather(1, rows) * queries.valid
    bank = propagator.trim_bank([*bank, tokens])
    return ids, StaticTrackerState(
        queries, query_ids, state.assigned_id_count + is_new.float().sum(1), tuple(bank)
    )
