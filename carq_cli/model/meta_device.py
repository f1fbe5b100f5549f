"""Construction of modules without weights, to load a checkpoint into or to trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _SkipInitialization(TorchFunctionMode):
    """Turns the functions of `torch.nn.init` into no-ops."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Call `function`, or return its tensor unchanged if it is an initializer."""
        kwargs = kwargs or {}
        if getattr(function, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


@contextmanager
def use_meta_device() -> Iterator[None]:
    """Create this thread's tensors on the meta device, and skip their random initialization.

    On that device initialization has no effect, but imports SymPy, which delays start-up.
    """
    with torch.device("meta"), _SkipInitialization():
        yield
