"""Hungarian matching over all clips of a sample, and the resulting class targets.

These are equations S1 and S2 of the paper's supplement. Shapes: L blocks, B samples, S clips, N
queries, K objects.
"""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from carq_cli.training.recipe import AbsentObjectPolicy

UNMATCHED = -1
UNSUPERVISED = -100


def select_supervised_clips(present: Tensor, absent: AbsentObjectPolicy) -> Tensor:
    """Return a mask [B, S, K] of the clips in which each object's class is a target.

    `present` [B, S, K] marks the clips that it is visible in, and `absent` is `loss.absent`.
    """
    return present.any(1, keepdim=True).expand_as(present) if absent == "keep-class" else present


def match_queries(costs: Tensor, supervised: Tensor) -> Tensor:
    """Return the query index [L, B, K] of each object that minimizes `costs` [L, B, S, N, K].

    Costs are summed over the clips in `supervised` [L, B, S, K]. An object with no such clip is
    `UNMATCHED`.
    """
    # A non-finite cost becomes 0 here. The loss is then non-finite too, and is reported.
    joint_costs = costs.where(supervised[:, :, :, None], 0).sum(2).nan_to_num(0, 0, 0).cpu().numpy()
    matchable = supervised.any(2).cpu().numpy()
    queries = np.full(matchable.shape, UNMATCHED)
    for index in np.ndindex(matchable.shape[:2]):
        objects = np.flatnonzero(matchable[index])
        rows, columns = linear_sum_assignment(joint_costs[index][:, objects])
        queries[index][objects[columns]] = rows
    return torch.from_numpy(queries).to(costs.device)


def build_class_targets(
    matched_queries: Tensor,
    labels: Tensor,
    supervised: Tensor,
    ignored: Tensor,
    no_object_class: int,
    absent: AbsentObjectPolicy,
) -> Tensor:
    """Return the target [L, B, S, N] of each query: a label, `no_object_class` or `UNSUPERVISED`.

    `matched_queries` [L, B, K] and `supervised` [L, B, S, K] are as in `match_queries`, and
    `labels` is [B, K]. `ignored` [L, B, S, N] marks the queries that lie on void or a crowd, which
    are unsupervised unless matched. `absent` is `loss.absent`.
    """
    targets = torch.where(ignored, UNSUPERVISED, no_object_class)
    object_targets = torch.where(
        supervised, labels[:, None], UNSUPERVISED if absent == "ignore" else no_object_class
    )
    block, sample, object_index = (matched_queries != UNMATCHED).nonzero(as_tuple=True)
    targets[block, sample, :, matched_queries[block, sample, object_index]] = object_targets[
        block, sample, :, object_index
    ]
    return targets
