"""Loading of DINOv2's checkpoint for inference on a device."""

import torch

from carq_cli.checkpoints.frozen import load_frozen_network
from carq_cli.checkpoints.hub import DINOV2
from carq_cli.model.dinov2 import Dinov2

KEY_RULES = [
    (r"^embeddings\.|\.projection|attention\.attention\.|\.lambda1", ""),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "output"),
    ("fc1", "proj_in"),
    ("fc2", "proj_out"),
]


def load_dinov2(device: torch.device, precision: str = "auto") -> Dinov2:
    """Load DINOv2, frozen, onto `device`. `precision` is `auto` or `fp32`."""
    return load_frozen_network(
        DINOV2, "DINOv2", lambda config: Dinov2(**config), KEY_RULES, device, precision
    )
