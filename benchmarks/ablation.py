"""The paper's ablations on real video, with the `dinov2` model and three seeds.

    python benchmarks/ablation.py DATA WORK [--steps N] [--device D]

Each model is trained on the clip of two flies and scored on the clip of three. DATA holds flies/.
All runs share one pool of samples, and the frozen pixel decoder of distillation.py's model. A seed
sets the other initial weights and the order of the samples. Scores are kept in WORK.
"""

import argparse
import copy
import json
from pathlib import Path
from typing import Any

import labelled_clips as clips
import msgspec
import numpy as np
import torch
from distillation import distil_flies, label_flies
from torch import Tensor, nn

from carq_cli.checkpoints.load import load_network
from carq_cli.media.arrays import ArraySource
from carq_cli.model.network import Network
from carq_cli.model.preprocessing import resize_image
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator
from carq_cli.training.distributed import ProcessGroup
from carq_cli.training.objectives.clips import build_clip_objective
from carq_cli.training.recipe import Recipe, merge_tables, resolve_recipe
from carq_cli.training.trainer import Trainer

SEEDS, STRIDES = (0, 1, 2), (1, 4)
TRAINED_PARTS = "decoder", "propagation", "classifier", "mask head"
TRAINED_VARIANTS: dict[str, dict[str, Any]] = {
    "preset": {},
    "absolute positions": {"network": {"positions": "absolute"}},
    "modified loss": {"loss": {"absent": "ignore"}},
    "unmodified loss": {"loss": {"absent": "keep-class"}},
}
INFERENCE_VARIANTS = {"no propagation": {"propagate": "none"}}
"""Changes to the config of the trained preset."""


class MemoizedDinov2(nn.Module):
    """Encodes each image once, since all variants see the same frames."""

    def __init__(self, dinov2: nn.Module) -> None:
        super().__init__()
        self.dinov2, self.features = dinov2, dict[int, Tensor]()

    def __deepcopy__(self, memo: dict) -> "MemoizedDinov2":
        return self

    def forward(self, images: Tensor) -> Tensor:
        if (key := hash(images.cpu().numpy().tobytes())) not in self.features:
            self.features[key] = self.dinov2(images)
        return self.features[key]


def train_network(
    recipe: Recipe, base: Network, cache_directory: Path, device: torch.device
) -> Network:
    """Train `recipe` over the pixel decoder of `base`, on the pool in `cache_directory`."""
    torch.manual_seed(recipe.seed)
    objective = build_clip_objective(
        msgspec.structs.replace(recipe, seed=0), cache_directory, device
    )
    objective.network.trunk.load_state_dict(base.trunk.state_dict())
    objective.samples.seed = recipe.seed
    trainer = Trainer(objective, recipe, ProcessGroup(device))
    for first in range(0, recipe.steps * recipe.batch, recipe.batch):
        trainer.run_step([objective.samples[first + index] for index in range(recipe.batch)])
    return objective.network.eval()


class FlyScorer:
    """Scores networks of one input size on the clip of three flies."""

    def __init__(self, root: Path, network: Network, device: str) -> None:
        self.device, self.dinov2 = device, MemoizedDinov2(network.dinov2)
        images = clips.read_images(root / "flies/three-flies.mp4")
        # Frames and points are scaled to the input size once, which saves most of the time.
        size = network.compute_input_size(*images[0].shape[:2])
        self.images, scale = [resize_image(x, size) for x in images], size[0] / len(images[0])
        self.points = [
            {
                id: point._replace(x=point.x * scale, y=point.y * scale)
                for id, point in frame.items()
            }
            for frame in clips.load_thorax_points(root / "flies/three-flies.csv")
        ]

    def score_network(self, network: Network, **config_changes: str) -> dict[str, float]:
        """Return the thorax score and the track count at each stride, with a changed config."""
        network, scores = copy.deepcopy(network), {}
        network.dinov2 = self.dinov2
        network.config = msgspec.structs.replace(network.config, **config_changes)
        for stride in STRIDES:
            annotator = Annotator(Settings(stride=stride), self.device, network)
            video = clips.annotate_source(annotator, ArraySource(self.images, 25))
            scores[f"points at stride {stride}"] = clips.score_thorax_points(video, self.points)
            scores[f"tracks at stride {stride}"] = len(video.tracks)
        return scores


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    root, work_directory, device = arguments.root, arguments.work, arguments.device
    labels = label_flies(root, "two-flies", work_directory, device)
    base = load_network(str(distil_flies(root, "two-flies", work_directory, device))).to(device)
    scorer = FlyScorer(root, base, device)
    fields = {"task": "vis", "dataset": str(labels), "model": "dinov2", "hold_back": 0}
    fields |= {"steps": arguments.steps, "sampling": {"pool": 128}}
    fields |= {"network": {"size": base.config.size}, "parts": TRAINED_PARTS}
    path = work_directory / f"ablation-{arguments.steps}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for seed in SEEDS:
        for name, changes in TRAINED_VARIANTS.items():
            if str(seed) in results.get(name, {}):
                continue
            recipe = resolve_recipe(merge_tables(fields, changes, {"seed": seed}))
            network = train_network(recipe, base, work_directory / "pool", torch.device(device))
            for variant, config in ({name: {}} | ({} if changes else INFERENCE_VARIANTS)).items():
                results.setdefault(variant, {})[str(seed)] = scorer.score_network(network, **config)
            path.write_text(json.dumps(results, indent=1))
    for name, runs in results.items():
        print(name)
        for key in runs["0"]:
            values = np.array([run[key] for run in runs.values()])
            print(f"  {key}: {values.mean():.1f} ± {values.std(ddof=1):.1f}  {values.round(1)}")


if __name__ == "__main__":
    main()
