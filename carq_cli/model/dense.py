"""Linear layers of frozen networks, whose weights can be packed for oneDNN."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model.runtime import onednn


class Dense(nn.Module):
    """A linear layer or a 1×1 convolution, and its activation: `none`, `relu` or `gelu`."""

    def __init__(self, in_features: int, out_features: int, activation: str = "none") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features))
        self.activation = activation

    def pack_weights(self) -> None:
        """Reorder the weights for oneDNN, which then fuses the activation with the product."""
        self.weight = nn.Parameter(onednn.pack_weight(self.weight), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the linear layer and its activation to `x` [..., in_features]."""
        if self.weight.is_mkldnn:
            return onednn.apply_linear(x, self.weight, self.bias, self.activation)
        x = F.linear(x, self.weight, self.bias)
        return x if self.activation == "none" else getattr(F, self.activation)(x)


class FeedForward(nn.Module):
    """A multilayer perceptron. `dims` are the input, hidden and output dimensions."""

    def __init__(self, *dims: int, activation: str = "relu") -> None:
        super().__init__()
        self.proj_in = Dense(dims[0], dims[1], activation)
        self.layers = nn.Sequential(*(Dense(dim, dim, activation) for dim in dims[2:-1]))
        self.proj_out = Dense(dims[-2], dims[-1])

    def forward(self, x: Tensor) -> Tensor:
        """Apply the multilayer perceptron to the last dimension of `x`."""
        return self.proj_out(self.layers(self.proj_in(x)))
