"""The `FrameDetector` protocol, and the detections that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from carq_cli.annotations import Box, Category
from carq_cli.mask import Mask
from carq_cli.media.source import DecodedFrame


@dataclass(frozen=True)
class FrameDetection:
    """One detected object, with its box in pixels, and its mask if the model predicts one."""

    score: float
    category_id: int
    box: Box
    mask: Mask | None = None


class FrameDetector(Protocol):
    """A model that detects the objects in a single frame."""

    @property
    def categories(self) -> Sequence[Category]:
        """The classes to annotate. A detection may belong to another class."""
        ...

    @property
    def threshold(self) -> float:
        """The minimum score of a detection that starts a track."""
        ...

    @property
    def fingerprint(self) -> str:
        """A digest of the model's classes and weights."""
        ...

    def __call__(self, decoded_frame: DecodedFrame) -> Sequence[FrameDetection]:
        """Return one detection per object in `decoded_frame`, by descending score.

        A detection below `threshold` can only keep an existing track active.
        """
        ...


def is_class_selected(detector: FrameDetector, category_id: int) -> bool:
    """Return whether `category_id` is among the classes that `detector` annotates."""
    return any(category.id == category_id for category in detector.categories)
