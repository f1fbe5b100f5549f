"""The `dinov2` family's network."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor
from torch.nn import functional as F

from carq_cli.model.anchored.decoder import (
    MIN_EXPRESSED_SCORE,
    AnchoredDecoder,
    AnchoredMaskEmbedding,
    QueryFields,
)
from carq_cli.model.anchored.pixel_decoder import PixelDecoder
from carq_cli.model.clip_network import ClipNetwork
from carq_cli.model.config import Count, ModelConfig
from carq_cli.model.dinov2 import PATCH_SIZE, Dinov2
from carq_cli.model.features import Features

DINOV2_DIM = 384
LOST_FRAME_COUNT = 12
"""The number of frames for which a query is propagated after it last had an object."""


class AnchoredEncoderConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`ModelConfig.encoder` for this family."""

    blocks: Annotated[int, msgspec.Meta(ge=1, le=12)] = 3
    """The number of DINOv2's blocks that run. Later blocks add semantics, and time."""
    width: Count = 16
    """The pixel decoder's channel count at stride 4."""
    dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.1
    """The fraction of DINOv2's channels that are dropped in training."""


class AnchoredNetwork(ClipNetwork):
    """A frozen DINOv2, a convolutional pixel decoder and the anchored CAROQ decoder."""

    decoder_class = AnchoredDecoder
    size_multiple = 16
    appearance_maps = slice(1, None)
    default_threshold = 0.5
    supervises_initial_queries = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.categories)
        self.encoder_config = encoder = msgspec.convert(config.encoder, AnchoredEncoderConfig)
        self.trunk = PixelDecoder(DINOV2_DIM, config.dim, encoder.width, encoder.dropout)
        self.mask_embedding = AnchoredMaskEmbedding(config.dim)
        # Set by `checkpoints.store.attach_dinov2`.
        self.dinov2: Dinov2 | None = None

    @property
    def clip_length(self) -> int:
        """An anchor holds for one frame, so training advances frame by frame, as inference does."""
        return 1

    def encode_frozen_features(self, images: Tensor) -> Features:
        """Return DINOv2's features of RGB `images` [B, 3, H, W] as a level, and `images` as pixels.

        A patch covers `size_multiple` pixels of `images`.
        """
        assert self.dinov2 is not None
        size = [side // self.size_multiple * PATCH_SIZE for side in images.shape[2:]]
        resized = F.interpolate(images.float(), size, mode="bilinear")
        patches = self.dinov2(resized.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return Features((patches[:, None],), (), (images[:, None],))

    def complete_features(self, frozen: Features) -> Features:
        """Run the pixel decoder on `frozen` [B, T, ...], from `encode_frozen_features`."""
        patches, images = frozen.levels[0], self.normalize_images(frozen.pixels[0])
        inputs = (
            x.flatten(0, 1).contiguous(memory_format=torch.channels_last) for x in (images, patches)
        )
        level, pixels = (x.unflatten(0, patches.shape[:2]) for x in self.trunk(*inputs))
        return Features((level,), (pixels,), (pixels, level))

    def encode_images(self, images: Tensor) -> Features:
        """Return the level and the pixel map (T = 1) of RGB `images` [B, 3, H, W]."""
        return self.complete_features(self.encode_frozen_features(images))

    def decode_queries(
        self,
        features: Features,
        previous: Tensor | None = None,
        carried: Tensor | None = None,
        filled: Tensor | None = None,
    ) -> list[Tensor]:
        """Return the queries after each block. The last have this frame's scores and lifetimes."""
        *earlier, last = super().decode_queries(features, previous, carried, filled)
        with torch.no_grad():
            queries = self.decoder.normalize_queries(last)
            score = self.predict_probabilities(features, queries).sum(-1, keepdim=True)
        fields = QueryFields.from_tensor(last)
        lifetime = torch.where(score >= MIN_EXPRESSED_SCORE, LOST_FRAME_COUNT, fields.lifetime - 1)
        return [*earlier, fields._replace(score=score, lifetime=lifetime).to_tensor()]

    def predict_class_logits(self, queries: Tensor) -> Tensor:
        """Return the logits [..., classes + 1] of normalized `queries` [..., C + 8]."""
        return self.classifier(QueryFields.from_tensor(queries).content)

    def compute_query_ids(self, queries: Tensor) -> Tensor:
        """Return each query's index, plus N for each restart, so that no id is used twice."""
        indices = super().compute_query_ids(queries)
        if self.config.propagate == "none":
            return indices
        generations = QueryFields.from_tensor(queries).generation[..., 0].long()
        return indices + (generations - 1) * queries.shape[1]
