"""The CAROQ decoder, with an anchor in each query.

The paper's queries must learn from data where to look, which takes a pretrained Mask2Former or a
GPU. An anchor says where a query's object is, so this decoder trains in a few hundred steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model.anchored import anchors as anchor_ops
from carq_cli.model.anchored.pixel_decoder import EMBEDDING, EMBEDDING_DIM
from carq_cli.model.caroq.decoder import Decoder
from carq_cli.model.config import ModelConfig
from carq_cli.model.features import Features
from carq_cli.model.layers import build_mlp

STATE_SIZES = (4, 1, 1, 1, 1)
OBSERVATION_DIM = EMBEDDING_DIM + 5
MIN_EXPRESSED_SCORE = 0.3
"""A query with at least this score has an object, and is propagated."""
SEARCH_SHARPNESS, CENTERING_SHARPNESS = 0.15, 0.4
DUPLICATE_PROBABILITY = 0.5
INITIAL_PRECISION = 1.5


class QueryFields(NamedTuple):
    """The parts of the queries [..., N, C + 8]."""

    content: Tensor
    """[..., N, C]: the paper's query."""
    anchor: Tensor
    score: Tensor
    """[..., N, 1]: the probability that the query has an object."""
    lifetime: Tensor
    """[..., N, 1]: the number of further frames to which the query is propagated."""
    age: Tensor
    """[..., N, 1]: the number of frames since the query restarted from a peak."""
    generation: Tensor
    """[..., N, 1]: the number of times that the query has restarted from a peak."""

    @staticmethod
    def from_tensor(queries: Tensor) -> "QueryFields":
        """Split `queries` [..., N, C + 8] into views."""
        return QueryFields(*queries.split([queries.shape[-1] - sum(STATE_SIZES), *STATE_SIZES], -1))

    def to_tensor(self) -> Tensor:
        """Concatenate the fields into queries [..., N, C + 8]."""
        return torch.cat(self, -1)


def add_duplicate_query(queries: Tensor) -> Tensor:
    """Return `queries` [B, N, C + 8], in some of which the last is a displaced copy of another.

    In a long video, two queries can reach one object. A training sample is too short for that, so
    this simulates it.
    """
    fields = QueryFields.from_tensor(queries)
    sources = (fields.score * torch.rand_like(fields.score)).argmax(1, keepdim=True)
    copy = QueryFields.from_tensor(queries.take_along_dim(sources, 1))
    log_spread, centroid = copy.anchor.split(2, -1)
    centroid = centroid + 2 * torch.randn_like(centroid) * log_spread.exp()
    copy = copy._replace(anchor=torch.cat([log_spread, centroid], -1), age=copy.age - 1)
    is_replaced = torch.rand_like(copy.score) < DUPLICATE_PROBABILITY
    is_replaced &= fields.lifetime[:, -1:] <= 0
    last = torch.where(is_replaced, copy.to_tensor(), queries[:, -1:])
    return torch.cat([queries[:, :-1], last], 1)


