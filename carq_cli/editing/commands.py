"""Edits as command objects. `carq edit` parses its options into them, and the page sends them.

In JSON, a command is an object with its fields and its class name under the key `type`.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

from msgspec import Meta, Struct, structs

from carq_cli.annotations import Video
from carq_cli.editing.attribute_edits import set_attribute
from carq_cli.editing.class_edits import add_class, remove_class, set_class_color
from carq_cli.editing.finding import find_similar
from carq_cli.editing.label_edits import apply_labels
from carq_cli.editing.label_import import read_labels
from carq_cli.editing.layer_edits import lower_track, raise_track
from carq_cli.editing.lookup import get_next_track_id
from carq_cli.editing.prompt_edits import add, check_prompt, fix
from carq_cli.editing.refining import refine
from carq_cli.editing.result import Result
from carq_cli.editing.spreader import Spreader
from carq_cli.editing.spreading import spread_mask
from carq_cli.editing.track_edits import confirm, delete, merge, rename, split, swap_tracks
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.labels.rle import from_counts
from carq_cli.mask import Mask
from carq_cli.prompts import Prompt


class EditCommand(Struct, tag=True, forbid_unknown_fields=True):
    """One edit and its arguments. Call `apply_to` on the command that `load_inputs` returns."""

    def load_inputs(self, result: Result) -> Self:
        """Return this command with its inputs read and validated against `result`.

        This is separate from `apply_to` so that bad input fails before a slow earlier edit runs.
        """
        return self

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Return the edited `video`. Without `spreader`, no mask is drawn or propagated."""
        raise NotImplementedError


class Rename(EditCommand):
    id: int
    name: str

    def __str__(self) -> str:
        return f"Renamed object {self.id} to {self.name}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Give track `id` of `video` the class `name`."""
        return rename(video, self.id, self.name)


class RenameClass(EditCommand):
    old_name: str
    name: str

    def __str__(self) -> str:
        return f"Renamed every {self.old_name} to {self.name}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Give every track of class `old_name` in `video` the class `name`."""
        return rename(video, self.old_name, self.name)


class AddClass(EditCommand):
    name: str
    color: str | None = None

    def __str__(self) -> str:
        return f"Added the class {self.name}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Add the class `name`, with `color`, to `video`."""
        return add_class(video, self.name, self.color)


class SetClassColor(EditCommand):
    name: str
    color: str | None = None

    def __str__(self) -> str:
        return f"Changed the color of {self.name}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Give the class `name` of `video` the `color`; None removes its color."""
        return set_class_color(video, self.name, self.color)


class RemoveClass(EditCommand):
    name: str

    def __str__(self) -> str:
        return f"Removed the class {self.name}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Remove the unused class `name` from `video`."""
        return remove_class(video, self.name)


class SetAttribute(EditCommand):
    id: int
    key: str
    value: str
    first: int | None = None
    last: int | None = None

    def __str__(self) -> str:
        action = f"Set {self.key} to {self.value}" if self.value else f"Unset {self.key}"
        return f"{action} for object {self.id}{_describe_bounds(self.first, self.last)}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Set `key` to `value` in track `id` of `video`, from index `first` to `last`."""
        return set_attribute(video, self.id, self.key, self.value, self.first, self.last)


class Merge(EditCommand):
    id: int
    other_ids: list[int]

    def __str__(self) -> str:
        return f"Merged object {', '.join(map(str, self.other_ids))} into {self.id}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Merge the tracks `other_ids` of `video` into track `id`."""
        return merge(video, self.id, *self.other_ids)


class Split(EditCommand):
    id: int
    frame: int

    def __str__(self) -> str:
        return f"Split object {self.id} at frame {self.frame}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Give track `id` of `video` a new id from index `frame` on."""
        return split(video, self.id, self.frame)


class Confirm(EditCommand):
    id: int
    frame: int

    def __str__(self) -> str:
        return f"Confirmed object {self.id} in frame {self.frame}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Confirm track `id` of `video` at index `frame`."""
        return confirm(video, self.id, self.frame)


class Delete(EditCommand):
    id: int
    first: int | None = None
    last: int | None = None

    def __str__(self) -> str:
        return f"Deleted object {self.id}{_describe_bounds(self.first, self.last)}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Delete track `id` of `video` from index `first` to `last`; None is unbounded."""
        return delete(video, self.id, self.first, self.last)


class Add(EditCommand):
    name: str
    prompts: Annotated[list[Prompt], Meta(min_length=1)]

    def __str__(self) -> str:
        return f"Added {self.name} in frame {self.prompts[0].frame}"

    def load_inputs(self, result: Result) -> Self:
        """Return this command with `prompts` validated against `result`."""
        prompts = [_validate_prompt(result.video, prompt) for prompt in self.prompts]
        return structs.replace(self, prompts=prompts)

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Add a track to `video` from the first of `prompts`, and correct it with the others."""
        id = get_next_track_id(video)
        video = add(video, self.name, self.prompts[0], spreader)
        for prompt in self.prompts[1:]:
            video = fix(video, replace(prompt, id=id), spreader)
        return video


class Fix(EditCommand):
    prompt: Prompt

    def __str__(self) -> str:
        return f"Fixed object {self.prompt.id} in frame {self.prompt.frame}"

    def load_inputs(self, result: Result) -> Self:
        """Return this command with `prompt` validated against `result`."""
        return structs.replace(self, prompt=_validate_prompt(result.video, self.prompt))

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Correct track `prompt.id` of `video` with `prompt`."""
        return fix(video, self.prompt, spreader)


