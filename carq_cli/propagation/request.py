"""What a policy tells the engine about one frame."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from carq_cli.annotations import Box
from carq_cli.ops.shot_boundaries import ShotSignature
from carq_cli.prompts import Prompt


@dataclass(frozen=True)
class StepRequest:
    prompts: Sequence[Prompt] = ()
    detection_boxes: Mapping[int, Box] = field(default_factory=dict)
    """By id: a detector's boxes, which rank the candidate masks of tracked objects."""
    skipped_memory_ids: Collection[int] = ()
    """Objects that need no memory of this frame, because the next one prompts them again."""
    is_same_shot: bool = False
    """Whether it is known that there has been no cut since the last step."""
    shot_signature: ShotSignature | None = None
    """The frame's, if the policy has computed it already."""
    token_scale: float = 1.0
    """The factor on the tokens that the frame's objects share."""
