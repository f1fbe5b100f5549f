"""The CAROQ decoder: multi-frame context, relative positions and query propagation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from carq_cli.model.config import ModelConfig
from carq_cli.model.features import Features
from carq_cli.model.layers import Attention, FeedForward, compute_sine_positions, create_embeddings


class DecoderBlock(nn.Module):
    """Cross-attention, self-attention and an FFN. `cross_first` sets the order of the first two."""

    def __init__(self, config: ModelConfig, cross_first: bool) -> None:
        super().__init__()
        self.cross_first = cross_first
        self.cross_attention = Attention(config.dim, config.heads)
        self.self_attention = Attention(config.dim, config.heads)
        self.ffn = FeedForward(config.dim, config.ffn)

    def forward(
        self,
        x: Tensor,
        position: Tensor,
        *context: object,
        self_attention_bias: Tensor | None = None,
    ) -> Tensor:
        """Update the queries `x` [B, N, C], whose position embeddings are `position`.

        `context` holds the remaining arguments of the cross-attention's `Attention.forward`.
        `self_attention_bias` is added to the self-attention's logits.
        """
        if self.cross_first:
            x = self.cross_attention(x, position, *context)
        x = self.self_attention(x, position, x + position, x, self_attention_bias)
        if not self.cross_first:
            x = self.cross_attention(x, position, *context)
        return self.ffn(x)


class Decoder(nn.Module):
    """A stack of decoder blocks over learned queries and the previous frame's queries."""

    def __init__(self, config: ModelConfig, cross_first: bool) -> None:
        super().__init__()
        if config.skip >= config.blocks:
            raise ValueError(f"skip ({config.skip}) must be less than blocks ({config.blocks})")
        self.config, self.query_dim = config, config.dim
        self.learnt_queries = create_embeddings(config.queries, config.dim)
        self.query_positions = create_embeddings(config.queries, config.dim)
        self.blocks = nn.ModuleList(DecoderBlock(config, cross_first) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(config.dim)
        # One logit per block and earlier frame, oldest first.
        self.age_bias = nn.Parameter(torch.zeros(config.blocks, config.context - 1))
        table_length = config.queries + config.context * config.grid[0] * config.grid[1] - 1
        has_table = config.positions != "absolute"
        self.table = nn.Parameter(torch.zeros(table_length, config.dim)) if has_table else None

    def normalize_queries(self, queries: Tensor) -> Tensor:
        """Apply the final layer norm to `queries` [..., C]."""
        return self.norm(queries)

    def compute_table_positions(self, level: Tensor) -> Tensor:
        """Return the index j [T·h·w] of each cell of `level` on the (T, Hmax, Wmax) grid.

        `level` is [B, T, C, h, w], with the newest frame last. Positions are scaled to the grid, so
        j has the same meaning at any frame size.
        """
        frame_count, _, height, width = level.shape[1:]
        rows, columns = self.config.grid
        t = torch.arange(
            self.config.context - frame_count, self.config.context, device=level.device
        )
        y = (2 * torch.arange(height, device=level.device) + 1) * rows // (2 * height)
        x = (2 * torch.arange(width, device=level.device) + 1) * columns // (2 * width)
        return ((t[:, None, None] * rows + y[:, None]) * columns + x).flatten()

    def forward(
        self,
        features: Features,
        previous: Tensor | None = None,
        carried: Tensor | None = None,
        filled: Tensor | None = None,
        mask_embedding: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """Return the queries [B, N, C] after each block that ran, before `norm`.

        `features` holds up to T frames. `previous`, `carried` and `filled` are the `queries`,
        `carried` and `filled` of a `DecoderState`. If `carried` is None, all of `previous` is
        propagated. Passing `mask_embedding` enables masked attention.
        """
        config = self.config
        contexts = [self._build_context(level) for level in features.levels]
        x = self.learnt_queries.expand(len(features.levels[0]), -1, -1)
        first_block = config.skip if previous is not None and carried is None else 0
        outputs = []
        for index in range(first_block, config.blocks):
            if previous is not None and index == config.skip:
                x = previous if carried is None else torch.where(carried[..., None], previous, x)
            level = index % len(contexts)
            keys, values, relative = contexts[level]
            masks = None
            if mask_embedding is not None:
                with torch.no_grad():
                    embedding = mask_embedding(self.norm(x))[:, None]
                    masks = (embedding @ features.guides[level].flatten(3)).transpose(1, 2) >= 0
            bias = self._compute_attention_bias(index, features.levels[level], filled, masks)
            x = self.blocks[index](x, self.query_positions, keys, values, bias, relative)
            outputs.append(x)
        return outputs

    def _build_context(self, level: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
        """Return the keys and values [B, T·h·w, C] of `level`, and its relative positions.

        The last is the table and each cell's index in it, or None if positions are absolute.
        """
        values = level.flatten(3).transpose(2, 3)
        keys = (
            values
            if self.config.positions == "relative"
            else values + compute_sine_positions(level)
        )
        relative = None if self.table is None else (self.table, self.compute_table_positions(level))
        return keys.flatten(1, 2), values.flatten(1, 2), relative

    def _compute_attention_bias(
        self, block: int, level: Tensor, filled: Tensor | None, masks: Tensor | None
    ) -> Tensor | None:
        """Return the cross-attention bias [B or 1, 1, N or 1, T·h·w] of block number `block`.

        It adds each frame's age bias, and excludes frames that are not `filled` and cells outside
        `masks` [B, N, T, h·w]. A query with an empty mask attends to every cell. Returns None for a
        single frame without `masks`.
        """
        frame_count, _, height, width = level.shape[1:]
        if frame_count == 1 and masks is None:
            return None
        age_bias = self.age_bias[block, self.config.context - frame_count :]
        if filled is not None:
            age_bias = age_bias.masked_fill(~filled, -torch.inf)
        age_bias = torch.cat([age_bias, age_bias.new_zeros(1)])[:, None]
        bias = age_bias.expand(1, 1, -1, height * width)
        if masks is not None:
            masks = masks & (age_bias > -torch.inf)
            is_empty = ~masks.flatten(2).any(-1)[..., None, None]
            bias = torch.where(masks | is_empty, bias, -torch.inf)
        return bias.flatten(2)[:, None]
