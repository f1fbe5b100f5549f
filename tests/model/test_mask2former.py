"""The Mask2Former family and the CAROQ decoder, compared with reference computations."""

import msgspec
import pytest
import torch

from carq_cli.annotations import Category
from carq_cli.checkpoints.load import ARCHITECTURES
from carq_cli.checkpoints.store import build_network
from carq_cli.model import deformable
from carq_cli.model.layers import compute_relative_logits
from carq_cli.model.runtime.engine import prepare_for_inference
from carq_cli.training.objectives.criterion import ClipObjective
from carq_cli.training.recipe import LossConfig


def build_small_network(**overrides):
    torch.manual_seed(0)
    config = msgspec.structs.replace(
        ARCHITECTURES["small"], categories=(Category(1, "a"),), **overrides
    )
    network = build_network(config).requires_grad_(False).eval()
    for parameter in network.decoder.table, network.decoder.age_bias:
        parameter.normal_()
    return network


@pytest.mark.parametrize(("queries", "rows"), [(1, 5), (4, 1), (5, 12), (7, 3)])
def test_relative_logits_match_the_pairwise_formula(queries, rows):
    torch.manual_seed(0)
    q, table = torch.randn(2, 3, queries, 4), torch.randn(3, queries + rows - 1, 4)
    expected = torch.empty(2, 3, queries, rows)
    for i in range(queries):
        for j in range(rows):
            expected[..., i, j] = (q[:, :, i] * table[:, queries - 1 - i + j]).sum(-1)
    torch.testing.assert_close(compute_relative_logits(q, table), expected)


@torch.inference_mode()
def test_optimized_cpu_inference_matches_fp32():
    network, image = build_small_network(), 255 * torch.rand(1, 3, 64, 96)
    outputs = []
    for precision in "auto", "fp32":
        prepared = prepare_for_inference(network, torch.device("cpu"), precision)
        features = prepared.encode_images(image)
        outputs.append(
            prepared.predict_mask_logits(
                features,
                prepared.decode_frame(features, prepared.create_initial_state(features))[0],
            )
        )
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=1e-3)


def test_embedding_bag_sampling_matches_grid_sample_inside_and_outside_the_frame():
    torch.manual_seed(0)
    shapes = [(1, 2), (3, 3), (5, 7)]
    values, weights = torch.randn(2, 46, 3, 4), torch.rand(2, 46, 3, 3, 4)
    offsets = 3 * torch.randn(2, 46, 3, 3, 4, 2)
    offsets[0, :5] = offsets[0, :5].round()
    offsets[1, :5] *= 1e6
    torch.testing.assert_close(
        deformable.sample_with_embedding_bag(values, shapes, offsets, weights),
        deformable.sample_with_grid(values, shapes, offsets, weights),
    )


@pytest.mark.parametrize("skip", [0, 1, 3])
@pytest.mark.parametrize("context", [1, 2, 3])
def test_streaming_equals_the_training_forward_pass(context, skip):
    network = build_small_network(context=context, skip=skip)
    images = torch.rand(2 * context + 1, 3, 64, 96) * 255
    frames = network.encode_images(images)
    state, streamed = None, []
    for t in range(len(images)):
        frame = frames.map_tensors(lambda x, t=t: x[t, None])
        if t == context - 1 and state:
            # Training's first clip starts from the learnt queries with a full context.
            state = state._replace(carried=~state.carried)
        queries, state = network.decode_frame(frame, state or network.create_initial_state(frame))
        streamed.append(queries[0])

    # The overlapping clips that the stream decoded from that frame onwards.
    order = [t + i for t in range(len(images) - context + 1) for i in range(context)]
    clips = frames.map_tensors(lambda x: x[order].transpose(0, 1))
    trained, executed_blocks = ClipObjective(network, LossConfig()).decode_clips(clips)
    torch.testing.assert_close(
        trained[-1, 0], torch.stack(streamed[context - 1 :]), atol=1e-4, rtol=0
    )
    blocks = network.config.blocks
    assert executed_blocks.sum(0).tolist()[:2] == [1 + blocks, blocks - skip]


def test_r50_parameter_counts_match_the_paper():
    classes = tuple(Category(id, str(id)) for id in range(40))
    with torch.device("meta"):
        network = build_network(msgspec.structs.replace(ARCHITECTURES["r50"], categories=classes))

    def count_millions(*parameters):
        return sum(x.numel() for x in parameters if x.requires_grad) / 1e6

    total, table = count_millions(*network.parameters()), count_millions(network.decoder.table)
    block = count_millions(*network.decoder.blocks[0].parameters())
    # The paper's Table S3: MinVIS is the image model, and Mask2Former-VIS has one block fewer.
    assert total - table == pytest.approx(43.96, abs=0.01)
    assert total - table - block == pytest.approx(42.38, abs=0.01)
    assert total - block == pytest.approx(42.98, abs=0.1)
