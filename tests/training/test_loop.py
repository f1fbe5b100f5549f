"""The training loop: logging, resuming, gradient accumulation and several processes."""

import json
import os
import socket
import subprocess
import sys
import time

import msgspec
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from training_helpers import make_tiny_recipe, write_panoptic_dataset, write_video_dataset

from carq_cli.annotations import Category
from carq_cli.checkpoints.load import load_network
from carq_cli.errors import CarqError, UsageError
from carq_cli.training.log import TrainingLog
from carq_cli.training.loop import run_training
from carq_cli.training.recipe import Recipe
from carq_cli.training.run import RunDirectory


@pytest.fixture(autouse=True)
def use_one_thread_and_skip_plots(monkeypatch, request):
    """Sums depend on the thread count, and a plot takes longer than these runs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    if "plot" not in request.node.name:
        monkeypatch.setattr(TrainingLog, "write_plot", lambda self: None)
    yield
    torch.set_num_threads(threads)


def train_quietly(directory, recipe, **options):
    return run_training(recipe, directory, "cpu", quiet=True, **options)


def read_weights(directory):
    return load_file(directory / "model.safetensors")


def build_command(directory, recipe):
    config = directory.with_suffix(".json")
    config.write_bytes(msgspec.json.encode(recipe))
    options = ["--config", config, "-o", directory, "--device", "cpu", "--json", "--quiet"]
    return [sys.executable, "-m", "carq_cli", "train", *options]


def start_process(arguments, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE)


def test_run_on_a_user_dataset_is_validated_logged_and_plotted(tmp_path):
    data = str(write_video_dataset(tmp_path / "data"))
    recipe = make_tiny_recipe(dataset=data, validation=data, validate_every=20, steps=30, rate=1e-2)
    last = train_quietly(tmp_path / "run", recipe)
    entries = RunDirectory(tmp_path / "run").log.read_entries()
    assert [entry["step"] for entry in entries] == list(range(1, 31))
    assert [entry["step"] for entry in entries if "scores" in entry] == [20, 30]
    assert sum(last["losses"].values()) < 0.8 * sum(entries[0]["losses"].values())
    assert (tmp_path / "run/loss.png").read_bytes().startswith(b"\x89PNG")
    categories = load_network(str(tmp_path / "run")).config.categories
    assert categories == (Category(0, "ünder <b>"), Category(7, "person"))


@pytest.mark.parametrize(
    "changes",
    [
        {"task": "vps", "precision": "bf16"},
        {"task": "mots", "sampling": {"sizes": [32, 64], "clips": 3}},
        {"network": {"positions": "absolute", "context": 1, "skip": 0}},
        {"network": {"propagate": "none"}, "loss": {"absent": "ignore"}},
        {"parts": ["decoder"], "sampling": {"pool": 2}},
    ],
)
def test_settings_train_and_change_the_result(tmp_path, changes):
    baseline = train_quietly(tmp_path / "a", make_tiny_recipe(steps=2))
    changed = train_quietly(tmp_path / "b", make_tiny_recipe(steps=2, **changes))
    assert baseline["losses"] != changed["losses"]


def test_panoptic_stills_train(tmp_path):
    train_quietly(
        tmp_path / "run",
        make_tiny_recipe(task="vps", dataset=str(write_panoptic_dataset(tmp_path))),
    )
    assert [c.isthing for c in load_network(str(tmp_path / "run")).classes] == [True, False]


def test_killed_run_resumes_to_identical_weights(tmp_path):
    recipe = make_tiny_recipe(steps=60, anneal=0.5, save_seconds=0.05)
    log = tmp_path / "killed/log.jsonl"
    state = tmp_path / "killed/state.safetensors"
    process = start_process(build_command(tmp_path / "killed", recipe))
    while not state.exists() or not load_file(state)["done"]:
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.communicate()
    assert load_file(state)["done"] < 60
    for name in "killed", "whole":
        train_quietly(tmp_path / name, recipe)
    torch.testing.assert_close(
        read_weights(tmp_path / "killed"), read_weights(tmp_path / "whole"), atol=0, rtol=0
    )
    assert log.read_text() == (tmp_path / "whole/log.jsonl").read_text()


def test_resumed_run_keeps_the_fp16_loss_scale(tmp_path):
    for name, steps in ("parts", 2), ("parts", 4), ("whole", 4):
        train_quietly(tmp_path / name, make_tiny_recipe(steps=steps, precision="fp16"))
    parts, whole = (load_file(tmp_path / name / "state.safetensors") for name in ("parts", "whole"))
    assert whole["scaler/scale"] < 2**16
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)


def test_a_loss_that_is_not_finite_stops_and_keeps_good_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(Recipe, "compute_rate_factor", lambda self, step: 1e30 if step else 1)
    with pytest.raises(CarqError, match="not finite at step 3"):
        train_quietly(tmp_path, make_tiny_recipe(save_seconds=0))
    network = load_network(str(tmp_path / "unfinished.safetensors"))
    assert (
        network.decode_queries(network.encode_images(torch.rand(1, 3, 32, 32)))[-1].isfinite().all()
    )


def test_a_run_is_never_continued_with_other_settings_or_data(tmp_path):
    path, directory = write_video_dataset(tmp_path / "data"), tmp_path / "run"
    train_quietly(directory, make_tiny_recipe(dataset=str(path)))
    (directory / "notes.txt").write_text("mine")
    before = read_weights(directory)
    with pytest.raises(CarqError, match=r"different rate.*--overwrite"):
        train_quietly(directory, make_tiny_recipe(dataset=str(path), rate=0.5))
    content = json.loads(path.read_text())
    content["annotations"][0]["segmentations"][0] = None
    path.write_text(json.dumps(content))
    with pytest.raises(CarqError, match="other data"):
        train_quietly(directory, make_tiny_recipe(dataset=str(path)))
    with pytest.raises(CarqError, match=r"missing\.json"):
        train_quietly(directory, make_tiny_recipe(dataset="missing.json"), overwrite=True)
    with pytest.raises(CarqError, match="holds the model to start from"):
        train_quietly(directory, make_tiny_recipe(model=str(directory)), overwrite=True)
    with FileLock(directory / ".carq-lock"), pytest.raises(CarqError, match="another process"):
        train_quietly(directory, make_tiny_recipe(dataset=str(path)))
    torch.testing.assert_close(read_weights(directory), before)
    assert (
        train_quietly(directory, make_tiny_recipe(dataset=str(path), steps=1), overwrite=True)[
            "step"
        ]
        == 1
    )
    assert (directory / "notes.txt").read_text() == "mine"


def test_missing_dataset_error_names_the_paths_and_leaves_no_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CarqError, match=r"(?s)datasets.cityscapes-vps.*panoptic_gt_train"):
        train_quietly(tmp_path / "run", make_tiny_recipe(task="vps", dataset=""))
    assert not (tmp_path / "run").exists()


def test_a_batch_must_split_evenly(tmp_path):
    with pytest.raises(UsageError, match="must be a multiple"):
        train_quietly(tmp_path, make_tiny_recipe(accumulate=3))


# Without random points or batch statistics, which splitting a batch would change.
SPLIT_INVARIANT_FIELDS = {
    "loss": {"bce": 0, "dice": 0},
    "parts": ["decoder", "classifier"],
    "batch": 4,
    "steps": 2,
}


def read_adam_moments(directory):
    state = load_file(directory / "state.safetensors")
    return {name: x for name, x in state.items() if name.endswith("exp_avg")}


def test_accumulation_equals_one_large_batch(tmp_path):
    for accumulate in 1, 2:
        train_quietly(
            tmp_path / str(accumulate),
            make_tiny_recipe(**SPLIT_INVARIANT_FIELDS, accumulate=accumulate),
        )
    torch.testing.assert_close(
        read_adam_moments(tmp_path / "1"), read_adam_moments(tmp_path / "2"), atol=1e-5, rtol=0
    )


def test_two_processes_under_torchrun_equal_one(tmp_path):
    recipe = make_tiny_recipe(**SPLIT_INVARIANT_FIELDS, accumulate=2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    python, *arguments = build_command(tmp_path / "two", recipe)
    process = start_process([python, *torchrun, f"--master-port={port}", *arguments])
    alone = train_quietly(tmp_path / "one", recipe)
    printed = json.loads(process.communicate()[0])
    assert process.returncode == 0
    assert printed["losses"] == pytest.approx(alone["losses"], abs=1e-4)
    torch.testing.assert_close(
        read_adam_moments(tmp_path / "one"), read_adam_moments(tmp_path / "two"), atol=1e-5, rtol=0
    )


def test_losses_on_other_held_back_data_are_not_compared(tmp_path):
    data, other = (str(write_video_dataset(tmp_path / name, n)) for name, n in (("a", 6), ("b", 4)))
    train_quietly(
        tmp_path / "run", make_tiny_recipe(dataset=data, validation=data, steps=2, rate=0)
    )
    last = train_quietly(
        tmp_path / "run", make_tiny_recipe(dataset=data, validation=other, steps=3, rate=0)
    )
    state = load_file(tmp_path / "run/state.safetensors")
    assert last["kept"] == 2 and state["check"][0] == pytest.approx(last["held_back"], rel=0.02)
