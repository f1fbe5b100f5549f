"""What the engine carries from frame to frame. All of it can be stored in the journal."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from carq_cli.model.sam2.network import MAX_MEMORY_AGE, MAX_POINTER_AGE
from carq_cli.ops.shot_boundaries import ShotSignature
from carq_cli.propagation.motion import MotionState
from carq_cli.propagation.stationary import StationaryMask

MAX_PROMPT_MEMORIES = 2
MEMORY_SLOT_COUNT, POINTER_SLOT_COUNT = MAX_MEMORY_AGE + 1, MAX_POINTER_AGE + 1
HISTOGRAM_UPDATE_RATE = 0.2


@dataclass
class MemoryEntry:
    """One frame in an object's memory bank."""

    features: Tensor
    """[S, S, 64], in float16."""
    center: tuple[float, float]
    """The object's centroid, as fractions of the crop that `features` cover."""
    is_reliable: bool = True
    """If not, the entry is read in the next frame only."""


@dataclass
class MemoryBank:
    """One object's memories and object pointers."""

    prompted: list[MemoryEntry] = field(default_factory=list)
    recent: list[MemoryEntry] = field(default_factory=list)
    """Oldest first."""
    pointers: list[tuple[int, Tensor]] = field(default_factory=list)
    """Each with the `update_count` at which it was added. The first is the latest prompt's."""
    update_count: int = 0

    def add_entry(self, entry: MemoryEntry, pointer: Tensor, is_prompted: bool) -> None:
        """Add a frame's memory `entry` and, if it is prompted or reliable, its object `pointer`.

        If `is_prompted`, the recent memories and all pointers are cleared first, because they may
        be the errors that the prompt corrects. Otherwise the oldest and the unreliable recent
        entries are evicted.
        """
        timed_pointer = self.update_count, pointer
        if is_prompted:
            self.prompted = [*self.prompted, entry][-MAX_PROMPT_MEMORIES:]
            self.recent, self.pointers = [], [timed_pointer]
        else:
            reliable = [old for old in self.recent if old.is_reliable]
            self.recent = [*reliable, entry][len(self.prompted) - MEMORY_SLOT_COUNT :]
            if entry.is_reliable:
                self.pointers[1:] = [*self.pointers[1:], timed_pointer][-MAX_POINTER_AGE:]
        self.update_count += 1

    def get_memory_slots(self) -> list[tuple[MemoryEntry, int]]:
        """Return `MEMORY_SLOT_COUNT` entries and their ages.

        The latest prompt fills the empty slots, as if the video had been still before it.
        """
        count = MEMORY_SLOT_COUNT - len(self.prompted)
        recent = [*self.recent[::-1], *self.prompted[-1:] * count][:count]
        slots = [(entry, 0) for entry in self.prompted]
        return slots + [(entry, age) for age, entry in enumerate(recent, 1)]

    def get_pointer_slots(self) -> list[tuple[Tensor, int]]:
        """Return `POINTER_SLOT_COUNT` pointers and their ages, repeated to fill the slots."""
        slots = [(pointer, self.update_count - added) for added, pointer in self.pointers]
        return (slots * POINTER_SLOT_COUNT)[:POINTER_SLOT_COUNT]


@dataclass
class ObjectState:
    motion: MotionState
    histogram: np.ndarray
    """A running mean of `MaskCrop.compute_histogram`."""
    memory: MemoryBank = field(default_factory=MemoryBank)
    frames_since_search: int = 0
    """Since the full frame was last searched for it."""
    shot_signature: ShotSignature | None = None
    """If a cut removed the object, the frame before that cut."""
    stationary: StationaryMask | None = None
    """Its last mask, if it had not moved."""

    @property
    def missed_count(self) -> int:
        """The frames since it last had a mask."""
        return self.motion.missed_count

    def update_histogram(self, histogram: np.ndarray) -> None:
        """Blend this frame's color `histogram` into the object's exponential moving average.

        Both hold the square roots of bin frequencies, so their squares are averaged. The new one
        has the weight `HISTOGRAM_UPDATE_RATE`.
        """
        rate = HISTOGRAM_UPDATE_RATE
        self.histogram = np.sqrt((1 - rate) * self.histogram**2 + rate * histogram**2)


@dataclass
class TrackerState:
    """The objects being tracked. One starts with a prompt, and ends with an empty prompt."""

    objects: dict[int, ObjectState] = field(default_factory=dict)
    shot_signature: ShotSignature | None = None
    """Of the last frame that was not blank."""
    searches_full_frame: bool = True
    """Whether lost objects are searched for everywhere. A detector makes that unnecessary."""
