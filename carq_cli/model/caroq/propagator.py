"""CAROQ over detections: each object has a propagated query, which selects its detection.

The network's queries are unchanged and act as the paper's nascent queries, so the propagator cannot
affect detection. Appearance and classes enter only as similarities, so one propagator works with
any network.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from carq_cli.model.caroq import tokens as T
from carq_cli.model.caroq.decoder import DecoderBlock
from carq_cli.model.caroq.tokens import Queries, Tokens
from carq_cli.model.config import ModelConfig, PropagatorConfig
from carq_cli.model.layers import build_mlp
from carq_cli.ops.boxes import compute_box_centers

PAIR_DIM = 32
ASSIGNMENT_ROUNDS = 3
MASKED_LOGIT = -30.0
"""A finite substitute for minus infinity."""
# For each field of `Queries`, the number of detections that its moving average spans before the
# learned gates adjust it.
AVERAGING_WINDOWS = {
    "content": 2,
    "appearance": 4,
    "lasting": 30,
    "embedding": 4,
    "classes": 10,
    "size": 8,
    "velocity": 6,
}


class Association(NamedTuple):
    """The result of matching the queries [B, N] against a frame's M tokens."""

    content: Tensor
    """[B, N, C]: the queries after the last block."""
    pair_features: Tensor
    """[B, N, M, PAIR_DIM]."""
    initial_log_probabilities: Tensor
    """As `log_probabilities`, before each query is compared with competing queries."""
    log_probabilities: Tensor
    """[B, N, M + 1]: for each query, that each token is its object, and last that none is."""

    def assign_tokens(self, min_probability: Tensor) -> Tensor:
        """Return each query's token index [B, N], or −1 if no token is assigned to it.

        A match must exceed the query's `min_probability` [B, N]. Matching is greedy, in a fixed
        number of rounds of mutual best choices, so that it exports as a static graph.
        """
        probabilities = self.log_probabilities[..., :-1].exp()
        probabilities = probabilities * (probabilities > min_probability[..., None])
        assignment = torch.full_like(min_probability, -1, dtype=torch.long)
        rows = torch.arange(min_probability.shape[1], device=min_probability.device)
        for _ in range(ASSIGNMENT_ROUNDS):
            best, choice = probabilities.max(2)
            is_mutual = (best > 0) & (probabilities.argmax(1).gather(1, choice) == rows)
            assignment = torch.where(is_mutual, choice, assignment)
            is_assigned = mark_assigned_tokens(assignment, probabilities.shape[2])
            probabilities = probabilities * ~(is_mutual[..., None] | is_assigned[:, None])
        return assignment


class Match(NamedTuple):
    """The outcome of one frame for the queries [B, N]."""

    assignment: Tensor
    """[B, N]: each query's token index, or −1."""
    probabilities: Tensor
    """[B, N, M + 1]. The last column is no match."""
    queries: Queries
    """Updated with their tokens."""


def mark_assigned_tokens(assignment: Tensor, token_count: int) -> Tensor:
    """Return flags [B, token_count]: whether each token's index is in `assignment` [B, N]."""
    return (assignment[..., None] == torch.arange(token_count, device=assignment.device)).any(1)


