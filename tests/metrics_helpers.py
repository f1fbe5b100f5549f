"""Builders of small videos for the tests of the metrics, from text or from a seed."""

import numpy as np
import trackeval

from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.mask import Mask

CATEGORIES = [Category(1, "car"), Category(2, "person"), Category(3, "road", False)]


def build_video(labels, tracks, name="clip", categories=CATEGORIES):
    """Build a video from `labels`, [T, H, W] track ids with 0 for void."""
    frames = [
        Frame(index, {int(id): Mask.from_array(ids == id) for id in np.unique(ids) if id})
        for index, ids in enumerate(labels)
    ]
    height, width = labels[0].shape
    seen = {id for frame in frames for id in frame.masks}
    return Video(name, width, height, categories, {t.id: t for t in tracks if t.id in seen}, frames)


def parse_video(frames, *tracks):
    """Build a video from `frames`, each one row of pixels: a digit is a track id, a dot void."""
    labels = np.array([[[int(pixel) for pixel in row.replace(".", "0")]] for row in frames])
    return build_video(labels, tracks)


def generate_video_pair(seed, frame_count=8, object_count=6, size=48, has_crowd=False, name="clip"):
    """Return moving rectangles, and a prediction with offsets, missed frames and id switches."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((2, frame_count, size, size), int)
    true_tracks, predicted_tracks = [], []
    for id in range(1, object_count + 1):
        category = int(rng.integers(1, 3))
        true_tracks.append(Track(id, category, iscrowd=has_crowd and id == 1))
        for predicted_id in (id, id + object_count):
            predicted_class = category if rng.random() < 0.85 else 3 - category
            predicted_tracks.append(Track(predicted_id, predicted_class, round(rng.random(), 1)))
        corner, extent = rng.integers(0, size * 3 // 4, 2), rng.integers(4, size // 2, 2)
        switch_frame, max_offset = (
            rng.integers(frame_count // 2, 2 * frame_count),
            rng.integers(0, 3),
        )
        for t in range(frame_count):
            corner += rng.integers(-2, 3, 2)
            for side, label in enumerate([id, id + object_count * (t >= switch_frame)]):
                top, left = (corner + side * rng.integers(-max_offset, max_offset + 1, 2)).clip(0)
                if rng.random() < 0.9:
                    labels[side, t, top : top + extent[0], left : left + extent[1]] = label
    return build_video(labels[0], true_tracks, name), build_video(labels[1], predicted_tracks, name)


def score_with_trackeval(reader, category):
    """Return TrackEval's tracking scores for the class `category` of its dataset `reader`."""
    metrics = [trackeval.metrics.HOTA(), trackeval.metrics.CLEAR(), trackeval.metrics.Identity()]
    raw = [reader.get_raw_seq_data("predicted", sequence) for sequence in reader.seq_list]
    videos = [reader.get_preprocessed_seq_data(data, category) for data in raw]
    pooled = {}
    for metric in metrics:
        pooled |= metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, videos))))
    scores = {
        key: 100 * np.mean(pooled[key])
        for key in ("HOTA", "DetA", "AssA", "IDF1", "sMOTA", "MOTA", "MOTP")
    }
    return scores | {"IDS": pooled["IDSW"]}
