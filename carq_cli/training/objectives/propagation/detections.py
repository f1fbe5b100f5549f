"""Converting a labelled video to the propagator's input: detections with their true track ids."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from carq_cli.annotations import Frame
from carq_cli.mask import compute_mask_iou
from carq_cli.media.frame_range import get_playback_time
from carq_cli.media.source import DecodedFrame
from carq_cli.model.caroq.tokens import Tokens
from carq_cli.model.network import Network
from carq_cli.model.preprocessing import to_input_tensor
from carq_cli.ops import optical_flow
from carq_cli.ops.boxes import compute_box_iou
from carq_cli.ops.mask_fusion import WeightedMask, binarize_masks
from carq_cli.ops.matching import match_pairs
from carq_cli.ops.shot_boundaries import compute_flow_unless_cut
from carq_cli.segmenters.queries.detect import QueryDetector
from carq_cli.tracking.detections import (
    Detection,
    detections_to_tokens,
    remove_duplicate_detections,
)

STRIDE_PROBABILITIES = {1: 0.35, -1: 0.3, 2: 0.2, -3: 0.15}
"""The frame strides that a sample may use, and their probabilities. Negative is backward."""
MAX_TOKEN_COUNT = 20
MIN_DETECTION_SCORE = 0.3
"""Below the tracker's threshold, because a user may lower that."""
MIN_MASK_IOU = 0.3
# Unlabelled detections are linked by box IoU, across at most this many frames.
MIN_BOX_IOU, MAX_GAP_FRAMES = 0.4, 3

DetectFunction = Callable[[np.ndarray], list[Detection]]


@dataclass(frozen=True)
class DetectionSequence:
    """The detections of consecutive frames. Each tensor is [frames, M, ...] or [frames, ...]."""

    tokens: Tokens
    ids: Tensor
    """The track id of each token. It is negative for an unlabelled object."""
    times: Tensor
    cameras: dict[int, Tensor]
    """By stride: the camera motion since the frame one stride earlier. NaN at a cut."""
    drifts: dict[int, Tensor]
    """By stride: the optical flow of each token since the frame one stride earlier."""

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the fields as a flat dictionary for a safetensors file."""
        tensors = {"ids": self.ids, "times": self.times}
        tensors |= {f"tokens/{name}": x for name, x in self.tokens._asdict().items()}
        tensors |= {f"cameras/{stride}": x for stride, x in self.cameras.items()}
        return tensors | {f"drifts/{stride}": x for stride, x in self.drifts.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Rebuild a sequence from the `tensors` that `to_tensors` returned."""
        tokens = Tokens(*(tensors[f"tokens/{name}"] for name in Tokens._fields))
        cameras = {stride: tensors[f"cameras/{stride}"] for stride in STRIDE_PROBABILITIES}
        drifts = {stride: tensors[f"drifts/{stride}"] for stride in STRIDE_PROBABILITIES}
        return cls(tokens, tensors["ids"], tensors["times"], cameras, drifts)


class _DetectedFrame(NamedTuple):
    time: float
    thumbnail: np.ndarray
    detections: list[Detection]
    ids: dict[int, int]
    """Track ids, by index in `detections`."""


@torch.no_grad()
def detect_things(network: Network, size: int | None, image: np.ndarray) -> list[Detection]:
    """Detect the things in the RGB `image`, resized to the short side `size`, without memory."""
    shape = network.compute_input_size(len(image), image.shape[1], size)
    device = network.mean.device
    features = network.encode_images(to_input_tensor(image, shape)[None].to(device))
    is_thing = torch.tensor([category.isthing for category in network.classes], device=device)
    return QueryDetector(network, is_thing, MIN_DETECTION_SCORE)(features).detections


