"""Conversion of Mask2Former image checkpoints to carq's network."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from carq_cli.checkpoints.classes import VIDEO_CHECKPOINT_MESSAGE, infer_categories
from carq_cli.checkpoints.detectron2 import infer_config, read_pickle
from carq_cli.checkpoints.key_mapping import rename_tensors
from carq_cli.checkpoints.store import build_empty_network
from carq_cli.checkpoints.transformers_support import silence_transformers, summarize_error
from carq_cli.errors import CarqError
from carq_cli.model.config import Count, ModelConfig
from carq_cli.model.mask2former.backbones import Swin
from carq_cli.model.network import Network
from carq_cli.storage.files import read_json, wrap_read_errors

SWIN_PREFIX = "backbone."
RESNET_RENAME_RULES = [
    (r"^backbone\.embedder\.embedder", "trunk.stem"),
    (r"^backbone\.encoder\.(stages\.\d)\.layers", r"trunk.\1"),
    *((rf"^(trunk.*)\.layer\.{i}", rf"\1.conv{i + 1}") for i in range(3)),
    (r"\.convolution\.", ".conv."),
    (r"\.normalization\.", ".norm."),
]
RENAME_RULES = [
    (r"^model\.pixel_level_module\.encoder\.", "backbone."),
    *RESNET_RENAME_RULES,
    (r"^model\.pixel_level_module\.decoder(\.encoder)?", "pixel_decoder"),
    ("input_projections", "projections"),
    (r"pixel_decoder\.level_embed", "pixel_decoder.level_positions"),
    (r"\.adapter_1", ".lateral"),
    (r"\.layer_1", ".output"),
    ("mask_projection", "mask_features"),
    ("sampling_offsets", "offsets"),
    ("attention_weights", "weights"),
    ("value_proj", "v"),
    ("output_proj", "out"),
    (r"^model\.transformer_module\.", ""),
    (r"^level_embed\.weight", "level_embedding"),
    (r"^queries_embedder\.weight", "decoder.query_positions"),
    (r"^queries_features\.weight", "decoder.learnt_queries"),
    *((rf"^decoder\.mask_predictor\.\w+\.{i}\.0", f"mask_embedding.{2 * i}") for i in range(3)),
    (r"^decoder\.layers", "decoder.blocks"),
    (r"^decoder\.layernorm", "decoder.norm"),
    ("_attn_layer_norm", "_attn.norm"),
    (r"_attn\.(\w+)_proj\.", r"_attn.\1."),
    (r"_attn\.", "_attention."),
    (r"(\d)\.fc1", r"\1.ffn.mlp.0"),
    (r"(\d)\.fc2", r"\1.ffn.mlp.2"),
    ("final_layer_norm", "ffn.norm"),
    ("class_predictor", "classifier"),
]
FUSED_PROJECTIONS = {r"in_proj_": ("q.", "k.", "v."), r"qkv\.": ("query.", "key.", "value.")}


class _BackboneConfig(msgspec.Struct):
    model_type: Literal["resnet", "swin"]
    depths: tuple[Count, Count, Count, Count]
    embedding_size: Count = 64
    embed_dim: Count = 96
    num_heads: list[Count] = msgspec.field(default_factory=lambda: [3])
    window_size: Count = 7


class _TransformersConfig(msgspec.Struct):
    """The fields of a `transformers` config.json that carq uses."""

    backbone_config: _BackboneConfig
    id2label: dict[int, str]
    num_queries: Count
    hidden_dim: Count
    num_attention_heads: Count
    dim_feedforward: Count
    decoder_layers: Count
    encoder_layers: Count
    encoder_feedforward_dim: Count
    activation_function: Literal["relu"] = "relu"
    is_video: bool = False

    def to_model_config(self, from_model_zoo: bool) -> ModelConfig:
        """Return the equivalent config. `from_model_zoo` means that the classes have no names.

        It decodes each frame independently and uses the default propagator, because untrained query
        propagation loses objects.
        """
        if self.is_video:
            raise ValueError(VIDEO_CHECKPOINT_MESSAGE)
        backbone, class_count = self.backbone_config, len(self.id2label)
        is_swin = backbone.model_type == "swin"
        return ModelConfig(
            preset="image",
            categories=infer_categories(
                [self.id2label[i] for i in range(class_count)], from_model_zoo
            ),
            encoder={
                "backbone": backbone.model_type,
                "depths": list(backbone.depths),
                "width": backbone.embed_dim if is_swin else backbone.embedding_size,
                "swin_heads": backbone.num_heads[0],
                "swin_window": backbone.window_size,
                "layers": self.encoder_layers,
                "ffn": self.encoder_feedforward_dim,
            },
            queries=self.num_queries,
            dim=self.hidden_dim,
            heads=self.num_attention_heads,
            ffn=self.dim_feedforward,
            blocks=self.decoder_layers - 1,  # transformers counts the initial queries as a layer.
            context=1,
            positions="absolute",
            propagate="none",
            identity="tracks",
        )


def load_mask2former(path: Path) -> Network:
    """Load `path`: a Detectron2 pickle, or a directory with config.json and model.safetensors."""
    try:
        with wrap_read_errors(path):
            if path.is_dir():
                settings = read_json(path / "config.json", _TransformersConfig)
                tensors = load_file(path / "model.safetensors")
            else:
                tensors = read_pickle(path)
                settings = msgspec.convert(infer_config(tensors), _TransformersConfig)
            network = build_empty_network(
                settings.to_model_config(from_model_zoo=not path.is_dir()), tensors
            )
        tensors = _split_fused_projections(rename_tensors(tensors, RENAME_RULES))
        if isinstance(network.trunk, Swin):
            swin_tensors = {
                n.removeprefix(SWIN_PREFIX): tensors.pop(n)
                for n in [*tensors]
                if n.startswith(SWIN_PREFIX)
            }
            tensors |= load_swin_tensors(network.trunk, None, state_dict=swin_tensors)
        state_dict = {n: x.float() for n, x in tensors.items() if not n.startswith("criterion.")}
        for name, x in network.state_dict().items():  # Neither format stores these.
            if name.endswith(("age_bias", "num_batches_tracked")):
                state_dict[name] = torch.zeros_like(x, device="cpu")
        network.load_state_dict(state_dict, assign=True)
    except (LookupError, RuntimeError, SafetensorError) as error:
        cause = summarize_error(error)
        raise CarqError(f"{path}: not a Mask2Former image checkpoint ({cause})") from error
    return network.eval()


def _split_fused_projections(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Split each fused query, key and value projection in `tensors`, in place, and return them."""
    for pattern, parts in FUSED_PROJECTIONS.items():
        for name in [name for name in tensors if re.search(pattern, name)]:
            for part, rows in zip(parts, tensors.pop(name).chunk(3), strict=True):
                tensors[re.sub(pattern, part, name)] = rows.clone()
    return tensors


def load_swin_tensors(
    swin: Swin, name: str | None, optional_key: str = "", **options: Any
) -> dict[str, Tensor]:
    """Return pretrained tensors for `swin`, from the model `name` or a `state_dict` in `options`.

    `transformers` loads them, because it renames Swin's tensors between versions. A missing tensor
    raises LookupError, unless its name contains `optional_key`.
    """
    silence_transformers()
    model_class: Any = type(swin.model)
    model, loading_info = model_class.from_pretrained(
        name, config=swin.model.config, output_loading_info=True, **options
    )
    if missing := [
        key for key in loading_info["missing_keys"] if not (optional_key and optional_key in key)
    ]:
        raise LookupError(f"it lacks {min(missing)}")
    return model.state_dict(prefix="trunk.model.")
