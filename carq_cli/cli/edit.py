"""`carq edit`: correct a result."""

import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperCommand

from carq_cli.cli.terminal import escape_unprintable, print_notice
from carq_cli.errors import CarqError, UsageError
from carq_cli.storage.files import EDIT_JOURNALS_DIRECTORY

if TYPE_CHECKING:
    from carq_cli.annotations import Video
    from carq_cli.editing import Change, Result
    from carq_cli.editing.commands import EditCommand

EXAMPLES = """
carq edit carq-out/walk --rename horse=camel --merge 2,5 --delete 7
carq edit carq-out/walk --split 3@120 --delete 4@40-55
carq edit carq-out/walk --add kite@12:300,40,380,95
carq edit carq-out/walk --fix 1@48:410,220+not455,230
carq edit carq-out/walk --find 3
carq edit carq-out/walk --set 3@10-20:occluded=true
carq edit carq-out/walk --labels corrected.xml
carq edit carq-out/walk --undo
"""
_EDIT_OPTIONS = {
    *("rename", "merge", "split", "delete", "confirm", "add", "fix", "labels", "refine"),
    *("set_", "add_class", "class_color", "remove_class"),
    *("swap", "spread", "find", "raise_", "lower"),
}
_SLOW_PREVIEW_FRAME_COUNT = 1000
"""Above this, rewriting the preview is slow enough that the command explains the wait."""


class Command(TyperCommand):
    """Records the order of the options, which typer groups by name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args`, and store the parameter names in order in `ctx.meta["order"]`."""
        *_, order = self.make_parser(ctx).parse_args(list(args))
        ctx.meta["order"] = [parameter.name for parameter in order]
        return super().parse_args(ctx, args)


def _declare_option(metavar: str, help: str, *names: str) -> Any:
    """Return the typer declaration of a repeatable option that takes a value.

    `names` replaces the option name that typer derives from the parameter.
    """
    return Option(*names, metavar=metavar, help=help, show_default=False)


def _declare_flag(name: str, help: str) -> Any:
    """Return the typer declaration of a flag whose occurrences are counted."""
    return Option(name, count=True, metavar="", help=help, show_default=False)


OptionValues = list[str] | None


