"""A prompt, which selects an object in one frame, and its command-line syntax."""

import re
from dataclasses import dataclass

from carq_cli.annotations import Box, Point
from carq_cli.errors import UsageError
from carq_cli.mask import Mask

_NUMBER_PATTERN = r"-?\d+(?:\.\d+)?"
_PART_PATTERN = re.compile(rf"(not)?({_NUMBER_PATTERN}(?:,{_NUMBER_PATTERN})*)")


@dataclass(frozen=True, slots=True)
class Prompt:
    """A mask, a box or clicks for the object with track id `id`.

    A mask is used unchanged. From a box, clicks or both, the model predicts a mask. A prompt with
    none of them states that the object is absent from the frame.
    """

    id: int
    frame: int
    """The frame's index in the source."""
    mask: Mask | None = None
    box: Box | None = None
    points: tuple[Point, ...] = ()
    hint_mask: Mask | None = None
    """A detector's mask, used to choose among the model's candidate masks for `box`."""

    @property
    def is_absent(self) -> bool:
        """Whether it has no mask, box or click, which marks the object as absent."""
        return not (self.mask or self.box or self.points)

    @property
    def is_ambiguous(self) -> bool:
        """Whether there are only clicks, which may select a part of an object or all of it."""
        return bool(self.points) and not (self.mask or self.box)


def compute_bounding_box(mask: Mask) -> Box:
    """Return the smallest `Box` that contains `mask`."""
    return Box.from_xywh(*mask.box)


def parse_prompt_spec(option: str, spec: str, id: int = 0) -> tuple[str, Prompt]:
    """Parse `spec`, `NAME@FRAME:PART+PART...`, into the name and a prompt with track id `id`.

    A part is a click `X,Y`, a negative click `notX,Y`, or one box `LEFT,TOP,RIGHT,BOTTOM`. `option`
    names the command-line option in errors.
    """
    name, _, frame_spec = spec.rpartition("@")
    return name.strip(), _parse_frame_prompt(f"{option} {spec}", name, frame_spec, id)


def _parse_frame_prompt(context: str, name: str, frame_spec: str, id: int) -> Prompt:
    """Parse `frame_spec`, `FRAME:PART+PART...`. `context` starts each error message."""

    def make_error(cause: str) -> UsageError:
        return UsageError(f"{context}: {cause}")

    if not name.strip() or not (match := re.fullmatch(r"(\d+):(.+)", frame_spec.strip())):
        raise make_error("write NAME@FRAME:X,Y for a click, or NAME@FRAME:LEFT,TOP,RIGHT,BOTTOM")
    box, points = None, []
    for text in match[2].replace(" ", "").split("+"):
        part = _PART_PATTERN.fullmatch(text)
        numbers = [float(number) for number in part[2].split(",")] if part else []
        if part and len(numbers) == 2:
            points.append(Point(numbers[0], numbers[1], inside=not part[1]))
        elif part and len(numbers) == 4 and not part[1] and box is None:
            box = Box(*numbers)
            if box.left >= box.right or box.top >= box.bottom:
                raise make_error("a box is LEFT,TOP,RIGHT,BOTTOM, with its top left corner first")
        else:
            raise make_error("join clicks X,Y, negative clicks notX,Y and at most one box with +")
    return Prompt(id, int(match[1]), box=box, points=tuple(points))


def parse_object_spec(option: str, spec: str, id: int) -> tuple[str, list[Prompt]]:
    """Parse `spec`, `NAME@FRAME:PARTS/FRAME:PARTS...`, into the name and prompts sorted by frame.

    `option`, `id` and the parts are as in `parse_prompt_spec`.
    """
    name, _, frame_specs = spec.rpartition("@")
    prompts = [
        _parse_frame_prompt(f"{option} {spec}", name, frame_spec, id)
        for frame_spec in frame_specs.split("/")
    ]
    prompts.sort(key=lambda prompt: prompt.frame)
    if len({prompt.frame for prompt in prompts}) < len(prompts):
        raise UsageError(f"{option} {spec}: names a frame twice; join its clicks with +")
    if not (prompts[0].box or any(point.inside for point in prompts[0].points)):
        raise UsageError(f"{option} {spec}: its first frame needs a box or a click on the object")
    return name.strip(), prompts


def validate_prompt_bounds(prompt: Prompt, width: int, height: int, context: str) -> None:
    """Raise `UsageError` if a click or the box of `prompt` is outside a `width` × `height` frame.

    `context` starts the error message.
    """
    outside: list[tuple[float, ...]]
    outside = [(x, y) for x, y, _ in prompt.points if not (0 <= x < width and 0 <= y < height)]
    box = prompt.box
    if box and not (min(box) >= 0 and box.right <= width and box.bottom <= height):
        outside.append(box)
    if outside:
        coordinates = ",".join(f"{number:g}" for number in outside[0])
        raise UsageError(
            f"{context}: {coordinates} is outside the frame, which is {width}×{height}"
        )
