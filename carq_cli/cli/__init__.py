"""The `carq` command. Subcommands import what they need when they run, so it starts quickly."""

import gc
import sys
from collections.abc import Callable
from textwrap import indent
from typing import Annotated

import typer

from carq_cli.cli import edit, eval, export, info, review, segment, train
from carq_cli.cli.terminal import print_error
from carq_cli.errors import CarqError, UsageError

EXAMPLES = """
carq segment walk.mp4
carq export carq-out/walk --to yolo
carq segment --help
"""


def _format_epilog(examples: str) -> str:
    """Format `examples` for `--help`. The leading backspace stops Click from wrapping them."""
    return "\b\nExamples:\n" + indent(examples.strip(), "  ")


app = typer.Typer(
    help="Annotate video with a mask, a class and a stable id for every object in every frame.",
    epilog=_format_epilog(EXAMPLES),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "segment": segment.run_segment,
    "info": info.run_info,
    "review": review.run_review,
    "edit": edit.edit,
    "export": export.run_export,
    "train": train.run_train,
    "eval": eval.run_eval,
}
for name, command in _COMMANDS.items():
    module_globals = vars(sys.modules[command.__module__])
    app.command(
        name,
        cls=module_globals.get("Command"),
        epilog=_format_epilog(module_globals.get("EXAMPLES", "")),
    )(command)


def _print_version(is_requested: bool) -> None:
    """Print carq's version and exit, if `is_requested`."""
    if is_requested:
        from importlib.metadata import version

        print(f"carq {version('carq-cli')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line in `sys.argv`, and print a `CarqError` or `OSError` as one line."""
    # A pipe's encoding may lack the letters of a class's or a file's name.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # PyTorch creates a million long-lived objects. Garbage collection over them takes a second,
    # half of it while importing and half at exit.
    gc.set_threshold(20_000)
    try:
        app(prog_name="carq")
    except (CarqError, OSError) as error:
        print_error(error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    finally:
        # Triton, which PyTorch's optimisers import, reports its objects as leaked unless the
        # collector frees them at exit.
        if "triton" not in sys.modules:
            gc.freeze()
