"""Make clip.mp4: a camera that pans along three photographs from scikit-image.

Eileen Collins is by NASA (public domain), the coffee by Rachel Michetti and the cat by
Stefan van der Walt (both CC0).

pip install scikit-image && python examples/make_clip.py
"""

from pathlib import Path

import av
import cv2
import numpy as np
from skimage import data

WIDTH, HEIGHT, FRAME_COUNT = 640, 360, 36

photographs = [data.coffee()[:, 60:520], data.astronaut(), data.chelsea()]
strip = np.hstack(
    [
        cv2.resize(p, (p.shape[1] * HEIGHT // len(p), HEIGHT), interpolation=cv2.INTER_AREA)
        for p in photographs
    ]
)
with av.open(Path(__file__).with_name("clip.mp4"), "w") as container:
    stream = container.add_stream("libx264", 12, {"crf": "23"})
    codec = stream.codec_context
    codec.width, codec.height, codec.pix_fmt = WIDTH, HEIGHT, "yuv420p"
    for left in np.linspace(0, strip.shape[1] - WIDTH, FRAME_COUNT).astype(int):
        pixels = np.ascontiguousarray(strip[:, left : left + WIDTH])
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
    container.mux(stream.encode())
