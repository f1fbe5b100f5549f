"""`carq segment`: annotate videos."""

import json
import os
import re
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from carq_cli.cli.options import split_list
from carq_cli.cli.report import Reporter
from carq_cli.cli.terminal import print_notice
from carq_cli.errors import UsageError

EXAMPLES = """
carq segment walk.mp4
carq segment walk.mp4 --object camel@0:410,220
carq segment day1/*.mp4 --example fly@0:380,430,450,500
carq segment footage/ -o results --task mots --format cvat
carq segment walk.mp4 --labels boxes.xml
ffmpeg -i walk.mp4 -c copy -f matroska - | carq segment - --stream
"""


def run_segment(
    inputs: Annotated[
        list[Path],
        Argument(
            metavar="INPUT...",
            readable=False,
            help="Videos, images, directories of either, or - for a video on stdin.",
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Each input gets a directory here.")
    ] = Path("carq-out"),
    task: Annotated[
        str, Option(metavar="vis|vps|mots", help="Objects, the whole scene, or people and cars.")
    ] = "vis",
    formats: Annotated[
        list[str] | None,
        Option("--format", metavar="NAME", help="Also write this, as in carq export. Repeatable."),
    ] = None,
    model: Annotated[
        str, Option(help="A built-in name, run directory, checkpoint or hub name.")
    ] = "coco",
    refine: Annotated[bool, Option("--refine", help="Track objects with SAM 2.1. Slower.")] = False,
    fast: Annotated[bool, Option("--fast", help="Run faster, with lower accuracy.")] = False,
    classes: Annotated[str, Option(metavar="A,B", help="Keep only these classes.")] = "",
    objects: Annotated[
        list[str] | None,
        Option(
            "--object",
            metavar="SPEC",
            help="Track the object at CLASS@FRAME:X,Y or in CLASS@FRAME:LEFT,TOP,RIGHT,BOTTOM. "
            "Join clicks with + and frames with /, and write notX,Y for a negative click: "
            "camel@0:410,220/40:380,200+not300,100. Repeatable.",
        ),
    ] = None,
    labels: Annotated[
        str | None,
        Option(metavar="PATH", help="Propagate these masks, polygons, boxes or points."),
    ] = None,
    example: Annotated[
        list[str] | None,
        Option(
            metavar="SPEC",
            help="Find every object like this one, in all inputs. SPEC is as for --object, and "
            "is read in the first input. Repeatable.",
        ),
    ] = None,
    examples: Annotated[
        str | None,
        Option(metavar="PATH", help="Find every object like those in this result or these labels."),
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="P", help="The minimum score of an object, from 0 to 1.")
    ] = None,
    size: Annotated[
        int | None, Option(metavar="PX", help="The shorter side of the network's input.")
    ] = None,
    start: Annotated[str, Option(metavar="T", help="Begin at these seconds, or [HH:]MM:SS.")] = "0",
    end: Annotated[str | None, Option(metavar="T", help="Stop before this time.")] = None,
    stride: Annotated[int, Option(metavar="N", help="Annotate every Nth frame.")] = 1,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    precision: Annotated[
        str, Option(metavar="auto|fp32", help="fp32 is the slow reference, with no shortcuts.")
    ] = "auto",
    no_preview: Annotated[bool, Option("--no-preview", help="Leave out preview.mp4.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace earlier results. Edited ones are backed up.")
    ] = False,
    stream: Annotated[
        bool, Option("--stream", help="Print a line of JSON for each frame as it is done.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON per input.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="No progress and no table.")] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Distribute the inputs over this Ray cluster.")
    ] = None,
) -> None:
    """Annotate videos. Run the same command again to resume it."""
    from carq_cli import batch
    from carq_cli.media.pipe import is_pipe

    if stream and (ray or len(inputs) > 1):
        raise UsageError("--stream takes one input, and no --ray")
    reporter = Reporter(as_json, quiet)
    options: dict[str, Any] = {
        "formats": formats or (),
        "preview": not no_preview,
        "overwrite": overwrite,
        "device": device,
        "on_progress": None
        if quiet or (stream and sys.stdout.isatty())
        else reporter.show_progress,
        "on_outcome": reporter.show_outcome,
        "on_warning": reporter.show_warning,
        "task": task,
        "model": model,
        "refine": refine,
        "fast": fast,
        "classes": split_list(classes),
        "objects": objects or (),
        "labels": labels,
        "example": example or (),
        "examples": examples,
        "threshold": threshold,
        "size": size,
        "start": parse_seconds("--start", start),
        "end": None if end is None else parse_seconds("--end", end),
        "stride": stride,
        "precision": precision,
    }
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if stream:
            with closing(batch.stream(inputs[0], output, **options)) as lines:
                for line in lines:
                    print(json.dumps(line, separators=(",", ":")), flush=True)
        else:
            reporter.show_summary(batch.segment(inputs, output, ray=ray, **options))
    except BrokenPipeError:
        # Python flushes stdout as it exits, which would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(141) from None
    except (KeyboardInterrupt, SystemExit):
        reporter.close()
        if not all(map(is_pipe, inputs)):
            instruction = f"Run the command again{' without --overwrite' * overwrite}"
            print_notice(f"Stopped. {instruction} to resume.")
        raise
    finally:
        reporter.close()
    if reporter.has_failures:
        raise typer.Exit(1)


def parse_seconds(option: str, text: str) -> float:
    """Convert `text`, in seconds or `[HH:]MM:SS`, to seconds. `option` is named in errors."""
    if not re.fullmatch(r"(\d+:([0-5]?\d:)?[0-5]?\d(\.\d+)?|\d*\.?\d+s?)", text):
        raise UsageError(f"{option} takes seconds, MM:SS or HH:MM:SS, not {text}")
    parts = reversed(text.removesuffix("s").split(":"))
    return round(sum(float(part) * 60**exponent for exponent, part in enumerate(parts)), 9)
