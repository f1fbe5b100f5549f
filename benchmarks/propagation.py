"""Ablate the parts of query propagation, and score each on replayed detections.

CARQ_DATASETS=DATA python benchmarks/propagation.py WORK CLIPS [STEPS]

CLIPS is the output of weights/make_clips.py. T = 1 and absolute positions need their own
propagators, which are trained from scratch for STEPS steps, as is a baseline with neither change.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import torch
from replay import load_copies, score_tracker
from tune_tracker import print_table

from carq_cli.checkpoints.load import WEIGHTS_DIRECTORY, load_network, load_propagator
from carq_cli.model.caroq import tokens as T
from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.config import PropagatorConfig
from carq_cli.tracking.config import TrackerConfig
from carq_cli.tracking.tracker import Tracker
from carq_cli.training.distributed import join_process_group
from carq_cli.training.objectives.propagation import PropagationObjective
from carq_cli.training.recipe import resolve_recipe
from carq_cli.training.trainer import Trainer

SPATIAL_FEATURE_COUNT = 19
"""The leading columns of `compute_relation_features`, which are spatial offsets."""


class StatelessPropagator(Propagator):
    """Reinitializes each matched query from its detection, except for `kept_fields`."""

    kept_fields = ("age",)

    def update_queries(self, queries, answer, tokens, taken):
        updated = super().update_queries(queries, answer, tokens, taken)
        reset = self.initialize_queries(T.gather_rows(tokens, taken.clamp(min=0)))
        reset = reset._replace(**{name: getattr(updated, name) for name in self.kept_fields})
        return T.select_rows(taken >= 0, reset, queries)


class MotionOnlyPropagator(StatelessPropagator):
    """Reinitializes each matched query, but keeps its motion state."""

    kept_fields = ("age", "sightings", "velocity", "size")


class AbsolutePositionPropagator(Propagator):
    """Embeds the absolute boxes of each query and token, instead of their offsets."""

    def embed_pairs(self, queries, tokens, elapsed):
        boxes = torch.broadcast_tensors(
            T.extrapolate_boxes(queries)[:, :, None], tokens.boxes[:, None]
        )
        positions = torch.cat(boxes, -1).clamp(-1, 2)
        codes = torch.cat([4 * positions - 2, (12 * positions).sin(), 0 * positions[..., :3]], -1)
        other_features = T.compute_relation_features(queries, tokens, elapsed)[
            ..., SPATIAL_FEATURE_COUNT:
        ]
        return self.relate(torch.cat([codes, other_features], -1))


def main(work_directory: Path, clips: str, steps: int) -> None:
    copies, network, rows = load_copies(work_directory), load_network("coco"), {}
    default_tracker = Tracker(load_propagator(network), network.default_threshold)

    def score_variant(name: str, **changes: object) -> None:
        tracker = replace(default_tracker, **changes)
        rows[name] = score_tracker(tracker, copies, work_directory)

    score_variant("as shipped")
    score_variant(
        "no linking",
        config=TrackerConfig(
            min_link_probability=1, min_crowd_size=1, switch_check_seconds=math.inf
        ),
    )
    for propagator_class in StatelessPropagator, MotionOnlyPropagator:
        propagator = propagator_class(default_tracker.propagator.config)
        propagator.load_state_dict(default_tracker.propagator.state_dict())
        score_variant(propagator_class.__name__, propagator=propagator)

    recipe = resolve_recipe(
        {"dataset": clips, "steps": steps}, WEIGHTS_DIRECTORY / "propagation.toml"
    )
    objective = PropagationObjective(recipe, work_directory, torch.device("cpu"))
    for propagator_class, context in (
        (Propagator, 2),
        (Propagator, 1),
        (AbsolutePositionPropagator, 2),
    ):
        torch.manual_seed(0)
        objective.network.propagator = propagator_class(PropagatorConfig(context=context))
        with join_process_group("cpu") as group:
            trainer = Trainer(objective, recipe, group)
            for start in range(0, steps * recipe.batch, recipe.batch):
                trainer.run_step([objective.samples[start + k] for k in range(recipe.batch)])
        score_variant(
            f"{propagator_class.__name__}, T = {context}, {steps} steps",
            propagator=objective.network.propagator.eval(),
        )
    print_table(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 200)
