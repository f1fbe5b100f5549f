"""Replacement of a detector's timm ResNet backbone with the equivalent in `transformers`.

timm needs torchvision, and a torchvision built for another PyTorch breaks `transformers`.
"""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from carq_cli.checkpoints.key_mapping import rename_tensors

STAGE_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
RENAME_RULES = [
    (r"\.model\.conv1", ".model.embedder.embedder.convolution"),
    (r"\.model\.bn1", ".model.embedder.embedder.normalization"),
    *((rf"\.model\.layer{n + 1}", f".model.encoder.stages.{n}.layers") for n in range(4)),
    *((rf"\.conv{n + 1}\.", f".layer.{n}.convolution.") for n in range(3)),
    *((rf"\.bn{n + 1}\.", f".layer.{n}.normalization.") for n in range(3)),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]


def replace_timm_backbone(config: Any, directory: Path) -> dict[str, Tensor] | None:
    """Replace the timm backbone in `config`, in place, and return the renamed model tensors.

    Returns None, and leaves `config` unchanged, unless the backbone is an undilated ResNet-50 or
    ResNet-101 and `directory` holds model.safetensors.
    """
    from transformers import ResNetConfig

    backbone, weights_path = (
        getattr(config, "backbone_config", None),
        directory / "model.safetensors",
    )
    depths = STAGE_DEPTHS.get(getattr(backbone, "backbone", ""))
    if (
        backbone is None
        or not depths
        or getattr(config, "dilation", False)
        or not weights_path.is_file()
    ):
        return None
    stages = {"depths": depths, "out_indices": list(backbone.out_indices)}
    config.backbone_config = ResNetConfig.from_dict(stages)
    return rename_tensors(load_file(weights_path), RENAME_RULES)
