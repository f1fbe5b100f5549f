"""A bounded random sample of a stream of labelled rows."""

from collections import Counter

import torch
from torch import Tensor


class StratifiedReservoir:
    """Keeps up to `capacity` rows, shared equally among the labels that have enough of them.

    A rare label keeps all its rows. The rows kept of any other are a uniform sample of the stream.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.seen_counts: Counter[int] = Counter()
        self._batches: list[tuple[Tensor, ...]] = []
        self._row_count = 0
        self._generator = torch.Generator().manual_seed(0)

    def add_rows(self, rows: Tensor, labels: Tensor) -> None:
        """Add `rows` [N, D] with their integer `labels` [N], both on the CPU."""
        self.seen_counts.update(labels.tolist())
        self._batches.append((rows, labels, torch.rand(len(rows), generator=self._generator)))
        self._row_count += len(rows)
        if self._row_count > 1.5 * self.capacity:
            self._evict_rows()

    def get_rows(self) -> tuple[Tensor, Tensor]:
        """Return the rows that are kept and their labels, in the order in which they were added."""
        self._evict_rows()
        rows, labels, _ = self._batches[0]
        return rows, labels

    def _evict_rows(self) -> None:
        """Keep `capacity` rows in total, taken from each label in turn by random priority."""
        rows, labels, priorities = map(torch.cat, zip(*self._batches, strict=True))
        ranks = torch.empty_like(labels)
        for label in self.seen_counts:
            ranks[labels == label] = priorities[labels == label].argsort().argsort()
        kept = ranks.argsort(stable=True)[: self.capacity].sort().values
        self._batches, self._row_count = [(rows[kept], labels[kept], priorities[kept])], len(kept)
