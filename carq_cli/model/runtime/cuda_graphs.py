"""CUDA graphs: one launch in place of hundreds of small kernel launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


def capture_graph[T](function: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """Return a callable that replays `function`, and the result that each replay overwrites."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # Libraries initialise themselves on first use, which cannot be captured.
    # Other threads may allocate during the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()
    return graph.replay, result


class GraphedFunction:
    """A function of tensors, or of tuples of them, that is captured once for each input shape."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graphs: dict[tuple, tuple[list[Tensor], Callable[[], None], Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        """Replay the graph for the shapes of `arguments`, and return a copy of its outputs.

        The first call with these shapes captures the graph.
        """
        tensors = tree_leaves(arguments)
        shapes = tuple(tensor.shape for tensor in tensors)
        with torch.cuda.device_of(tensors[0]):
            if shapes not in self._graphs:
                inputs = tree_map(Tensor.clone, arguments)
                captured = capture_graph(lambda: self._function(*inputs))
                self._graphs[shapes] = tree_leaves(inputs), *captured
            buffers, replay, outputs = self._graphs[shapes]
            for buffer, tensor in zip(buffers, tensors, strict=True):
                buffer.copy_(tensor)
            replay()
        return tree_map(Tensor.clone, outputs)


def capture_on_cuda[T](function: Callable[..., T], device: torch.device) -> Callable[..., T]:
    """Return `function` as a `GraphedFunction` if `device` is a CUDA device, or else unchanged."""
    return GraphedFunction(function) if device.type == "cuda" else function
