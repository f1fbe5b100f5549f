"""`HubDetector` with DETR's real weights, and with tiny random models against `transformers`."""

import json
import shutil
import socket

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from footage import CATEGORIES, generate_moving_frames
from PIL import Image

from carq_cli.checkpoints.detectors import fetch_detector_directory, is_detector
from carq_cli.checkpoints.hub import download_file, is_hub_name
from carq_cli.checkpoints.load import load_network, read_model_categories
from carq_cli.errors import CarqError, UsageError
from carq_cli.media.frames import open_source
from carq_cli.media.source import DecodedFrame
from carq_cli.segmenters.classes import select_categories
from carq_cli.segmenters.detected.hub import HubDetector
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

PIXELS = next(generate_moving_frames())
LABELS = {"id2label": {0: "camel", 1: "horse", 2: "kite"}}
SIZE = {"size": {"height": 64, "width": 64}}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "camel", "kite", "##board", "red"]


def build_real_time_detr(config, model):
    backbone = {"hidden_sizes": [8, 8, 8, 8], "depths": [1] * 4, "out_indices": [2, 3, 4]}
    widths = {"encoder_in_channels": [8] * 3, "num_queries": 9, "decoder_layers": 2}
    settings = config(
        backbone_config=transformers.RTDetrResNetConfig(**backbone), **widths, **LABELS
    )
    return model(settings), transformers.RTDetrImageProcessorPil(**SIZE)


def build_rf_detr(model):
    stages = {"num_hidden_layers": 2, "out_indices": [1, 2], "num_windows": 1, "patch_size": 16}
    backbone = transformers.RfDetrDinov2Config(hidden_size=16, num_attention_heads=2, **stages)
    sizes = {"num_queries": 9, "decoder_layers": 1, "group_detr": 1, "decoder_ffn_dim": 16}
    config = transformers.RfDetrConfig(backbone_config=backbone, **sizes, **LABELS)
    return getattr(transformers, model)(config), transformers.RfDetrImageProcessor(**SIZE)


def build_detr_with_masks():
    stages = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [1, 2, 3, 4]}
    sizes = {"num_queries": 1, "encoder_layers": 1, "decoder_layers": 1, "d_model": 128}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(**stages), **sizes, **LABELS
    )
    model = transformers.DetrForSegmentation(config)
    model.detr.class_labels_classifier.bias.data[1] = 9
    model.mask_head.output_conv.bias.data[:] = 9
    return model, transformers.DetrImageProcessorPil(**SIZE)


def build_maskformer():
    stages = {"depths": [1] * 4, "num_heads": [1] * 4, "out_indices": [1, 2, 3, 4]}
    config = transformers.MaskFormerConfig(
        backbone_config=transformers.MaskFormerSwinConfig(embed_dim=8, window_size=2, **stages),
        decoder_config=transformers.DetrConfig(num_queries=3, decoder_layers=1, decoder_ffn_dim=16),
        **LABELS,
    )
    processor = transformers.MaskFormerImageProcessorPil(**SIZE)
    return transformers.MaskFormerForInstanceSegmentation(config), processor


def build_eomt():
    sizes = build_encoder_config(num_hidden_layers=2, num_blocks=1, num_queries=3, image_size=64)
    model = transformers.EomtForUniversalSegmentation(transformers.EomtConfig(**sizes, **LABELS))
    size = {"shortest_edge": 64, "longest_edge": 64}
    return model, transformers.EomtImageProcessorPil(size=size, do_pad=True)


def build_tokenizer():
    return transformers.BertTokenizer(
        {word: k for k, word in enumerate(VOCABULARY)}, model_max_length=16
    )


def build_encoder_config(**overrides):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return sizes | {"num_hidden_layers": 1} | overrides


def build_grounding_dino():
    stages = {"depths": [1] * 4, "num_heads": [1] * 4, "out_indices": [2, 3, 4], "window_size": 2}
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(embed_dim=8, **stages),
        text_config=build_encoder_config(model_type="bert", vocab_size=len(VOCABULARY)),
        **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 9},
    )
    images = transformers.GroundingDinoImageProcessorPil(size={"height": 128, "width": 128})
    processor = transformers.GroundingDinoProcessor(images, build_tokenizer())
    return transformers.GroundingDinoForObjectDetection(config), processor


