"""Resolves `--device`, and moves a segmenter's state to a device."""

import dataclasses
from typing import Any

import torch

from carq_cli.errors import UsageError

ON_CPU = {"on_cpu": True}
"""Metadata of a dataclass field whose tensors stay on the CPU, whatever `--device` is."""


def select_device(name: str) -> torch.device:
    """Return the device called `name`, or raise `UsageError` if it is unavailable.

    `auto` selects CUDA, else Apple's MPS, else the CPU.
    """
    device_counts = {
        # The count alone includes a GPU whose driver is too old to use.
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        name = next(device_type for device_type, count in device_counts.items() if count)
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name}") from error
    if (device.index or 0) >= device_counts.get(device.type, 0):
        raise UsageError(f"--device {name}: PyTorch finds no such device here")
    return device


def move_to_device(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`, except those in fields marked `ON_CPU`.

    Dataclass instances are updated in place. Lists, tuples and dicts are copied.
    """
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, dict):
        return {key: move_to_device(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(move_to_device(x, device) for x in value)
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.metadata != ON_CPU:
                moved = move_to_device(getattr(value, field.name), device)
                object.__setattr__(value, field.name, moved)  # The dataclass may be frozen.
    return value
