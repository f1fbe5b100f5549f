"""Timings of the models that carq is compared with. carq depends on none of them.

Each `time_` function takes RGB frames and returns seconds per frame, after loading and warm-up.
"""

import os
import time

import cv2
import numpy as np
import torch
from safetensors.torch import load_file

from carq_cli.checkpoints.hub import DETR, SAM
from carq_cli.checkpoints.key_mapping import rename_tensors

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def time_per_frame(function, frames) -> float:
    """Return the mean seconds of `function` on each of `frames`, after one warm-up call."""
    with torch.inference_mode():
        function(frames[0])
        start_time = time.perf_counter()
        for frame in frames:
            function(frame)
    return (time.perf_counter() - start_time) / len(frames)


def preprocess_frame(frame: np.ndarray, width: int, height: int) -> torch.Tensor:
    """Resize and normalize the RGB `frame` to a [1, 3, `height`, `width`] tensor."""
    image = (cv2.resize(frame, (width, height)) / 255 - MEAN) / STD
    return torch.from_numpy(image).float().permute(2, 0, 1)[None].contiguous()


def time_mask2former(frames) -> float:
    """Time only the forward pass of Mask2Former-R50 on `frames`, with random weights."""
    from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation, ResNetConfig

    backbone = ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    config = Mask2FormerConfig(backbone_config=backbone, num_labels=80)
    model = Mask2FormerForUniversalSegmentation(config).eval()
    return time_per_frame(model, [preprocess_frame(frame, 864, 480) for frame in frames])


def time_yolo(size: str, frames) -> float:
    """Time only the forward pass of YOLO11-seg of `size` at 640×384, with random weights."""
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics.nn.tasks import SegmentationModel

    model = SegmentationModel(f"yolo11{size}-seg.yaml", verbose=False).eval().fuse(verbose=False)
    return time_per_frame(model, [preprocess_frame(frame, 640, 384) for frame in frames])


def load_transformers_detr():
    """Load DETR with transformers' ResNet, as its default backbone needs timm and torchvision."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    rules = [
        (r"conv_encoder\.model\.conv1", "model.embedder.embedder.convolution"),
        (r"conv_encoder\.model\.bn1", "model.embedder.embedder.normalization"),
        *(
            (rf"conv_encoder\.model\.layer{n + 1}", f"model.encoder.stages.{n}.layers")
            for n in range(4)
        ),
        *((rf"\.conv{n + 1}\.", f".layer.{n}.convolution.") for n in range(3)),
        *((rf"\.bn{n + 1}\.", f".layer.{n}.normalization.") for n in range(3)),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
        (r"\.fc", ".mlp.fc"),
        ("out_proj", "o_proj"),
    ]
    tensors = rename_tensors(load_file(DETR.fetch_directory() / "model.safetensors"), rules)
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = DetrForObjectDetection(config)
    model.load_state_dict({name: x for name, x in tensors.items() if "num_batches" not in name})
    return model.eval()


class DetectTrackSegmentPipeline:
    """DETR at the frame's size, then OC-SORT, then SAM 2.1 tiny at 1024×1024."""

    def __init__(self) -> None:
        from trackers import OCSORTTracker
        from transformers import Sam2Model

        self.detr = load_transformers_detr()
        self.sam = Sam2Model.from_pretrained(SAM.fetch_directory()).eval()
        self.tracker = OCSORTTracker()

    def __call__(self, frame: np.ndarray) -> dict[int, np.ndarray]:
        """Return the masks in the RGB `frame`, by track id."""
        from supervision import Detections

        height, width = frame.shape[:2]
        outputs = self.detr(preprocess_frame(frame, width, height))
        scores, labels = outputs.logits[0].softmax(-1)[:, :-1].max(-1)
        center, size = outputs.pred_boxes[0, scores > 0.9].numpy().reshape(-1, 2, 2).swapaxes(0, 1)
        boxes = np.hstack([center - size / 2, center + size / 2])
        tracked = self.tracker.update(
            Detections(
                boxes * (width, height, width, height),
                confidence=scores[scores > 0.9].numpy(),
                class_id=labels[scores > 0.9].numpy(),
            )
        )
        if not len(tracked):
            return {}
        prompts = torch.from_numpy(tracked.xyxy / (width, height, width, height)).float() * 1024
        sam_outputs = self.sam(
            preprocess_frame(frame, 1024, 1024), input_boxes=prompts[None], multimask_output=False
        )
        masks = torch.nn.functional.interpolate(
            sam_outputs.pred_masks[0], (height, width), mode="bilinear"
        )
        pairs = zip(tracked.tracker_id.tolist(), masks[:, 0].numpy() > 0, strict=True)
        return {id: mask for id, mask in pairs if id >= 0}


def time_pipeline(frames) -> float:
    """Time `DetectTrackSegmentPipeline` on `frames`."""
    return time_per_frame(DetectTrackSegmentPipeline(), frames)
