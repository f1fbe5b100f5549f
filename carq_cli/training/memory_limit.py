"""Raising a recoverable out-of-memory error before the operating system kills the process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

GIB = 2**30
# Without CUDA, a larger microbatch is no faster, and memory is shared with other processes.
MAX_SAVED_ACTIVATION_BYTES = 2 * GIB
RESERVED_BYTES = GIB // 2
# Free memory is queried only after a layer output of more than this size.
MIN_CHECKED_OUTPUT_BYTES = 2**23
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_available_bytes() -> int:
    """Return the bytes that this process can still allocate, within any cgroup limit."""
    available_bytes = psutil.virtual_memory().available
    if (cgroup_file := Path("/proc/self/cgroup")).exists():
        cgroup = Path(cgroup_file.read_text().splitlines()[-1].split(":", 2)[2].lstrip("/"))
        limit_files = [
            CGROUP_ROOT / directory / "memory.max" for directory in (cgroup, *cgroup.parents)
        ]
        for file in *limit_files, CGROUP_ROOT / "memory/memory.limit_in_bytes":
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                available_bytes = min(
                    available_bytes, int(limit) - psutil.Process().memory_info().rss
                )
    return available_bytes


@contextmanager
def limit_memory(device: torch.device, limit_activations: bool) -> Iterator[None]:
    """Raise `torch.OutOfMemoryError` before a module's forward pass exhausts system memory.

    With `limit_activations`, also raise it once the tensors saved for the backward pass exceed
    `MAX_SAVED_ACTIVATION_BYTES`. Does nothing if `device` is CUDA, which raises the error itself.
    """
    storage_sizes: dict[int, int] = {}
    saved_bytes = 0

    def track_saved_tensor(x: Tensor) -> Tensor:
        """Add the storage of `x` to the total, raise if over the limit, and return `x` detached."""
        nonlocal saved_bytes
        storage = x.untyped_storage()
        saved_bytes += storage.nbytes() - storage_sizes.get(storage.data_ptr(), 0)
        storage_sizes[storage.data_ptr()] = storage.nbytes()
        if saved_bytes > MAX_SAVED_ACTIVATION_BYTES:
            raise torch.OutOfMemoryError
        return x.detach()

    def check_free_memory(layer: nn.Module, inputs: Any, output: Any) -> None:
        """Raise `torch.OutOfMemoryError` if `output` is large and free memory is too low for it."""
        output_bytes = output.nbytes if isinstance(output, Tensor) else 0
        # The next layer's outputs and the gradients are a few times this size.
        if (
            output_bytes > MIN_CHECKED_OUTPUT_BYTES
            and get_available_bytes() < RESERVED_BYTES + 4 * output_bytes
        ):
            raise torch.OutOfMemoryError

    with ExitStack() as stack:
        if device.type != "cuda":
            stack.enter_context(nn.modules.module.register_module_forward_hook(check_free_memory))
            if limit_activations:
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(track_saved_tensor, lambda x: x)
                )
        yield
