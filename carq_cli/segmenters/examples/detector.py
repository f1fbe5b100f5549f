"""A `FrameDetector` that is defined by examples instead of by trained classes."""

from functools import cached_property, partial

import numpy as np

from carq_cli.checkpoints.hub import DINOV2
from carq_cli.errors import CarqError
from carq_cli.mask import Mask
from carq_cli.media.source import DecodedFrame
from carq_cli.ops.numpy_boxes import expand_box
from carq_cli.prompts import compute_bounding_box
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.masks import MaskCrop
from carq_cli.segmenters.detected.detector import FrameDetection
from carq_cli.segmenters.examples.collection import Example, ExampleSet
from carq_cli.segmenters.examples.features import FeatureEncoder
from carq_cli.segmenters.examples.known_classes import (
    KnownClassDetector,
    get_class_probability,
    match_model_classes,
)
from carq_cli.segmenters.examples.prototypes import ExampleMask, encode_examples
from carq_cli.segmenters.examples.search import Candidate, FrameSearch, SearchMemory
from carq_cli.storage.digests import compute_file_digest

DEFAULT_THRESHOLD = 0.65
MIN_EXAMPLE_CONTRAST = 8
"""The range of pixel values in and around an example, below which there is no object to draw."""


class ExampleDetector:
    def __init__(
        self,
        example_set: ExampleSet,
        engine: PropagationEngine,
        encoder: FeatureEncoder,
        known_detector: KnownClassDetector,
        threshold: float | None = None,
    ) -> None:
        """Encode `example_set`, unless it has unread frames. Then `set_examples` must follow."""
        self._engine, self._encoder, self._known_detector = engine, encoder, known_detector
        self.example_set, self.categories = example_set, example_set.categories
        self.threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        if not example_set.list_unread_examples():
            self.set_examples(example_set)

    @cached_property
    def fingerprint(self) -> str:
        """The digest of DINOv2's weights file."""
        return compute_file_digest(DINOV2.fetch_directory() / "model.safetensors")

    def set_examples(self, example_set: ExampleSet) -> None:
        """Draw and encode `example_set`. Raises `CarqError` if an example yields no mask."""
        self._drawn = [(example, self._draw_example(example)) for example in example_set.examples]
        masks = [
            ExampleMask(example.image, MaskCrop.from_mask(mask), example.category_id)
            for example, mask in self._drawn
            if example.image is not None
        ]
        self.prototypes, self.example_set = encode_examples(self._encoder, masks), example_set
        self.model_ids = {
            category_id: model_id
            for category_id, model_id in match_model_classes(self.categories).items()
            if self._is_example_detected(category_id, model_id)
        }

    def get_example_masks(self, decoded_frame: DecodedFrame) -> list[Mask]:
        """Return the masks of the positive examples that were taken from `decoded_frame`."""
        return [
            mask
            for (category_id, prompt, _, image), mask in self._drawn
            if category_id is not None
            and prompt.frame == decoded_frame.index
            and image is not None
            and np.array_equal(image, decoded_frame.pixels)
        ]

    def create_search(self, decoded_frame: DecodedFrame, memory: SearchMemory) -> FrameSearch:
        """Return a search of `decoded_frame`, which reads and updates `memory`."""
        detect = partial(self._known_detector.detect_objects, decoded_frame.pixels, self.model_ids)
        return FrameSearch(
            self._engine,
            self._encoder,
            self.prototypes,
            detect if self.model_ids else None,
            memory,
            decoded_frame,
            self.threshold,
        )

    def __call__(self, decoded_frame: DecodedFrame) -> list[FrameDetection]:
        """Return the objects in `decoded_frame`, given no other frame, by descending score."""
        candidates = self.create_search(decoded_frame, SearchMemory()).find_objects()
        return sorted(map(to_detection, candidates), key=lambda detection: -detection.score)

    def _is_example_detected(self, category_id: int, model_id: int) -> bool:
        """Return whether the default model detects an example of `category_id` as `model_id`."""
        return any(
            get_class_probability(
                mask, id, self._known_detector.detect_objects(image, {id: model_id})
            )
            for (id, _, _, image), mask in self._drawn
            if id == category_id and image is not None
        )

    def _draw_example(self, example: Example) -> Mask:
        """Return the mask of `example`. Raises `CarqError` if it is empty, or in a blank area."""
        _, prompt, context, image = example
        assert image is not None
        if prompt.mask:
            return prompt.mask
        if mask := self._engine.draw(DecodedFrame(prompt.frame, image), prompt)[0]:
            box = expand_box(np.array(compute_bounding_box(mask)), 0.25)
            left, top, right, bottom = np.add(box, (-2, -2, 2, 2)).clip(0).astype(int)
            if np.ptp(image[top:bottom, left:right], axis=(0, 1)).max() >= MIN_EXAMPLE_CONTRAST:
                return mask
        raise CarqError(f"{context}: found no object there; give a box around one, or more clicks")


def to_detection(candidate: Candidate) -> FrameDetection:
    """Return `candidate` as a detection, with its mask's box."""
    box = compute_bounding_box(candidate.mask)
    return FrameDetection(candidate.score, candidate.category_id, box, candidate.mask)
