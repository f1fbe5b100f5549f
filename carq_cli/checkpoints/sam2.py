"""Loading of SAM 2.1's checkpoint for inference on a device."""

import torch

from carq_cli.checkpoints.frozen import load_frozen_network
from carq_cli.checkpoints.hub import SAM
from carq_cli.model.sam2.network import Sam2

KEY_RULES = [(r"^vision_encoder\.", ""), (r"neck\.convs", "neck")]


def load_sam2(device: torch.device, precision: str = "auto") -> Sam2:
    """Load SAM 2.1, frozen, onto `device`. `precision` is `auto` or `fp32`."""
    return load_frozen_network(
        SAM,
        "SAM 2.1 video",
        lambda config: Sam2(config["vision_config"]["backbone_config"]),
        KEY_RULES,
        device,
        precision,
    )
