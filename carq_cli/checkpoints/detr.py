"""The default family's pretrained base, DETR ResNet-50, converted to carq's tensor names."""

import hashlib
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from carq_cli.annotations import Category
from carq_cli.checkpoints.hub import DETR
from carq_cli.checkpoints.key_mapping import rename_tensors
from carq_cli.errors import CarqError
from carq_cli.model.config import BaseModelReference, ModelConfig
from carq_cli.storage.files import read_json

DETR_BASE = BaseModelReference(DETR.name, str(DETR.revision), "ee8bb8d2a4251248")
# COCO has no annotations for the other ids, so DETR never predicts them.
COCO_THING_IDS = [id for id in range(1, 91) if id not in {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}]
# On COCO's validation images, at a fixed score, the odds that a detection is correct fall in
# proportion to its side length below this value.
RELIABLE_SIDE_PIXELS = 96
MASK_WINDOW = 1.05, 8
"""Most of the error of DETR's boxes is a few pixels, regardless of their size."""
RENAME_RULES = [
    (r"^model\.", ""),
    (r"^backbone\.conv_encoder\.model", "trunk.resnet"),
    (r"\.conv(\d)\.", r".conv\1.conv."),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"resnet\.conv1", "resnet.stem"),
    *((rf"\.layer{stage + 1}\.", f".stages.{stage}.") for stage in range(4)),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.norm"),
    ("input_projection", "projection"),
    (r"^encoder\.layers", "encoder"),
    (r"^decoder\.layers", "decoder.blocks"),
    (r"_attn_layer_norm", "_attn.norm"),
    ("self_attn", "self_attention"),
    ("encoder_attn", "cross_attention"),
    (r"_proj\.", "."),
    ("fc1", "ffn.mlp.0"),
    ("fc2", "ffn.mlp.2"),
    ("final_layer_norm", "ffn.norm"),
    ("layernorm", "norm"),
    (r"query_position_embeddings\.weight", "decoder.query_positions"),
    ("class_labels_classifier", "classifier"),
    *((rf"bbox_predictor\.layers\.{layer}", f"box_head.{2 * layer}") for layer in range(3)),
]


def build_base_config() -> ModelConfig:
    """Return the config of DETR as published: COCO's 80 things, with no multi-frame context."""
    labels = read_json(DETR.fetch_directory() / "config.json", dict[str, Any])["id2label"]
    return ModelConfig(
        family="detr",
        base=DETR_BASE,
        preset="detr",
        categories=tuple(Category(id, labels[str(id)]) for id in COCO_THING_IDS),
        blocks=6,
        context=1,
        positions="absolute",
        propagate="none",
        identity="tracks",
        reliable_side=RELIABLE_SIDE_PIXELS,
        mask_window=MASK_WINDOW,
    )


def load_base_tensors(base: BaseModelReference = DETR_BASE) -> dict[str, Tensor]:
    """Return the pretrained tensors of `base` that `Detr` uses, after verifying their digest."""
    if base != DETR_BASE:
        raise CarqError(
            f"the model is built on {base.name} at {base.revision}, which this carq does not "
            "have; upgrade to use it"
        )
    path = DETR.fetch_directory() / "model.safetensors"
    try:
        stored = load_file(path)
    except SafetensorError as error:
        raise CarqError(f"{path}: damaged ({error})") from error
    if _hash_biases(stored) != base.digest:
        raise CarqError(f"{path}: is not {base.name} at {base.revision}, which the model needs")
    tensors = rename_tensors(stored, RENAME_RULES)
    for name in "classifier.weight", "classifier.bias":
        tensors[name] = tensors[name][[*COCO_THING_IDS, -1]]
    tensors["decoder.learnt_queries"] = torch.zeros_like(tensors["decoder.query_positions"])
    return tensors


def _hash_biases(tensors: dict[str, Tensor]) -> str:
    """Hash only the biases in `tensors`: they are small, and any training changes them."""
    biases = [tensors[name].float() for name in sorted(tensors) if name.endswith("bias")]
    return hashlib.sha256(b"".join(x.numpy().tobytes() for x in biases)).hexdigest()[:16]