def edit(
    context: Context,
    result: Annotated[Path, Argument(help="A result directory, or its annotations.json.")],
    rename: Annotated[
        OptionValues,
        _declare_option("ID=CLASS", "Give a track a class, or rename one with OLDCLASS=NEWCLASS."),
    ] = None,
    merge: Annotated[
        OptionValues, _declare_option("A,B", "Merge tracks. The first keeps its id and class.")
    ] = None,
    split: Annotated[
        OptionValues, _declare_option("ID@FRAME", "Give a track a new id from this frame on.")
    ] = None,
    swap: Annotated[
        OptionValues, _declare_option("A,B@FRAME", "Exchange two tracks' ids from this frame on.")
    ] = None,
    delete: Annotated[
        OptionValues,
        _declare_option("ID", "Remove a track, or with ID@FIRST-LAST its masks in those frames."),
    ] = None,
    confirm: Annotated[
        OptionValues, _declare_option("ID@FRAME", "Mark a mask as correct, so that it is kept.")
    ] = None,
    add: Annotated[
        OptionValues,
        _declare_option(
            "SPEC",
            "Track a new object at CLASS@FRAME:X,Y or in CLASS@FRAME:LEFT,TOP,RIGHT,BOTTOM. "
            "Join more clicks with +, and write notX,Y for a negative click.",
        ),
    ] = None,
    fix: Annotated[
        OptionValues,
        _declare_option(
            "ID@FRAME:POINTS",
            "Redraw a mask from a box, or correct it with clicks, and propagate it.",
        ),
    ] = None,
    spread: Annotated[
        OptionValues,
        _declare_option(
            "ID@FRAME", "Propagate a mask, or with ID@FRAME:FIRST-LAST redraw that range from it."
        ),
    ] = None,
    find: Annotated[
        OptionValues, _declare_option("ID", "Add the other objects that look like this track.")
    ] = None,
    raise_: Annotated[
        OptionValues, _declare_option("ID", "Put a track above those that it overlaps.", "--raise")
    ] = None,
    lower: Annotated[
        OptionValues, _declare_option("ID", "Put a track beneath those that it overlaps.")
    ] = None,
    set_: Annotated[
        OptionValues,
        Option(
            "--set",
            metavar="ID:KEY=VALUE",
            help="Set an attribute of a track, or with ID@FIRST-LAST of those frames. "
            "An empty VALUE unsets it.",
            show_default=False,
        ),
    ] = None,
    add_class: Annotated[OptionValues, _declare_option("CLASS", "Add a class.")] = None,
    class_color: Annotated[
        OptionValues, _declare_option("CLASS=#RRGGBB", "Give a class a color.")
    ] = None,
    remove_class: Annotated[
        OptionValues, _declare_option("CLASS", "Remove a class that no track has.")
    ] = None,
    labels: Annotated[
        OptionValues, _declare_option("PATH", "Apply frames that were corrected elsewhere.")
    ] = None,
    refine: Annotated[
        int, _declare_flag("--refine", "Redraw all masks, keeping ids and names.")
    ] = 0,
    undo: Annotated[int, _declare_flag("--undo", "Undo the last step.")] = 0,
    redo: Annotated[int, _declare_flag("--redo", "Redo the last undone step.")] = 0,
    footage: Annotated[
        Path | None, Option(metavar="PATH", help="The video or frames, if they have moved.")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
) -> None:
    """Correct a result. Options can be repeated, apply in order, and are one step for --undo."""
    from carq_cli.cli.edit_options import parse_edit_option
    from carq_cli.editing import Result

    order = context.meta["order"]
    values = {name: iter(context.params[name] or ()) for name in _EDIT_OPTIONS - {"refine"}}
    options = [(n, "" if n == "refine" else next(values[n])) for n in order if n in _EDIT_OPTIONS]
    options = [(name.strip("_").replace("_", "-"), value) for name, value in options]
    actions = [name for name in order if name in ("undo", "redo")]
    if bool(options) == bool(actions):
        raise UsageError("give edits, such as --rename 1=dog, or else --undo or --redo")
    commands = [parse_edit_option(option, value) for option, value in options]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with Result(result, footage=footage, on_warning=cache(print_notice)) as editor:
        label = " ".join(f"--{option} {value}".strip() for option, value in options)
        lines = _apply_commands(editor, label, commands, device) if commands else []
        for line in lines or _step_history(editor, actions):
            print(escape_unprintable(line), flush=True)
        if len(editor.video.frames) > _SLOW_PREVIEW_FRAME_COUNT:
            print_notice("Saved. Updating the result's other files, if it has any.")


def _apply_commands(
    result: "Result", label: str, commands: "list[EditCommand]", device: str
) -> list[str]:
    """Apply `commands` to `result` as one undo step named `label`. Return the lines to print."""
    from carq_cli.editing import Spreader

    commands = [command.load_inputs(result) for command in commands]
    journal_directory = result.directory / EDIT_JOURNALS_DIRECTORY
    with ExitStack() as stack:
        spreader = Spreader(None, _create_progress_callback(stack), device, journal_directory)
        spreader.remove_abandoned_journals()

        def apply_all(video: "Video") -> "Video":
            """Return `video` with each of `commands` applied in order."""
            for command in commands:
                video = command.apply_to(video, spreader)
            return video

        try:
            change = result.apply(label, apply_all)
        except (KeyboardInterrupt, SystemExit):
            stack.close()
            if spreader.has_journals:
                print_notice("Stopped. Run the command again to resume.")
            raise
    spreader.remove_journals()
    lines = [*_describe_changed_classes(change), *_describe_changed_tracks(change, result.video)]
    return lines or ["nothing changed"]


def _step_history(result: "Result", actions: list[str]) -> Iterator[str]:
    """Perform `actions`, each "undo" or "redo", on `result`. Yield a line to print for each."""
    undo_count, redo_count = len(result.undoable), len(result.redoable)
    for action in actions:  # Check first, so that one action too many changes nothing.
        step = -1 if action == "undo" else 1
        undo_count, redo_count = undo_count + step, redo_count - step
        if min(undo_count, redo_count) < 0:
            raise CarqError(
                f"{result.directory}: there is nothing{' more' * (len(actions) > 1)} to {action}"
            )
    for action in actions:
        yield f"undone: {result.undo()}" if action == "undo" else f"redone: {result.redo()}"


def _create_progress_callback(stack: ExitStack) -> Callable[[int, int], None]:
    """Return a callback that shows a progress bar from its first call until `stack` closes."""
    from carq_cli.progress import create_progress_bar

    get_bar = cache(lambda: stack.enter_context(create_progress_bar(unit="frame", leave=False)))

    def report_progress(done: int, total: int) -> None:
        get_bar().total = total
        get_bar().update(done - get_bar().n)

    return report_progress


def _describe_changed_classes(change: "Change") -> Iterator[str]:
    """Yield a line of text for each class that `change` affects, unless its tracks show it."""
    used_ids = {t.category_id for pair in change.tracks.values() for t in pair if t}
    for id, (old, new) in change.categories.items():
        if new and new.color != (old and old.color):
            yield f"class {new.name}: color {new.color or 'removed'}"
        elif id not in used_ids and new and (not old or old.name != new.name):
            yield f"class {new.name}: {f'renamed from {old.name}' if old else 'new'}"
        elif id not in used_ids and old and not new:
            yield f"class {old.name}: removed"


def _describe_changed_tracks(change: "Change", video: "Video") -> list[str]:
    """Return a line of text for each track in `change`. `video` is the state after the change."""
    from carq_cli.editing import summarise

    summaries = summarise(video, change.track_ids)
    redrawn_counts = Counter(
        id for pairs in change.frames.values() for id, (a, b) in pairs.items() if a.mask != b.mask
    )
    lines, created_ids = [], set(change.created)
    for id in sorted(change.track_ids):
        if id not in summaries:
            lines.append(f"track {id}: removed")
            continue
        runs, is_new = summaries[id].runs, id in created_ids
        frame_range = (
            f"frames {runs[0][0]}-{runs[-1][1]}" if runs else "wholly covered by other tracks"
        )
        count = redrawn_counts[id]
        changed = f", {count} of its masks changed" if count and not is_new else ""
        lines.append(f"track {id}: {'new, ' * is_new}{summaries[id].name}, {frame_range}{changed}")
    return lines
