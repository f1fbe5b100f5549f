"""Runs SAM on batches of objects whose crops have the same shape.

The number of operator calls and of device-to-host copies depends on the batches, not on the
objects in them: per-object tensors enter by one `torch.stack`, and leave by one `unbind`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from carq_cli.media.source import DecodedFrame
from carq_cli.model.preprocessing import resize_image
from carq_cli.model.runtime.cuda_graphs import capture_on_cuda
from carq_cli.model.sam2.decoder import PADDING_LABEL, DecoderOutput
from carq_cli.model.sam2.network import TOKEN_STRIDE, FeaturePyramid, MemoryBatch, Sam2
from carq_cli.ops.cropped_logits import CroppedLogits
from carq_cli.propagation.budget import TokenBudget
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.regions import SearchRegion
from carq_cli.propagation.state import MemoryEntry, ObjectState

MIN_POINT_SLOTS = 3
"""Points are padded to this count, so that no click, two clicks and a box share one shape."""

LabelledPoint = tuple[float, float, int]
"""x and y in frame pixels, and a label of the prompt encoder."""


@dataclass
class EncodedFrame:
    """A frame, and the features of its full extent and of the crop that was encoded last."""

    decoded_frame: DecodedFrame
    features: dict[SearchRegion, FeaturePyramid] = field(default_factory=dict)

    @cached_property
    def size(self) -> np.ndarray:
        """Width and height."""
        return np.array(self.decoded_frame.pixels.shape[1::-1])

    def is_full_frame(self, region: SearchRegion) -> bool:
        """Return whether `region` covers the whole frame."""
        return region[:4] == (0, 0, *self.size.tolist())


class MaskQuery(NamedTuple):
    """What to segment in `region`: from `points`, from an object's memory, or from a `mask`."""

    region: SearchRegion
    points: Sequence[LabelledPoint] = ()
    object_state: ObjectState | None = None
    mask: MaskCrop | None = None


@dataclass(frozen=True)
class MaskPrediction:
    """One candidate mask of one object."""

    region: SearchRegion
    frame_size: np.ndarray
    logits: np.ndarray
    """[4S, 4S], over `region`."""
    predicted_iou: float
    object_logit: float
    """Positive where the model holds the object to be visible."""
    features: Tensor
    """[S, S, 256], for the memory encoder."""
    mask_token: Tensor

    @cached_property
    def _upsampled(self) -> tuple[tuple[slice, slice], np.ndarray]:
        """The mask's rows and columns in the frame, and its logits there at frame resolution."""
        window = self.region.box / np.tile(self.frame_size, 2)
        return CroppedLogits(window, self.logits).resize_to_frame(*self.frame_size[::-1].tolist())

    @property
    def pixel_logits(self) -> np.ndarray:
        """The logits at each of `mask.pixels`."""
        return self._upsampled[1]

    @cached_property
    def mask(self) -> MaskCrop:
        """The pixels with a positive logit, at frame resolution. It may be empty."""
        (rows, columns), logits = self._upsampled
        return MaskCrop(logits > 0, columns.start, rows.start)

    @property
    def is_visible(self) -> bool:
        """Whether the object logit is positive and the mask is not empty."""
        return self.object_logit > 0 and self.mask.area > 0

    @property
    def is_truncated(self) -> bool:
        """Whether the mask reaches an edge of its region that is not an edge of the frame."""
        region = self.region
        is_inner_edge = region.box != (0, 0, *self.frame_size)
        tolerance = np.tile(region.size / region.side / 2, 2)
        return bool((is_inner_edge & (np.abs(self.mask.box - region.box) < tolerance)).any())


class MemoryUpdate(NamedTuple):
    """A frame to encode as a memory. `logits` are square, and span `prediction.region`."""

    prediction: MaskPrediction
    logits: np.ndarray


