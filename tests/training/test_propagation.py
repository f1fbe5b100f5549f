"""Training the propagator on labelled videos."""

import numpy as np
import pytest
import torch
from footage import CAR, CATEGORIES, HEIGHT, PERSON, WIDTH, generate_moving_frames, write_clip

from carq_cli import formats
from carq_cli.annotations import Frame, Track, Video
from carq_cli.checkpoints.load import load_network, load_propagator
from carq_cli.errors import CarqError
from carq_cli.mask import Mask
from carq_cli.model.caroq.propagator import Association
from carq_cli.training.loop import run_training
from carq_cli.training.objectives.propagation import PropagationObjective
from carq_cli.training.recipe import resolve_recipe


def make_recipe(directory, model, ids=lambda t: (1, 2), **options):
    """Write a clip whose person and car are labelled, but not its dog, and return its recipe."""
    pixels = list(generate_moving_frames(16))
    frames = [
        Frame(
            t,
            {
                id: Mask.from_array((x == c).all(2))
                for id, c in zip(ids(t), (PERSON, CAR), strict=True)
            },
        )
        for t, x in enumerate(pixels)
    ]
    tracks = {id: Track(id, 1) for frame in frames for id in frame.masks}
    source = write_clip(directory / "walk.mp4", pixels)
    formats.write(
        "coco-video",
        Video("walk", WIDTH, HEIGHT, CATEGORIES[:1], tracks, frames, source),
        directory / "labels",
    )
    options |= {"task": "vis", "objective": "propagation", "model": str(model), "hold_back": 0}
    return resolve_recipe(options | {"dataset": str(directory / "labels"), "batch": 2})


def test_each_query_targets_one_object(tmp_path, toy_model):
    samples = PropagationObjective(
        make_recipe(tmp_path, toy_model), tmp_path / "cache", torch.device("cpu")
    ).samples
    long_track_count = 0
    for sample in map(samples.__getitem__, range(10)):
        for target_indices in sample.target_indices.T:
            # Each of the three objects stays at its own height.
            bottoms = sample.tokens.boxes[
                target_indices >= 0, target_indices[target_indices >= 0], 3
            ]
            assert not len(bottoms) or np.ptp(bottoms.numpy()) < 0.2
            long_track_count += len(bottoms) > 3
    assert long_track_count > 10


def test_training_lowers_the_loss_and_changes_only_the_propagator(tmp_path, toy_model):
    overrides = {"network": {"propagator": {"context": 3}}, "rate": 6e-3, "warmup": 0}
    recipe = make_recipe(
        tmp_path, toy_model, steps=15, sampling={"reach": 6, "composite": True}, **overrides
    )
    run_training(recipe, tmp_path / "run", "cpu", quiet=True)
    before, after = load_network(str(toy_model)), load_network(str(tmp_path / "run"))
    assert all(x.equal(after.state_dict()[name]) for name, x in before.state_dict().items())
    assert load_propagator(after).config.context == 3

    objective = PropagationObjective(recipe, tmp_path / "cache", torch.device("cpu"))
    batch = [objective.samples[n] for n in range(1000, 1008)]
    untrained = objective(batch)["own"]
    objective.network.propagator = load_propagator(after)
    assert objective(batch)["own"] < 0.7 * untrained


def test_labels_without_ids_are_refused(tmp_path, toy_model):
    stills = make_recipe(tmp_path, toy_model, ids=lambda t: (2 * t + 1, 2 * t + 2))
    with pytest.raises(CarqError, match="ids span their frames"):
        run_training(stills, tmp_path / "run", "cpu", quiet=True)


def test_token_is_assigned_once_and_the_other_query_takes_its_next_best():
    probabilities = torch.tensor([[[0.6, 0.4, 0], [0.9, 0.05, 0.05], [0.1, 0.2, 0.7]]])
    association = Association(None, None, None, probabilities.log())
    assert association.assign_tokens(torch.full((1, 3), 0.3)).tolist() == [[1, 0, -1]]
