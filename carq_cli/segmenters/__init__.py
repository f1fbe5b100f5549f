"""The `Segmenter` protocol: annotates frames step by step, with one serializable state."""

from collections.abc import Callable, Generator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from carq_cli.annotations import Category, Frame, Track
from carq_cli.labels.builders import add_mask_part
from carq_cli.mask import Mask
from carq_cli.media.source import FrameSource

State = TypeVar("State")

FrameReader = Callable[[int], Frame | None]
"""Returns a frame of an earlier step by its index in the source, or None."""


def read_no_frame(index: int) -> None:
    """Return None. This is the `FrameReader` of a run that cannot revise earlier frames."""


@dataclass(frozen=True)
class Step:
    """The output of one step of a segmenter. Track ids are provisional until the video ends."""

    frames: Sequence[Frame]
    """In any order. A frame replaces an earlier one with the same index."""
    classes: Mapping[int, int] = field(default_factory=dict)
    """The id of the most likely category so far, for each track id in `frames`."""
    tentative_ids: Set[int] = frozenset()
    """The tracks whose score has never reached the threshold."""
    unlinked_ids: Set[int] = frozenset()
    """The new tracks that a later step may merge into a lost track."""
    merged_ids: Mapping[int, int] = field(default_factory=dict)
    """The id of the earlier track that each merged track continues."""


@dataclass(frozen=True)
class FinalTracks:
    """The tracks of a finished video, by final id."""

    tracks: Mapping[int, Track]
    id_mapping: Mapping[int, Sequence[int]]
    """The final ids that receive the masks of each provisional id. Omitted ids are dropped."""


class Segmenter(Protocol[State]):
    """Annotates a source in resumable steps.

    `State` is a dataclass of msgspec-encodable values, arrays and tensors. It holds everything that
    later frames depend on, and does not grow with the frame count. On resuming, its tensors move to
    the run's device, except those in fields marked `devices.ON_CPU`.
    """

    categories: Sequence[Category]
    model: str
    """The name that results record."""

    @property
    def fingerprint(self) -> str:
        """A digest of the model's config and weights."""
        ...

    def create_state(self, source: FrameSource) -> State:
        """Return the state before the first frame of `source`."""
        ...

    def run_steps(
        self, source: FrameSource, state: State, read_frame: FrameReader
    ) -> Generator[Step, None, None]:
        """Annotate `source` from `state` on. At each yield `state` is current, and can be saved.

        `read_frame` returns the frames of earlier steps.
        """
        ...

    def get_completed_fraction(self, state: State) -> float:
        """Return the fraction of the work on the frames yielded so far that `state` has done."""
        return 1.0

    def finalize_tracks(self, state: State) -> FinalTracks:
        """Return the final tracks and ids, given the `state` after the last step."""
        ...


def remap_frame_ids(frame: Frame, id_mapping: Mapping[int, Sequence[int]]) -> Frame:
    """Return `frame` with its ids mapped by `id_mapping`. Masks that get one id are merged."""
    masks: dict[int, Mask] = {}
    for id, mask in frame.masks.items():
        for new_id in id_mapping.get(id, ()):
            add_mask_part(masks, new_id, mask)
    return replace(
        frame,
        masks=dict(sorted(masks.items())),
        scores={
            new_id: score for id, score in frame.scores.items() for new_id in id_mapping.get(id, ())
        },
        confirmed=frozenset(new_id for id in frame.confirmed for new_id in id_mapping.get(id, ())),
    )
