"""`carq eval`: score a model, or existing predictions, on a dataset."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from carq_cli.cli.options import split_list
from carq_cli.cli.scores import print_report
from carq_cli.cli.terminal import escape_unprintable, print_notice
from carq_cli.errors import CarqError, UsageError
from carq_cli.storage.files import check_output_path

if TYPE_CHECKING:
    from carq_cli.annotations import Video
    from carq_cli.datasets import Dataset
    from carq_cli.settings import Settings

EXAMPLES = """
carq eval --dataset davis --root DAVIS
carq eval --dataset davis --root DAVIS --first-frame masks
carq eval --dataset kitti-mots --sequences 0002,0013 --results results --json
carq eval --dataset corrected.json --model runs/mine
"""


def run_eval(
    dataset: Annotated[
        str,
        Option(
            metavar="NAME|FILE",
            help="ovis, ytvis2019, ytvis2021, cityscapes-vps, vipseg, kitti-mots, mots20, davis, "
            "mot15, synthetic, or your own annotations.",
        ),
    ],
    root: Annotated[
        Path | None, Option(metavar="DIR", help="The dataset's directory; for a file, its frames.")
    ] = None,
    split: Annotated[str, Option(metavar="train|val|test", help="The part to score.")] = "val",
    sequences: Annotated[str, Option(metavar="A,B", help="Only these videos.")] = "",
    model: Annotated[
        str | None, Option(help="As for carq segment. Without it or --results, coco.")
    ] = None,
    results: Annotated[
        Path | None, Option(metavar="PATH", help="Score these predictions instead of a model's.")
    ] = None,
    task: Annotated[
        str | None,
        Option(
            metavar="vis|vps|mots", help="By default the dataset's; for synthetic, the model's."
        ),
    ] = None,
    first_frame: Annotated[
        str | None,
        Option(
            metavar="masks|boxes|clicks",
            help="Track each object from this prompt in its first frame, and score by DAVIS's "
            "semi-supervised protocol.",
        ),
    ] = None,
    refine: Annotated[bool, Option("--refine", help="As for carq segment.")] = False,
    fast: Annotated[bool, Option("--fast", help="As for carq segment.")] = False,
    size: Annotated[int | None, Option(metavar="PX", help="As for carq segment.")] = None,
    threshold: Annotated[float | None, Option(metavar="P", help="As for carq segment.")] = None,
    precision: Annotated[str, Option(metavar="auto|fp32", help="As for carq segment.")] = "auto",
    device: Annotated[str, Option(help="As for carq segment.")] = "auto",
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Keep the predictions or submission here."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace existing output files.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON: percent, unrounded.")] = False,
) -> None:
    """Score a model, or existing predictions, on a dataset."""
    from carq_cli.settings import Settings

    options: dict[str, Any] = {"refine": refine, "fast": fast, "size": size}
    options |= {"threshold": threshold, "precision": precision, "model": model or "coco"}
    if results and (model or Settings(**options) != Settings()):
        raise UsageError("--results runs no model, so it takes neither --model nor its settings")
    Settings(task or "vis", **options)  # type: ignore[arg-type]  # fail before reading data
    if first_frame not in (None, "masks", "boxes", "clicks"):
        raise UsageError("--first-frame must be masks, boxes or clicks")
    if first_frame and (task or Settings(**options) != Settings(precision=precision)):
        raise UsageError(
            "--first-frame runs no detector, so of its settings takes only --precision"
        )
    check_output_path(output)

    from carq_cli import datasets, evaluation
    from carq_cli.evaluation.inference import infer_model_task, orient_to_frames
    from carq_cli.evaluation.prediction_cache import check_output_directory, save_predictions
    from carq_cli.evaluation.submission import write_submission

    if dataset == "synthetic" and model and not task:
        task = infer_model_task(model)
    names = split_list(sequences)
    data = datasets.load(dataset, root, split, names, task, bool(first_frame))  # type: ignore[arg-type]
    if first_frame:
        data = evaluation.semi_supervised.adapt_dataset(data)
    if results:
        data = evaluation.adapt_to_image_results(data, results)
    archive = None
    if not data.is_labelled:
        archive = (output or Path("carq-out")) / f"{data.name}-{data.split}.zip"
        print_notice(
            f"The labels of {data.name}'s {data.split} split are withheld, so there will be no "
            f"scores. Writing {archive} for the benchmark's server."
        )
    elif results and output:
        raise UsageError("-o keeps a model's predictions; with --results there is nothing to keep")
    for notice in data.warnings:
        print_notice(f"Note: {notice}.")
    if output and not results:
        check_output_directory(data, output, overwrite)
    if archive and archive.exists() and not overwrite:
        raise CarqError(f"{archive}: exists; give another -o, or --overwrite")

    if not (results or data.is_benchmark):
        data = orient_to_frames(data)
    if results:
        predictions = evaluation.read_results(data, results)
    elif first_frame:
        predictions = _predict_from_first_frame(data, first_frame, Settings(**options), device)
    else:
        predictions = _predict_with_detector(data, Settings(task or data.task, **options), device)  # type: ignore[arg-type]
    if output and not results:
        predictions = save_predictions(predictions, output)
    summary = {
        "dataset": data.name,
        "split": data.split,
        "task": data.task,
        "videos": len(data.videos),
    } | ({"first_frame": first_frame} if first_frame else {})
    if archive:
        write_submission(data, predictions, archive)
        print(
            json.dumps(summary | {"submission": str(archive)})
            if as_json
            else escape_unprintable(archive)
        )
        return
    report = evaluation.score(data, predictions, bool(first_frame))
    if results:
        _warn_unmapped_classes(report.unmapped, "The results have")
    if as_json:
        print(json.dumps(summary | report.to_json()))
    else:
        print_report(data, report)


def _predict_with_detector(data: "Dataset", settings: "Settings", device: str) -> Iterator["Video"]:
    """Yield the prediction of `settings.model` for each video of `data`."""
    from carq_cli.evaluation.inference import build_settings, check_frames_exist, predict_videos
    from carq_cli.evaluation.normalization import find_unmapped_classes

    check_frames_exist(data)  # before the seconds that torch takes to import

    from carq_cli.checkpoints.load import read_model_categories
    from carq_cli.stream.annotator import Annotator

    settings = build_settings(data, read_model_categories(settings.model), settings)
    annotator = Annotator(settings, device)
    _warn_unmapped_classes(find_unmapped_classes(data, annotator.categories), "The model has")
    with _show_progress(data) as progress:
        yield from predict_videos(data, annotator, progress)


def _predict_from_first_frame(
    data: "Dataset", prompt_type: str, settings: "Settings", device: str
) -> Iterator["Video"]:
    """Yield each video of `data`, propagated from first-frame prompts of `prompt_type`."""
    from carq_cli.evaluation import semi_supervised

    with _show_progress(data) as progress:
        yield from semi_supervised.predict_videos(data, prompt_type, settings, device, progress)


@contextmanager
def _show_progress(data: "Dataset") -> Iterator[Callable[[int], object]]:
    """Show a progress bar over `data`, and yield a callback that takes the frames done."""
    from carq_cli.progress import create_progress_bar

    with create_progress_bar(
        total=sum(len(video.frames) for video in data.videos), unit="frame"
    ) as bar:
        yield lambda done: bar.update(done - bar.n)


def _warn_unmapped_classes(names: Iterable[str], subject: str) -> None:
    """Print to stderr that `subject` has no class for `names`. Print nothing if there are none."""
    if class_list := ", ".join(names):
        print_notice(f"{subject} no class for these, which count as missed: {class_list}")
