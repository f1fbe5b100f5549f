"""The propagator's step on ONNX Runtime.

A step has about a thousand operations on tiny tensors, so in PyTorch its time is all dispatch,
under the interpreter's lock. An export takes too long for start-up, so the graph is shipped.
"""

from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from carq_cli.model.caroq.propagator import Match, Propagator
from carq_cli.model.caroq.tokens import Queries, Tokens
from carq_cli.model.meta_device import use_meta_device
from carq_cli.model.runtime.onnx_session import create_session


class OnnxPropagator(Propagator):
    """A copy of `propagator` whose `match_tokens` runs the graph at `graph_path`, for B = 1.

    The graph must be of the same config, and is given the weights of `propagator`.
    """

    def __init__(self, propagator: Propagator, graph_path: Path) -> None:
        with use_meta_device():
            super().__init__(propagator.config)
        self.load_state_dict(weights := propagator.state_dict(), assign=True)
        model = onnx.load(graph_path)
        for tensor in model.graph.initializer:
            if (name := tensor.name.removeprefix("propagator.")) in weights:
                tensor.CopyFrom(numpy_helper.from_array(weights[name].numpy(), tensor.name))
        self.session = create_session(model.SerializeToString(), thread_count=1)
        self.input_names = [x.name for x in model.graph.input]
        self.eval()

    def match_tokens(
        self,
        queries: Queries,
        bank: Sequence[Tokens],
        tokens: Tokens,
        elapsed: Tensor,
        min_probability: Tensor,
    ) -> Match:
        """Return `Propagator.match_tokens`, for a `bank` of one frame."""
        [previous] = bank
        arrays = (x.numpy() for x in (*queries, *previous, *tokens, elapsed, min_probability))
        outputs = self.session.run(None, dict(zip(self.input_names, arrays, strict=True)))
        assignment, probabilities, *fields = map(torch.from_numpy, outputs)
        return Match(assignment, probabilities, Queries(*fields))
