"""Inference-only layers that run on oneDNN.

PyTorch sends matrix products and 1×1 convolutions to MKL, which runs at half speed on AMD CPUs. The
only public alternative is `torch.compile`, which needs a C++ compiler. These layers call the
private operators that it would generate, after `is_available` has tested them.
"""

import os
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

# Weights are packed once, for inputs of about this many rows.
TYPICAL_ROW_COUNT = 512
# Crops have many shapes, and oneDNN compiles kernels for each. At the default capacity of 1,024,
# for oneDNN and for each PyTorch thread, the caches use gigabytes. These environment variables are
# read on first use.
KERNEL_CACHE_CAPACITIES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "768", "LRU_CACHE_CAPACITY": "128"}


def pack_weight(weight: Tensor) -> Tensor:
    """Return a linear layer's `weight` [out, in] in oneDNN's memory layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROW_COUNT)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Apply a linear layer to `x` [..., in], with a `weight` from `pack_weight`.

    `activation` is `none`, `relu` or the exact `gelu`.
    """
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "none")


class Linear(nn.Module):
    """A frozen copy of a linear `layer` in `dtype`, with a fused ReLU if `relu` is set."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, relu: bool = False) -> None:
        super().__init__()
        self.weight = pack_weight(layer.weight.detach().to(dtype))
        self.bias, self.activation = _copy_bias(layer, dtype), "relu" if relu else "none"

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer to `x` [..., in], cast to the weight's dtype."""
        return apply_linear(x.to(self.weight.dtype), self.weight, self.bias, self.activation)


class Conv(nn.Module):
    """A frozen copy of a convolution `layer` in `dtype`, with a fused ReLU if `relu` is set."""

    def __init__(self, layer: nn.Conv2d, dtype: torch.dtype, relu: bool = False) -> None:
        super().__init__()
        self.geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self.weight = layer.weight.detach().to(dtype, memory_format=torch.channels_last, copy=True)
        self.bias, self.activation = _copy_bias(layer, dtype), "relu" if relu else "none"

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer to `x` [B, c, h, w], cast to the weight's dtype."""
        return torch.ops.mkldnn._convolution_pointwise(
            x.to(self.weight.dtype), self.weight, self.bias, *self.geometry, self.activation, [], ""
        )


def _copy_bias(layer: nn.Linear | nn.Conv2d, dtype: torch.dtype) -> Tensor | None:
    """Return a detached copy of the bias of `layer` in `dtype`, or None if it has no bias."""
    return None if layer.bias is None else layer.bias.detach().to(dtype, copy=True)


@cache
def is_available() -> bool:
    """Return whether the CPU is x86 and PyTorch's private oneDNN operators give correct results.

    Call this before any other use of oneDNN, because it also limits the kernel caches.
    """
    for variable, capacity in KERNEL_CACHE_CAPACITIES.items():
        os.environ.setdefault(variable, capacity)
    # On other CPUs, PyTorch's default backend, such as Apple's Accelerate, is faster.
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    x = torch.linspace(-1, 1, 8).view(1, 2, 2, 2)
    with torch.random.fork_rng([]), torch.no_grad():
        layers = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.ReLU(), nn.Linear(2, 2))
        try:
            return torch.allclose(layers(x), convert_module(layers)(x), atol=1e-4)
        except (AttributeError, RuntimeError):
            return False


def has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Emulation is slower than float32."""
    try:
        # oneDNN can be configured not to use the instructions.
        usable = torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return bool(usable and torch.cpu._is_avx512_bf16_supported())
    except AttributeError:
        return False


@torch.no_grad()
def convert_module(module: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Convert the linear and convolution layers of `module` to oneDNN layers in `dtype`.

    Batch norms are folded and ReLUs are fused. Returns `module`, modified in place, or its
    replacement. The converted layers compute no gradients.
    """
    if isinstance(module, nn.Linear | nn.Conv2d):
        return _convert_layer(module, dtype, relu=False)
    if type(module) is nn.Sequential:
        layers: list[nn.Module] = []
        for layer in module:
            last = layers[-1] if layers else None
            if isinstance(layer, nn.BatchNorm2d) and isinstance(last, nn.Conv2d):
                layers[-1] = fuse_conv_bn_eval(last, layer)
            elif isinstance(layer, nn.ReLU) and isinstance(last, nn.Linear | nn.Conv2d):
                layers[-1] = _convert_layer(last, dtype, relu=True)
            else:
                layers.append(layer)
        module = nn.Sequential(*layers).eval()
    for name, child in module.named_children():
        setattr(module, name, convert_module(child, dtype))
    return module


def _convert_layer(layer: nn.Linear | nn.Conv2d, dtype: torch.dtype, relu: bool) -> nn.Module:
    """Return a frozen oneDNN copy of `layer` in `dtype`, with a fused ReLU if `relu` is set."""
    return Linear(layer, dtype, relu) if isinstance(layer, nn.Linear) else Conv(layer, dtype, relu)
