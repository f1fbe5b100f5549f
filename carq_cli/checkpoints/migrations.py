"""Migration of version 1 checkpoints to the current version."""

import logging
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from carq_cli.checkpoints.detr import DETR_BASE, RELIABLE_SIDE_PIXELS


def migrate_checkpoint_v1(path: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Migrate a version 1 `config` and its `tensors` in place. `path` is named in warnings."""
    if config.get("family") == "detr":
        config |= {"preset": "detr", "base": msgspec.to_builtins(DETR_BASE)}
        # A stored classifier was fine-tuned, and version 1 trained it without the size penalty.
        config["reliable_side"] = 0 if "classifier.weight" in tensors else RELIABLE_SIDE_PIXELS
    elif isinstance(encoder := config.get("encoder"), dict) and encoder.get("backbone") == "plain":
        config["preset"] = "small"

    config.pop("context_prior", None)
    if config.pop("adapter", False) or config.get("propagate") == "expressed":
        # Neither option applied to a first frame, so decode every frame as a first frame.
        config |= {"propagate": "none", "identity": "tracks"}
        for name in [name for name in tensors if name.startswith("decoder.adapter.")]:
            del tensors[name]
        logging.getLogger(__name__).warning(
            "%s: `adapter` and `expressed` are gone, so its ids come from the propagator", path
        )
