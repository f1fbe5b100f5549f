"""Conversion of frames' queries to detections."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from carq_cli.model.appearance import compute_appearance
from carq_cli.model.features import Features, WindowedMasks
from carq_cli.model.network import Network
from carq_cli.ops.boxes import compute_box_iou, find_duplicate_boxes
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.tracking.detections import Detection

MAX_BOX_IOU = 0.85
"""Boxes that overlap more are duplicates. Below this, only their masks can show it."""
MIN_PROPOSAL_SCORE = 0.3
"""The minimum score of a query that can trigger a zoom pass."""
# Two nearby frames are consistent if each confident proposal in one overlaps a likely proposal in
# the other.
MIN_CONFIDENT_SCORE = 0.94
MIN_LIKELY_SCORE = 0.7
MIN_CONSISTENT_IOU = 0.3
CPU_MASK_BATCH_SIZE = 4
"""Each batch size that occurs adds kernels and heap blocks: 12 MiB in all for sizes up to 4, and
150 MiB for sizes up to 12. Memory would grow as a video shows more different object counts."""


class Candidates(NamedTuple):
    """Queries with their predictions: K of one frame, or all [B, N] of a batch."""

    indices: Tensor
    queries: Tensor
    probabilities: Tensor
    boxes: Tensor

    def select_in_frames(self, is_selected: Tensor) -> list["Candidates"]:
        """Return the candidates of each of the first F frames for which `is_selected` [F, N]."""
        # Each boolean index would wait for the device.
        rows, counts = is_selected.nonzero(as_tuple=True), is_selected.sum(1).tolist()
        return list(map(Candidates, *(x[rows].split(counts) for x in self)))


class Proposals(NamedTuple):
    """The boxes [K, 4] and class probabilities of all possible objects, with or without a mask."""

    boxes: Tensor
    probabilities: Tensor

    def is_consistent_with(self, other: "Proposals") -> bool:
        """Return whether each confident object here is also in `other`, and the reverse."""
        is_overlapping = compute_box_iou(self.boxes[:, None], other.boxes) > MIN_CONSISTENT_IOU
        scores, other_scores = self.probabilities.sum(1), other.probabilities.sum(1)
        is_matched = (is_overlapping & (other_scores > MIN_LIKELY_SCORE)).any(1)
        is_other_matched = (is_overlapping.T & (scores > MIN_LIKELY_SCORE)).any(1)
        return bool(
            is_matched[scores > MIN_CONFIDENT_SCORE].all()
            and is_other_matched[other_scores > MIN_CONFIDENT_SCORE].all()
        )


class DetectorOutput(NamedTuple):
    """The result of the full-frame pass."""

    detections: list[Detection]
    """Sorted by descending score."""
    proposals: Proposals


@dataclass(frozen=True)
class QueryDetector:
    """Predicts masks for the queries whose selected classes reach `min_score` in total."""

    network: Network
    is_class_selected: Tensor
    """[classes] bool."""
    min_score: float

    def __call__(self, features: Features, queries: Tensor | None = None) -> DetectorOutput:
        """Return the output of `detect_batch` for the `features` and `queries` of one frame."""
        [output] = self.detect_batch(features, queries)
        return output

    def detect_batch(
        self, features: Features, queries: Tensor | None = None, frame_count: int | None = None
    ) -> list[DetectorOutput]:
        """Detect objects in B frames, given their `features` and normalized `queries` [B, N, C].

        If `queries` is None, they are decoded as for the first frame of a video. Any frames after
        the first `frame_count` are padding, and get no output.
        """
        min_score = min(MIN_PROPOSAL_SCORE, self.min_score)
        candidates, scores = self.score_queries(features, queries, min_score)
        scores = scores[:frame_count]
        frames = features.split_batch()[:frame_count]
        selected = candidates.select_in_frames(scores >= self.min_score)
        detections = self.build_detections(frames, selected, self.predict_masks(frames, selected))
        is_proposal = scores.cpu() >= min_score
        rows = detections, candidates.boxes.cpu(), candidates.probabilities.cpu(), is_proposal
        return [
            DetectorOutput(sort_by_score(x), Proposals(boxes[is_kept], probabilities[is_kept]))
            for x, boxes, probabilities, is_kept in zip(*rows, strict=False)
        ]

    def score_queries(
        self, features: Features, queries: Tensor | None, min_score: float
    ) -> tuple[Candidates, Tensor]:
        """Return all queries [B, N], and the total probability [B, N] of their selected classes.

        That is −1 for the duplicate of a better box that reaches `min_score`. `features` and
        `queries` are as in `detect_batch`.
        """
        network = self.network
        if queries is None:
            queries, _ = network.decode_frame(features, network.create_initial_state(features))
        probabilities = network.predict_probabilities(features, queries)
        boxes = network.predict_boxes(features, queries)
        scores = (probabilities * self.is_class_selected).sum(2)
        if network.config.identity == "tracks":
            priorities = probabilities.sum(2) * (scores >= min_score)
            scores = scores.masked_fill(find_duplicate_boxes(boxes, priorities, MAX_BOX_IOU), -1)
        indices = network.compute_query_ids(queries)
        return Candidates(indices, queries, probabilities, boxes), scores

    def predict_masks(
        self, frames: Sequence[Features], candidates: Sequence[Candidates]
    ) -> dict[int, WindowedMasks]:
        """Return the mask logits of the `candidates` of `frames`, by index of a frame with any."""
        requests = {
            k: (frames[k], x.queries, x.boxes) for k, x in enumerate(candidates) if len(x.boxes)
        }
        if requests and not self.network.mean.is_cpu:
            masks = self.network.predict_masks_in_frames(list(requests.values()))
            return dict(zip(requests, masks, strict=True))
        return {k: self._predict_masks_in_chunks(*request) for k, request in requests.items()}

    def _predict_masks_in_chunks(
        self, features: Features, queries: Tensor, boxes: Tensor
    ) -> WindowedMasks:
        """Return `Network.predict_masks`, for at most `CPU_MASK_BATCH_SIZE` queries at a time."""
        chunk_count = math.ceil(len(boxes) / CPU_MASK_BATCH_SIZE)
        chunks = zip(queries.chunk(chunk_count), boxes.chunk(chunk_count), strict=True)
        chunk_masks = [self.network.predict_masks(features, *chunk) for chunk in chunks]
        return WindowedMasks(*map(torch.cat, zip(*chunk_masks, strict=True)))

    def build_detections(
        self,
        frames: Sequence[Features],
        candidates: Sequence[Candidates],
        masks: Mapping[int, WindowedMasks],
    ) -> list[list[Detection]]:
        """Return for each of `frames` the detections of its `candidates` with non-empty `masks`.

        Appearances are pooled from `frames`.
        """
        # Every kernel is launched before the first copy to the host, which waits for the device.
        tensors = {}
        for k, frame_masks in masks.items():
            maps = [x[0, 0] for x in frames[k].pixels[self.network.appearance_maps]]
            indices, queries, probabilities, boxes = candidates[k]
            appearances = compute_appearance(maps, boxes, frame_masks)
            tensors[k] = (
                indices,
                probabilities,
                boxes,
                *frame_masks,
                F.normalize(queries),
                appearances,
            )
        return [
            [
                Detection(int(query), probabilities, box, CroppedLogits(window, logits), *vectors)
                for query, probabilities, box, window, logits, *vectors in zip(
                    *(x.cpu().numpy() for x in tensors.get(k, ())), strict=True
                )
                if logits.max() > 0
            ]
            for k in range(len(frames))
        ]


def sort_by_score(detections: list[Detection]) -> list[Detection]:
    """Return `detections` sorted by descending score."""
    return sorted(detections, key=lambda detection: -detection.score)
