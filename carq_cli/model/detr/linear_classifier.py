"""The linear classifier that the linear probe and the crop classifier share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LinearClassifier(nn.Module):
    """A softmax regression on standardized descriptors. Attribute names are tensor keys.

    Its logits are relative to an implicit last class, whose logit is 0.
    """

    def __init__(self, descriptor_dim: int, logit_count: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(descriptor_dim))
        self.std = nn.Buffer(torch.ones(descriptor_dim))
        self.weight = nn.Buffer(torch.zeros(logit_count, descriptor_dim))
        self.bias = nn.Buffer(torch.zeros(logit_count))

    def standardize_descriptors(self, descriptors: Tensor) -> Tensor:
        """Standardize `descriptors` [..., D] per channel, then scale them to unit length."""
        return F.normalize((descriptors - self.mean) / self.std, dim=-1)

    def compute_logits(self, descriptors: Tensor) -> Tensor:
        """Return the logits [..., logit_count] of `descriptors` [..., D]."""
        return F.linear(self.standardize_descriptors(descriptors), self.weight, self.bias)