def build_owlv2():
    text = build_encoder_config(vocab_size=len(VOCABULARY))
    vision = build_encoder_config(image_size=64, patch_size=16)
    config = transformers.Owlv2Config(text_config=text, vision_config=vision, projection_dim=16)
    processor = transformers.Owlv2Processor(
        transformers.Owlv2ImageProcessorPil(**SIZE), build_tokenizer()
    )
    return transformers.Owlv2ForObjectDetection(config), processor


MODEL_BUILDERS = {
    "rt-detr": lambda: build_real_time_detr(
        transformers.RTDetrV2Config, transformers.RTDetrV2ForObjectDetection
    ),
    "d-fine": lambda: build_real_time_detr(
        transformers.DFineConfig, transformers.DFineForObjectDetection
    ),
    "rf-detr": lambda: build_rf_detr("RfDetrForObjectDetection"),
    "rf-detr-seg": lambda: build_rf_detr("RfDetrForInstanceSegmentation"),
    "detr-seg": build_detr_with_masks,
    "maskformer": build_maskformer,
    "eomt": build_eomt,
    "grounding-dino": build_grounding_dino,
    "owlv2": build_owlv2,
}


def save_model(name, directory):
    torch.manual_seed(0)
    model, processor = MODEL_BUILDERS[name]()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    # `transformers` selects a processor's backend by what is installed.
    return model.eval(), transformers.AutoProcessor.from_pretrained(directory)


def create_detector(directory, **options):
    return HubDetector(Settings(model=str(directory), **options), torch.device("cpu"), 1)


def run_model(model, processor, **text):
    with torch.inference_mode():
        return model(**processor(images=Image.fromarray(PIXELS), **text, return_tensors="pt"))


def assert_detections_equal(actual, reference):
    assert len(actual) == len(reference["scores"]) > 0
    np.testing.assert_allclose([f.score for f in actual], reference["scores"], atol=1e-5)
    boxes = reference["boxes"].numpy().clip(0, [160, 96, 160, 96])
    np.testing.assert_allclose([f.box for f in actual], boxes, atol=1e-2)


@pytest.mark.parametrize("name", ["rt-detr", "d-fine", "rf-detr"])
def test_boxes_match_transformers(name, tmp_path):
    model, processor = save_model(name, tmp_path)
    outputs = run_model(model, processor)
    [reference] = processor.post_process_object_detection(outputs, 0.0, [(96, 160)])
    detector = create_detector(tmp_path, threshold=0.0)
    assert_detections_equal(actual := list(detector.predict_detections(PIXELS)), reference)
    names = {category.id: category.name for category in detector.categories}
    expected = [LABELS["id2label"][label] for label in reference["labels"].tolist()]
    assert [names[detection.category_id] for detection in actual] == expected
    boxes = [detection.box for detection in detector(DecodedFrame(0, PIXELS))]
    assert 0 < len(boxes) == len(set(boxes))


@pytest.mark.parametrize("name", ["rf-detr-seg", "maskformer"])
def test_instances_match_transformers(name, tmp_path):
    model, processor = save_model(name, tmp_path)
    [reference] = processor.post_process_instance_segmentation(
        run_model(model, processor), 0.0, target_sizes=[(96, 160)], return_binary_maps=True
    )
    actual = list(create_detector(tmp_path, threshold=0.0).predict_detections(PIXELS))
    assert actual
    expected = zip(reference["segments_info"], reference["segmentation"], strict=True)
    for detection, (segment, binary_map) in zip(actual, expected, strict=True):
        assert (detection.score, detection.category_id) == (
            segment["score"],
            segment["label_id"] + 1,
        )
        assert np.array_equal(detection.mask.to_array(), binary_map)


