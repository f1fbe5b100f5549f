"""Image checkpoints with random weights, compared with the Mask2Former of `transformers`."""

import json
import pickle
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from carq_cli.checkpoints.classes import infer_categories
from carq_cli.checkpoints.load import load_network
from carq_cli.checkpoints.store import load_checkpoint, save_checkpoint
from carq_cli.errors import CarqError, UsageError
from carq_cli.training.initialization import initialize_network
from carq_cli.training.recipe import resolve_recipe

STAGES = {"depths": [1, 2, 1, 1], "out_indices": [1, 2, 3, 4]}
BACKBONES = {
    "resnet": transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32, 64, 128, 256], **STAGES
    ),
    "swin": transformers.SwinConfig(embed_dim=16, num_heads=[1, 2, 4, 8], window_size=3, **STAGES),
}
IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0)) * 255


@pytest.fixture(scope="module", params=BACKBONES)
def reference(request, tmp_path_factory):
    """Return the directory of a saved `transformers` model, and the model."""
    torch.manual_seed(0)
    config = transformers.Mask2FormerConfig(
        backbone_config=BACKBONES[request.param],
        id2label={i: f"label {i}" for i in range(19)},
        **dict.fromkeys(["hidden_dim", "feature_size", "mask_feature_size"], 64),
        num_attention_heads=2,
        num_queries=7,
        encoder_layers=2,
        decoder_layers=5,
        encoder_feedforward_dim=48,
        dim_feedforward=80,
    )
    model = transformers.Mask2FormerForUniversalSegmentation(config).eval()
    # Add noise: initial weights are often all zeros or ones, which would hide swapped tensors.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.randn_like(tensor)
    directory = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(directory)
    return directory, model


@torch.no_grad()
def assert_first_frame_matches(network, model):
    expected = model(network.normalize_images(IMAGES))
    features = network.encode_images(IMAGES)
    queries, _ = network.decode_frame(features, network.create_initial_state(features))
    for actual, expected_tensor in [
        (network.classifier(queries), expected.class_queries_logits),
        (network.predict_mask_logits(features, queries), expected.masks_queries_logits),
    ]:
        assert expected_tensor.std() > 0.1
        torch.testing.assert_close(actual, expected_tensor, atol=1e-4, rtol=0)


def test_a_saved_directory_matches_transformers(reference):
    directory, model = reference
    network = load_network(str(directory))
    assert_first_frame_matches(network, model)
    assert (network.config.propagate, network.config.identity) == ("none", "tracks")
    assert [(c.name, c.isthing) for c in network.classes] == [
        (f"label {i}", True) for i in range(19)
    ]


def test_a_network_initialized_for_training_matches_transformers_on_a_first_frame(
    reference, tmp_path
):
    directory, model = reference
    recipe = resolve_recipe({"task": "vps", "model": str(directory)})
    network = initialize_network(recipe, load_network(str(directory)).classes)
    save_checkpoint(network, tmp_path / "model.safetensors")
    network = load_checkpoint(tmp_path / "model.safetensors")
    config = network.config
    assert (config.context, config.positions, config.propagate) == (2, "both", "all")
    assert_first_frame_matches(network, model)


TO_DETECTRON2 = [
    (r"model.pixel_level_module.encoder.(swin\.)?", "backbone."),
    (r"embedder.embedder", "stem.conv1"),
    (r"encoder.stages.(\d).layers", lambda m: f"res{int(m[1]) + 2}"),
    (r"\.layer\.(\d)", lambda m: f".conv{int(m[1]) + 1}"),
    (r"\.convolution", ""),
    ("normalization", "norm"),
    ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
    ("embeddings.norm", "patch_embed.norm"),
    (r"hidden_states_norms.stage(\d)", lambda m: f"norm{int(m[1]) - 1}"),
    ("backbone.encoder", "backbone"),
    ("layernorm_before", "norm1"),
    ("layernorm_after", "norm2"),
    ("attention.self", "attn"),
    ("attention.output.dense", "attn.proj"),
    ("intermediate.dense", "mlp.fc1"),
    ("output.dense", "mlp.fc2"),
    ("model.pixel_level_module.decoder", "sem_seg_head.pixel_decoder"),
    ("input_projections", "input_proj"),
    (r"pixel_decoder.(level_embed|encoder)", r"pixel_decoder.transformer.\1"),
    (r"(encoder.layers.\d).self_attn_layer_norm", r"\1.norm1"),
    (r"(encoder.layers.\d).final_layer_norm", r"\1.norm2"),
    (r"(layers.\d).fc", r"\1.linear"),
    (r"_1\.0\.", "_1."),
    (r"_1\.1\.", "_1.norm."),
    ("mask_projection", "mask_features"),
    ("model.transformer_module", "sem_seg_head.predictor"),
    ("queries_embedder", "query_embed"),
    ("queries_features", "static_query"),
    (
        r"decoder.layers.(\d).(self|cross)_attn_layer_norm",
        r"transformer_\2_attention_layers.\1.norm",
    ),
    (r"decoder.layers.(\d).self_attn", r"transformer_self_attention_layers.\1.self_attn"),
    (r"decoder.layers.(\d).cross_attn", r"transformer_cross_attention_layers.\1.multihead_attn"),
    (r"decoder.layers.(\d).final_layer_norm", r"transformer_ffn_layers.\1.norm"),
    (r"decoder.layers", "transformer_ffn_layers"),
    ("decoder.layernorm", "decoder_norm"),
    (r"decoder.mask_predictor.mask_embedder.(\d).0", r"mask_embed.layers.\1"),
    ("class_predictor", "sem_seg_head.predictor.class_embed"),
]


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_detectron2_pickle_matches_transformers(reference, tmp_path, protocol):
    directory, model = reference
    tensors = {}
    for name, tensor in load_file(directory / "model.safetensors").items():
        for pattern, replacement in TO_DETECTRON2:
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    for parts, fused in [
        (("q_proj.", "k_proj.", "v_proj."), "in_proj_"),
        (("query.", "key.", "value."), "qkv."),
    ]:
        for name in [name for name in tensors if f"attn.{parts[0]}" in name]:
            rows = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused)] = torch.cat(rows)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    path = tmp_path / "model_final.pkl"
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": ""}, protocol))
    network = load_network(str(path))
    assert_first_frame_matches(network, model)
    assert network.classes[11].name == "person"


