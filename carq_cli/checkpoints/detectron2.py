"""Mask2Former's original checkpoints: Detectron2 pickles, which hold arrays and no config."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from carq_cli.checkpoints.key_mapping import rename_tensors
from carq_cli.errors import CarqError
from carq_cli.storage.files import wrap_read_errors

ALLOWED_GLOBALS = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}
ATTENTION_HEAD_DIM = 32

# Maps to the names that transformers stores, except that ResNet's map directly to carq's.
RENAME_RULES = [
    (r"^backbone\.stem\.conv1", "trunk.stem"),
    *((rf"^backbone\.res{stage + 2}", f"trunk.stages.{stage}") for stage in range(4)),
    (r"^(trunk.*(stem|conv\d|shortcut))\.weight", r"\1.conv.weight"),
    (r"patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"patch_embed\.norm", "embeddings.norm"),
    *((rf"^backbone\.norm{i}", f"backbone.hidden_states_norms.stage{i + 1}") for i in range(4)),
    (r"^backbone\.layers", "backbone.encoder.layers"),
    (r"(blocks\.\d+)\.norm1", r"\1.layernorm_before"),
    (r"(blocks\.\d+)\.norm2", r"\1.layernorm_after"),
    (r"\.attn\.proj", ".attention.output.dense"),
    (r"\.attn\.", ".attention.self."),
    (r"mlp\.fc1", "intermediate.dense"),
    (r"mlp\.fc2", "output.dense"),
    (r"^backbone", "model.pixel_level_module.encoder"),
    (r"^sem_seg_head\.predictor\.class_embed", "class_predictor"),
    (r"^sem_seg_head\.predictor", "model.transformer_module"),
    (r"^sem_seg_head(\.pixel_decoder)?", "model.pixel_level_module.decoder"),
    (r"input_proj\.", "input_projections."),
    (r"decoder\.transformer\.", "decoder."),
    (r"\.norm1", ".self_attn_layer_norm"),
    (r"\.norm2", ".final_layer_norm"),
    (r"\.linear(\d)", r".fc\1"),
    (r"(adapter_1|layer_1)\.norm", r"\1.1"),
    (r"(adapter_1|layer_1)\.weight", r"\1.0.weight"),
    ("mask_features", "mask_projection"),
    ("query_embed", "queries_embedder"),
    ("query_feat|static_query", "queries_features"),
    ("multihead_attn", "cross_attn"),
    (
        r"transformer_(self|cross)_attention_layers(\.\d+)\.norm",
        r"decoder.layers\2.\1_attn_layer_norm",
    ),
    (r"transformer_ffn_layers(\.\d+)\.norm", r"decoder.layers\1.final_layer_norm"),
    (r"transformer_\w+_layers", "decoder.layers"),
    ("decoder_norm", "decoder.layernorm"),
    (r"mask_embed\.layers\.(\d)", r"decoder.mask_predictor.mask_embedder.\1.0"),
]


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that loads only `ALLOWED_GLOBALS`, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        """Return the global `module.name`. Raise UnpicklingError unless in `ALLOWED_GLOBALS`."""
        module = module.replace("numpy.core.", "numpy._core.")  # as NumPy 2 renamed it
        if (module, name) not in ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, and only arrays are read")
        return super().find_class(module, name)


def read_pickle(path: Path) -> dict[str, Tensor]:
    """Return the tensors of the Detectron2 checkpoint at `path`, renamed by `RENAME_RULES`."""
    with wrap_read_errors(path), path.open("rb") as file:
        try:
            arrays = _ArrayUnpickler(file, encoding="latin1").load()["model"]
            tensors = {name: torch.from_numpy(np.array(x)) for name, x in arrays.items()}
            return rename_tensors(tensors, RENAME_RULES)
        except Exception as error:  # A damaged pickle can raise anything.
            raise CarqError(f"{path}: not a Detectron2 checkpoint ({error})") from error


def infer_config(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Infer the fields of a `transformers` config.json from the shapes of the renamed `tensors`."""

    def count_layers(prefix: str) -> int:
        """Count the distinct indices N in the tensor names that contain `prefix.N.`."""
        return len({m[1] for name in tensors if (m := re.search(rf"{prefix}\.(\d+)\.", name))})

    def count_rows(suffix: str) -> int:
        """Return the length of the first tensor whose name ends with `suffix`."""
        return len(tensors[next((name for name in tensors if name.endswith(suffix)), suffix)])

    backbone: dict[str, Any]
    if count_layers("trunk.stages"):
        depths = [count_layers(f"stages.{stage}") for stage in range(4)]
        backbone = {"model_type": "resnet", "embedding_size": count_rows("stem.conv.weight")}
    else:
        depths = [count_layers(f"layers.{stage}.blocks") for stage in range(4)]
        table = "layers.0.blocks.0.attention.self.relative_position_bias_table"
        offset_count, head_count = tensors[
            f"model.pixel_level_module.encoder.encoder.{table}"
        ].shape
        backbone = {
            "model_type": "swin",
            "embed_dim": count_rows("embeddings.norm.weight"),
            "num_heads": [head_count],
            "window_size": (round(offset_count**0.5) + 1) // 2,
        }
    class_count, dim = (
        count_rows("class_predictor.weight") - 1,
        count_rows("decoder.layernorm.weight"),
    )
    return {
        "backbone_config": backbone | {"depths": depths},
        "id2label": {i: f"class {i}" for i in range(class_count)},
        "num_queries": count_rows("queries_embedder.weight"),
        "hidden_dim": dim,
        "num_attention_heads": dim // ATTENTION_HEAD_DIM,
        "dim_feedforward": count_rows("transformer_module.decoder.layers.0.fc1.weight"),
        "decoder_layers": count_layers("transformer_module.decoder.layers") + 1,
        "encoder_layers": count_layers("decoder.encoder.layers"),
        "encoder_feedforward_dim": count_rows("decoder.encoder.layers.0.fc1.weight"),
    }
