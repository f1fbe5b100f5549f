"""Preparation of a network for inference on a device, and its fingerprint."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from carq_cli.model.network import Network
from carq_cli.model.resnet import ConvNorm
from carq_cli.model.runtime import onednn


@contextmanager
def use_torch_threads(count: int) -> Iterator[None]:
    """Set torch's intra-op thread count to `count`, and restore the previous count on exit."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def prepare_for_inference[N: Network](network: N, device: torch.device, precision: str) -> N:
    """Return a frozen copy of `network` on `device`, in evaluation mode.

    On a CPU, a `precision` of `auto` enables int8, oneDNN and bfloat16 where they are available.
    """
    prepared = _copy_with_shared_tensors(network).eval()
    has_onednn = device.type == "cpu" and onednn.is_available()
    is_optimized_for_cpu = device.type == "cpu" and precision == "auto"
    if is_optimized_for_cpu:
        prepared.quantize_trunk()
    _fold_batch_norms(prepared)
    if is_optimized_for_cpu:
        if has_onednn:
            for name in prepared.bfloat16_modules if onednn.has_bfloat16() else ():
                setattr(
                    prepared, name, onednn.convert_module(getattr(prepared, name), torch.bfloat16)
                )
            onednn.convert_module(prepared)
        # A single remaining view would keep the whole checkpoint file memory-mapped.
        for tensor in chain(prepared.parameters(), prepared.buffers()):
            tensor.data = tensor.data.clone()
    return prepared.to(device)


def _fold_batch_norms(module: nn.Module) -> None:
    """Replace each `ConvNorm` in `module`, which folds its batch norm on every call."""
    for name, child in module.named_children():
        if isinstance(child, ConvNorm):
            setattr(module, name, child.to_folded_layers())
        else:
            _fold_batch_norms(child)


def _copy_with_shared_tensors[N: Network](network: N) -> N:
    """Return a copy of `network` whose tensors are detached views of the original's."""
    views = {id(x): nn.Parameter(x.detach(), False) for x in network.parameters()}
    return copy.deepcopy(network, views | {id(x): x.detach() for x in network.buffers()})


def compute_network_fingerprint(network: Network) -> str:
    """Return the SHA-256 of the config and tensors of `network`. Results store this value."""
    digest = hashlib.sha256(network.config.to_json())
    for _, tensor in sorted(network.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()