@pytest.mark.parametrize(
    ("count", "thing_count", "index", "category"),
    [
        (8, 8, 1, ("rider", True)),
        (65, 37, 13, ("road", False)),
        (80, 80, 79, ("toothbrush", True)),
        (100, 100, 0, ("bed", True)),
        (133, 80, 132, ("rug-merged", False)),
        (150, 100, 145, ("shower", False)),
    ],
)
def test_published_class_lists_supply_names_and_stuff_flags(count, thing_count, index, category):
    categories = infer_categories([f"class {i}" for i in range(count)], from_model_zoo=True)
    assert (categories[index].name, categories[index].isthing) == category
    assert sum(c.isthing for c in categories) == thing_count
    named = infer_categories([f"{c.name.title()}, or so" for c in categories])
    assert [c.isthing for c in named] == [c.isthing for c in categories]
    assert all(c.isthing for c in infer_categories([f"my {i}" for i in range(count)]))


@pytest.mark.parametrize("class_count", [8, 19, 80])
def test_placeholder_names_are_not_replaced_by_a_published_list(class_count):
    names = [f"LABEL_{index}" for index in range(class_count)]
    assert [(c.name, c.isthing) for c in infer_categories(names)] == [
        (name, True) for name in names
    ]


@pytest.mark.parametrize(
    "overrides", [{"is_video": True}, {"id2label": {i: f"LABEL_{i}" for i in range(40)}}]
)
def test_a_video_checkpoint_is_rejected(reference, tmp_path, overrides):
    config = json.loads((reference[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | overrides))
    shutil.copy(reference[0] / "model.safetensors", tmp_path)
    with pytest.raises(CarqError, match="video checkpoint, whose 3D positions"):
        load_network(str(tmp_path))


def test_a_pickle_cannot_run_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "bad.pkl").write_bytes(pickle.dumps({"model": FileCreator()}))
    with pytest.raises(CarqError, match=r"bad\.pkl.*only arrays"):
        load_network(str(tmp_path / "bad.pkl"))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("content", [b"", b"text", pickle.dumps([1]), pickle.dumps({"model": {}})])
def test_an_invalid_pickle_error_names_the_file(tmp_path, content):
    (tmp_path / "other.pkl").write_bytes(content)
    with pytest.raises(CarqError, match=r"other\.pkl: not a"):
        load_network(str(tmp_path / "other.pkl"))


@pytest.mark.parametrize("missing_pattern", [r"module\.encoder\..*\.weight", "class_predictor"])
def test_a_missing_tensor_is_an_error(reference, tmp_path, missing_pattern):
    tensors = load_file(reference[0] / "model.safetensors")
    del tensors[next(name for name in sorted(tensors) if re.search(missing_pattern, name))]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((reference[0] / "config.json").read_text())
    with pytest.raises(CarqError, match="not a Mask2Former image checkpoint"):
        load_network(str(tmp_path))


def test_only_a_mask2former_name_is_downloaded(reference, monkeypatch):
    requested = []
    monkeypatch.setattr(
        "carq_cli.checkpoints.hub.PretrainedModel.fetch_directory",
        lambda self: requested.append(self.name) or reference[0],
    )
    assert len(load_network("facebook/mask2former-swin-tiny-coco-panoptic").classes) == 19
    with pytest.raises(CarqError, match="no such model"):
        load_network("rnus/my-run")
    assert requested == ["facebook/mask2former-swin-tiny-coco-panoptic"]


@pytest.mark.parametrize("name", ["r50", "swin-l", "small"])
def test_an_architecture_without_weights_cannot_be_loaded(name):
    with pytest.raises(UsageError, match="no released weights"):
        load_network(name)
