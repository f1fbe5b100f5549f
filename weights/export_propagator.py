"""Write the graph of `Propagator.match_tokens` that `OnnxPropagator` runs.

python weights/export_propagator.py OUT.onnx

Run it again whenever the propagator's code changes. The graph's weights are replaced on loading.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim

from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.caroq.tokens import Queries, Tokens
from carq_cli.model.config import PropagatorConfig


class MatchStep(nn.Module):
    """`Propagator.match_tokens`, for a bank of one frame and with plain tuples."""

    def __init__(self) -> None:
        super().__init__()
        self.propagator = Propagator(PropagatorConfig())

    def forward(self, queries, previous, tokens, elapsed, min_probability) -> tuple[Tensor, ...]:
        match = self.propagator.match_tokens(
            Queries(*queries), [Tokens(*previous)], Tokens(*tokens), elapsed, min_probability
        )
        return match.assignment, match.probabilities, *match.queries


def create_tokens(count: int) -> Tokens:
    """Return `count` tokens. Their values do not affect the graph."""
    shapes = (4,), (2,), (), (3, 13), (17,), (19,), ()
    return Tokens(*(torch.rand(1, count, *x) for x in shapes), torch.ones(1, count, dtype=bool))


def mark_dynamic_axes(rows: Tokens | Queries) -> tuple[dict, ...]:
    """Return for each field of `rows` its axes of any size: the rows, and a network's features."""
    feature_names = "appearance", "lasting", "embedding", "classes"
    return tuple(
        dict.fromkeys([1, x.ndim - 1] if name in feature_names else [1], Dim.DYNAMIC)
        for name, x in rows._asdict().items()
    )


@torch.no_grad()
def main(output_path: Path) -> None:
    torch.manual_seed(0)
    step = MatchStep().eval()
    rows = step.propagator.initialize_queries(create_tokens(5)), create_tokens(7), create_tokens(11)
    # Fields that share a tensor would become one input.
    inputs = *(tuple(map(Tensor.clone, x)) for x in rows), torch.ones(1), torch.rand(1, 5)
    shapes = *map(mark_dynamic_axes, rows), None, {1: Dim.DYNAMIC}
    # Optimization would fold the weights into unnamed constants.
    program = torch.onnx.export(step, inputs, dynamic_shapes=shapes, optimize=False, verbose=False)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # It holds a stack trace.
    program.save(output_path, external_data=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
