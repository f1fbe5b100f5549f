"""The number of samples that fine-tuning encodes, in new and in resumed runs."""

import json
from types import SimpleNamespace

import msgspec
import pytest

from carq_cli.errors import CarqError
from carq_cli.training.data.sampling import ClipSampler
from carq_cli.training.objectives.sample_counts import count_held_back_samples, count_probe_samples
from carq_cli.training.recipe import resolve_recipe
from carq_cli.training.run import RunDirectory

OPTIONS = {"task": "vis", "dataset": "labels.json", "model": "coco"}


def count_samples(recipe, frame_count):
    """Return the numbers of probe samples and of held-back samples."""
    corpus = SimpleNamespace(frame_counts=[frame_count])
    sampler = ClipSampler(corpus, recipe.sampling, 1, None, 32, 0)
    probe_sample_count = count_probe_samples(recipe, sampler)
    return probe_sample_count, count_held_back_samples(recipe, sampler, probe_sample_count)


@pytest.mark.parametrize(
    ("options", "frame_count", "expected"),
    [
        ({}, 1, (8, 24)),
        ({}, 5, (20, 4)),
        ({}, 38, (304, 24)),
        ({}, 5000, (5000, 24)),
        ({"steps": 300}, 5, (40, 24)),
        ({"steps": 2}, 38, (38, 7)),
        ({"steps": 2}, 5000, (5000, 24)),
        ({"steps": 2, "dataset": "ovis"}, 5000, (20, 4)),
        ({"dataset": "synthetic"}, 1_600_000, (1200, 24)),
        ({"probe_samples": 100}, 5000, (100, 20)),
    ],
)
def test_sample_counts(options, frame_count, expected):
    assert count_samples(resolve_recipe(OPTIONS | options), frame_count) == expected


def write_run(directory, fields):
    run = RunDirectory(directory)
    run.state_path.touch()
    run.recipe_path.write_text(json.dumps(fields))
    return run


def test_steps_option_overrides_the_step_limit_of_a_stored_recipe(tmp_path):
    run = write_run(tmp_path, msgspec.to_builtins(resolve_recipe(OPTIONS)) | {"steps": 50})
    assert resolve_recipe({}, run.recipe_path).steps_per_frame == 20
    assert resolve_recipe({"steps": 300}, run.recipe_path).steps_per_frame == 0


def test_run_resumed_with_more_steps_keeps_its_probe_samples(tmp_path):
    stored = resolve_recipe(OPTIONS | {"steps": 2, "probe_samples": 38})
    run = write_run(tmp_path, msgspec.to_builtins(stored))
    resumed = run.reconcile_recipe(resolve_recipe(OPTIONS | {"steps": 300}))
    assert resumed.steps == 300 and count_samples(resumed, 38) == count_samples(stored, 38)
    with pytest.raises(CarqError, match="different probe_samples"):
        run.reconcile_recipe(resolve_recipe(OPTIONS | {"probe_samples": 50}))


@pytest.mark.parametrize("dataset", ["labels.json", "synthetic"])
def test_version_2_run_resumes_with_the_defaults_that_it_had(tmp_path, dataset):
    recipe = resolve_recipe(OPTIONS | {"dataset": dataset})
    fields = msgspec.to_builtins(recipe)
    parts = ("classifier", "finder", "mask head", "stuff head")
    for key in "min_epochs", "steps_per_frame", "probe_samples":
        del fields[key]
    fields |= {"parts": parts, "network": {}}
    for _ in range(2):  # Resuming rewrites recipe.json.
        resumed = write_run(tmp_path, fields).reconcile_recipe(recipe)
        assert (resumed.parts, resumed.network, resumed.steps_per_frame) == (parts, {}, 0)
        assert count_samples(resumed, 5) == (40, 24)
        fields = msgspec.to_builtins(resumed)
