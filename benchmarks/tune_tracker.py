"""Choose the tracker's parameters on all sequences but one, and score them on that one.

CARQ_DATASETS=DATA python benchmarks/tune_tracker.py WORK [--models MODEL...] [--sequences ...]

Each parameter is varied alone, from its default. WORK caches detections and scores. The propagator
of each MODEL is scored with the default parameters, with and without correction of id switches.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from replay import TRANSFORMS, Results, aggregate_counts, load_copies, score_tracker

from carq_cli.checkpoints.load import load_network, load_propagator
from carq_cli.tracking.config import TrackerConfig
from carq_cli.tracking.tracker import Tracker

SEARCH_SPACE = {
    "min_continue_score": (0.5,),
    "min_start_score": (0.7,),
    "min_rematch_probability": (0.8,),
    "max_appearance_ratio": (0.7,),
}
"""The values to compare with each default."""
MIN_GAIN = 0.1
"""The points by which a value must beat the default, as the scores are noisy."""


def compute_objective(results: Results, left_out: str | None) -> float:
    """Return the mean score over the datasets and transforms, without the sequence `left_out`."""
    groups = {}
    for (dataset, sequence, transform), counts in results.items():
        if sequence != left_out:
            groups.setdefault((dataset, transform), []).append(counts)
    return fmean(map(aggregate_counts, groups.values()))


def choose_parameters(
    default: Results, trials: dict[tuple[str, float], Results], left_out: str | None
) -> dict[str, float]:
    """Return the best value of each parameter in `trials` that beats `default` by `MIN_GAIN`."""
    required = compute_objective(default, left_out) + MIN_GAIN
    scores = {trial: compute_objective(results, left_out) for trial, results in trials.items()}
    return dict(trial for trial in sorted(scores, key=scores.get) if scores[trial] > required)


def print_table(rows: dict[str, Results]) -> None:
    """Print each dataset's and sequence's score in `rows`: on the original / over all copies."""

    def format_scores(results: Results, name: str) -> str:
        scores = [
            aggregate_counts(x for key, x in results.items() if name in key and transform in key)
            for transform in TRANSFORMS
        ]
        return f"{scores[0]:.1f} / {fmean(scores):.1f}"

    keys = next(iter(rows.values()))
    print("| |", " | ".join(rows), "|")
    for name in dict.fromkeys(key[level] for level in (0, 1) for key in keys):
        print("|", name, "|", " | ".join(format_scores(x, name) for x in rows.values()), "|")


def main(work_directory: Path, models: list[str], sequences: list[str]) -> None:
    copies, network = load_copies(work_directory, sequences), load_network("coco")
    tracker = Tracker(load_propagator(network), network.default_threshold)

    def score_parameters(values: dict[str, float], sequence: str | None = None) -> Results:
        selected = {key: copy for key, copy in copies.items() if sequence in (None, key[1])}
        changed = replace(tracker, config=TrackerConfig(**values))
        return score_tracker(changed, selected, work_directory)

    default = score_parameters({})
    trials = {
        (name, value): score_parameters({name: value})
        for name, values in SEARCH_SPACE.items()
        for value in values
    }
    for trial, results in {"defaults": default, **trials}.items():
        print(trial, f"{compute_objective(results, None):.2f}")
    left_out_results = Results()
    for sequence in dict.fromkeys(key[1] for key in copies):
        chosen = choose_parameters(default, trials, sequence)
        print(f"chosen without {sequence}:", chosen)
        left_out_results |= score_parameters(chosen, sequence)
    print("chosen on all:", choose_parameters(default, trials, None))
    rows = {"defaults": default, "left out": left_out_results}
    for model in models:
        other = replace(tracker, propagator=load_propagator(load_network(model)))
        rows[model] = score_tracker(other, copies, work_directory)
        other = replace(other, config=TrackerConfig(switch_check_seconds=float("inf")))
        rows[f"{model}, no correction"] = score_tracker(other, copies, work_directory)
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--models", nargs="+", default=[])
    parser.add_argument("--sequences", nargs="+", default=[], help="by default, all")
    main(**vars(parser.parse_args()))
