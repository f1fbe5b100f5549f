import random

import numpy as np
import pytest
from editing_helpers import HEIGHT, WIDTH, make_box_mask

from carq_cli.annotations import Point
from carq_cli.editing.click_correction import apply_clicks
from carq_cli.mask import merge_masks, subtract_mask
from carq_cli.prompts import Prompt

BODY, ARM = make_box_mask(10, 4, 40, 40), make_box_mask(50, 10, 12, 8)
BODY_AND_ARM = merge_masks([BODY, ARM])


def click_mask(mask, prediction, *points):
    """Return `mask` after the clicks `points`, with a model that always predicts `prediction`."""
    return apply_clicks(mask, Prompt(1, 0, points=points), lambda prompt: prediction)


def test_only_the_difference_at_the_click_is_applied():
    corner = make_box_mask(10, 4, 8, 8)
    assert click_mask(BODY_AND_ARM, subtract_mask(BODY, corner), Point(55, 12, False)) == BODY
    prediction = merge_masks([BODY_AND_ARM, make_box_mask(0, 30)])
    assert click_mask(BODY, prediction, Point(55, 12)) == BODY_AND_ARM


def test_prediction_of_a_small_part_does_not_collapse_the_mask():
    part = make_box_mask(18, 18, 5, 5)
    mask = click_mask(BODY, part, Point(20, 20), Point(40, 40, False))
    assert 0.98 * BODY.area < mask.area < BODY.area
    assert not mask.to_array()[40, 40]


def test_distant_selection_replaces_the_mask_only_if_it_is_not_a_small_part():
    head, other_object = make_box_mask(80, 4), make_box_mask(66, 4, 30, 40)
    assert click_mask(BODY, head, Point(85, 8)) == merge_masks([BODY, head])
    assert click_mask(BODY, other_object, Point(85, 8)) == other_object


@pytest.mark.parametrize("seed", range(5))
def test_clicks_are_monotonic_whatever_the_model_predicts(seed):
    rng, pixels = random.Random(seed), BODY.to_array()

    def draw_random_mask(prompt):
        """Return a random box that starts inside `BODY`."""
        return make_box_mask(*(rng.randrange(10, 44) for _ in range(4)))

    for _ in range(40):
        x, y = rng.randrange(WIDTH), rng.randrange(HEIGHT)
        grown, shrunk = (
            apply_clicks(BODY, Prompt(1, 0, points=(Point(x, y, inside),)), draw_random_mask)
            for inside in (True, False)
        )
        assert subtract_mask(BODY, grown) is None and grown.to_array()[y, x]
        assert not np.any(shrunk.to_array() & ~pixels) and not shrunk.to_array()[y, x]
        assert shrunk.area >= 0.4 * BODY.area
