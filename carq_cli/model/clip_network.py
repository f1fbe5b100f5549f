"""The base of the networks that the paper's objective trains."""

from torch import Tensor, nn

from carq_cli.model.features import Features, WindowedMasks
from carq_cli.model.network import Network
from carq_cli.ops.boxes import masks_to_boxes


class ClipNetwork(Network):
    """A network whose mask logits are the product of a query's embedding and `pixels[0]`."""

    mask_embedding: nn.Module
    supervises_initial_queries = True
    """Whether the learned queries have a loss, because their masks guide the first block."""

    @property
    def clip_length(self) -> int:
        """The number of frames whose masks one pass of the decoder predicts in training."""
        return self.config.context

    def predict_mask_logits(self, features: Features, queries: Tensor) -> Tensor:
        """Return mask logits [B, N, H/4, W/4] of normalized `queries` [B, N, C].

        They are predicted in the newest frame of `features`.
        """
        pixels = features.pixels[0][:, -1]
        return (self.mask_embedding(queries) @ pixels.flatten(2)).unflatten(2, pixels.shape[2:])

    def predict_boxes(self, features: Features, queries: Tensor) -> Tensor:
        """Return the normalized bounding boxes [B, N, 4] of the masks of `queries` [B, N, C]."""
        return masks_to_boxes(self.predict_mask_logits(features, queries) > 0)

    def predict_masks(self, features: Features, queries: Tensor, boxes: Tensor) -> WindowedMasks:
        """Return full-frame mask logits [K, H/4, W/4] of `queries` [K, C]. `boxes` is unused."""
        windows = queries.new_tensor([0, 0, 1, 1]).expand(len(queries), -1)
        return WindowedMasks(windows, self.predict_mask_logits(features, queries[None])[0])
