"""Loading of detectors that run on the model classes and processors of `transformers`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from carq_cli.annotations import Category
from carq_cli.checkpoints.hub import describe_download_error, download_file, is_hub_name
from carq_cli.checkpoints.timm_resnet import replace_timm_backbone
from carq_cli.checkpoints.transformers_support import silence_transformers, summarize_error
from carq_cli.errors import CarqError, UsageError
from carq_cli.storage.files import read_json

DetectorType = Literal["boxes", "masks", "text"]

DETECTOR_TYPES: dict[str, DetectorType] = {
    "ZERO_SHOT_OBJECT_DETECTION": "text",
    "OBJECT_DETECTION": "boxes",
    "INSTANCE_SEGMENTATION": "masks",
    "UNIVERSAL_SEGMENTATION": "masks",
}
UNSUPPORTED_TYPES = {
    "oneformer": "it needs a task prompt",
    "videomt": "it takes clips, not single frames",
    "pp_ocr": "it detects text lines, not objects",
}
"""By `model_type` prefix: why carq cannot run a model whose task is in `DETECTOR_TYPES`."""
WEIGHT_PATTERNS = "*.safetensors", "pytorch_model*.bin"
"""In order of preference: only the first that matches is downloaded. Code is never downloaded."""


class LoadedDetector(NamedTuple):
    """A `transformers` model in evaluation mode, with its processor."""

    detector_type: DetectorType
    model: Any
    processor: Any


class _Config(msgspec.Struct):
    model_type: str = "mask2former"


def is_detector(model: str) -> bool:
    """Return whether the `--model` value `model` names a `transformers` detector.

    Mask2Former is excluded, because carq runs it as its own network.
    """
    if (config := Path(model, "config.json")).is_file():
        return read_json(config, _Config).model_type != "mask2former"
    return is_hub_name(model) and "mask2former" not in model.lower()


def fetch_detector_directory(model: str) -> Path:
    """Return the directory of `model`, a path or a hub name. Download it if it is not cached."""
    if not is_hub_name(model):
        return Path(model)

    from huggingface_hub import snapshot_download

    for cached in True, False:
        for weight_pattern in WEIGHT_PATTERNS:
            patterns = ["*.json", "*.txt", "*.model", weight_pattern]
            try:
                directory = Path(
                    snapshot_download(model, allow_patterns=patterns, local_files_only=cached)
                )
            except Exception as error:  # The hub's and its HTTP client's errors share no base.
                if cached:
                    continue
                raise CarqError(
                    f"{model}: no such model here, and cannot download one of that name from "
                    f"https://huggingface.co ({describe_download_error(error)})"
                ) from error
            if any(directory.glob(weight_pattern)) and any(
                directory.glob("*processor_config.json")
            ):
                return directory
    raise CarqError(f"{model}: the hub has no weights or no processor of that name")


def load_detector(model: str) -> LoadedDetector:
    """Load the detector that `model` names, a directory or a hub name, in float32."""
    detector_type, architecture, config, directory = _identify_detector(model)

    from transformers import AutoImageProcessor, AutoProcessor

    try:
        processor = (
            AutoProcessor if detector_type == "text" else AutoImageProcessor
        ).from_pretrained(directory, trust_remote_code=False)
        tensors = replace_timm_backbone(config, directory)
        loaded, loading_info = architecture.from_pretrained(
            None if tensors else directory,
            config=config,
            state_dict=tensors,
            dtype="float32",
            output_loading_info=True,
        )
    except Exception as error:
        raise _wrap_load_error(model, error) from error
    # `transformers` would initialize missing tensors randomly.
    if missing := sorted(loading_info["missing_keys"]):
        raise CarqError(f"{model}: its weights lack {missing[0]}")
    if getattr(processor, "do_split_image", False):
        raise CarqError(
            f"{model}: carq cannot run a semantic segmentation checkpoint, whose processor sets "
            "do_split_image. Give an instance or panoptic checkpoint"
        )
    return LoadedDetector(detector_type, loaded.eval(), processor)


def read_detector_categories(model: str) -> list[Category] | None:
    """Return the categories of `model`, or None if it takes its classes as text prompts."""
    detector_type, _, config, _ = _identify_detector(model)
    return None if detector_type == "text" else list(map_labels_to_categories(config).values())


def map_labels_to_categories(config: Any) -> dict[int, Category]:
    """Return the category of each label in `config.id2label`, except for `N/A` placeholders.

    A category's id is its label, plus 1 if label 0 is used.
    """
    names = {label: name for label, name in sorted(config.id2label.items()) if name != "N/A"}
    return {label: Category(label + (0 in names), name) for label, name in names.items()}


def _identify_detector(model: str) -> tuple[DetectorType, Any, Any, Path]:
    """Return the detector type, `transformers` class, config and directory of `model`."""
    try:
        import transformers
    except ImportError as error:
        raise UsageError(
            f"--model {model} needs transformers: install carq's `mask2former` extra"
        ) from error
    silence_transformers()
    directory = fetch_detector_directory(model)
    try:
        config = _load_config(directory)
    except Exception as error:
        raise _wrap_load_error(model, error) from error
    saved_architectures: Sequence[str] = config.architectures or ()
    name = next(iter(saved_architectures), config.model_type)
    for prefix, reason in UNSUPPORTED_TYPES.items():
        if config.model_type.startswith(prefix):
            raise CarqError(f"{model}: carq cannot run {name}: {reason}")
    for task, detector_type in DETECTOR_TYPES.items():
        with suppress(KeyError):
            architecture = getattr(transformers, f"MODEL_FOR_{task}_MAPPING")[type(config)]
            if architecture.__name__ in saved_architectures or not saved_architectures:
                return detector_type, architecture, config, directory
    raise CarqError(
        f"{model}: carq cannot run {name}. It runs the architectures that transformers lists "
        "for object detection, zero-shot object detection, and instance or universal segmentation"
    )


def _load_config(directory: Path) -> Any:
    """Load config.json, also in the layout of transformers 4, which names the backbone.

    transformers 5 would ask the hub on every load whether that name is a repository.
    """
    from transformers import AutoConfig

    fields = read_json(directory / "config.json", dict[str, Any])
    if not fields.get("backbone") or fields.get("backbone_config") or "auto_map" in fields:
        return AutoConfig.from_pretrained(directory, trust_remote_code=False)
    options = fields.get("backbone_kwargs") or {}
    if not fields.get("use_timm_backbone", True):
        backbone = read_json(download_file(fields["backbone"], "config.json"), dict[str, Any])
    elif options:
        backbone = {"model_type": "timm_backbone", "backbone": fields["backbone"]}
    else:  # The library has each architecture's default options, and makes no request.
        return AutoConfig.for_model(**fields)
    fields["backbone_config"] = backbone | options
    return AutoConfig.for_model(**fields)


def _wrap_load_error(model: str, error: Exception) -> CarqError:
    """Convert any `error` that `transformers` raised for `model` to a one-line CarqError."""
    cause = summarize_error(error)
    if isinstance(error, ImportError):
        return UsageError(f"--model {model} needs another package: {cause}")
    if "trust_remote_code" in str(error):
        cause = "it brings code of its own, which carq never runs"
    return CarqError(f"{model}: transformers cannot load it: {cause}")
