"""carq's checkpoint format: one safetensors file, with the config in its metadata."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from carq_cli.checkpoints.detr import load_base_tensors
from carq_cli.checkpoints.dinov2 import load_dinov2
from carq_cli.checkpoints.migrations import migrate_checkpoint_v1
from carq_cli.errors import CarqError
from carq_cli.model.anchored.network import AnchoredNetwork
from carq_cli.model.config import ModelConfig
from carq_cli.model.detr.network import Detr
from carq_cli.model.meta_device import use_meta_device
from carq_cli.model.network import Network
from carq_cli.storage.files import wrap_read_errors, write_bytes_atomically
from carq_cli.storage.migrations import check_stored_version

CHECKPOINT_VERSION = 3
WEIGHT_MISMATCH_MESSAGE = "its weights do not fit its config"


def build_network(config: ModelConfig) -> Network:
    """Return a network of the family and sizes in `config`, with random weights."""
    if config.family == "detr":
        return Detr(config)
    if config.family == "dinov2":
        return AnchoredNetwork(config)
    from carq_cli.model.mask2former.network import Mask2Former

    return Mask2Former(config)


def build_empty_network(config: ModelConfig, tensors: dict[str, Tensor]) -> Network:
    """Build `config` on the meta device, which is faster than initializing random weights.

    Raises ValueError if the network is much larger than the `tensors` that will be loaded into it.
    """
    # The limits are doubled, because a module may replace a parameter that it has just created.
    with (
        use_meta_device(),
        _limit_parameters(2 * len(tensors), 2 * sum(map(torch.numel, tensors.values()))),
    ):
        return build_network(config)


@contextmanager
def _limit_parameters(max_tensors: int, max_elements: int) -> Iterator[None]:
    """Raise ValueError if this thread registers more than `max_tensors` or `max_elements`.

    A few bytes of config can otherwise request gigabytes of parameters.
    """
    thread = threading.current_thread()

    def count_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
        """Deduct `parameter` from this thread's limits. Raise ValueError if one is exceeded."""
        nonlocal max_tensors, max_elements
        if threading.current_thread() is thread:
            max_tensors, max_elements = max_tensors - 1, max_elements - parameter.numel()
            if min(max_tensors, max_elements) < 0:
                raise ValueError(WEIGHT_MISMATCH_MESSAGE)

    with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        yield


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    """Write `tensors` and `metadata` atomically to the safetensors file at `path`."""
    # `save_file` would make the file readable only by its owner, and hide a full-disk error.
    write_bytes_atomically(
        path, save({k: x.cpu().contiguous() for k, x in tensors.items()}, metadata)
    )


def save_checkpoint(network: Network, path: Path) -> None:
    """Save `network` to `path`, omitting DINOv2 and the tensors that equal its base's."""
    config = network.config
    tensors = {k: x for k, x in network.state_dict().items() if not k.startswith("dinov2.")}
    base = load_base_tensors(config.base) if config.base else {}
    changed = {k: x for k, x in tensors.items() if k not in base or not x.cpu().equal(base[k])}
    write_tensors(path, changed, carq=str(CHECKPOINT_VERSION), config=config.to_json().decode())


def read_checkpoint(path: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    """Return the config and stored tensors of the checkpoint at `path`, migrated if necessary.

    The pretrained base's tensors are not loaded.
    """
    with wrap_read_errors(path):
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                # Copy them, because Windows cannot replace a memory-mapped file.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise CarqError(f"{path}: not a checkpoint ({error})") from error
        if "carq" not in metadata:
            raise CarqError(f"{path}: not a carq checkpoint")
        check_stored_version(path, int(metadata["carq"]), CHECKPOINT_VERSION)
        fields = msgspec.json.decode(metadata.get("config", ""), type=dict[str, Any])
        if int(metadata["carq"]) == 1:
            migrate_checkpoint_v1(path, fields, tensors)
        return msgspec.convert(fields, ModelConfig), tensors


def load_checkpoint(path: Path) -> Network:
    """Load the checkpoint at `path` and its pretrained base, on the CPU in evaluation mode."""
    config, stored = read_checkpoint(path)
    tensors = (load_base_tensors(config.base) if config.base else {}) | stored
    try:
        with wrap_read_errors(path):
            network = build_empty_network(config, tensors)
        network.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        raise CarqError(f"{path}: {WEIGHT_MISMATCH_MESSAGE}") from error
    attach_dinov2(network)
    return network.eval()


def attach_dinov2(network: Network) -> None:
    """Load the frozen DINOv2 into `network`, on the CPU, if it uses it."""
    # In "fp32", weights are not packed for oneDNN, so they can be copied, hashed and exported.
    if isinstance(network, AnchoredNetwork):
        network.dinov2 = load_dinov2(torch.device("cpu"), "fp32")
        del network.dinov2.blocks[network.encoder_config.blocks :]
    elif isinstance(network, Detr) and any(probe.crop_classifier for probe in network.lessons):
        network.dinov2 = load_dinov2(torch.device("cpu"), "fp32")
