"""`carq train`: train or fine-tune a model."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from carq_cli.cli.scores import print_scores
from carq_cli.cli.terminal import escape_unprintable

EXAMPLES = """
carq train --task vis --dataset carq-out/zoo -o runs/zoo
carq train --task vis --dataset my-dataset --keep-classes
carq segment walk.mp4 --model runs/zoo
carq train --task mots --dataset synthetic
"""


def run_train(
    task: Annotated[
        Literal["vis", "vps", "mots"] | None, Option(help="The task to train for.")
    ] = None,
    dataset: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="A dataset's name, `synthetic`, or your own labels: a result, a file or a set. "
            "By default the paper's for the task: ovis, cityscapes-vps or kitti-mots.",
        ),
    ] = None,
    root: Annotated[Path | None, Option(help="The dataset's directory.")] = None,
    model: Annotated[
        str | None,
        Option(
            help="The initial model: coco, dinov2, small, r50, swin-l, a run, a checkpoint or "
            "a Mask2Former hub name. By default coco, and small for synthetic."
        ),
    ] = None,
    keep_classes: Annotated[
        bool, Option("--keep-classes", help="Also keep the classes that the model had.")
    ] = False,
    steps: Annotated[int | None, Option(min=1, help="The maximum number of steps.")] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="RUN", help="By default runs/DATASET-TASK."),
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A recipe in TOML. Flags override it.")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Start again instead of resuming.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the last step as JSON.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Show no progress.")] = False,
) -> None:
    """Train a model, or resume a run that was stopped."""
    from carq_cli.storage.files import check_output_path

    check_output_path(output)
    # Exit through the cleanup handlers, which stop the data loader's workers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Read when torch is imported. In most versions, MPS cannot differentiate `grid_sample`.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    from carq_cli.training import loop
    from carq_cli.training.recipe import resolve_recipe

    flags = {"task": task, "dataset": dataset, "model": model, "steps": steps}
    recipe = resolve_recipe(
        flags | {"root": root and str(root), "keep_classes": keep_classes or None}, config
    )
    run_directory = output or Path("runs", f"{Path(recipe.dataset).absolute().stem}-{recipe.task}")
    if (last_entry := loop.run_training(recipe, run_directory, device, overwrite, quiet)) is None:
        return
    if as_json:
        print(json.dumps({"run": str(run_directory)} | last_entry))
        return
    if scores := last_entry.get("scores"):
        print(f"Step {last_entry.get('kept', last_entry['step'])}, on validation frames:")
        print_scores("Class", last_entry.get("per_class", {}), scores)
    else:
        loss = sum(last_entry.get("losses", {}).values())
        print(f"Step {last_entry['step']}: loss {loss:.2f}. It was not scored.")
    usage = ["carq", "segment", "VIDEO", "--task", recipe.task, "--model", str(run_directory)]
    print(escape_unprintable(f"Use it with: {shlex.join(usage)}"))
