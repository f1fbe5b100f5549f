"""Detect the objects in each frame of the evaluation videos once, and cache them for `replay.py`.

Every recorded frame gets the zoom pass. Each has its own cache file, so a stopped run resumes.
"""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from carq_cli.annotations import Frame, Video
from carq_cli.checkpoints.load import load_network
from carq_cli.mask import Mask, compute_mask_iou, compute_region_overlap
from carq_cli.media.frame_range import get_playback_time
from carq_cli.media.frames import open_annotated_source
from carq_cli.metrics.jf import compare_masks
from carq_cli.model.network import Network
from carq_cli.model.preprocessing import to_input_tensor
from carq_cli.model.runtime.engine import prepare_for_inference
from carq_cli.ops import optical_flow
from carq_cli.ops.mask_fusion import WeightedMask, fuse_masks
from carq_cli.ops.numpy_boxes import compute_xywh_iou
from carq_cli.segmenters.queries.detect import QueryDetector
from carq_cli.segmenters.queries.inference_config import AREA_WEIGHT_EXPONENT, MIN_KEPT_FRACTIONS
from carq_cli.segmenters.queries.zoom_window import ZoomDetector
from carq_cli.tracking.detections import Detection, remove_duplicate_detections

MIN_RECORDED_SCORE = 0.4
MIN_FOREGROUND_SCORE = 0.7
"""A detection with a lower score is rarely tracked, so in fusion it gets only unclaimed pixels."""
CLASS_INDICES = {"pedestrian": 0, "car": 2}


@dataclass
class RecordedFrame:
    """A frame's detections, and their comparison with its G labelled objects."""

    time: float
    thumbnail: np.ndarray
    detections: list[Detection]
    true_ids: list[int]
    true_labels: list[int | None]
    """Class indices of the network. None if the dataset has no classes."""
    overlaps: np.ndarray
    """[G, detections]: the IoU, or J&F if the dataset has no classes."""
    is_ignored: np.ndarray
    """[detections]: whether it lies in an ignore region."""


@cache
def load_inference_network() -> Network:
    """Return the default model, prepared for the CPU."""
    return prepare_for_inference(load_network("coco"), torch.device("cpu"), "auto")


@torch.inference_mode()
def detect_objects(pixels: np.ndarray, labels: list[int]) -> list[Detection]:
    """Detect the classes at the indices `labels`, or all if it is empty, in the RGB `pixels`."""
    network = load_inference_network()
    is_selected = torch.tensor([not labels or k in labels for k in range(len(network.classes))])
    size = network.compute_input_size(*pixels.shape[:2])
    detector = QueryDetector(network, is_selected, MIN_RECORDED_SCORE)
    detections = detector(features := network.encode_images(to_input_tensor(pixels, size)[None]))
    zoomed = ZoomDetector(detector, size, network.encode_images)(pixels, features, detections)
    return (zoomed or detections).detections


def record_video(video: Video, stride: int, directory: Path) -> Iterator[RecordedFrame]:
    """Yield every `stride`-th frame of `video`, with detections cached in `directory`."""
    labels = {c.id: CLASS_INDICES[c.name] for c in video.categories if c.name in CLASS_INDICES}
    video = replace(video, frames=list(video.frames)[::stride])
    directory.mkdir(parents=True, exist_ok=True)
    for frame, truth in zip(open_annotated_source(video).pictures(), video.frames, strict=True):
        if not (path := directory / f"{frame.index}.pkl").exists():
            path.write_bytes(pickle.dumps(detect_objects(frame.pixels, [*labels.values()])))
        thumbnail = optical_flow.create_thumbnail(frame.pixels)
        detections = remove_duplicate_detections(pickle.loads(path.read_bytes()), *thumbnail.shape)
        masks = _fuse_detections(detections, video)
        true_ids = [id for id in truth.masks or truth.boxes if not video.tracks[id].iscrowd]
        crowds = [mask for id, mask in truth.masks.items() if id not in true_ids]
        crowd_fractions = compute_region_overlap(masks.values(), crowds) if crowds and masks else 0
        yield RecordedFrame(
            get_playback_time(frame.index, frame.time),
            thumbnail,
            [detections[k] for k in masks],
            true_ids,
            [labels.get(video.tracks[id].category_id) for id in true_ids],
            _compare_with_truth(truth, true_ids, [*masks.values()], has_classes=bool(labels)),
            np.zeros(len(masks)) + crowd_fractions > 0.5,
        )


def _fuse_detections(detections: list[Detection], video: Video) -> dict[int, Mask]:
    """Return disjoint masks at the size of `video`, by index in `detections`."""
    weighted_masks = []
    for index, detection in enumerate(detections):
        area = float(np.prod(detection.box[2:] - detection.box[:2])) + 1e-5
        weight = detection.score * area**-AREA_WEIGHT_EXPONENT
        weight /= 1 if detection.score >= MIN_FOREGROUND_SCORE else 100
        weighted_masks.append(WeightedMask(index, detection.patch, weight))
    return fuse_masks(weighted_masks, video.height, video.width, MIN_KEPT_FRACTIONS["tracks"])


def _compare_with_truth(
    truth: Frame, true_ids: list[int], masks: list[Mask], has_classes: bool
) -> np.ndarray:
    """Return `RecordedFrame.overlaps` for the objects `true_ids` of `truth`, and `masks`."""
    if not (true_ids and masks):
        return np.zeros((len(true_ids), len(masks)))
    if truth.boxes:
        corners = np.array([truth.boxes[id] for id in true_ids])
        true_boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        return compute_xywh_iou(true_boxes, np.array([mask.box for mask in masks], float))
    true_masks = [truth.masks[id] for id in true_ids]
    if has_classes:
        return compute_mask_iou(true_masks, masks)
    return compare_masks(true_masks, masks).mean(2)
