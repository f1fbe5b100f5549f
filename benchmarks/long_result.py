"""A generated result of any length. An hour has 108,000 frames, 5,000 tracks and 82 MB of masks."""

import numpy as np

from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.labels.builders import LazyFrames
from carq_cli.mask import Mask

WIDTH, HEIGHT, TRACK_LENGTH, POSE_COUNT = 854, 480, 150, 50
FRAMES_PER_TRACK = 21.6


def generate_video(length: int) -> Video:
    """Return `length` frames with about seven ovals in each, each visible for five seconds."""
    y, x = np.mgrid[-1:1:90j, -1:1:53j]
    oval = np.hypot(x, y) < 1
    masks = [
        [
            Mask.from_crop(oval, 100 * column + pose, 7 * pose, HEIGHT, WIDTH)
            for pose in range(POSE_COUNT)
        ]
        for column in range(8)
    ]
    track_count = round(length / FRAMES_PER_TRACK)

    def load_frame(index: int) -> Frame:
        last = int(index / FRAMES_PER_TRACK)
        candidates = range(max(last - len(masks), 0), min(last + 1, track_count))
        ids = [n + 1 for n in candidates if index - n * FRAMES_PER_TRACK < TRACK_LENGTH]
        frame_masks = {id: masks[id % 8][(index + id) % POSE_COUNT] for id in ids}
        return Frame(
            index, frame_masks, index / 30, scores=dict.fromkeys(ids, 1 - index % 97 / 251)
        )

    tracks = {id: Track(id, 1, 0.9) for id in range(1, track_count + 1)}
    return Video(
        "hour", WIDTH, HEIGHT, [Category(1, "person")], tracks, LazyFrames(length, load_frame)
    )
