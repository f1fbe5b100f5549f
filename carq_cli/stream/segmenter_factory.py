"""Creates the segmenter that the settings select."""

from typing import Any

import torch

from carq_cli.checkpoints.detectors import is_detector
from carq_cli.checkpoints.load import load_network
from carq_cli.model.network import Network
from carq_cli.segmenters import Segmenter
from carq_cli.segmenters.examples.collection import ExampleSet, collect_examples
from carq_cli.segmenters.queries import QuerySegmenter
from carq_cli.settings import Settings


def create_segmenter(
    settings: Settings,
    device: torch.device,
    network: Network | None,
    threads: int,
    example_set: ExampleSet | None = None,
) -> Segmenter[Any]:
    """Create the segmenter for `settings` on `device`, with `threads` CPU threads.

    `network`, if given, replaces `settings.model`, and `example_set` holds the examples of
    `settings` if they are already collected. Each segmenter is imported only when selected, because
    start-up is a large part of a short video's time.
    """
    if settings.has_prompts:
        from carq_cli.segmenters.memory.segmenter import PromptSegmenter

        return PromptSegmenter(settings, device, threads)
    if settings.has_examples:
        from carq_cli.propagation.engine import PropagationEngine
        from carq_cli.segmenters.examples.segmenter import ExampleSegmenter

        example_set = example_set or collect_examples(settings)
        engine = PropagationEngine(device, settings.precision, threads)
        return ExampleSegmenter(settings, example_set, engine, threads)
    if network is None and is_detector(settings.model):
        from carq_cli.propagation.engine import PropagationEngine
        from carq_cli.segmenters.detected.hub import HubDetector
        from carq_cli.segmenters.detected.segmenter import DetectorSegmenter

        detector = HubDetector(settings, device, threads)
        return DetectorSegmenter(
            settings, detector, PropagationEngine(device, settings.precision, threads)
        )
    network = load_network(settings.model) if network is None else network
    if settings.refine:
        from carq_cli.segmenters.refined.segmenter import RefinedSegmenter

        return RefinedSegmenter(settings, network, device, threads)
    return QuerySegmenter(settings, network, device, threads)
