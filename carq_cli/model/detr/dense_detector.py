"""A small FCOS-style detector for fine-tuned classes that DETR does not detect."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.model import heads
from carq_cli.model.deformable import compute_cell_centers

MAX_PROPOSALS = 100
HIDDEN_CHANNELS = 64
# The distance from a cell to a box's edge when the predicted log scale is zero.
BASE_EDGE_DISTANCE_CELLS = 4


class DenseDetector(nn.Module):
    """Predicts an objectness logit and a box at each cell. Attribute names are tensor keys."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        _, _, c3, c4, encoded = heads.PYRAMID_CHANNELS
        self.coarse = nn.Sequential(nn.Dropout2d(0.3), nn.Conv2d(encoded, HIDDEN_CHANNELS, 1))
        self.middle = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(c4, HIDDEN_CHANNELS, 1))
        self.mix = nn.ModuleList(
            nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, 1, d, d) for d in (1, 3)
        )
        self.fine = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(c3, HIDDEN_CHANNELS, 1))
        self.refine = nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS // 2, 3, padding=1)
        self.predict = nn.Conv2d(HIDDEN_CHANNELS // 2, 5, 1)
        # Its proposals have no decoder queries, so they all use this one.
        self.query = nn.Buffer(torch.zeros(dim))

    def forward(self, pixels: Sequence[Tensor]) -> Tensor:
        """Return a logit and a box [B, 5, h, w] per cell of C3, from maps `pixels` [B, c, h, w]."""
        c3, c4, encoded = (x.contiguous(memory_format=torch.channels_last) for x in pixels[2:5])
        x = heads.upsample_like(self.coarse(encoded), c4) + self.middle(c4)
        for layer in self.mix:
            x = x + layer(x.relu())
        x = self.refine((heads.upsample_like(x, c3) + self.fine(c3)).relu())
        logits, distances = self.predict(x.relu()).float().split([1, 4], 1)
        height, width = c3.shape[2:]
        cells = compute_cell_centers([(height, width)], c3).T.view(2, height, width).repeat(2, 1, 1)
        steps = torch.tensor([-1 / width, -1 / height, 1 / width, 1 / height], device=c3.device)
        distances = BASE_EDGE_DISTANCE_CELLS * distances.clamp(max=4).exp()
        return torch.cat([logits, cells + distances * steps[:, None, None]], 1)


def select_proposals(predictions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits [B, M] and boxes [B, M, 4] at the highest local maxima of `predictions`.

    `predictions` [B, 5, h, w] is the output of a `DenseDetector`.
    """
    logits = predictions[:, :1]
    logits = logits.where(logits == F.max_pool2d(logits, 3, 1, 1), logits - 100)
    logits, cells = logits.flatten(1).topk(min(MAX_PROPOSALS, logits[0].numel()))
    return logits, predictions[:, 1:].flatten(2).mT.gather(1, cells[..., None].expand(-1, -1, 4))
