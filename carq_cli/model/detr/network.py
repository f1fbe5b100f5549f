"""The default family: DETR predicts each query's class and box, and carq's heads the masks."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model import heads
from carq_cli.model.config import ModelConfig
from carq_cli.model.detr.crop_classifier import compute_crop_descriptors, extract_crops
from carq_cli.model.detr.dense_detector import DenseDetector, select_proposals
from carq_cli.model.detr.linear_probe import LinearProbe, compute_box_descriptors
from carq_cli.model.dinov2 import Dinov2
from carq_cli.model.features import DecoderState, Features, WindowedMasks
from carq_cli.model.layers import Attention, FeedForward, build_mlp, compute_sine_positions
from carq_cli.model.network import Network
from carq_cli.model.trunk import Trunk
from carq_cli.ops.boxes import compute_box_area, find_duplicate_boxes

ENCODER_LAYER_COUNT = 6
PROPOSAL_NMS_IOU = 0.5
MASK_BATCH_SIZE = 32


class EncoderLayer(nn.Module):
    """One layer of DETR's transformer encoder."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention = Attention(config.dim, config.heads)
        self.ffn = FeedForward(config.dim, config.ffn)

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        """Update the cells `x` [B, M, C], whose encodings are `position` [M, C]."""
        return self.ffn(self.self_attention(x, position, x + position, x))


