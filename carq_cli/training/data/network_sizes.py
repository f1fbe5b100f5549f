"""Choosing a new network's input size and query count from its training labels."""

import numpy as np

from carq_cli.training.data.sampling import Corpus

MAX_MEASURED_FRAMES = 16
OBJECT_SIDE = 18
"""The square root of a small object's area, in input pixels."""
SMALL_OBJECT_QUANTILE = 0.25
MIN_SIZE, MAX_SIZE = 160, 896
MIN_QUERY_COUNT = 16


def choose_network_sizes(corpus: Corpus) -> dict[str, int]:
    """Return the `size` and `queries` of a `ModelConfig` that suit the objects in `corpus`.

    The input is as small as its small objects allow, and there are two queries for each object of
    the most crowded frame. Up to `MAX_MEASURED_FRAMES` evenly spaced frames are measured.
    """
    frames = [(v, t) for v, count in enumerate(corpus.frame_counts) for t in range(count)]
    sizes, query_count = [], MIN_QUERY_COUNT
    for video_index, frame_index in frames[:: -(-len(frames) // MAX_MEASURED_FRAMES)]:
        [id_map] = corpus.read_clip(video_index, [frame_index]).id_maps
        _, areas = np.unique(id_map[id_map > 0], return_counts=True)
        sizes += (OBJECT_SIDE * min(id_map.shape) / np.sqrt(areas)).tolist()
        query_count = max(query_count, 2 * len(areas))
    size = np.quantile(sizes or [MAX_SIZE], 1 - SMALL_OBJECT_QUANTILE)
    return {"size": round(float(np.clip(size, MIN_SIZE, MAX_SIZE))), "queries": query_count}
