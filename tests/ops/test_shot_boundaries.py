import cv2
import numpy as np
import pytest

from carq_cli.ops.shot_boundaries import ShotSignature, are_in_same_shot, compute_flow_unless_cut


def create_landscape(seed):
    """Return a textured vertical gradient, which optical flow aligns with any other."""
    rng = np.random.default_rng(seed)
    pixels = np.linspace(200, 60, 240)[:, None, None] + np.zeros((240, 900, 3))
    for x, y, width, height, brightness in rng.integers(
        [0, 0, 6, 6, -50], [900, 240, 30, 30, 50], (900, 5)
    ):
        pixels[y : y + height, x : x + width] += brightness
    return pixels.clip(30, 220).astype(np.uint8)


def add_letterbox(pixels):
    return np.pad(pixels[40:-40], ((40, 40), (0, 0), (0, 0)))


SCENE, OTHER_SCENE = create_landscape(0), create_landscape(1)


@pytest.mark.parametrize("transform", [np.ascontiguousarray, add_letterbox])
@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (SCENE[:, 4:430], True),
        (SCENE[:, 150:576], True),
        (SCENE[:, :426] + 35, True),
        (cv2.blur(SCENE[:, 200:626], (60, 1)), True),
        (OTHER_SCENE[:, :426], False),
        (SCENE[:, 425::-1], False),
    ],
    ids=["drift", "fast pan", "flash", "whip pan", "similar scene", "mirrored"],
)
def test_shot_boundary_is_distinguished_from_motion_and_lighting(transform, after, expected):
    assert (
        are_in_same_shot(
            ShotSignature.from_image(transform(SCENE[:, :426])),
            ShotSignature.from_image(transform(after)),
        )
        == expected
    )


def test_object_that_jumps_on_a_uniform_background_is_not_a_shot_boundary():
    first, second = np.full((2, 120, 200, 3), 128, np.uint8)
    first[10:40, 10:40] = second[70:100, 150:180] = 255, 0, 0
    assert are_in_same_shot(ShotSignature.from_image(first), ShotSignature.from_image(second))


def test_close_up_with_parallax_is_not_a_shot_boundary():
    """A part of the frame deforms, and the rest is replaced, as behind a fast object."""
    before = cv2.resize(SCENE[:120, :213], (426, 240))
    y, x = np.mgrid[:240, :426].astype(np.float32)
    after = cv2.remap(before, x + 14 * np.sin(y / 20), y + 9 * np.sin(x / 25), cv2.INTER_LINEAR)
    after[:, 280:] = cv2.resize(OTHER_SCENE[:120, :73], (146, 240))
    assert are_in_same_shot(ShotSignature.from_image(before), ShotSignature.from_image(after))


def test_flow_follows_a_fast_pan_but_not_a_cut_under_a_logo():
    noise = np.random.default_rng(0).integers(0, 256, (60, 250), np.uint8)
    scene = cv2.resize(noise, None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC)
    flow = compute_flow_unless_cut(scene[:, :426].copy(), scene[:, 70:496].copy())
    assert np.median(flow, (0, 1)) == pytest.approx([70, 0], abs=1)
    after_cut = scene[:, 550:976].copy()
    after_cut[20:100, 20:140] = scene[20:100, 20:140]
    assert compute_flow_unless_cut(scene[:, :426].copy(), after_cut) is None