class MaskPredictor:
    def __init__(self, sam: Sam2, budget: TokenBudget) -> None:
        self.sam, self.budget = sam, budget
        self._encode_images = capture_on_cuda(sam.encode_images, sam.device)
        self._attend_to_memory = capture_on_cuda(sam.attend_to_memory, sam.device)
        self._decode_masks = capture_on_cuda(sam.decode_masks, sam.device)
        self._encode_memory = capture_on_cuda(self._encode_logits, sam.device)

    def predict_masks(
        self, frame: EncodedFrame, queries: Mapping[int, MaskQuery]
    ) -> dict[int, list[MaskPrediction]]:
        """Return each query's four candidates, in the order of `DecoderOutput`."""

        def get_shape(id: int) -> tuple:
            """Return the batch key of query `id`: its side, point count and kinds of input."""
            region, points, object_state, mask = queries[id]
            return region.side, _count_point_slots(points), object_state is None, mask is None

        # Every batch is launched before the first copy to the host waits for the device.
        launched = [
            (ids[:count], *self._decode_batch(frame, [queries[id] for id in ids]))
            for ids, count in self._iterate_batches(list(queries), get_shape)
        ]
        predictions = {}
        for ids, pyramid, output in launched:
            logits = output.logits.cpu().numpy()
            scores = torch.cat([output.predicted_ious, output.object_logits[:, None]], 1).tolist()
            features, tokens = pyramid.stride16.unbind(), output.mask_tokens.flatten(0, 1).unbind()
            for row, id in enumerate(ids):
                *ious, object_logit = scores[row]
                region = queries[id].region
                predictions[id] = [
                    MaskPrediction(
                        region, frame.size, logits[row, k], iou, object_logit, features[row], token
                    )
                    for k, (iou, token) in enumerate(zip(ious, tokens[4 * row :], strict=False))
                ]
        return predictions

    def encode_memories(
        self, updates: Mapping[int, MemoryUpdate]
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """Return each update's memory features [S, S, 64] and object pointer [256], in float16."""

        def get_shape(id: int) -> tuple:
            """Return the batch key of update `id`: its region's side and its logits' shape."""
            return updates[id].prediction.region.side, updates[id].logits.shape

        encoded: dict[int, tuple[Tensor, Tensor]] = {}
        for ids, count in self._iterate_batches(list(updates), get_shape):
            predictions = [updates[id].prediction for id in ids]
            features, pointers = self._encode_memory(
                torch.stack([prediction.features for prediction in predictions]),
                self._upload_array([updates[id].logits for id in ids]),
                torch.stack([prediction.mask_token for prediction in predictions]),
            )
            rows = zip(features.unbind(), pointers.unbind(), strict=True)
            encoded.update(zip(ids[:count], rows, strict=False))
        return encoded

    def encode_regions(
        self, frame: EncodedFrame, regions: Sequence[SearchRegion]
    ) -> FeaturePyramid:
        """Return the features of `regions`, which have one side. Single regions are cached."""
        if len(regions) == 1 and regions[0] in frame.features:
            return frame.features[regions[0]]
        resolution, image = TOKEN_STRIDE * regions[0].side, frame.decoded_frame.pixels
        crops = {
            r: resize_image(image[r.top : r.bottom, r.left : r.right], (resolution, resolution))
            for r in set(regions)
        }
        pyramid = self._encode_images(self._upload_array([crops[r] for r in regions], np.uint8))
        if len(regions) == 1:
            kept = {r: x for r, x in frame.features.items() if frame.is_full_frame(r)}
            frame.features = kept | {regions[0]: pyramid}
        return pyramid

    def _iterate_batches(
        self, ids: Sequence[int], get_shape: Callable[[int], tuple]
    ) -> Iterator[tuple[list[int], int]]:
        """Yield each batch's ids, padded by repeating the last, and their count without padding.

        `get_shape` returns a key that starts with the bucket's side.
        """
        groups = defaultdict[tuple, list[int]](list)
        for id in ids:
            groups[get_shape(id)].append(id)
        for (side, *_), group in groups.items():
            for size in self.budget.split_batches(side, len(group)):
                batch, group = group[:size], group[size:]
                yield batch + batch[-1:] * (size - len(batch)), len(batch)

    def _decode_batch(
        self, frame: EncodedFrame, queries: Sequence[MaskQuery]
    ) -> tuple[FeaturePyramid, DecoderOutput]:
        """Encode the regions of `queries` in `frame`, and return their features and SAM's output.

        The queries share one input shape. Each is decoded with its points, and with its object's
        memory or else its mask, if it has one.
        """
        pyramid = self.encode_regions(frame, [query.region for query in queries])
        resolution = TOKEN_STRIDE * queries[0].region.side
        if queries[0].object_state:
            embedding = self._attend_to_memory(pyramid.stride16, self._gather_memory(queries))
        elif queries[0].mask:
            masks = [q.mask.resample_to_region(q.region, resolution) for q in queries if q.mask]
            embedding = self.sam.embed_masks(pyramid.stride16, self._upload_array(masks))
        else:
            embedding = self.sam.embed_without_memory(pyramid.stride16)
        points = np.full(
            (len(queries), _count_point_slots(queries[0].points), 3), PADDING_LABEL, float
        )
        for row, query in zip(points, queries, strict=True):
            for slot, (x, y, label) in enumerate(query.points):
                row[slot] = *query.region.normalize_points((x, y)) + 0.5 / resolution, label
        return pyramid, self._decode_masks(pyramid, embedding, self._upload_array(points))

    def _gather_memory(self, queries: Sequence[MaskQuery]) -> MemoryBatch:
        """Stack the memory banks, each shifted so that the object lies where it is expected."""
        entries, pointers = list[MemoryEntry](), list[Tensor]()
        offsets, ages, pointer_ages = [], [], []
        for region, _, state, _ in queries:
            assert state is not None
            own_entries, own_ages = zip(*state.memory.get_memory_slots(), strict=True)
            own_pointers, own_pointer_ages = zip(*state.memory.get_pointer_slots(), strict=True)
            center = region.normalize_points(state.motion.predict_center())
            offsets.append(center - [entry.center for entry in own_entries])
            entries += own_entries
            pointers += own_pointers
            ages.append(own_ages)
            pointer_ages.append(own_pointer_ages)
        side = min(queries[0].region.side, self.budget.max_memory_side)
        features = _stack_memories(entries, side)
        return MemoryBatch(
            features.unflatten(0, (len(queries), -1)),
            self._upload_array(offsets),
            self._upload_array(ages),
            torch.stack(pointers).unflatten(0, (len(queries), -1)),
            self._upload_array(pointer_ages),
        )

    def _encode_logits(
        self, features: Tensor, logits: Tensor, tokens: Tensor
    ) -> tuple[Tensor, ...]:
        """Return float16 memory features and object pointers for the mask `logits` [B, h, w].

        `features` are the stride-16 image features, and `tokens` the decoder's mask tokens.
        """
        resolution = TOKEN_STRIDE * features.shape[1]
        masks = F.interpolate(logits[:, None], resolution, mode="bilinear")[:, 0].sigmoid()
        # The journal stores tensors through NumPy, which has no bfloat16.
        return tuple(x.half() for x in self.sam.encode_memory(features, masks, tokens))

    def _upload_array(self, values: ArrayLike, dtype: type = np.float32) -> Tensor:
        """Copy `values` to the model's device, as a tensor of the NumPy `dtype`."""
        # CUDA stages the array before it returns. Metal would read it after it has been freed.
        device = self.sam.device
        return torch.from_numpy(np.array(values, dtype)).to(
            device, non_blocking=device.type == "cuda"
        )


def _count_point_slots(points: Sequence[LabelledPoint]) -> int:
    """Return the number of `points` plus one for padding, and at least `MIN_POINT_SLOTS`."""
    return max(len(points) + 1, MIN_POINT_SLOTS)


def _stack_memories(entries: Sequence[MemoryEntry], side: int) -> Tensor:
    """Return the entries' features [N, side, side, 64], resampled where their side differs."""
    features = [entry.features for entry in entries]
    indices_by_side = defaultdict[Hashable, list[int]](list)
    for index, x in enumerate(features):
        if len(x) != side:
            indices_by_side[len(x)].append(index)
    for indices in indices_by_side.values():
        stacked = torch.stack([features[index] for index in indices]).permute(0, 3, 1, 2)
        resized = F.interpolate(stacked, side, mode="nearest-exact").permute(0, 2, 3, 1)
        for index, x in zip(indices, resized.unbind(), strict=True):
            features[index] = x
    return torch.stack(features)
