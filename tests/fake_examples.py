"""Fakes of DINOv2 and SAM for a search by example, and scenes of rectangles that they understand.

Red and green tell the kind of object. As in `fake_engine`, blue tells one object from another.
"""

import numpy as np
import torch
from fake_engine import FakeEngine
from PIL import Image
from torch.nn import functional as F

from carq_cli.model.dinov2 import PATCH_SIZE
from carq_cli.propagation.predictor import MaskPrediction

KINDS = {"ant": (230, 20), "bee": (20, 230), "rust": (230, 110)}
"""Red and green. Rust resembles an ant."""
SIDE = 20


def render_objects(objects, size=(96, 160), side=SIDE):
    """Return an image of squares, each given as its kind, its number from 1, its left and top."""
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[:, :, :2] = 20 + np.arange(size[1])[:, None] // 8 % 2 * 10
    for kind, number, left, top in objects:
        pixels[top : top + side, left : left + side] = (*KINDS[kind], number)
    return pixels


def write_frames(directory, scenes):
    """Write each list of objects in `scenes` as a PNG in `directory`, and return `directory`."""
    directory.mkdir()
    for index, objects in enumerate(scenes):
        Image.fromarray(render_objects(objects)).save(directory / f"{index:03}.png")
    return directory


class FakeDinov2:
    """A patch's feature is the fraction of its pixels of each kind, of background and of fill."""

    def encode_images(self, images):
        colors = torch.tensor([*KINDS.values(), (25, 25), (118, 118)])
        labels = (images[..., None, :2] - colors).abs().sum(-1).argmin(-1)
        vectors = torch.eye(len(colors))
        vectors[2] = 0.9 * vectors[0] + 0.44 * vectors[2]
        patches = F.avg_pool2d(vectors[labels].permute(0, 3, 1, 2), PATCH_SIZE).permute(0, 2, 3, 1)
        return patches.mean((1, 2)), patches


class FakeSearchEngine(FakeEngine):
    def __init__(self, *arguments):
        super().__init__()

    def predict_candidates(self, decoded_frame, query):
        """Return four masks of the object at the mean of the query's points."""
        blue, region = decoded_frame.pixels[..., 2], query.region
        x, y = np.mean([point[:2] for point in query.points], 0).astype(int)
        crop = blue[region.top : region.bottom, region.left : region.right]
        logits = np.where((crop == blue[y, x]) & (crop > 0), 9, -9).astype(np.float32)
        return [MaskPrediction(region, np.array(blue.shape[::-1]), logits, 0.9, 1, None, None)] * 4
