"""Plots of training runs."""

from pathlib import Path
from typing import Any

import numpy as np

from carq_cli.storage.files import write_atomically

MAX_PLOTTED_POINTS = 200


def write_loss_plot(entries: list[dict[str, Any]], path: Path) -> None:
    """Plot the losses of one or more training log `entries`, and save the image at `path`.

    Consecutive steps are averaged, so that a curve has at most `MAX_PLOTTED_POINTS` points.
    """
    from matplotlib.figure import Figure

    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    bins = np.array_split(np.arange(len(entries)), min(len(entries), MAX_PLOTTED_POINTS))
    steps = [entries[indices[-1]]["step"] for indices in bins]
    for name in entries[-1]["losses"]:
        losses = np.array([entry["losses"][name] for entry in entries])
        means = [losses[indices].mean() for indices in bins]
        axes.plot(steps, means, ".-", markersize=2, label=name)
    if held_back := [(x["step"], x["held_back"]) for x in entries if "held_back" in x]:
        axes.plot(*zip(*held_back, strict=True), "k.--", label="held-back total")
    axes.set(xlabel="step", ylabel="weighted loss", ylim=(0, None))
    axes.legend()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)
