"""Loading of a pretrained model's weights into a frozen network on a device."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from carq_cli.checkpoints.hub import PretrainedModel
from carq_cli.checkpoints.key_mapping import rename_tensors
from carq_cli.errors import CarqError
from carq_cli.model.dense import Dense
from carq_cli.model.runtime import onednn


def select_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return a 16-bit dtype if `device` supports one natively, unless `precision` is `fp32`.

    Otherwise return float32, which is faster than emulated 16-bit arithmetic.
    """
    if precision == "fp32":
        return torch.float32
    if device.type == "cpu":
        return torch.bfloat16 if onednn.has_bfloat16() else torch.float32
    return torch.float16


def load_frozen_network[N: nn.Module](
    model: PretrainedModel,
    description: str,
    build_network: Callable[[dict[str, Any]], N],
    key_rules: Sequence[tuple[str, str]],
    device: torch.device,
    precision: str,
) -> N:
    """Build a network from the config of `model`, and load its weights onto `device`.

    `key_rules` rename the stored tensors, as in `rename_tensors`. `description` names the expected
    kind of checkpoint in the error for any other. `precision` is `auto` or `fp32`.
    """
    directory, dtype = model.fetch_directory(), select_dtype(device, precision)
    try:
        network = build_network(json.loads((directory / "config.json").read_bytes()))
        stored = rename_tensors(load_file(directory / "model.safetensors"), key_rules)
        weights = {
            name: stored[name].reshape(tensor.shape).to(device, dtype)
            for name, tensor in network.state_dict().items()
        }
    except (KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise CarqError(f"{directory}: not a {description} checkpoint ({error})") from error
    network.load_state_dict(weights, assign=True)
    network.to(device).requires_grad_(False)
    if device.type == "cpu" and onednn.is_available() and precision == "auto":
        for layer in network.modules():
            if isinstance(layer, Dense):
                layer.pack_weights()
    return network