class AnchoredMaskEmbedding(nn.Module):
    """Maps a query to the coefficients of the pixel map's channels.

    A mask logit is the foreground logit, plus the similarity of two embeddings, minus the squared
    distance between the query's anchor and the centroid that the cell predicts.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mlp = build_mlp(dim, dim, EMBEDDING_DIM + 2)

    def forward(self, queries: Tensor) -> Tensor:
        """Return the coefficients [..., D] of normalized `queries` [..., C + 8]."""
        fields = QueryFields.from_tensor(queries)
        embedding, log_precision = self.mlp(fields.content).split([EMBEDDING_DIM, 2], -1)
        precision = INITIAL_PRECISION * (2 * (log_precision / 2).tanh()).exp()
        distance = anchor_ops.compute_distance_coefficients(fields.anchor, precision)
        foreground = F.pad(torch.ones_like(fields.score), (0, 3))
        return torch.cat([embedding / 2, foreground, distance], -1)


class AnchoredDecoder(Decoder):
    """Moves each propagated query's anchor to its object, and starts the others from peaks."""

    def __init__(self, config: ModelConfig, cross_first: bool) -> None:
        super().__init__(config, cross_first)
        self.query_dim = config.dim + sum(STATE_SIZES)
        # All queries share these, so a frame may have more objects than any training sample.
        self.learnt_queries = nn.Parameter(torch.zeros(1, config.dim))
        self.query_positions = nn.Parameter(torch.zeros(1, config.dim))
        self.observation = nn.Linear(OBSERVATION_DIM, config.dim)

    def normalize_queries(self, queries: Tensor) -> Tensor:
        """Apply the final layer norm to the content of `queries` [..., C + 8]."""
        fields = QueryFields.from_tensor(queries)
        return fields._replace(content=self.norm(fields.content)).to_tensor()

    def forward(
        self,
        features: Features,
        previous: Tensor | None = None,
        carried: Tensor | None = None,
        filled: Tensor | None = None,
        mask_embedding: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """Return the queries [B, N, C + 8] after each block, as `Decoder.forward` does.

        A query whose lifetime has ended is not propagated. The caller updates scores and lifetimes.
        """
        assert mask_embedding is not None
        config, level, guide = self.config, features.levels[0], features.guides[0]

        def embed_masks(fields: QueryFields) -> Tensor:
            return mask_embedding(self.normalize_queries(fields.to_tensor()))

        first_output = 0 if previous is None else config.skip
        if previous is None:
            previous = level.new_zeros(len(level), config.queries, self.query_dim)
        elif self.training:
            previous = add_duplicate_query(previous)
        fields = QueryFields.from_tensor(previous)
        is_carried = fields.lifetime > 0
        if carried is not None:
            is_carried = is_carried & carried[..., None]
        content = fields.content
        fields, observation = self._locate_objects(fields, is_carried, guide[:, -1], embed_masks)
        observation = self.observation(observation)

        keys, values, relative = self._build_context(level)
        x, outputs = self.learnt_queries + observation, []
        mask_bias = self._compute_mask_bias(embed_masks(fields), guide, level)
        for index, block in enumerate(self.blocks):
            if index == config.skip:
                x = torch.where(is_carried, self.norm(content) + observation, x)
            bias = self._compute_attention_bias(index, level, filled, None)
            bias = mask_bias if bias is None else mask_bias + bias
            x = block(x, self.query_positions, keys, values, bias, relative)
            outputs.append(fields._replace(content=x).to_tensor())
        return outputs[first_output:]

    @staticmethod
    @torch.no_grad()
    def _locate_objects(
        fields: QueryFields,
        is_carried: Tensor,
        pixels: Tensor,
        embed_masks: Callable[[QueryFields], Tensor],
    ) -> tuple[QueryFields, Tensor]:
        """Return `fields` with anchors in the pixel map `pixels` [B, D, h, w], and what they cover.

        Queries restart from peaks where `is_carried` [B, N, 1] is false. The second result
        [B, N, `OBSERVATION_DIM`] is the mean embedding of each query's cells, followed by
        statistics that indicate whether it has an object of its own.
        """
        cells = pixels.flatten(2)
        # A wide step, with competition, finds an object that has moved.
        anchor, *_ = anchor_ops.shift_anchors(
            fields.anchor,
            embed_masks(fields) @ cells,
            pixels,
            SEARCH_SHARPNESS,
            fields.score * is_carried,
        )
        peak_anchor, peak_score = anchor_ops.find_peaks(pixels, anchor, is_carried[..., 0])
        fields = QueryFields(
            fields.content * is_carried,
            torch.where(is_carried, anchor, peak_anchor),
            torch.where(is_carried, fields.score, peak_score[..., None]),
            fields.lifetime * is_carried,
            (fields.age + 1) * is_carried,
            fields.generation + ~is_carried,
        )
        # A narrow step centers each anchor. Competition keeps the anchors of touching objects
        # apart. Without it, the anchors of one object converge, which reveals the duplicates.
        arguments = fields.anchor, embed_masks(fields) @ cells, pixels, CENTERING_SHARPNESS
        anchor, means, support = anchor_ops.shift_anchors(*arguments, fields.score)
        mode, *_ = anchor_ops.shift_anchors(*arguments, None)
        # Queries that have an object come first, oldest first, then lost ones, then new ones.
        seniority = 1 + (fields.score >= MIN_EXPRESSED_SCORE) + fields.age / (fields.age + 100)
        priorities = torch.where(is_carried, seniority, fields.score)[..., 0]
        statistics = (
            4 * anchor_ops.sample_center_scores(pixels, anchor)[..., None],
            6 * anchor_ops.compute_duplicate_scores(mode, priorities)[..., None],
            (support.log() - anchor[..., :2].sum(-1, keepdim=True)).clamp(min=-3),
            fields.score,
            is_carried.float(),
        )
        observation = torch.cat([means[..., EMBEDDING] / 2, *statistics], -1)
        return fields._replace(anchor=anchor), observation

    @staticmethod
    @torch.no_grad()
    def _compute_mask_bias(embedding: Tensor, guide: Tensor, level: Tensor) -> Tensor:
        """Return the log fraction [B, 1, N, T·h·w] of each cell of `level` that each mask covers.

        This is masked attention with soft masks, since an object may be smaller than a cell.
        `embedding` is [B, N, D], and `guide` holds the pixel maps [B, T, D, 4h, 4w].
        """
        masks = (embedding[:, None] @ guide.flatten(3)).clamp(min=anchor_ops.MIN_LOGIT).sigmoid()
        masks = masks.transpose(1, 2).flatten(1, 2).unflatten(2, guide.shape[3:])
        fractions = F.avg_pool2d(masks, guide.shape[-1] // level.shape[-1])
        return fractions.log().reshape(len(level), 1, embedding.shape[1], -1)
