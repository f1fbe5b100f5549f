"""A `FrameDetector` for the detection, instance and zero-shot models of `transformers`."""

import hashlib
import inspect
from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from carq_cli.annotations import Box, Category
from carq_cli.checkpoints.detectors import load_detector, map_labels_to_categories
from carq_cli.classes import normalize_class_name
from carq_cli.errors import UsageError
from carq_cli.mask import Mask
from carq_cli.media.source import DecodedFrame
from carq_cli.model.runtime.engine import use_torch_threads
from carq_cli.ops.numpy_boxes import compute_xywh_iou
from carq_cli.prompts import compute_bounding_box
from carq_cli.segmenters.classes import select_categories
from carq_cli.segmenters.detected.detector import FrameDetection
from carq_cli.settings import Settings

DEFAULT_THRESHOLDS = {"boxes": 0.5, "masks": 0.5, "text": 0.3} | {
    # A softmax over the classes gives much higher scores than a sigmoid for each.
    **dict.fromkeys(("detr", "yolos", "table-transformer"), 0.9),
    **dict.fromkeys(("maskformer", "mask2former", "eomt", "eomt_dinov3"), 0.8),
    **{"owlv2": 0.2, "owlvit": 0.1},
}
"""By the model's `model_type`, or else by its detector type."""
MIN_THRESHOLD_FRACTION = 0.5
"""A detection that reaches this fraction of the threshold keeps an existing track active."""
MAX_BOX_IOU = 0.75
"""Non-maximum suppression removes a box that overlaps a better one by more than this."""


