"""Equations S1 and S2, on cases worked by hand."""

import math

import pytest
import torch
from torch.nn import functional as F
from training_helpers import make_tiny_recipe

from carq_cli.annotations import Category
from carq_cli.model.features import Features
from carq_cli.training.data.augmentation import IGNORE_ID
from carq_cli.training.data.sampling import Sample
from carq_cli.training.initialization import initialize_network
from carq_cli.training.objectives import matching, point_sampling
from carq_cli.training.objectives.criterion import ClipObjective
from carq_cli.training.objectives.matching import UNMATCHED, UNSUPERVISED

NONE, SKIP = 9, UNSUPERVISED


def match_one_object(costs, present, absent, ignored=()):
    """Match one object of class 4. Return its query, and each query's class in clips a and b."""
    costs = torch.tensor(costs, dtype=torch.float)[None, None, :, :, None]
    supervised = matching.select_supervised_clips(
        torch.tensor(present).view(1, 2, 1).bool(), absent
    )[None]
    queries = matching.match_queries(costs, supervised)
    void = torch.zeros(costs.shape[:-1], dtype=torch.bool)
    void[..., list(ignored)] = True
    classes = matching.build_class_targets(
        queries, torch.tensor([[4]]), supervised, void, NONE, absent
    )
    return queries.item(), classes[0, 0].tolist()


# Query 0 is best in clip a, query 1 in clip b, and query 2 over both.
COSTS = [[0, 9, 2], [9, 0, 2]]


@pytest.mark.parametrize(
    ("present", "absent", "query", "a", "b"),
    [
        ((1, 1), "ignore", 2, [NONE, NONE, 4], [NONE, NONE, 4]),
        ((0, 1), "ignore", 1, [NONE, SKIP, NONE], [NONE, 4, NONE]),
        ((1, 0), "ignore", 0, [4, NONE, NONE], [SKIP, NONE, NONE]),
        ((0, 0), "ignore", UNMATCHED, [NONE] * 3, [NONE] * 3),
        ((0, 1), "no-object", 1, [NONE] * 3, [NONE, 4, NONE]),
        ((1, 0), "no-object", 0, [4, NONE, NONE], [NONE] * 3),
        ((0, 1), "keep-class", 2, [NONE, NONE, 4], [NONE, NONE, 4]),
        ((0, 0), "keep-class", UNMATCHED, [NONE] * 3, [NONE] * 3),
    ],
)
def test_only_clips_with_the_object_affect_its_match(present, absent, query, a, b):
    assert match_one_object(COSTS, present, absent) == (query, [a, b])


def test_query_on_a_crowd_is_unsupervised_unless_matched():
    assert match_one_object(COSTS, (1, 1), "ignore", ignored=[0, 2]) == (2, [[SKIP, NONE, 4]] * 2)


def test_matching_is_optimal_and_leaves_excess_objects_unmatched():
    costs = torch.tensor([[1.0, 2, 8], [2, 9, 8]]).view(1, 1, 1, 2, 3)
    supervised = torch.ones(1, 1, 1, 3, dtype=torch.bool)
    assert matching.match_queries(costs, supervised).flatten().tolist() == [1, 0, UNMATCHED]


def test_pairwise_mask_losses_equal_the_reference_on_valid_points():
    torch.manual_seed(0)
    logits, masks, valid = torch.randn(3, 50), torch.rand(2, 50) > 0.5, torch.rand(1, 50) > 0.3
    bce, dice = point_sampling.compute_bce_and_dice(logits, masks, valid)
    for n, x in enumerate(logits[:, valid[0]]):
        for k, y in enumerate(masks[:, valid[0]].float()):
            torch.testing.assert_close(bce[n, k], F.binary_cross_entropy_with_logits(x, y))
            overlap = (2 * (x.sigmoid() * y).sum() + 1) / (x.sigmoid().sum() + y.sum() + 1)
            torch.testing.assert_close(dice[n, k], 1 - overlap)