@pytest.mark.parametrize("name", ["rf-detr-seg", "maskformer", "eomt", "detr-seg"])
def test_an_instance_inside_another_keeps_its_whole_mask(name, tmp_path):
    save_model(name, tmp_path)
    # Query 0 is a small horse, inside the camel of query 1 and the kite of query 2.
    class_logits = torch.full((1, 3, 3 if name == "rf-detr-seg" else 4), -9.0)
    class_logits[0, [0, 1, 2], [1, 0, 2]] = torch.tensor([5.0, 9, 1])
    mask_logits = torch.full((1, 3, 64, 64), -20.0)
    mask_logits[0, 0, 16:24, 16:24] = mask_logits[0, 1, 8:32, 8:32] = 20
    mask_logits[0, 2, :32, :48] = 20

    def replace_logits(module, inputs, outputs):
        if "class_queries_logits" in outputs:
            outputs.class_queries_logits, outputs.masks_queries_logits = class_logits, mask_logits
        else:
            outputs.logits, outputs.pred_masks = class_logits, mask_logits

    hub_detector = create_detector(tmp_path)
    hub_detector.model.register_forward_hook(replace_logits)
    # EoMT pads a frame to a square, so this frame is one.
    detections = hub_detector(DecodedFrame(0, np.zeros((64, 64, 3), np.uint8)))
    assert {f.category_id: f.mask.area for f in detections} == {2: 8 * 8, 1: 24 * 24, 3: 32 * 48}


@pytest.mark.parametrize("name", ["owlv2", "grounding-dino"])
def test_classes_are_the_text_of_a_zero_shot_model(name, tmp_path):
    model, processor = save_model(name, tmp_path)
    text = [["camel", "red kiteboard"]]
    outputs = run_model(model, processor, text=text)
    [reference] = processor.post_process_grounded_object_detection(
        outputs, threshold=0.0, target_sizes=[(96, 160)], text_labels=text
    )
    detector = create_detector(tmp_path, threshold=0.0, classes=("Red kiteboard", "camel"))
    assert_detections_equal(actual := list(detector.predict_detections(PIXELS)), reference)
    assert [(c.id, c.name) for c in detector.categories] == [(1, "camel"), (2, "Red kiteboard")]
    if name == "owlv2":
        assert [text[0][detection.category_id - 1] for detection in actual] == reference[
            "text_labels"
        ]
    assert read_model_categories(str(tmp_path)) is None
    with pytest.raises(UsageError, match="finds what --classes names"):
        create_detector(tmp_path)


@pytest.mark.parametrize(
    ("name", "word_count", "message"),
    [
        ("owlv2", 14, "'red red .*' has 17 tokens, and .* reads at most 16"),
        # [CLS], "camel", two full stops and [SEP] are the other five tokens.
        ("grounding-dino", 251, "the whole list has 257 tokens, and .* reads at most 256"),
    ],
)
def test_text_beyond_the_token_limit_is_refused(name, word_count, message, tmp_path):
    save_model(name, tmp_path)
    longest = " ".join(["red"] * word_count)
    assert list(
        create_detector(tmp_path, threshold=0.0, classes=("camel", longest)).predict_detections(
            PIXELS
        )
    )
    with pytest.raises(UsageError, match=message):
        create_detector(tmp_path, classes=("camel", f"{longest} red"))


def test_grounding_dino_assigns_the_highest_scoring_phrase(tmp_path):
    _, processor = save_model("grounding-dino", tmp_path)
    tokens = processor.tokenizer("camel. red kiteboard.", return_tensors="pt").input_ids[0]
    #                 [CLS] camel . red kite ##board . [SEP]
    logits = torch.tensor([[-9.0, 2, -9, 0, 0, 0, -9, -9], [-9] * 8, [-9, -1, -9, 0, 3, 3, -9, -9]])
    detector = create_detector(tmp_path, classes=("camel", "red kiteboard"))
    assert detector._select_phrases(logits, tokens, 0.2).tolist() == [0, 1]


def test_detr_from_the_hub_finds_the_cup_in_the_example(pytestconfig):
    settings = Settings(model="facebook/detr-resnet-50", classes=("cup",), end=0.1)
    source = open_source(pytestconfig.rootpath / "examples/clip.mp4")
    with Annotator(settings, "cpu").annotate(source) as video:
        assert [(c.id, c.name) for c in video.categories] == [(47, "cup")]
        assert [list(frame.masks) for frame in video.frames] == [[1], [1]]


