"""`carq info`: a result's tracks and doubts, or a model's classes."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from carq_cli.cli.terminal import escape_unprintable, print_table

if TYPE_CHECKING:
    from carq_cli.annotations import Video

EXAMPLES = """
carq info carq-out/walk
carq info carq-out/walk --json
carq info coco
"""
MAX_LISTED_GAPS = 3


def run_info(
    source: Annotated[
        str,
        Argument(
            metavar="RESULT|MODEL",
            help="Annotations that carq export reads, or a model that carq segment takes.",
        ),
    ],
    top: Annotated[int, Option(metavar="N", min=0, help="The number of doubts to list.")] = 20,
    as_json: Annotated[
        bool, Option("--json", help="Print a line of JSON for the model, or for each video.")
    ] = False,
) -> None:
    """List a result's tracks and its likely errors, or a model's classes."""
    if _is_model(source):
        _print_model_classes(source, as_json)
        return
    from carq_cli import formats

    for video in formats.read(Path(source)):
        report = _build_report(replace(video, frames=list(video.frames)))
        if as_json:
            print(json.dumps(report))
        else:
            _print_report(report, top)


def _is_model(source: str) -> bool:
    """Return whether `source` names a model, as opposed to annotations."""
    path = Path(source)
    if path.is_dir():
        model_files = "model.safetensors", "config.json", "run.json"
        return any((path / name).exists() for name in model_files)
    if path.suffix in (".safetensors", ".pkl") or path.exists():
        return path.suffix in (".safetensors", ".pkl")
    # A Hugging Face name has one slash, and its first part is not a local directory.
    is_hub_name = len(path.parts) == 2 and not (path.is_absolute() or path.parent.exists())
    return source in ("coco", "r50", "swin-l", "small") or is_hub_name


def _print_model_classes(model: str, as_json: bool) -> None:
    """Print the classes of `model` as a table or JSON, or a note if it has an open vocabulary."""
    from carq_cli.checkpoints.load import read_model_categories

    classes = read_model_categories(model) or ()
    if as_json:
        print(json.dumps({"model": model, "classes": [each.to_dict() for each in classes]}))
    elif not classes:
        print(f"{model}: finds whatever --classes names")
    else:
        rows = [(c.id, c.name, "thing" if c.isthing else "stuff") for c in classes]
        print_table(["id", "class", "kind"], rows, f"{model}: {len(classes)} classes")


def _build_report(video: "Video") -> dict[str, Any]:
    """Return the size, tracks and doubts of `video`, as `--json` prints them."""
    from carq_cli.editing import doubts, summarise

    tracks = [
        {
            "id": track.id,
            "class": track.name,
            "first": track.runs[0][0] if track.runs else None,
            "last": track.runs[-1][1] if track.runs else None,
            "frames": track.frames,
            "gaps": track.gaps,
            "score": track.score,
            "confirmed": track.confirmed,
        }
        for track in summarise(video).values()
    ]
    return {
        "name": video.name,
        "width": video.width,
        "height": video.height,
        "frames": len(video.frames),
        "incomplete": video.incomplete,
        "tracks": tracks,
        "doubts": [vars(doubt) for doubt in doubts(video)],
    }


def _print_report(report: dict[str, Any], top: int) -> None:
    """Print a table of the tracks in `report`, and one of its `top` most severe doubts."""
    tracks, doubts = report["tracks"], report["doubts"]
    title = "{name}: {frames} frames of {width}×{height}".format(**report)
    title += f", {len(tracks)} track{'s' * (len(tracks) != 1)}"
    title += f"; incomplete: {report['incomplete']}" * bool(report["incomplete"])
    if not tracks:
        print(escape_unprintable(title))
        return
    header = ["id", "class", "first", "last", "frames", "gaps", "score", "confirmed"]
    formatted = (
        {key: "" if value is None else value for key, value in track.items()}
        | {"gaps": _format_gaps(track["gaps"]), "score": f"{track['score']:.2f}"}
        | {"confirmed": len(track["confirmed"]) or ""}
        for track in tracks
    )
    print_table(header, ([track[key] for key in header] for track in formatted), title)
    if not doubts:
        print("Nothing looks doubtful.")
    elif top:
        count_suffix = f" ({top} of {len(doubts)})" * (top < len(doubts))
        rows = [[doubt[key] for key in ("frame", "id", "kind", "text")] for doubt in doubts[:top]]
        title = f"Most likely to be wrong, worst first{count_suffix}"
        print_table(["frame", "id", "kind", "doubt"], rows, title)
        print("carq edit --confirm ID@FRAME dismisses a doubt.")


def _format_gaps(gaps: list[tuple[int, int]]) -> str:
    """Format the first few `gaps` as frame ranges, followed by the count of the rest."""
    formatted = [
        f"{first}-{last}" if first < last else str(first) for first, last in gaps[:MAX_LISTED_GAPS]
    ]
    return ", ".join(formatted) + f" and {len(gaps) - MAX_LISTED_GAPS} more" * (
        len(gaps) > MAX_LISTED_GAPS
    )
