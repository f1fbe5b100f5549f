"""Segmentation of stuff: one segment for each class, smoothed over time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from carq_cli.annotations import Category
from carq_cli.model.features import Features
from carq_cli.model.network import Network
from carq_cli.ops import optical_flow
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.ops.mask_fusion import WeightedMask
from carq_cli.segmenters.queries.inference_config import InferenceConfig
from carq_cli.segmenters.queries.keyframes import ThumbnailedFrame
from carq_cli.tracking.detections import Detection

MIN_CLASS_PROBABILITY = 0.3
"""A cell is void unless a class exceeds this probability."""
MIN_AREA_FRACTION = 0.003
"""A class must lead in more than this fraction of a frame."""
VOTE_DECAY_SECONDS = 1.0
"""A frame's votes decay by a factor of e in this time."""
HYSTERESIS_BONUS = 0.3
"""The leading class gains this much in each frame, so that a near tie does not flicker."""
MAX_UNCHANGED_DIFFERENCE = 12
"""In gray levels. Where the image changes by more, votes fade, reaching 0 at twice this."""
STUFF_MASK_WEIGHT = 0.01
"""Lower than that of any thing."""


def get_stuff_id(network: Network, category: Category) -> int:
    """Return the provisional id of `category`, which is negative, unlike those of things."""
    return -1 - network.config.categories.index(category)


@dataclass
class StuffAccumulator:
    """The class votes of recent frames for each grid cell, as of the latest frame."""

    votes: np.ndarray
    """[h, w, classes + 1]. The last is for void."""
    thumbnail: np.ndarray
    time: float

    def propagate_votes(self, frame: ThumbnailedFrame, flow: np.ndarray) -> np.ndarray:
        """Return the votes warped by `flow` to the later `frame`, decayed by time and change."""
        height, width = self.votes.shape[:2]

        def resize_to_grid(x: np.ndarray) -> np.ndarray:
            """Resize the image `x` to the height and width of `votes`, by area averaging."""
            return cv2.resize(x, (width, height), interpolation=cv2.INTER_AREA)

        # Sample bilinearly, or the votes would lag a slow pan. Newly visible cells get none.
        offsets = resize_to_grid(flow) * (width, height) / flow.shape[1::-1]
        coordinates = (offsets + np.dstack(np.meshgrid(range(width), range(height)))).astype(
            np.float32
        )
        votes = cv2.remap(self.votes, coordinates, None, cv2.INTER_LINEAR)  # type: ignore[call-overload]
        difference = resize_to_grid(
            cv2.absdiff(optical_flow.warp_by_flow(self.thumbnail, flow), frame.thumbnail)
        )
        retention = (2 - difference / MAX_UNCHANGED_DIFFERENCE).clip(0, 1)
        votes *= retention[..., None] * np.exp(-abs(frame.time - self.time) / VOTE_DECAY_SECONDS)
        # The bonus is gradual: giving it to the leader alone would make outlines blocky.
        return votes + HYSTERESIS_BONUS * (votes / votes.max(-1, keepdims=True).clip(1)) ** 4


def segment_stuff(
    config: InferenceConfig,
    features: Features,
    detections: Sequence[Detection],
    frame: ThumbnailedFrame,
    flow: np.ndarray | None,
    accumulator: StuffAccumulator | None,
) -> tuple[list[WeightedMask], StuffAccumulator | None]:
    """Return the stuff masks of `frame`, and the accumulator for the next frame.

    Masks come from stuff `detections` and from the network's stuff head on `features`. `flow` leads
    back to the frame of `accumulator`, and is None at a shot boundary. The accumulator is None if
    there is no stuff head or selected stuff class, or if the frame is uniform.
    """
    network = config.network
    weighted_masks = [
        WeightedMask(get_stuff_id(network, network.classes[d.label]), d.patch, d.score, d.score)
        for d in detections
        if network.classes[d.label] in config.stuff_categories and d.score >= config.threshold
    ]
    logits = network.predict_stuff(features) if config.stuff_categories else None
    if logits is None or optical_flow.is_uniform(frame.thumbnail):
        return weighted_masks, None
    votes = logits.permute(1, 2, 0).softmax(-1).cpu().numpy()
    votes[..., -1] = votes[..., -1].clip(MIN_CLASS_PROBABILITY)
    if accumulator and flow is not None:
        votes += accumulator.propagate_votes(frame, flow)
    weighted_masks += _extract_class_masks(config, votes)
    return weighted_masks, StuffAccumulator(votes, frame.thumbnail, frame.time)


def _extract_class_masks(config: InferenceConfig, votes: np.ndarray) -> Iterator[WeightedMask]:
    """Yield for each selected class the mask of the cells where it has the most `votes`."""
    fractions = votes / votes.sum(-1, keepdims=True)
    second, best = np.moveaxis(np.sort(fractions)[..., -2:], -1, 0)
    for index, category in enumerate(config.network.stuff_classes):
        class_fraction = fractions[..., index]
        margin = class_fraction - np.where(class_fraction == best, second, best)
        if category in config.stuff_categories and (margin > 0).mean() > MIN_AREA_FRACTION:
            yield WeightedMask(
                get_stuff_id(config.network, category),
                CroppedLogits.from_full_frame(margin),
                STUFF_MASK_WEIGHT,
            )
