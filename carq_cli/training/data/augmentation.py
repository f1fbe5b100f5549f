"""Labelled clips, and their random transformations for training."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from carq_cli.annotations import Category
from carq_cli.training.recipe import SamplingConfig

IGNORE_ID = -1
BORDER_COLOR = (124, 116, 104)
MAX_ROTATION_DEGREES = 60
"""The camera rotation at a `motion` of 1."""


class LabelledClip(NamedTuple):
    """Frames of one video, with their labels."""

    images: list[np.ndarray]
    """RGB [H, W, 3]."""
    id_maps: list[np.ndarray]
    """int16 [H, W]: k + 1 on object k, 0 on the background, `IGNORE_ID` on void and crowds."""
    labels: list[int]
    """Each object's index in `Corpus.categories`."""


def degrade_images(images: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Apply the same random color gains and horizontal motion blur to all `images`."""
    gains = rng.uniform(0.75, 1.25) * rng.uniform(0.93, 1.07, 3)
    blur = (int(rng.choice([1, 1, 3, 5])), 1)
    return [cv2.transform(cv2.blur(image, blur), np.diag(gains)) for image in images]


def warp_frame(
    image: np.ndarray, id_map: np.ndarray, matrix: np.ndarray, size: Sequence[int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Apply the affine `matrix` [2, 3] to `image` and `id_map`.

    `size` is the result's width and height, by default those of `id_map`.
    """
    size = size or id_map.shape[::-1]
    return (
        cv2.warpAffine(image, matrix, size, borderValue=BORDER_COLOR),
        cv2.warpAffine(id_map, matrix, size, flags=cv2.INTER_NEAREST),
    )


def paste_object(
    clip: LabelledClip,
    frame_index: int,
    source: tuple[np.ndarray, np.ndarray],
    object_index: int,
    matrix: np.ndarray,
) -> None:
    """Paste an object onto frame `frame_index` of `clip`, as the last object of `clip.labels`.

    It is object `object_index` of `source`, an image and its id map, under the affine `matrix`.
    """
    pixels, id_map = warp_frame(*source, matrix, clip.id_maps[frame_index].shape[::-1])
    covered = id_map == object_index + 1
    clip.images[frame_index][covered] = pixels[covered]
    clip.id_maps[frame_index][covered] = len(clip.labels)


def apply_camera_motion(
    clip: LabelledClip, sampling: SamplingConfig, motion: float, rng: np.random.Generator
) -> LabelledClip:
    """Apply a random zoom and shift to `clip`, and a linear camera drift of up to `motion`."""
    if sampling.zoom == 1 and not motion:
        return clip
    size = np.array(clip.id_maps[0].shape[::-1])
    zoom = sampling.zoom ** rng.uniform(-1, 1)
    shift = rng.uniform(-0.5, 0.5, 2) * abs(zoom - 1)
    drift = rng.uniform(-motion, motion, 4)
    frames = []
    for image, id_map, time in zip(
        *clip[:2], np.linspace(-0.5, 0.5, len(clip.images)), strict=True
    ):
        rotation, scale_change, *pan = drift * time
        matrix = cv2.getRotationMatrix2D(
            ((size - 1) / 2).tolist(), MAX_ROTATION_DEGREES * rotation, zoom * (1 + scale_change)
        )
        matrix[:, 2] += (shift + pan) * size
        frames.append(warp_frame(image, id_map, matrix))
    return LabelledClip([x for x, _ in frames], [x for _, x in frames], clip.labels)


def animate_still_image(
    still: LabelledClip,
    frame_count: int,
    categories: Sequence[Category],
    sampling: SamplingConfig,
    rng: np.random.Generator,
) -> LabelledClip:
    """Repeat `still` for `frame_count` frames, and paste moving copies of its things onto them."""
    (image,), (id_map,), labels = still
    clip = LabelledClip(
        [image.copy() for _ in range(frame_count)],
        [id_map.copy() for _ in range(frame_count)],
        [*labels],
    )
    area_fractions = (
        np.bincount(id_map.clip(0).ravel(), minlength=len(labels) + 1)[1:] / id_map.size
    )
    things = [
        k
        for k, label in enumerate(labels)
        if categories[label].isthing and 0 < area_fractions[k] < 0.2
    ]
    size = np.array(id_map.shape[::-1])
    for k in rng.choice(things, rng.integers(sampling.movers + 1)) if things else ():
        clip.labels.append(labels[k])
        center = np.argwhere(id_map == k + 1).mean(0)[::-1]
        midpoint, displacement = rng.uniform(0, 1, 2), rng.uniform(-2, 2, 2) * sampling.motion
        scale = rng.uniform(0.7, 1.2)
        for frame, time in enumerate(np.linspace(-0.5, 0.5, frame_count)):
            matrix = cv2.getRotationMatrix2D(center.tolist(), 0, scale)
            matrix[:, 2] += (midpoint + displacement * time) * size - center
            paste_object(clip, frame, (image, id_map), k, matrix)
    return clip
