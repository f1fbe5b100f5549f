"""Clips of colored rectangles, and a tiny network with hand-set weights that finds them.

Red is a person (score 0.99), green a car (0.95), blue a dog (0.85), and the rest is wall (stuff).
"""

from dataclasses import dataclass

import av
import cv2
import numpy as np

from carq_cli.annotations import Category
from carq_cli.media.source import DecodedFrame

PERSON, CAR, DOG = (230, 20, 20), (20, 230, 20), (20, 20, 230)
CATEGORIES = (
    Category(1, "person"),
    Category(3, "car"),
    Category(18, "dog"),
    Category(199, "wall", isthing=False),
)
HEIGHT, WIDTH = 96, 160


def render_scene(objects, pan=0, seed=0):
    """Render (color, left, top, width, height) `objects` on a wall shifted by `pan` pixels."""
    noise = np.random.default_rng(seed).integers(60, 200, (HEIGHT // 8, 100), np.uint8)
    wall = cv2.resize(noise, None, fx=8, fy=8, interpolation=cv2.INTER_CUBIC)
    pixels = np.repeat(np.roll(wall, -pan, 1)[:, :WIDTH, None], 3, 2)
    for color, left, top, width, height in objects:
        pixels[top : top + height, max(left, 0) : max(left + width, 0)] = color
    return pixels


def generate_moving_frames(length=12):
    """Yield `length` RGB frames with a moving person, a moving car and a stationary dog."""
    for t in range(length):
        x = abs(2 * t % 160 - 80)
        yield render_scene(
            [(PERSON, 90 - x, 8, 16, 32), (CAR, 10 + x, 60, 40, 24), (DOG, 132, 20, 20, 20)]
        )


def write_clip(path, frames=None, rate=10):
    """Encode RGB `frames` as H.264 at `rate` frames per second, and return `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, {"crf": "10", "preset": "ultrafast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = WIDTH, HEIGHT, "yuv420p"
        for pixels in generate_moving_frames() if frames is None else frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


@dataclass
class InMemorySource:
    """A `FrameSource` over the RGB arrays `frames`, at `rate` frames per second."""

    frames: list
    rate: float | None = None
    name = "clip"
    path = incomplete = None
    seekable = True

    def __post_init__(self):
        self.height, self.width = self.frames[0].shape[:2]

    def pictures(self, start=0, end=None, stride=1, after=-1):
        indices = range(0, len(self.frames), stride)
        return (
            DecodedFrame(i, self.frames[i], self.rate and i / self.rate)
            for i in indices
            if i > after
        )


def collect_annotations(annotator, source, *arguments, **options):
    """Return the tracks by id and the list of frames that `annotator.annotate` gives."""
    with annotator.annotate(source, *arguments, **options) as video:
        return video.tracks, list(video.frames)


# A decoder with no memory, like the default model's, which lets carq skip frames.
STATELESS_CONFIG = {"context": 1, "propagate": "none"}


def build_toy_network(**changes):
    """Build the network that detects the rectangles. `changes` override `ModelConfig` fields."""
    import torch

    from carq_cli.checkpoints.store import build_network
    from carq_cli.model.config import ModelConfig

    encoder = {"backbone": "plain", "depths": [1] * 4, "width": 8, "layers": 0, "groups": 1}
    sizes = {"queries": 4, "dim": 8, "heads": 1, "ffn": 8, "blocks": 2, "grid": (3, 5)}
    settings = {"categories": CATEGORIES, "identity": "tracks", "size": HEIGHT} | changes
    network = build_network(ModelConfig(encoder=encoder, **sizes, **settings))
    network.requires_grad_(False).eval()
    for name, parameter in network.named_parameters():
        parameter.fill_(parameter.ndim == 1 and name.endswith("weight"))

    # Channels 0 to 2 are redness, greenness and blueness.
    eye = torch.eye(8)
    network.trunk.stages[0][0].weight[:3] = ((1.5 * eye[:3, :3] - 0.5) / 16)[..., None, None]
    network.trunk.stages[0][1].bias[:3] = -1
    pixels = network.pixel_decoder
    # Group norm is almost linear next to two huge constant channels.
    pixels.lateral[0].weight[:3, :3, 0, 0] = eye[:3, :3]
    pixels.lateral[1].weight[:3] = 0.2
    pixels.lateral[1].bias[6:] = torch.tensor([100, -100])
    pixels.output[0].weight[:, :, 1, 1] = eye
    pixels.output[1].weight[:3] = 50
    pixels.mask_features.weight[:3, :3, 0, 0] = 40 * eye[:3, :3]
    pixels.mask_features.weight[3, :3] = -40
    pixels.mask_features.bias[:4] = torch.tensor([-20, -20, -20, 20])

    # The blocks do nothing, so query i stays the unit that picks channel i and class i.
    network.decoder.learnt_queries[:] = eye[:4] - eye[4:]
    for layer in network.mask_embedding[::2]:
        layer.weight[:] = eye
    network.classifier.bias[:4] = -20
    for label, score in enumerate([0.99, 0.95, 0.85, 0.99]):
        network.classifier.weight[label, label] = (20 + torch.tensor(score).logit()) / 2
    return network
