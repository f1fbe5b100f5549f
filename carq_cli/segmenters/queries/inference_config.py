"""The inference parameters that follow from the settings and a network."""

import torch

from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.network import Network
from carq_cli.ops.mask_fusion import WeightedMask
from carq_cli.segmenters.classes import select_categories
from carq_cli.segmenters.queries.detect import QueryDetector
from carq_cli.segmenters.queries.encoder import has_stateless_decoder
from carq_cli.segmenters.queries.keyframes import (
    DEFAULT_SCHEDULER,
    EVERY_FRAME_SCHEDULER,
    FAST_SCHEDULER,
)
from carq_cli.settings import Settings
from carq_cli.tracking.config import TrackerConfig
from carq_cli.tracking.detections import Detection
from carq_cli.tracking.tracker import IndexTracker, Tracker
from carq_cli.tracking.tracks import Tracklet

MIN_BENCHMARK_SCORE = 0.01
"""The VIS benchmarks accept tracks of any score, but lower ones are not worth a mask."""
MAX_BENCHMARK_TRACKS = 10
AREA_WEIGHT_EXPONENT = 0.15
"""A mask's weight falls with this power of its box's area, since a tie lies inside its wearer."""
MIN_KEPT_FRACTIONS = {"query": 0.8, "tracks": 0.4}
"""The fraction of a mask that must survive fusion, by identity mode. The first is the paper's."""


class InferenceConfig:
    """The classes, thresholds, keyframe scheduler, detector and tracker for one run."""

    def __init__(self, settings: Settings, network: Network, propagator: Propagator) -> None:
        config = network.config
        self.network = network
        self.categories = select_categories(settings, config.categories)
        self.stuff_categories = [category for category in self.categories if not category.isthing]
        is_class_selected = [category in self.categories for category in network.classes]

        self.uses_query_ids = config.identity == "query"
        self.allows_overlap = self.uses_query_ids and settings.benchmark and not settings.fast
        default_threshold = (
            MIN_BENCHMARK_SCORE if self.allows_overlap else network.default_threshold
        )
        self.threshold = default_threshold if settings.threshold is None else settings.threshold
        # A stateful decoder needs every frame, and on a GPU detection is faster than interpolation.
        needs_every_frame = (
            settings.precision == "fp32"
            or self.uses_query_ids
            or not has_stateless_decoder(network)
            or not network.mean.is_cpu
        )
        self.scheduler = (
            FAST_SCHEDULER
            if settings.fast
            else EVERY_FRAME_SCHEDULER
            if needs_every_frame
            else DEFAULT_SCHEDULER
        )
        self.traces_back = settings.fast
        # On a GPU, each object's optical flow would take longer than the network. Other families'
        # masks span the whole frame, and are too coarse to warp.
        self.smooths_masks = config.family == "detr" and not needs_every_frame
        # Stuff has detail of any size, and fine-tuned classes were trained at the full size.
        self.scales_input = config.reliable_side > 0 and not (
            needs_every_frame or settings.size or self.stuff_categories or config.lessons
        )
        self.min_kept_fraction = MIN_KEPT_FRACTIONS[config.identity]
        self.tracker: Tracker | IndexTracker
        if self.uses_query_ids:
            self.tracker, min_score = IndexTracker(MAX_BENCHMARK_TRACKS), self.threshold
        else:
            self.tracker = Tracker(propagator, self.threshold)
            min_score = min(self.threshold, TrackerConfig.min_continue_score)
        self.detector = QueryDetector(
            network, torch.tensor(is_class_selected, device=network.mean.device), min_score
        )

    def build_weighted_mask(self, detection: Detection, track: Tracklet) -> WeightedMask:
        """Return the mask of `detection` under the id of `track`, with its weight for fusion."""
        weight = detection.score
        if not self.uses_query_ids:
            width, height = detection.box[2:] - detection.box[:2]
            weight *= float(width * height + 1e-5) ** -AREA_WEIGHT_EXPONENT
            weight /= 1 if track.peak >= self.threshold else 2
        return WeightedMask(track.id, detection.patch, weight, detection.score)
