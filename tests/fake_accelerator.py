"""A second device type for machines without a GPU.

It computes on the CPU, and marks the storage of each tensor that is on the fake device. Like CUDA,
it rejects an operation on tensors of both devices, and a conversion to NumPy.
"""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU, FAKE_DEVICE = torch.device("cpu"), torch.device("mps")
# These take indices or a source tensor from the CPU, or do not compute.
MIXED_DEVICE_FUNCTIONS = {
    "__getitem__",
    "__setitem__",
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
}


def is_on_fake_device(tensor):
    return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "on_fake_device", False)


def find_tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in find_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def mark_storage(value):
    for tensor in find_tensors(value):
        tensor.untyped_storage().on_fake_device = True
    return value


def copy_to_device(tensor, device, dtype):
    to_fake_device = torch.device(device).type == FAKE_DEVICE.type
    result = tensor.to(dtype or tensor.dtype, copy=to_fake_device != is_on_fake_device(tensor))
    return mark_storage(result) if to_fake_device else result


class FakeAcceleratorMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        inputs = find_tensors([*args, *kwargs.values()])
        uses_fake_device = any(map(is_on_fake_device, inputs))
        if uses_fake_device and name == "__get__":
            properties = {"device": FAKE_DEVICE, "is_cpu": False}
            if function.__self__.__name__ in properties:
                return properties[function.__self__.__name__]
        if name == "cpu":
            return copy_to_device(args[0], CPU, None)
        if name == "to" and (uses_fake_device or not kwargs.get("copy")):
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            reference = inputs[-1]  # The tensor itself, or `other` in `to(other)`.
            if device is None or len(inputs) > 1:
                device = FAKE_DEVICE if is_on_fake_device(reference) else reference.device
            return copy_to_device(args[0], device, dtype)
        if str(kwargs.get("device")) == str(FAKE_DEVICE):
            return mark_storage(function(*args, **kwargs | {"device": CPU}).clone())
        if not uses_fake_device:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError(f"cannot convert a tensor on {FAKE_DEVICE} to NumPy")
        is_mixed = any(x.ndim and not is_on_fake_device(x) for x in inputs)
        if is_mixed and not (
            name in MIXED_DEVICE_FUNCTIONS and (is_on_fake_device(args[0]) or "item" not in name)
        ):
            raise RuntimeError(f"{name}: Expected all tensors to be on the same device")
        result = function(*args, **kwargs)
        return result if name == "copy_" else mark_storage(result)


@contextmanager
def enable_fake_accelerator():
    """Yield the fake device. It also works in threads that start inside the `with` block."""
    run_thread = threading.Thread.run

    def run_in_mode(thread):
        with FakeAcceleratorMode():
            run_thread(thread)

    with (
        patch.object(threading.Thread, "run", run_in_mode),
        patch("torch.backends.mps.is_available", return_value=True),
        FakeAcceleratorMode(),
    ):
        yield FAKE_DEVICE