class Detr(Network):
    """DETR with a mask head. Queries predict things, and a separate head predicts stuff.

    `Features.pixels` holds the maps of `heads.PYRAMID_CHANNELS`, then each dense detector's output.
    The attribute `lessons`, a tensor key, holds one linear probe per fine-tuning.
    """

    trunk: Trunk
    lessons: Sequence[LinearProbe]
    objectives = ("frames", "propagation")
    cross_first = False
    size_multiple = 32
    # C2 and C3. Deeper maps encode class and pose rather than color and texture.
    appearance_maps = slice(1, 3)
    bfloat16_modules = ("projection", "encoder", "decoder", "mask_head")
    default_threshold = 0.9  # DETR's scores are overconfident.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, [c for c in config.categories if c.isthing])
        self.stuff_classes = tuple(c for c in config.categories if not c.isthing)
        self.trunk = Trunk()
        self.projection = nn.Conv2d(2048, config.dim, 1)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(ENCODER_LAYER_COUNT))
        self.box_head = build_mlp(config.dim, config.dim, config.dim, 4)
        self.mask_head = heads.MaskHead(config.dim)
        self.stuff_head = heads.StuffHead(len(self.stuff_classes)) if self.stuff_classes else None
        # The classifier keeps the base's classes. Each probe maps to the next probe's classes.
        class_counts = [*(probe.known for probe in config.lessons), len(self.classes)]
        self.classifier = nn.Linear(config.dim, class_counts[0] + 1)
        probes = (
            LinearProbe(*x, config.dim) for x in zip(config.lessons, class_counts[1:], strict=True)
        )
        self.lessons = nn.ModuleList(probes)  # type: ignore[assignment]
        # Set by `checkpoints.store.attach_dinov2`, if a probe has a crop classifier.
        self.dinov2: Dinov2 | None = None

    def encode_images(self, images: Tensor) -> Features:
        """Return features with T = 1 for RGB `images` [B, 3, H, W], valued 0 to 255."""
        images = self.normalize_images(images.contiguous())
        images = images.contiguous(memory_format=self.trunk.memory_format)
        *fine, c5 = self.trunk(images)
        grid = self.projection(c5).float()
        x, position = grid.flatten(2).transpose(1, 2), compute_sine_positions(grid)
        for layer in self.encoder:
            x = layer(x, position)
        encoded = x.transpose(1, 2).unflatten(2, grid.shape[2:])
        pixels = (images, *fine, encoded)
        predictions = (detector(pixels) for detector in self.dense_detectors)
        features = Features((encoded,), pixels=(*pixels, *predictions))
        return features.map_tensors(lambda x: x[:, None])

    @property
    def dense_detectors(self) -> list[DenseDetector]:
        """The dense detectors of the linear probes that have one."""
        return [probe.finder for probe in self.lessons if probe.finder]

    def _select_proposals(self, features: Features) -> list[tuple[Tensor, Tensor]]:
        """Return the (logits, boxes) of each dense detector's proposals in the newest frame."""
        return [select_proposals(x[:, -1]) for x in features.pixels[len(heads.PYRAMID_CHANNELS) :]]

    def decode_frame(self, frame: Features, state: DecoderState) -> tuple[Tensor, DecoderState]:
        """Decode `frame` as `Network.decode_frame` does, and append a query for each proposal."""
        queries, state = super().decode_frame(frame, state)
        return self.append_proposal_queries(frame, queries), state

    def append_proposal_queries(self, features: Features, queries: Tensor) -> Tensor:
        """Return the decoder's `queries`, followed by one for each proposal in `features`."""
        proposals = zip(self.dense_detectors, self._select_proposals(features), strict=True)
        placeholders = [
            detector.query.expand(*logits.shape, -1) for detector, (logits, _) in proposals
        ]
        return torch.cat([queries[:, : self.config.queries], *placeholders], 1)

    def predict_boxes(self, features: Features, queries: Tensor) -> Tensor:
        """Return normalized boxes [B, N, 4]: those of DETR's `queries`, then the proposals'."""
        center, size = self.box_head(queries[:, : self.config.queries]).sigmoid().chunk(2, -1)
        detr_boxes = torch.cat([center - size / 2, center + size / 2], -1)
        return torch.cat([detr_boxes, *(boxes for _, boxes in self._select_proposals(features))], 1)

    def predict_objectness(self, features: Features, queries: Tensor) -> Tensor:
        """Return the probability [B, N] that each of `queries` is an object of any class."""
        objectness = 1 - self.classifier(queries[:, : self.config.queries]).softmax(-1)[..., -1]
        if not (proposal_logits := [logits for logits, _ in self._select_proposals(features)]):
            return objectness
        # A proposal is suppressed by a better proposal, or by a confident DETR detection.
        detr_logits = torch.where(objectness > self.default_threshold, 100, -100)
        logits = torch.cat([detr_logits, *proposal_logits], 1)
        boxes = self.predict_boxes(features, queries)
        scores = logits.sigmoid() * ~find_duplicate_boxes(boxes, logits, PROPOSAL_NMS_IOU)
        return torch.cat([objectness, scores[:, objectness.shape[1] :]], 1)

    def predict_probabilities(self, features: Features, queries: Tensor) -> Tensor:
        """Return the class probabilities [B, N, classes] of normalized `queries` [B, N, C].

        DETR's are lowered for boxes with a side below `config.reliable_side`, and are 0 for
        proposals. Each linear probe is then applied in order.
        """
        boxes, query_count = self.predict_boxes(features, queries), self.config.queries
        height, width = features.pixels[0].shape[-2:]
        side = (compute_box_area(boxes[:, :query_count]) * height * width).sqrt()
        size_penalty = (self.config.reliable_side / side.clamp(min=1)).clamp(min=1).log()
        logits = self.classifier(queries[:, :query_count])
        logits = logits + F.pad(size_penalty[..., None], (logits.shape[-1] - 1, 0))
        proposal_count = queries.shape[1] - query_count
        probabilities = F.pad(logits.softmax(-1)[..., :-1], (0, 0, 0, proposal_count))
        if self.lessons:
            descriptors = compute_box_descriptors(features.pixels, boxes)
            objectness = self.predict_objectness(features, queries)
            for probe in self.lessons:
                logits = probe.compute_logits(descriptors)
                if probe.crop_classifier:
                    describers = (partial(self._describe_boxes, x[-1]) for x in features.pixels[0])
                    frames = zip(logits, boxes, objectness, describers, strict=True)
                    logits = torch.stack([probe.crop_classifier(*frame) for frame in frames])
                probabilities = probe(logits, objectness, probabilities)
        return probabilities

    def _describe_boxes(self, image: Tensor, boxes: Tensor) -> Tensor:
        """Return the crop descriptors of `boxes` [K, 4] in the normalized `image` [3, H, W]."""
        assert self.dinov2 is not None
        return compute_crop_descriptors(self.dinov2, extract_crops(image, boxes))

    def get_size_penalized_classes(self) -> Tensor:
        """Return flags [classes]: whether each inherits DETR's penalty on small objects."""
        penalties = torch.full_like(self.classifier.bias[:-1], self.config.reliable_side)
        for probe in self.lessons:
            penalties = penalties @ probe.inherits
        return penalties > 0

    def prepare_mask_inputs(
        self, features: Features, queries: Tensor, boxes: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the mask windows of `boxes` [K, 4], and the mask head's crops and queries.

        `features` holds one frame (B = T = 1), and `queries` [K, C] are normalized.
        """
        pixels = [x[0, 0] for x in features.pixels]
        height, width = pixels[0].shape[1:]
        scale, margin = self.config.mask_window or heads.DEFAULT_MASK_WINDOW
        windows = heads.compute_mask_windows(boxes, height, width, scale, margin)
        if self.lessons:
            descriptors = compute_box_descriptors(features.pixels, boxes[None])[0]
            for probe in self.lessons:
                queries = queries + probe.compute_query_offsets(descriptors)
        return windows, heads.crop_pyramid(pixels, windows), queries

    def predict_masks(self, features: Features, queries: Tensor, boxes: Tensor) -> WindowedMasks:
        """Return the mask logits of `queries` [K, C], each in a window around its box [K, 4].

        `features` holds one frame. A threshold of 0 maximizes the expected Dice score.
        """
        windows, crops, queries = self.prepare_mask_inputs(features, queries, boxes)
        return WindowedMasks(windows, self._compute_mask_logits(crops, queries))

    def predict_masks_in_frames(
        self, requests: Sequence[tuple[Features, Tensor, Tensor]]
    ) -> list[WindowedMasks]:
        """Return `predict_masks` of each of `requests`, running the mask head on all together.

        Its input is padded to batches of `MASK_BATCH_SIZE`, since cuDNN plans each shape anew.
        """
        windows, crops, queries = zip(
            *(self.prepare_mask_inputs(*request) for request in requests), strict=True
        )
        counts = [len(x) for x in windows]
        padding = -sum(counts) % MASK_BATCH_SIZE
        columns = (
            torch.cat([*parts, parts[0].new_zeros(padding, *parts[0].shape[1:])])
            for parts in (queries, *zip(*crops, strict=True))
        )
        batches = zip(*(x.split(MASK_BATCH_SIZE) for x in columns), strict=True)
        logits = torch.cat([self._compute_mask_logits(x[1:], x[0]) for x in batches])
        return list(map(WindowedMasks, windows, logits.split([*counts, padding])))

    def _compute_mask_logits(self, crops: Sequence[Tensor], queries: Tensor) -> Tensor:
        """Return the logits [K, h, w] for the `crops` and `queries` of `prepare_mask_inputs`."""
        return heads.shift_logits_for_dice(self.mask_head(crops, queries)[-1].float())

    def predict_stuff(self, features: Features) -> Tensor | None:
        """Return stuff logits [stuff_classes + 1, H/8, W/8], or None if there is no stuff head."""
        if self.stuff_head is None:
            return None
        return self.stuff_head([x[:, 0] for x in features.pixels])[0]

    def quantize_trunk(self) -> None:
        """Replace the trunk with an int8 one, if it is calibrated and onnxruntime is installed."""
        # Without onnxruntime, which has no build for Python 3.15, the trunk stays in float32.
        if self.trunk.ranges.any() and find_spec("onnxruntime"):
            from carq_cli.model.runtime.int8 import Int8Trunk

            self.trunk = Int8Trunk(self.trunk)  # type: ignore[assignment]
