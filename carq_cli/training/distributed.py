"""Data-parallel training across the processes that torchrun starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from carq_cli.devices import select_device

# The other ranks wait while rank 0 validates or fills a cache.
COLLECTIVE_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank among `world_size` training processes."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    def reduce_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over all processes. `values` may be overwritten."""
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values / self.world_size

    def average_in_place(self, tensors: list[Tensor]) -> None:
        """Replace each of `tensors` by its mean over all processes."""
        if self.world_size > 1:
            means = self.reduce_mean(torch.cat([x.flatten() for x in tensors])).split(
                [x.numel() for x in tensors]
            )
            for x, mean in zip(tensors, means, strict=True):
                x.copy_(mean.view(x.shape))

    @contextmanager
    def run_rank_zero_first(self) -> Iterator[None]:
        """Run the body on rank 0 before the other ranks, so that they reuse the files it writes."""
        if self.rank > 0:
            distributed.barrier()
        yield
        if self.rank == 0 and self.world_size > 1:
            distributed.barrier()


@contextmanager
def join_process_group(device_name: str) -> Iterator[ProcessGroup]:
    """Join torchrun's process group on `device_name`. Without torchrun, yield a group of one."""
    device = select_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        device = select_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT
    )
    try:
        yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