def build_detection_sequence(
    labelled_frames: Iterable[tuple[DecodedFrame, Frame]], detect: DetectFunction
) -> DetectionSequence | None:
    """Run `detect` on `labelled_frames`, and give each detection the id of the mask it overlaps.

    Returns None if nothing is detected.
    """
    frames = []
    for decoded_frame, frame in labelled_frames:
        thumbnail = optical_flow.create_thumbnail(decoded_frame.pixels)
        detections = remove_duplicate_detections(detect(decoded_frame.pixels), *thumbnail.shape)[
            :MAX_TOKEN_COUNT
        ]
        weighted_masks = [
            WeightedMask(k, detection.patch, 1) for k, detection in enumerate(detections)
        ]
        masks, ids = binarize_masks(weighted_masks, *decoded_frame.pixels.shape[:2]), {}
        if masks and frame.masks:
            pairs = _match_by_iou(
                compute_mask_iou([*masks.values()], [*frame.masks.values()]), MIN_MASK_IOU
            )
            ids = {list(masks)[row]: list(frame.masks)[column] for row, column in pairs}
        frames.append(
            _DetectedFrame(
                get_playback_time(decoded_frame.index, decoded_frame.time),
                thumbnail,
                detections,
                ids,
            )
        )
    if not (
        example := next((detected.detections for detected in frames if detected.detections), None)
    ):
        return None
    _link_unlabelled_detections(frames)

    def pad_rows(rows: Iterable[Tensor]) -> Tensor:
        """Stack each frame's `rows` as [frames, M, ...], padded with zeros."""
        return pad_sequence(list(rows), batch_first=True)

    rows = (
        [
            x[0, : len(detected.detections)]
            for x in detections_to_tokens(detected.detections or example, None, 1)
        ]
        for detected in frames
    )
    tokens = Tokens(*map(pad_rows, zip(*rows, strict=True)))
    padded_ids = pad_rows(torch.tensor([s.ids[k] for k in sorted(s.ids)]).long() for s in frames)
    cameras, drifts = {}, {}
    for stride in STRIDE_PROBABILITIES:
        cameras[stride], drifts[stride] = _measure_motion(frames, stride, tokens.valid.shape[1])
    times = torch.tensor([detected.time - frames[0].time for detected in frames])
    return DetectionSequence(tokens, padded_ids, times, cameras, drifts)


def _match_by_iou(ious: np.ndarray, min_iou: float) -> list[tuple[int, int]]:
    """Return the (row, column) pairs of the best assignment among the `ious` above `min_iou`."""
    return list(zip(*match_pairs(ious * (ious > min_iou)), strict=True))


def _link_unlabelled_detections(frames: Sequence[_DetectedFrame]) -> None:
    """Give negative track ids to the unlabelled detections, which also occur at inference."""
    new_ids, last_seen = count(-1, -1), dict[int, tuple[int, np.ndarray]]()
    for t, detected in enumerate(frames):
        boxes = {k: d.box for k, d in enumerate(detected.detections) if k not in detected.ids}
        last_seen = {
            id: observation
            for id, observation in last_seen.items()
            if observation[0] >= t - MAX_GAP_FRAMES
        }
        if boxes and last_seen:
            current_boxes = torch.from_numpy(np.stack([*boxes.values()]))
            previous_boxes = torch.from_numpy(np.stack([box for _, box in last_seen.values()]))
            for row, column in _match_by_iou(
                compute_box_iou(current_boxes[:, None], previous_boxes).numpy(), MIN_BOX_IOU
            ):
                detected.ids[list(boxes)[row]] = list(last_seen)[column]
        last_seen |= {
            detected.ids.setdefault(k, next(new_ids)): (t, box) for k, box in boxes.items()
        }


def _measure_motion(
    frames: Sequence[_DetectedFrame], stride: int, token_count: int
) -> tuple[Tensor, Tensor]:
    """Return the camera motion [frames, 3] and token flow [frames, token_count, 2] at `stride`.

    Only every `abs(stride)`-th frame is measured. The camera is NaN and the flow 0 in the other
    frames, at a cut, and where no frame lies `stride` earlier.
    """
    cameras, drifts = np.full((len(frames), 3), np.nan), np.zeros((len(frames), token_count, 2))
    for t in range(0, len(frames), abs(stride)):
        detected = frames[t]
        if 0 <= t - stride < len(frames):
            flow = compute_flow_unless_cut(frames[t - stride].thumbnail, detected.thumbnail)
            if flow is not None:
                motion = optical_flow.estimate_motion(
                    detected.thumbnail, flow, (d.box for d in detected.detections)
                )
                cameras[t] = motion.camera
                for k, detection in enumerate(detected.detections):
                    drifts[t, k] = motion.compute_object_shift(detection.patch)
    return torch.from_numpy(cameras).float(), torch.from_numpy(drifts).float()