class Propagator(nn.Module):
    """Associates detections with tracked objects. Attribute names are tensor keys."""

    def __init__(self, config: PropagatorConfig) -> None:
        super().__init__()
        self.config = config
        dim, heads = config.dim, 4
        block_config = ModelConfig(dim=dim, heads=heads, ffn=2 * dim)
        self.token, self.status = build_mlp(4, dim, dim), build_mlp(7, dim, dim)
        # An extra key, for queries whose object is in none of the frames.
        self.nothing = nn.Parameter(torch.zeros(1, 1, dim))
        self.relate = build_mlp(T.RELATION_FEATURE_COUNT, 2 * PAIR_DIM, PAIR_DIM)
        # Relative positions, as one bias for each block and head.
        self.cross_bias = nn.Linear(PAIR_DIM, config.blocks * heads)
        self.self_bias = build_mlp(T.OCCLUSION_FEATURE_COUNT, 16, config.blocks * heads)
        self.blocks = nn.ModuleList(
            DecoderBlock(block_config, cross_first=True) for _ in range(config.blocks)
        )
        # A query's term in its pair features, and its no-match logit.
        self.ask, self.none = nn.Linear(dim, PAIR_DIM), nn.Linear(dim, 1)
        # A pair's match logit, and its correction for competing queries.
        self.alone, self.contest = nn.Linear(PAIR_DIM, 1), build_mlp(PAIR_DIM + 3, PAIR_DIM, 1)
        # The update after a match: a change of content, and the moving averages' gates.
        self.absorbed = build_mlp(PAIR_DIM + dim, dim, dim + len(AVERAGING_WINDOWS) + 1)

    def trim_bank(self, frames: Sequence[Tokens]) -> list[Tokens]:
        """Return the last T − 1 of `frames`, where T is `config.context`."""
        return list(frames[max(len(frames) + 1 - self.config.context, 0) :])

    def embed_tokens(self, tokens: Tokens) -> Tensor:
        """Return embeddings [B, M, C] of the score, age and position of `tokens`."""
        columns = T.compute_confidence_feature(tokens.score), (tokens.age > 0).float()
        out_of_frame = T.compute_out_of_frame_features(tokens.boxes)
        return self.token(torch.cat([torch.stack(columns, -1), out_of_frame], -1))

    def embed_pairs(self, queries: Queries, tokens: Tokens, elapsed: Tensor) -> Tensor:
        """Return embeddings [B, N, M, PAIR_DIM] of each pair of `queries` and `tokens`.

        `elapsed` [B] is the time since the previous frame, in seconds.
        """
        return self.relate(T.compute_relation_features(queries, tokens, elapsed))

    def forward(
        self, queries: Queries, bank: Sequence[Tokens], tokens: Tokens, elapsed: Tensor
    ) -> Association:
        """Score each of `queries` against the current frame's `tokens`.

        `bank` holds the previous T − 1 frames. `elapsed` [B] is the time since the previous frame,
        in seconds.
        """
        context = T.concatenate_rows(*bank, tokens)
        bank_token_count = sum(x.valid.shape[1] for x in bank)
        pairs = self.embed_pairs(queries, context, elapsed)
        keys = torch.cat([self.embed_tokens(context), self.nothing.expand(len(elapsed), -1, -1)], 1)
        cross_bias = self.cross_bias(pairs.relu())
        cross_bias = torch.where(context.valid[:, None, :, None], cross_bias, MASKED_LOGIT)
        cross_bias = nn.functional.pad(cross_bias.permute(0, 3, 1, 2), (0, 1))
        self_bias = self.self_bias(T.compute_occlusion_features(queries))
        self_bias = torch.where(queries.valid[:, None, :, None], self_bias, MASKED_LOGIT)
        self_bias = self_bias.permute(0, 3, 1, 2)

        x, position = queries.content, self.status(_compute_status_features(queries, elapsed))
        x = x + position
        biases = (bias.chunk(len(self.blocks), 1) for bias in (cross_bias, self_bias))
        for block, cross_chunk, self_chunk in zip(self.blocks, *biases, strict=True):
            x = block(x, position, keys, keys, cross_chunk, self_attention_bias=self_chunk)

        def to_log_probabilities(logits: Tensor) -> Tensor:
            """Return the log-softmax [B, N, M + 1] of valid tokens' `logits` and no-match."""
            logits = torch.where(tokens.valid[:, None], logits, MASKED_LOGIT)
            return torch.cat([logits, self.none(x)], -1).log_softmax(-1)

        pairs = (pairs[:, :, bank_token_count:] + self.ask(x)[:, :, None]).relu()
        logits = self.alone(pairs)[..., 0]
        initial = to_log_probabilities(logits)
        probabilities = initial[..., :-1].exp()
        margin = ((logits - T.compute_concurrent_max(logits, queries, MASKED_LOGIT)) / 4).tanh()
        best_competitor = T.compute_concurrent_max(probabilities, queries, 0)
        competition = torch.stack([probabilities, best_competitor, margin], -1)
        correction = self.contest(torch.cat([pairs, 2 * competition], -1))[..., 0]
        return Association(x, pairs, initial, to_log_probabilities(logits + correction))

    def match_tokens(
        self,
        queries: Queries,
        bank: Sequence[Tokens],
        tokens: Tokens,
        elapsed: Tensor,
        min_probability: Tensor,
    ) -> Match:
        """Score `queries` as `forward` does, assign `tokens` to them, and update them.

        `min_probability` [B, N] is what each query needs for a match.
        """
        association = self(queries, bank, tokens, elapsed)
        assignment = association.assign_tokens(min_probability)
        updated = self.update_queries(queries, association, tokens, assignment)
        return Match(assignment, association.log_probabilities.exp(), updated)

    def initialize_queries(self, tokens: Tokens) -> Queries:
        """Return one new query for each of `tokens`, as for an object's first detection."""
        return Queries(
            content=self.embed_tokens(tokens),
            boxes=tokens.boxes,
            size=T.compute_box_sizes(tokens.boxes).log(),
            velocity=tokens.velocity,
            score=tokens.score,
            appearance=tokens.appearance,
            lasting=tokens.appearance,
            embedding=tokens.embedding,
            classes=tokens.classes,
            sightings=torch.ones_like(tokens.score),
            age=tokens.age,
            unseen=tokens.age,
            valid=tokens.valid,
        )

    def update_queries(
        self, queries: Queries, association: Association, tokens: Tokens, assignment: Tensor
    ) -> Queries:
        """Return `queries`, each updated with its assigned token.

        `assignment` [B, N] indexes `tokens`, and −1 leaves a query unchanged. `association` is the
        result of `forward` for these queries and tokens.
        """
        index = assignment.clamp(min=0)
        observed = self.initialize_queries(T.gather_rows(tokens, index))
        pair_index = index[..., None, None].expand(-1, -1, 1, PAIR_DIM)
        pairs = association.pair_features.gather(2, pair_index)[:, :, 0]
        update = self.absorbed(torch.cat([pairs, association.content], -1))
        widths = [observed.content.shape[-1], len(AVERAGING_WINDOWS), 1]
        content_delta, gates, flow_gate = update.split(widths, -1)
        box_velocity = compute_box_centers(observed.boxes) - compute_box_centers(queries.boxes)
        box_velocity = box_velocity / queries.unseen.clamp(min=1e-3)[..., None]
        observed = observed._replace(
            content=(observed.content + content_delta).tanh(),
            velocity=box_velocity.lerp(observed.velocity, flow_gate.sigmoid()),
            sightings=queries.sightings + 1,
            age=queries.age,
        )
        max_window = gates.new_tensor([*AVERAGING_WINDOWS.values()])
        window = queries.sightings[..., None].minimum(max_window)
        gains, averages = (gates - (window + 1e-6).log()).sigmoid(), {}
        for name, gain in zip(AVERAGING_WINDOWS, gains.unbind(-1), strict=True):
            previous = getattr(queries, name)
            difference = getattr(observed, name) - previous
            averages[name] = previous + T.unsqueeze_like(gain, previous) * difference
        return T.select_rows(assignment >= 0, observed._replace(**averages), queries)


def _compute_status_features(queries: Queries, elapsed: Tensor) -> Tensor:
    """Return features [B, N, 7] of each query's history, score, size and position."""
    columns = [
        queries.sightings.clamp(1, 16).log() - 1,
        (queries.unseen.clamp(max=4) / 0.1).log1p() / 2,
        (queries.unseen / elapsed[:, None]).clamp(max=40).log1p() - 1,
        T.compute_confidence_feature(queries.score),
        (queries.size.mean(-1) + 2).clamp(-2, 1),
    ]
    out_of_frame = T.compute_out_of_frame_features(T.extrapolate_boxes(queries))
    return torch.cat([torch.stack(columns, -1), out_of_frame], -1)