def test_unsupported_models_and_options_are_rejected(tmp_path):
    save_model("rt-detr", original := tmp_path / "whole")
    with pytest.raises(CarqError, match="not be trained or exported"):
        load_network(str(original))
    with pytest.raises(UsageError, match="--size does not apply"):
        create_detector(original, size=320)

    def copy_with_config(name, **changes):
        update_config(shutil.copytree(original, tmp_path / name), **changes)
        return tmp_path / name

    with pytest.raises(CarqError, match="deeper: its weights lack"):
        create_detector(copy_with_config("deeper", decoder_layers=3))
    with pytest.raises(CarqError, match="bare: carq cannot run RTDetrV2Model"):
        create_detector(copy_with_config("bare", architectures=["RTDetrV2Model"]))
    custom = copy_with_config("own", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (custom / "own.py").write_text("raise SystemExit")
    with pytest.raises(CarqError, match="code of its own, which carq never runs"):
        create_detector(custom)


@pytest.mark.parametrize(
    ("model_type", "architecture", "reason"),
    [
        ("oneformer", "OneFormerForUniversalSegmentation", ": it needs a task prompt"),
        ("videomt", "VideomtForUniversalSegmentation", ": it takes clips"),
        ("pp_ocrv5_mobile_det", "PPOCRV5MobileDetForObjectDetection", ": it detects text"),
        ("sam3", "Sam3Model", ". It runs the architectures"),
    ],
)
def test_unsupported_architecture_is_rejected_with_its_name(
    model_type, architecture, reason, tmp_path
):
    transformers.AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(
        tmp_path
    )
    with pytest.raises(CarqError, match=f"carq cannot run {architecture}{reason}"):
        create_detector(tmp_path)


def test_a_semantic_eomt_checkpoint_is_refused(tmp_path):
    _, processor = save_model("eomt", tmp_path)
    processor.do_split_image = True
    processor.save_pretrained(tmp_path)
    with pytest.raises(CarqError, match="cannot run a semantic segmentation checkpoint"):
        create_detector(tmp_path)


@pytest.fixture
def forbid_network(monkeypatch):
    """Returns a function after whose call any name lookup fails the test."""

    def block_lookups():
        huggingface_hub.close_session()  # A pooled connection would need no lookup.
        monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(host))

    return block_lookups


def update_config(directory, **fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_timm_backbone_saved_by_transformers_4_loads_offline(tmp_path, forbid_network):
    original = fetch_detector_directory("facebook/detr-resnet-50")
    for name in "config.json", "preprocessor_config.json":
        shutil.copy(original / name, tmp_path)
    (tmp_path / "model.safetensors").symlink_to(original / "model.safetensors")
    update_config(
        tmp_path,
        backbone_config=None,
        backbone_kwargs={"in_chans": 3, "out_indices": [1, 2, 3, 4]},
        use_pretrained_backbone=True,
        use_timm_backbone=True,
        transformers_version="4.57.1",
    )
    expected = create_detector(original).fingerprint
    forbid_network()
    assert create_detector(tmp_path).fingerprint == expected


def test_a_hub_backbone_saved_by_transformers_4_is_read_from_the_cache(tmp_path, forbid_network):
    download_file("microsoft/resnet-50", "config.json")
    save_model("rt-detr", tmp_path)
    update_config(
        tmp_path,
        backbone="microsoft/resnet-50",
        backbone_config=None,
        backbone_kwargs={"out_indices": [2, 3, 4]},
        use_timm_backbone=False,
    )
    forbid_network()
    assert [category.name for category in read_model_categories(str(tmp_path))] == [
        "camel",
        "horse",
        "kite",
    ]


def test_a_mistyped_path_is_not_a_name_on_the_hub(tmp_path, monkeypatch):
    (tmp_path / "trained/coins").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    paths = "trained/cions trianed/coins runs/mine a/b.safetensors ./a/b ~/b /a/b a/b/c coins"
    assert not any(map(is_hub_name, paths.split()))
    assert is_detector("PekingU/rtdetr_v2_r18vd")
    assert not is_detector("facebook/mask2former-swin-tiny-coco-panoptic")


def test_classes_are_selected_by_synonym_and_unknown_ones_get_suggestions():
    assert select_categories(Settings(classes=("Dog", "people")), CATEGORIES) == [*CATEGORIES[:3:2]]
    with pytest.raises(UsageError, match=r"no class camel;.* --object .* --model \S+grounding"):
        select_categories(Settings(classes=("camel",)), CATEGORIES)
    with pytest.raises(UsageError, match="did you mean person"):
        select_categories(Settings(classes=("persn",)), CATEGORIES)
    with pytest.raises(UsageError, match="wall is stuff"):
        select_categories(Settings(classes=("wall",)), CATEGORIES)
