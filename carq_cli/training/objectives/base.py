"""The interface between the training loop and what it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from carq_cli.evaluation import Report
from carq_cli.model.network import Network

HELD_BACK_SAMPLE_COUNT = 24


class Objective(nn.Module, ABC):
    """A network with its training samples and its losses.

    The trainer moves it to the device, calls `train()`, seeds torch before every step, and updates
    each parameter of `network` that requires a gradient.
    """

    network: Network
    samples: Dataset[Any]
    """Accepts any non-negative index, and always returns the same sample for it."""
    epoch_length = 0
    """The number of samples that covers every labelled frame once, or 0 if undefined."""
    recipe_overrides: Mapping[str, Any] = {}
    """The recipe fields that depend on the data. The run uses and stores these values."""
    held_back_samples: Sequence[Any] = ()
    """Samples excluded from training. The weights with the lowest loss on them are kept."""
    data_fingerprint = ""
    """A digest of the training data. A run does not resume if it changes."""
    score_network: Callable[[Network], Report] | None = None
    """Scores a network on the validation dataset."""
    recompute_activations = False
    """Set by the trainer when memory runs out, to enable gradient checkpointing."""

    @abstractmethod
    def forward(self, batch: list[Any]) -> dict[str, Tensor]:
        """Return the weighted mean losses, by name, of `batch`, whose samples are on the CPU."""
