"""The default model's detections as evidence, with fake networks."""

from pathlib import Path

import numpy as np
import pytest
from fake_examples import write_frames

import carq_cli
from carq_cli.annotations import Category
from carq_cli.mask import Mask
from carq_cli.segmenters.examples.known_classes import (
    KnownClassDetector,
    KnownObject,
    exceeds_detection,
    match_model_classes,
)

EXAMPLE, DISSIMILAR = ("ant", 1, 10, 10), ("bee", 2, 100, 50)


@pytest.fixture
def detected_numbers(fake_models, monkeypatch):
    """The numbers of the objects that a fake of the default model detects, as any class."""
    numbers = {1, 2}

    def detect_objects(self, image, model_ids):
        masks = [image[..., 2] == number for number in numbers]
        return [
            KnownObject(Mask.from_array(mask), id, 1.0)
            for id in model_ids
            for mask in masks
            if mask.any()
        ]

    monkeypatch.setattr(KnownClassDetector, "detect_objects", detect_objects)
    return numbers


def count_tracks(scenes, *specs, **options):
    source = write_frames(Path("frames"), scenes)
    [outcome] = carq_cli.segment(source, example=specs, preview=False, **options)
    return len(carq_cli.read(outcome.output)[0].tracks)


def test_names_match_the_models_things_and_their_synonyms():
    names = "Pedestrian", "car", "red car", "camel", "mouse", "sky"
    categories = [Category(id, name) for id, name in enumerate(names, 1)]
    assert match_model_classes(categories) == {1: 1, 2: 3}


@pytest.mark.parametrize(("name", "expected"), [("car", 2), ("red car", 1)])
def test_dissimilar_object_is_found_only_under_a_known_name(detected_numbers, name, expected):
    assert count_tracks([[EXAMPLE, DISSIMILAR]] * 4, f"{name}@0:20,20") == expected


def test_model_is_ignored_if_it_misses_the_example(detected_numbers):
    detected_numbers.remove(1)
    assert count_tracks([[EXAMPLE, DISSIMILAR]] * 4, "car@0:20,20") == 1


def test_negative_example_overrides_a_detection(detected_numbers):
    assert (
        count_tracks([[EXAMPLE, DISSIMILAR]] * 4, "car@0:20,20", "toy@0:110,60", classes="car") == 1
    )


@pytest.mark.parametrize(
    ("width", "probability", "expected"),
    [(12, 1, False), (16, 1, True), (16, 0.8, False), (30, 1, False)],
)
def test_mask_exceeds_only_a_confident_detection_that_it_matches(width, probability, expected):
    detected, tracked = (Mask.from_array(np.arange(40)[None] < n) for n in (10, width))
    assert exceeds_detection(tracked, [KnownObject(detected, 1, probability)]) == expected


def test_model_finds_an_object_between_two_searches(detected_numbers, monkeypatch):
    monkeypatch.setattr(
        "carq_cli.segmenters.examples.policy.ExamplePolicy._is_search_due",
        lambda self, masks, time: time == 0,
    )
    assert count_tracks([[EXAMPLE]] * 4 + [[EXAMPLE, DISSIMILAR]] * 12, "car@0:20,20") == 2