class SetMask(EditCommand):
    id: int | None
    """The track to change, or None for a new track of class `name`."""
    frame: int
    counts: str | list[int] | None
    """The whole mask as COCO RLE. None or an empty mask confirms that the object is absent."""
    name: str = ""

    def __str__(self) -> str:
        subject = self.name if self.id is None else f"object {self.id}"
        return f"Painted {subject} in frame {self.frame}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Set and confirm the mask in `frame` of `video`. No other frame changes."""
        prompt = Prompt(self.id or 0, self.frame, _decode_mask(video, self.counts))
        return add(video, self.name, prompt, None) if self.id is None else fix(video, prompt, None)


class Spread(EditCommand):
    id: int
    frame: int
    first: int | None = None
    last: int | None = None

    def __str__(self) -> str:
        return f"Spread object {self.id} from frame {self.frame}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Propagate the mask of track `id` at index `frame` with `spreader`, which is required."""
        if spreader is None:
            raise CarqError(f"{video.name}: a spread needs a spreader")
        return spread_mask(video, self.id, self.frame, spreader, self.first, self.last)


class Find(EditCommand):
    id: int

    def __str__(self) -> str:
        return f"Found the objects like object {self.id}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Add the objects that look like track `id` of `video`. `spreader` is required."""
        if spreader is None:
            raise CarqError(f"{video.name}: a search needs a spreader")
        return find_similar(video, self.id, spreader)


class Swap(EditCommand):
    id: int
    other_id: int
    frame: int

    def __str__(self) -> str:
        return f"Swapped objects {self.id} and {self.other_id} from frame {self.frame}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Exchange the masks of tracks `id` and `other_id` of `video` from index `frame` on."""
        return swap_tracks(video, self.id, self.other_id, self.frame)


class Raise(EditCommand):
    id: int

    def __str__(self) -> str:
        return f"Raised object {self.id}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Put track `id` of `video` above all others."""
        return raise_track(video, self.id)


class Lower(EditCommand):
    id: int

    def __str__(self) -> str:
        return f"Lowered object {self.id}"

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Put track `id` of `video` beneath all others."""
        return lower_track(video, self.id)


class Batch(EditCommand):
    commands: "Annotated[list[JsonCommand], Meta(min_length=1)]"

    def __str__(self) -> str:
        other_count = len(self.commands) - 1
        suffix = f", and {other_count} more edit{'s' * (other_count > 1)}" if other_count else ""
        return f"{self.commands[0]}{suffix}"

    def load_inputs(self, result: Result) -> Self:
        """Return this command with the inputs of each of `commands` loaded."""
        return structs.replace(self, commands=[each.load_inputs(result) for each in self.commands])

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Apply each of `commands` to `video` in order."""
        for command in self.commands:
            video = command.apply_to(video, spreader)
        return video


JsonCommand = (
    Rename
    | RenameClass
    | Merge
    | Split
    | Confirm
    | Delete
    | Add
    | Fix
    | SetMask
    | Spread
    | Find
    | Swap
    | Raise
    | Lower
    | Batch
    | AddClass
    | SetClassColor
    | RemoveClass
    | SetAttribute
)
"""The commands that can be decoded from JSON. None of them takes a path."""


class ApplyLabels(EditCommand):
    path: Path
    on_warning: WarningCallback
    labels: Video | None = None

    def load_inputs(self, result: Result) -> Self:
        """Return this command with `labels` read from `path` and paired with `result`."""
        changes = result.iter_changes_since_export()
        labels = read_labels(self.path, result.video, self.on_warning, result.exports, changes)
        return structs.replace(self, labels=labels)

    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Apply `labels` to `video`."""
        assert self.labels is not None, "load_inputs reads the labels"
        return apply_labels(video, self.labels, spreader)


class Refine(EditCommand):
    def apply_to(self, video: Video, spreader: Spreader | None) -> Video:
        """Redraw the unconfirmed masks of `video` with `spreader`, which is required."""
        assert spreader is not None
        return refine(video, spreader)


def _describe_bounds(first: int | None, last: int | None) -> str:
    """Return a phrase, with a leading space, for the frame indices that are not None."""
    bounds = {"in": first} if first == last else {"from": first, "up to": last}
    return "".join(f" {word} frame {frame}" for word, frame in bounds.items() if frame is not None)


def _validate_prompt(video: Video, prompt: Prompt) -> Prompt:
    """Return `prompt` with a validated mask. Raise `CarqError` if it does not fit `video`.

    An empty mask becomes None.
    """
    check_prompt(video, prompt)
    mask = _decode_mask(video, prompt.mask.counts if prompt.mask else None)
    return Prompt(prompt.id, prompt.frame, mask, prompt.box, prompt.points)


def _decode_mask(video: Video, counts: str | list[int] | None) -> Mask | None:
    """Return the mask for the RLE `counts`, or None if it is empty.

    Raise `CarqError` if `counts` does not describe a frame of `video`.
    """
    try:
        return None if counts is None else from_counts(counts, video.height, video.width)
    except ValueError as error:
        raise CarqError(f"{video.name}: {error}") from error
