"""Recipe resolution and validation."""

import pytest
from training_helpers import make_tiny_recipe

from carq_cli.annotations import Category
from carq_cli.errors import CarqError, UsageError
from carq_cli.training.initialization import initialize_network
from carq_cli.training.recipe import Recipe, resolve_recipe


@pytest.mark.parametrize(
    ("task", "dataset", "steps", "drops", "sizes", "size"),
    [
        ("vis", "ovis", 10000, (5500,), (360, 480), 360),
        ("vps", "cityscapes-vps", 10000, (), (960, 1024), 1024),
        ("mots", "kitti-mots", 6000, (), (720, 1242), 720),
    ],
)
def test_task_alone_selects_the_paper_recipe(task, dataset, steps, drops, sizes, size):
    recipe = resolve_recipe({"task": task, "model": "r50"})
    assert (recipe.dataset, recipe.steps, recipe.drops) == (dataset, steps, drops)
    assert (recipe.sampling.sizes, recipe.network["size"]) == (sizes, size)
    assert (recipe.batch, recipe.rate, recipe.loss.absent) == (8, 1e-4, "ignore")


def test_options_override_the_file_which_overrides_the_presets(tmp_path):
    file = tmp_path / "recipe.toml"
    file.write_bytes(b'\xef\xbb\xbftask = "mots"\r\nsteps = 7\r\nseed = 3\r\n[loss]\r\nbce = 1\r\n')
    recipe = resolve_recipe({"dataset": "synthetic", "steps": 9, "task": None}, file)
    assert (recipe.task, recipe.model, recipe.steps, recipe.seed) == ("mots", "small", 9, 3)
    assert (recipe.loss.bce, recipe.loss.points) == (
        1,
        resolve_recipe({"task": "vis", "model": "small"}).loss.points,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [("step = 3", "unknown field `step`"), ("[loss]\nbce = -1", "loss.bce"), ("a b", "line 1")],
)
def test_invalid_file_error_names_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(CarqError, match=rf"bad\.toml.*{cause}"):
        resolve_recipe({"task": "vis"}, tmp_path / "bad.toml")


@pytest.mark.parametrize("options", [{}, {"dataset": "synthetic"}])
def test_task_is_required(options):
    with pytest.raises(UsageError, match="--task"):
        resolve_recipe(options)


@pytest.mark.parametrize(
    "network",
    [{"skip": 2}, {"heads": 3}, {"blok": 1}, {"encoder": {"wdth": 1}}, {"family": "detr"}],
)
def test_invalid_network_config_is_rejected(network):
    with pytest.raises(UsageError, match="network"):
        initialize_network(make_tiny_recipe(network=network), [Category(1, "a")])


def test_learning_rate_follows_warmup_drops_and_annealing():
    recipe = Recipe(steps=100, warmup=4, drops=(50,), anneal=0.2)
    rates = [recipe.compute_rate_factor(step) for step in (0, 3, 49, 50, 80, 90, 99)]
    assert rates == pytest.approx([0.25, 1, 1, 0.1, 0.1, 0.05, 0.005])
