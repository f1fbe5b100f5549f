"""Checkpoints and runs that carq 0.1.0 stored, as written by released/make.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from training_helpers import make_tiny_recipe

from carq_cli.checkpoints.load import load_network
from carq_cli.errors import CarqError
from carq_cli.training.loop import run_training
from carq_cli.training.recipe import resolve_recipe

DATA = {"task": "vis", "dataset": "data/videos.json"}


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "released/runs.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def set_completed_steps(run, step_count):
    state = load_file(f"{run}/state.safetensors")
    state = {name: x.clone() for name, x in state.items()} | {"done": torch.tensor(step_count)}
    save_file(state, f"{run}/state.safetensors")


@pytest.mark.parametrize("run", ["paper", "tuned"])
@torch.no_grad()
def test_checkpoint_gives_the_same_predictions(run, expected):
    network, memory = load_network(run), None
    for image in torch.arange(2 * 3 * 64 * 64.0).view(2, 1, 3, 64, 64) % 251:
        frame = network.encode_images(image)
        queries, memory = network.decode_frame(frame, memory or network.create_initial_state(frame))
    logits = torch.tensor(expected[run])
    torch.testing.assert_close(network.classifier(queries)[0, :5], logits, atol=2e-3, rtol=0)
    # Fine-tuned classes have no score penalty for small boxes, which these are.
    scores = network.predict_probabilities(frame, queries)[0, :5]
    torch.testing.assert_close(scores, logits.softmax(-1)[:, :-1], atol=0, rtol=0.01)


def test_default_checkpoint_keeps_its_size_penalty_and_gains_its_base_name():
    config = load_network("blank.safetensors").config
    assert (config.reliable_side, config.base.name) == (96, "facebook/detr-resnet-50")


def test_checkpoint_with_an_adapter_loads_with_a_warning(caplog):
    config = load_network("adapter").config
    assert (config.propagate, config.identity) == ("none", "tracks")
    assert "`adapter`" in caplog.text


@pytest.mark.parametrize("config", [None, Path("paper/recipe.json")])
def test_run_resumes_to_the_same_losses(expected, config):
    recipe = make_tiny_recipe(**DATA, steps=4, network={"grid": [2, 2]})
    last = run_training(
        resolve_recipe({"steps": 4}, config) if config else recipe, Path("paper"), "cpu"
    )
    assert last["losses"] == pytest.approx(expected["losses at step 4"], rel=1e-3)
    assert len(Path("paper/log.jsonl").read_text().splitlines()) == 4


def read_fine_tuning_recipe():
    recipe = resolve_recipe({}, Path("tuned/recipe.json"))
    assert (recipe.model, recipe.steps, recipe.objective) == ("blank.safetensors", 2, "frames")
    return recipe


def test_finished_fine_tuning_run_is_unchanged(monkeypatch):
    monkeypatch.setattr("carq_cli.model.network.DEFAULT_INPUT_AREA", 32 * 64)
    before = Path("tuned/model.safetensors").read_bytes()
    assert run_training(read_fine_tuning_recipe(), Path("tuned"), "cpu")["step"] == 2
    assert Path("tuned/model.safetensors").read_bytes() == before


def test_unfinished_fine_tuning_run_restarts_with_a_warning(monkeypatch, capsys):
    monkeypatch.setattr("carq_cli.model.network.DEFAULT_INPUT_AREA", 32 * 64)
    set_completed_steps("tuned", 1)
    run_training(read_fine_tuning_recipe(), Path("tuned"), "cpu", quiet=True)
    assert "starts again" in capsys.readouterr().err
    assert load_network("tuned").config.lessons


def test_unfinished_weights_warn_and_untrained_weights_raise(caplog):
    set_completed_steps("paper", 1)
    load_network("paper")
    assert "has not finished" in caplog.text
    set_completed_steps("paper", 0)
    for model in "paper", "paper/model.safetensors":
        with pytest.raises(CarqError, match="has not finished"):
            load_network(model)
