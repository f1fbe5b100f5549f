"""`carq export`: annotations to another format, or a model to ONNX."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from carq_cli.cli.options import split_list
from carq_cli.cli.terminal import escape_unprintable, print_notice
from carq_cli.errors import UsageError
from carq_cli.formats import TRAINING_SET_FORMATS, WRITERS
from carq_cli.storage.files import check_output_path

EXAMPLES = """
carq export carq-out --to yolo --stride 10 --val 0.2 -o dataset
carq export carq-out/walk carq-out/run --to coco --classes person
carq export carq-out/walk --to cvat
carq export carq-out --to csv -o tracks.csv
carq export carq-out/walk --to redacted --classes person -o blurred.mp4
carq export task.zip --to coco-video --footage walk.mp4 -o corrected.json
carq export coco --to onnx
"""


def run_export(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Results, directories of results, or labels from another tool. For onnx, a model.",
            show_default=False,
        ),
    ],
    to: Annotated[str, Option(metavar="NAME", help=f"{', '.join(WRITERS)} or onnx.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A directory or a file.", show_default="carq-export/<video>"),
    ] = None,
    classes: Annotated[
        str, Option(metavar="A,B", help="Keep only these classes, numbered in this order.")
    ] = "",
    class_map: Annotated[
        Path | None,
        Option(metavar="FILE", help="A classes.txt or data.yaml that fixes class names and ids."),
    ] = None,
    min_score: Annotated[
        float | None,
        Option("--min-score", "--threshold", metavar="P", help="Drop tracks with a lower score."),
    ] = None,
    min_length: Annotated[
        int, Option(metavar="N", help="Drop tracks that are seen in fewer frames.")
    ] = 0,
    stride: Annotated[
        int, Option(metavar="N", help="Keep every Nth frame, and all with a corrected mask.")
    ] = 1,
    val: Annotated[
        float | None,
        Option(
            metavar="PART",
            help=f"For {', '.join(TRAINING_SET_FORMATS)}: the validation fraction, such as 0.2.",
        ),
    ] = None,
    drop_duplicates: Annotated[
        bool,
        Option(
            "--drop-duplicates",
            help="For a training set: omit frames that barely differ from the last one kept.",
        ),
    ] = False,
    class_name: Annotated[
        str | None,
        Option("--class", metavar="NAME", help="The class of label PNGs or MOT boxes."),
    ] = None,
    footage: Annotated[
        Path | None,
        Option(help="The video or frames, if they have moved or SOURCE does not name them."),
    ] = None,
    frame: Annotated[
        str | None,
        Option(metavar="WxH", help="For onnx: the footage's size.", show_default="854x480"),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace files that were edited, or that others wrote.")
    ] = False,
) -> None:
    """Make a training set, a table or a redacted video, or convert annotations or a model."""
    check_output_path(output)
    if to not in [*WRITERS, "onnx"]:
        raise UsageError(f"there is no format {to!r}; choose from {', '.join(WRITERS)}, onnx")
    if to == "onnx":
        if (
            classes
            or class_map
            or min_score is not None
            or min_length
            or stride != 1
            or drop_duplicates
        ):
            raise UsageError("filters are for annotations, not for --to onnx")
        if footage or class_name or val is not None or len(sources) > 1:
            raise UsageError("--to onnx takes one model, and no --footage, --class or --val")
        if not (size := re.fullmatch(r"([1-9]\d{1,3})[x×]([1-9]\d{1,3})", frame or "854x480")):
            raise UsageError("--frame must be a width and a height, such as 1920x1080")
        from carq_cli.deploy.onnx import export_model

        written = export_model(sources[0], output, int(size[2]), int(size[1]), overwrite)
    else:
        if frame:
            raise UsageError("--frame is for --to onnx")
        from carq_cli.api import export

        written = export(
            sources,
            to,
            output,
            classes=split_list(classes),
            class_map=class_map,
            min_score=min_score,
            min_length=min_length,
            stride=stride,
            val=val,
            drop_duplicates=drop_duplicates,
            class_name=class_name,
            footage=footage,
            overwrite=overwrite,
            on_warning=cache(print_notice),
        )
    print(escape_unprintable(written))