def test_three_quarters_of_the_points_are_uncertain():
    torch.manual_seed(0)
    logits = torch.linspace(-1, 1, 64).expand(1, 8, 64)
    x = point_sampling.sample_uncertain_points(logits, 4000)[0, :, 0]
    # The 3000 most uncertain of 12000 points fill the middle quarter, which also gets a quarter of
    # the uniform points.
    assert ((x - 0.5).abs() < 0.125).float().mean() == pytest.approx(0.75 + 0.25 / 4, abs=0.03)


def compute_clip_losses(id_values, absent):
    """Return the losses of two one-frame clips, each filled with one value of `id_values`.

    Query 0 predicts class 0 at odds of 3:1 and a mask logit of 2 everywhere. Query 1 predicts the
    opposite.
    """
    recipe = make_tiny_recipe(network={"queries": 2, "context": 1}, loss={"absent": absent})
    network = initialize_network(recipe, [Category(1, "a")]).requires_grad_(False)
    network.mask_embedding = torch.nn.Identity()
    network.classifier.weight.zero_()[0, 0] = math.log(3)
    network.classifier.bias.zero_()
    queries = F.pad(torch.tensor([[1.0], [-1]]), (0, 7)).expand(1, 1, 2, 2, 8)
    objective = ClipObjective(network, recipe.loss)
    objective.decode_clips = lambda features: (queries, torch.ones(1, 2, dtype=torch.bool))
    features = Features((), pixels=(torch.full((1, 2, 8, 2, 2), 2.0),))
    maps = torch.tensor(id_values, dtype=torch.int16).view(2, 1, 1).expand(2, 8, 8)
    return {k: x.item() for k, x in objective([Sample(features, maps, torch.tensor([0]))]).items()}


CORRECT_NLL, INCORRECT_NLL = -math.log(3 / 4), -math.log(1 / 4)
POSITIVE_BCE = math.log1p(math.exp(-2))
NEGATIVE_BCE = math.log1p(math.exp(2))
PREDICTED_AREA = 16 / (1 + math.exp(-2))
DICE = 1 - (2 * PREDICTED_AREA + 1) / (PREDICTED_AREA + 17)
EMPTY_DICE = 1 - 1 / (PREDICTED_AREA + 1)


@pytest.mark.parametrize(
    ("id_values", "absent", "classes", "bce", "dice"),
    [
        ((1, 1), "ignore", CORRECT_NLL, POSITIVE_BCE, DICE),
        ((0, 1), "ignore", CORRECT_NLL, POSITIVE_BCE, DICE),
        ((1, 0), "ignore", CORRECT_NLL, POSITIVE_BCE, DICE),
        ((0, 0), "ignore", (CORRECT_NLL + INCORRECT_NLL) / 2, 0, 0),
        ((IGNORE_ID, IGNORE_ID), "ignore", CORRECT_NLL, 0, 0),
        (
            (1, 0),
            "no-object",
            (1.2 * CORRECT_NLL + 0.1 * INCORRECT_NLL) / 1.3,
            (POSITIVE_BCE + NEGATIVE_BCE) / 2,
            (DICE + EMPTY_DICE) / 2,
        ),
        (
            (1, 0),
            "keep-class",
            CORRECT_NLL,
            (POSITIVE_BCE + NEGATIVE_BCE) / 2,
            (DICE + EMPTY_DICE) / 2,
        ),
    ],
)
def test_clip_losses_equal_hand_computed_values(id_values, absent, classes, bce, dice):
    expected = {"class": 2 * classes, "bce": 5 * bce, "dice": 5 * dice}
    assert compute_clip_losses(id_values, absent) == pytest.approx(expected, abs=1e-5)


def test_gradients_flow_from_clip_b_back_through_clip_a():
    recipe = make_tiny_recipe()
    network = initialize_network(recipe, [Category(1, "a")])
    features = network.encode_images(torch.rand(4, 3, 32, 32)).map_tensors(
        lambda x: x.detach().transpose(0, 1)
    )
    level = features.levels[1].requires_grad_()
    queries, _ = ClipObjective(network, recipe.loss).decode_clips(features)
    queries[-1, :, 1, :, 0].sum().backward()
    assert level.grad[:, :2].any()
