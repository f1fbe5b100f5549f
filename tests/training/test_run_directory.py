"""Which files a training run creates, keeps and replaces."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
from training_helpers import make_tiny_recipe

from carq_cli.checkpoints.load import load_network
from carq_cli.errors import CarqError
from carq_cli.training.log import TrainingLog
from carq_cli.training.loop import run_training
from carq_cli.training.trainer import Trainer


@pytest.fixture(autouse=True)
def skip_plots_and_change_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(TrainingLog, "write_plot", lambda self: None)
    monkeypatch.chdir(tmp_path)


def train_tiny_model(directory="runs/mine", overwrite=False, **overrides):
    return run_training(
        make_tiny_recipe(**overrides), Path(directory), "cpu", overwrite, quiet=True
    )


def read_run_files(directory="runs/mine"):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def interrupt_after_step(monkeypatch, step_count):
    step = Trainer.run_step

    def run_step_or_interrupt(self, samples):
        if self.completed_steps == step_count:
            raise KeyboardInterrupt
        return step(self, samples)

    monkeypatch.setattr(Trainer, "run_step", run_step_or_interrupt)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name",
    ["log.jsonl", "recipe.json", "run.json", "loss.png", "progress.log", "model.safetensors"],
)
def test_a_users_own_file_is_never_replaced(name, overwrite):
    Path(name).write_text('{"mine": 1}')
    with pytest.raises(CarqError, match=name):
        train_tiny_model(".", overwrite)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: '{"mine": 1}'}


def test_overwrite_keeps_the_earlier_model_until_there_is_a_new_one(monkeypatch, caplog):
    train_tiny_model()
    before = read_run_files()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_step(patch, 0)
        train_tiny_model(overwrite=True, seed=1)
    assert read_run_files() == before
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_step(patch, 2)
        train_tiny_model(overwrite=True, seed=1, save_seconds=0)
    assert read_run_files()["model.safetensors"] == before["model.safetensors"]
    load_network("runs/mine")
    assert "uses the earlier model" in caplog.text
    assert train_tiny_model(seed=1)["step"] == 3
    assert read_run_files().keys() == before.keys()
    assert read_run_files()["model.safetensors"] != before["model.safetensors"]


def test_unfinished_run_cannot_be_loaded_as_a_model(monkeypatch):
    interrupt_after_step(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(save_seconds=0)
    with pytest.raises(CarqError, match=r"has not finished.*unfinished\.safetensors"):
        load_network("runs/mine")
    assert load_network("runs/mine/unfinished.safetensors").classes


@pytest.mark.parametrize("overrides", [{"dataset": "missing.json"}, {"rate": 1e30}])
def test_failed_run_leaves_no_directory(overrides):
    with pytest.raises(CarqError):
        train_tiny_model(**overrides)
    assert not [*Path().iterdir()]


def test_a_run_may_have_the_name_of_an_architecture():
    assert train_tiny_model("small")["step"] == 3


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_full_disk_is_reported_and_the_run_resumes():
    train_tiny_model()
    before = read_run_files()
    Path("runs/mine/.partial-state.safetensors").symlink_to("/dev/full")
    with pytest.raises(CarqError, match=r"runs/mine/state\.safetensors: No space left") as raised:
        train_tiny_model(steps=4)
    assert raised.value.__cause__.errno == errno.ENOSPC
    assert read_run_files()["model.safetensors"] == before["model.safetensors"]
    assert train_tiny_model(steps=4)["step"] == 4


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of maps")
def test_a_resumed_state_is_not_mapped_since_windows_could_not_replace_it(monkeypatch):
    train_tiny_model()
    maps, step = [], Trainer.run_step
    monkeypatch.setattr(
        Trainer, "run_step", lambda *x: maps.append(Path("/proc/self/maps").read_text()) or step(*x)
    )
    train_tiny_model(steps=4)
    assert len(maps) == 1 and str(Path("runs/mine").resolve()) not in maps[0]


def test_dash_is_rejected_as_output_directory():
    options = "train", "--task", "vis", "--dataset", "synthetic", "-o", "-"
    process = subprocess.run([sys.executable, "-m", "carq_cli", *options], capture_output=True)
    assert process.returncode == 2 and not [*Path().iterdir()]
