"""The causes of speed on a GPU: few input shapes, and work that is per batch, not per object."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from carq_cli.mask import Mask
from carq_cli.media.source import DecodedFrame
from carq_cli.prompts import Prompt
from carq_cli.propagation.budget import CPU_BUDGET, GPU_BUDGET
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.state import TrackerState

SMALL_GPU_BUDGET = replace(GPU_BUDGET, batch_sizes={8: (1, 4)}, min_token_size=6)


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator] += 1
        return operator(*args, **kwargs or {})


def create_frame(index, object_count):
    """Return a frame of squares that move right, and a mask prompt for each."""
    pixels, prompts = np.full((120, 320, 3), 200, np.uint8), []
    for id in range(1, object_count + 1):
        inside = np.zeros(pixels.shape[:2], bool)
        inside[50:70, 60 * id + index - 20 : 60 * id + index] = True
        pixels[inside] = 50 * id, 20, 250 - 50 * id
        prompts.append(Prompt(id, index, Mask.from_array(inside)))
    return DecodedFrame(index, pixels), prompts


@pytest.fixture(scope="module")
def engine():
    return PropagationEngine("cpu", budget=SMALL_GPU_BUDGET)


@pytest.mark.parametrize("budget", [CPU_BUDGET, GPU_BUDGET], ids=["cpu", "gpu"])
def test_any_number_of_objects_needs_at_most_twelve_shapes(budget):
    random, shapes = np.random.default_rng(0), set()
    for object_count in range(1, 80):
        sides = Counter(budget.assign_sides(random.uniform(2, 90, object_count)))
        for side, count in sides.items():
            sizes = budget.split_batches(side, count)
            assert sum(sizes[:-1]) < count <= sum(sizes)
            assert budget.pads_batches or sum(sizes) == count
            shapes.update((side, size) for size in sizes)
    assert 1 < len(shapes) <= sum(map(len, budget.batch_sizes.values())) <= 12


def test_modules_receive_only_the_shapes_of_the_budget(engine):
    sam, shapes, tracker = engine.predictor.sam, defaultdict(set), TrackerState()
    hooks = [
        module.register_forward_pre_hook(lambda m, inputs: shapes[m].add(inputs[0].shape))
        for module in (sam.backbone, sam.memory_attention, sam.mask_decoder, sam.memory_encoder)
    ]
    for index in range(4):  # One more object is prompted in each frame.
        decoded_frame, prompts = create_frame(index, 4)
        engine.track_frame(tracker, decoded_frame, StepRequest([prompts[index]]))
    for hook in hooks:
        hook.remove()
    assert [{shape[0] for shape in module_shapes} for module_shapes in shapes.values()] == [
        {1, 4}
    ] * 4
    assert [len(module_shapes) for module_shapes in shapes.values()] == [2] * 4


def test_operator_calls_and_host_copies_do_not_grow_within_a_batch(engine, monkeypatch):
    host_copies = Counter()
    for name in "cpu", "tolist", "item":
        method = getattr(torch.Tensor, name)

        def count_copy(tensor, name=name, method=method):
            host_copies[name] += 1
            return method(tensor)

        monkeypatch.setattr(torch.Tensor, name, count_copy)

    def count_work(object_count):
        tracker, (decoded_frame, prompts) = TrackerState(), create_frame(0, object_count)
        engine.track_frame(tracker, decoded_frame, StepRequest(prompts))
        host_copies.clear()
        with OperatorCounter() as counter:
            frame = engine.track_frame(tracker, create_frame(1, object_count)[0], StepRequest())
        assert len(frame.masks) == object_count
        return counter.counts, dict(host_copies)

    operators, copies = count_work(2)
    assert operators.total() > 100 and copies == {"cpu": 1, "tolist": 1}
    assert count_work(4) == (operators, copies)