class HubDetector:
    """Runs the `transformers` model that `settings.model` names."""

    def __init__(self, settings: Settings, device: torch.device, threads: int) -> None:
        if settings.fast or settings.size:
            option = "--fast" if settings.fast else "--size"
            raise UsageError(f"{option} does not apply to {settings.model}, a transformers model")
        self.detector_type, model, self.processor = load_detector(settings.model)
        self.model, self.threads = model.to(device), threads
        default_threshold = DEFAULT_THRESHOLDS.get(
            model.config.model_type, DEFAULT_THRESHOLDS[self.detector_type]
        )
        self.threshold = default_threshold if settings.threshold is None else settings.threshold
        if self.detector_type != "text":
            self.classes = map_labels_to_categories(model.config)
            self.categories = select_categories(settings, list(self.classes.values()))
        elif names := {normalize_class_name(name): name for name in settings.classes}:
            # The names are sorted, since a run may be resumed with them in another order.
            self.categories = [Category(k, names[n]) for k, n in enumerate(sorted(names), 1)]
            self.classes = dict(enumerate(self.categories))
            self._check_token_limit(settings.model)
        else:
            raise UsageError(f"{settings.model} finds what --classes names: give camel,kiteboard")

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of the model's classes and weights."""
        digest = hashlib.sha256(ascii(self.classes).encode())
        for _, tensor in sorted(self.model.state_dict().items()):
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def __call__(self, decoded_frame: DecodedFrame) -> list[FrameDetection]:
        """Detect the objects in `decoded_frame`, with class-agnostic non-maximum suppression.

        A model may give one object a box for each likely class.
        """
        kept: list[FrameDetection] = []
        for detection in sorted(
            self.predict_detections(decoded_frame.pixels), key=lambda detection: -detection.score
        ):
            ious = compute_xywh_iou(
                np.array([other.box.xywh for other in kept]), np.array(detection.box.xywh)
            )
            if ious.max(initial=0) <= MAX_BOX_IOU and min(detection.box.xywh[2:]) >= 1:
                kept.append(detection)
        return kept

    @torch.inference_mode()
    def predict_detections(self, pixels: np.ndarray) -> Iterator[FrameDetection]:
        """Yield the library's post-processed detections for RGB `pixels`, clipped to the frame."""
        height, width = pixels.shape[:2]
        text = {"text": [self._get_text_labels()]} if self.detector_type == "text" else {}
        inputs = self.processor(images=Image.fromarray(pixels), **text, return_tensors="pt")
        with use_torch_threads(self.threads):
            outputs = self.model(**inputs.to(self.model.device))
        options = {
            "threshold": MIN_THRESHOLD_FRACTION * self.threshold,
            "target_sizes": [(height, width)],
        }
        if self.detector_type == "masks":
            for score, label, binary_map in self._decode_instances(outputs, options):
                if label in self.classes and binary_map.any():
                    mask = Mask.from_array(binary_map.bool().cpu().numpy())
                    yield FrameDetection(
                        score, self.classes[label].id, compute_bounding_box(mask), mask
                    )
            return
        task = "grounded_object_detection" if self.detector_type == "text" else "object_detection"
        [result] = getattr(self.processor, f"post_process_{task}")(outputs, **options)
        if "grounding-dino" in self.model.config.model_type:
            labels = self._select_phrases(
                outputs.logits[0], inputs.input_ids[0], MIN_THRESHOLD_FRACTION * self.threshold
            )
        else:
            labels = result["labels"]
        corners = result["boxes"].cpu().numpy().clip(0, [width, height, width, height]).tolist()
        for score, label, box in zip(
            result["scores"].tolist(), labels.tolist(), corners, strict=True
        ):
            if label in self.classes:
                yield FrameDetection(score, self.classes[label].id, Box(*box))

    def _get_text_labels(self) -> list[str]:
        """Return the class names as text prompts: in lower case, with spaces for full stops."""
        # Grounding DINO ends each phrase with a full stop.
        return [category.name.lower().replace(".", " ") for category in self.categories]

    def _check_token_limit(self, model_name: str) -> None:
        """Raise `UsageError` if the text encoder would truncate or reject the class names."""
        config, labels = self.model.config, self._get_text_labels()
        if "grounding-dino" in config.model_type:
            texts = {"the whole list": ". ".join(labels) + "."}
            limit = config.max_text_len
        else:
            texts = {repr(label): label for label in labels}
            limit = config.text_config.max_position_embeddings
        for description, text in texts.items():
            if (token_count := len(self.processor.tokenizer(text).input_ids)) > limit:
                raise UsageError(
                    f"--classes: {description} has {token_count} tokens, and {model_name} reads "
                    f"at most {limit}; shorten it"
                )

    def _decode_instances(
        self, outputs: Any, options: dict[str, Any]
    ) -> Iterator[tuple[float, int, torch.Tensor]]:
        """Yield each instance's score, label and binary mask [H, W]. Masks may overlap.

        The library's default output is one id map, in which a low-scoring instance can overwrite
        a confident one.
        """
        post_process = self.processor.post_process_instance_segmentation
        if "return_binary_maps" in inspect.signature(post_process).parameters:
            [result] = post_process(outputs, **options, return_binary_maps=True)
            for index, segment in enumerate(result["segments_info"]):
                yield segment["score"], segment["label_id"], result["segmentation"][index]
        elif "class_queries_logits" in outputs:  # EoMT: an id map for each query.
            class_logits, mask_logits = outputs.class_queries_logits, outputs.masks_queries_logits
            scores = class_logits[0].softmax(-1)[:, :-1].amax(-1)
            for query in (scores >= options["threshold"]).nonzero().flatten().tolist():
                query_outputs = SimpleNamespace(
                    class_queries_logits=class_logits[:, [query]],
                    masks_queries_logits=mask_logits[:, [query]],
                )
                [result] = post_process(query_outputs, **options)
                for segment in result["segments_info"]:
                    binary_map = result["segmentation"] == segment["id"]
                    yield segment["score"], segment["label_id"], binary_map
        else:  # DETR, whose post-processing gives a single query the whole frame.
            scores, labels = outputs.logits[0].softmax(-1)[:, :-1].max(-1)
            [size] = options["target_sizes"]
            for query in (scores > options["threshold"]).nonzero().flatten().tolist():
                logits = F.interpolate(outputs.pred_masks[:, [query]], size, mode="bilinear")
                yield scores[query].item(), labels[query].item(), logits[0, 0] > 0

    def _select_phrases(
        self, logits: torch.Tensor, tokens: torch.Tensor, min_score: float
    ) -> torch.Tensor:
        """Return the index of the phrase with the best mean token probability, for each query.

        `logits` is [queries, tokens] and `tokens` holds the token ids. Queries that do not exceed
        `min_score` are dropped, as in the library. The library's own label joins all high-scoring
        tokens, which may come from several phrases.
        """
        probabilities = logits.sigmoid()
        probabilities = probabilities[probabilities.amax(1) > min_score]
        separators = (
            (tokens == self.processor.tokenizer.convert_tokens_to_ids(".")).nonzero().flatten()
        )
        ends = separators.tolist()
        means = [
            probabilities[:, a + 1 : b].mean(1) for a, b in zip([0, *ends], ends, strict=False)
        ]
        return torch.stack(means, 1).nan_to_num().argmax(1)
