"""The shipped graph of the propagator, against the PyTorch code that it was exported from."""

import pytest
import torch

from carq_cli.checkpoints.load import accelerate_propagator
from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.caroq.tokens import Tokens, advance_rows
from carq_cli.model.config import PropagatorConfig


def create_tokens(count):
    shapes = (2,), (), (3, 8), (6,), (4,)
    corners = torch.rand(1, count, 2)
    return Tokens(
        torch.cat([corners, corners + 0.3 * torch.rand(1, count, 2)], 2),
        *(torch.rand(1, count, *shape) for shape in shapes),
        torch.zeros(1, count),
        torch.ones(1, count, dtype=torch.bool),
    )


@torch.inference_mode()
def test_graph_equals_the_module_with_any_weights_and_sizes():
    """If this fails after a change to the propagator, run weights/export_propagator.py."""
    torch.manual_seed(1)
    propagator = Propagator(PropagatorConfig()).eval()
    accelerated = accelerate_propagator(propagator)
    assert accelerated is not propagator
    camera, elapsed = torch.tensor([[1.01, 0.02, 0]]), torch.tensor([0.1])
    for query_count in 1, 6:
        previous = create_tokens(query_count)
        queries = propagator.initialize_queries(previous)
        for token_count in 1, 9, 3:
            queries, previous = (advance_rows(x, camera, elapsed) for x in (queries, previous))
            tokens, thresholds = create_tokens(token_count), torch.zeros(1, query_count)
            arguments = queries, [previous], tokens, elapsed, thresholds
            expected = propagator.match_tokens(*arguments)
            actual = accelerated.match_tokens(*arguments)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
            queries, previous = expected.queries, tokens


@pytest.mark.parametrize("config", [PropagatorConfig(context=3), PropagatorConfig(dim=16)])
def test_other_configs_stay_in_pytorch(config):
    propagator = Propagator(config)
    assert accelerate_propagator(propagator) is propagator
