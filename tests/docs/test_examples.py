"""Run the scripts in examples/. batch.sh is tested with `carq segment`."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from footage import generate_moving_frames, write_clip

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_script(carq, tmp_path, monkeypatch):
    """Run a shell script, then its `carq` commands in this process, which imports PyTorch once.

    `extra_options` maps a subcommand to options that reduce its work. Returns each stdout.
    """
    monkeypatch.chdir(tmp_path)
    recorder, command_log = tmp_path / "bin/carq", tmp_path / "commands.tsv"
    recorder.parent.mkdir()
    recorder.write_text(f"#!/bin/bash\nIFS=$'\\t'\necho \"$*\" >>'{command_log}'\n")
    recorder.chmod(0o755)
    directories = recorder.parent, Path(sys.executable).parent, os.environ["PATH"]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, directories)))

    def run_commands(script, *arguments, **extra_options):
        command_log.write_text("")
        subprocess.run([EXAMPLES / script, *arguments], check=True)
        outputs = []
        for line in command_log.read_text().splitlines():
            command = line.split("\t")
            run = carq(*command, *extra_options.get(command[0], "").split())
            assert run.status == 0, (command, run.err)
            outputs.append(run.out)
        return outputs

    return run_commands


def test_correct_script_annotates_edits_and_trains(run_script, carq, toy_model, monkeypatch):
    monkeypatch.setenv("VIDEO", write_clip("walk.mp4", generate_moving_frames(4)))
    monkeypatch.setenv("MODEL", str(toy_model))
    monkeypatch.setenv("STEPS", "1")
    Path("small.toml").write_text("batch = 1\nvalidate_every = 0\nloss = { points = 16 }")

    def get_trained_classes():
        classes = json.loads(carq("info", "work/run", "--json").out)["classes"]
        return {category["name"] for category in classes}

    run_script("correct.sh", "work")
    run_script("correct.sh", "work", "--rename", "1=mug", train="--config small.toml")
    assert "mug" in get_trained_classes()

    Path("corrected.xml").write_text(Path("work/cvat.xml").read_text().replace("dog", "fox"))
    run_script("correct.sh", "work", "corrected.xml", train="--config small.toml")
    assert "fox" in get_trained_classes()


def test_fine_tune_script_trains_a_model_that_has_the_new_class(run_script):
    Path("small.toml").write_text(
        "batch = 1\nvalidate_every = 0\nhold_back = 0\nnetwork.size = 64\nsampling.pool = 2"
    )
    before, _, after = run_script(
        "fine_tune.sh",
        "work",
        eval="--sequences clip-0 --size 64 --precision fp32 --json",
        train="--steps 1 --config small.toml",
    )
    assert len(list(Path("work/train").glob("*/*.jpg"))) == 48
    assert (json.loads(before)["unmapped"], json.loads(after)["unmapped"]) == (["coin"], [])


def decode_frames(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="gray") for frame in container.decode(video=0)])


def test_make_clip_reproduces_the_example_clip(tmp_path):
    runpy.run_path(shutil.copy(EXAMPLES / "make_clip.py", tmp_path), run_name="__main__")
    actual, expected = decode_frames(tmp_path / "clip.mp4"), decode_frames(EXAMPLES / "clip.mp4")
    assert np.abs(actual.astype(np.int16) - expected).mean() < 3
