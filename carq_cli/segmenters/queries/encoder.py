"""The stateless part of inference, which runs on other threads, ahead of the runner."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from itertools import batched, chain, islice, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from carq_cli.concurrency import map_ahead, prefetch_items
from carq_cli.model.features import Features
from carq_cli.model.network import Network
from carq_cli.model.preprocessing import resize_image, stack_images
from carq_cli.ops.shot_boundaries import compute_flow_unless_cut
from carq_cli.segmenters.queries.detect import DetectorOutput, QueryDetector
from carq_cli.segmenters.queries.keyframes import ThumbnailedFrame
from carq_cli.segmenters.queries.zoom_window import ZoomDetector, ZoomResult

# Two frames on half the cores each are faster than one after the other on all cores. On a GPU, one
# thread launches kernels while the other waits for results.
WORKER_COUNT = 2
GPU_BATCH_SIZE = 8
MAX_FLOW_THREAD_COUNT = 4


class PreparedGroup(NamedTuple):
    """Consecutive frames that end in a keyframe, ready for the network."""

    frames: list[ThumbnailedFrame]
    flow: np.ndarray | None
    """From the keyframe back to the previous one. None at the start of a shot."""
    image: np.ndarray
    """The keyframe at the full input size, RGB [H, W, 3]."""
    scale: float = 1.0
    """The factor by which `image` is resized for the network."""


class EncodedGroup(NamedTuple):
    """A prepared `group`, with the features of its keyframe."""

    group: PreparedGroup
    features: Features
    detector_output: DetectorOutput | None
    """None if the runner must decode the queries."""
    zoom_result: ZoomResult | None = None
    """The zoom pass, if it ran in a batch."""


def has_stateless_decoder(network: Network) -> bool:
    """Return whether `network` can detect in a frame before earlier frames are finished."""
    return network.config.context == 1 and network.config.propagate == "none"


class KeyframeEncoder:
    """Encodes keyframes, and runs `detector` if it can. `size` is the full height and width."""

    def __init__(
        self,
        network: Network,
        size: tuple[int, int],
        use_float16: bool,
        detector: QueryDetector | None = None,
    ) -> None:
        self.network, self.size, self.use_float16 = network, size, use_float16
        self.device = network.mean.device
        self.batch_size = GPU_BATCH_SIZE if self.device.type == "cuda" else 1
        self.detector = detector if has_stateless_decoder(network) else None
        self.zoom_detector = ZoomDetector(detector, size, self.encode_images) if detector else None
        self._cpu_pool: Executor | None = None

    def prepare_groups(
        self,
        groups: Iterable[list[ThumbnailedFrame]],
        previous_thumbnail: np.ndarray | None,
        thread_count: int = 0,
    ) -> Generator[PreparedGroup, None, None]:
        """Resize the keyframe of each of `groups`, and compute its flow to the previous keyframe.

        `previous_thumbnail` is that of the keyframe before them, or None. With a `thread_count`,
        that many groups are prepared at once, ahead of the consumer.
        """
        pairs = _pair_with_previous_thumbnail(groups, previous_thumbnail)
        if thread_count:
            yield from map_ahead(self._prepare_group, pairs, thread_count)
        else:
            yield from map(self._prepare_group, pairs)

    def _prepare_group(
        self, pair: tuple[list[ThumbnailedFrame], np.ndarray | None]
    ) -> PreparedGroup:
        """Prepare the frames in `pair`, which also holds the previous keyframe's thumbnail."""
        frames, previous = pair
        flow = None if previous is None else compute_flow_unless_cut(previous, frames[-1].thumbnail)
        return PreparedGroup(frames, flow, resize_image(frames[-1].decoded_frame.pixels, self.size))

    def encode_in_order(self, groups: Iterable[PreparedGroup]) -> Iterator[EncodedGroup]:
        """Encode `groups` one at a time on this thread, without reading ahead."""
        return chain.from_iterable(self([group]) for group in groups)

    def encode_ahead(
        self,
        groups: Iterator[PreparedGroup],
        set_scale: Callable[[PreparedGroup], PreparedGroup] = lambda group: group,
        pool: Executor | None = None,
    ) -> Generator[EncodedGroup, None, None]:
        """Encode `groups` a few batches ahead, and yield them in order.

        One thread iterates over `groups`, which decodes them. `set_scale` is applied to each on the
        consumer's thread. `WORKER_COUNT` threads, of `pool` if it is given, run the network.
        """
        batches = iter(lambda: list(islice(groups, self.batch_size)), [])
        self._cpu_pool = pool if self.device.type == "cpu" else None
        with closing(prefetch_items(batches)) as prefetched:
            scaled = ([set_scale(group) for group in batch] for batch in prefetched)
            with closing(map_ahead(self._encode_padded, scaled, WORKER_COUNT, pool)) as encoded:
                yield from chain.from_iterable(encoded)

    def call_on_network_thread[T](self, function: Callable[[], T]) -> T:
        """Return `function()`, which runs the network, from the pool of `encode_ahead` on a CPU.

        Each further thread that ran the network would keep its own activations and kernels.
        """
        function = torch.inference_mode()(function)
        return self._cpu_pool.submit(function).result() if self._cpu_pool else function()

    def encode_images(self, images: Tensor) -> Features:
        """Return float32 features of the RGB `images` [B, 3, H, W]."""
        with torch.autocast(self.device.type, torch.float16, self.use_float16):
            return self.network.encode_images(images.to(self.device)).map_tensors(Tensor.float)

    def _encode_padded(self, groups: Sequence[PreparedGroup]) -> list[EncodedGroup]:
        """Encode `groups` in batches of exactly `batch_size`, which is halved if memory runs out.

        cuDNN plans each new shape anew, and rounds differently for it.
        """
        batch_size = self.batch_size
        try:
            return [x for batch in batched(groups, batch_size) for x in self(batch, batch_size)]
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
        # Retry outside the handler, whose traceback keeps the memory allocated.
        self.batch_size = min(self.batch_size, batch_size // 2)
        return self._encode_padded(groups)

    @torch.inference_mode()
    def __call__(self, groups: Sequence[PreparedGroup], batch_size: int = 1) -> list[EncodedGroup]:
        """Encode the keyframes of `groups`, which have one scale, as a batch of `batch_size`."""
        features = self.encode_images(stack_images(map(self._scale_image, groups), batch_size))
        frames = features.split_batch()[: len(groups)]
        outputs = self.detector.detect_batch(features, None, len(groups)) if self.detector else []
        encoded = [EncodedGroup(*x) for x in zip_longest(groups, frames, outputs)]
        if batch_size == 1 or not (outputs and self.zoom_detector):
            return encoded
        # A GPU runs a whole batch of zoom passes in less time than it takes to reuse an old one.
        pixels = [group.frames[-1].decoded_frame.pixels for group in groups]
        results = self.zoom_detector.detect_batch(pixels, frames, outputs, batch_size)
        return [x._replace(zoom_result=y) for x, y in zip(encoded, results, strict=True)]

    def _scale_image(self, group: PreparedGroup) -> np.ndarray:
        """Return the keyframe of `group` at its `scale` of the input size."""
        if group.scale == 1:
            return group.image
        size = self.network.compute_input_size(*self.size, round(group.scale * min(self.size)))
        return resize_image(group.image, size)


def _pair_with_previous_thumbnail(
    groups: Iterable[list[ThumbnailedFrame]], thumbnail: np.ndarray | None
) -> Iterator[tuple[list[ThumbnailedFrame], np.ndarray | None]]:
    """Yield each of `groups` with the previous keyframe's thumbnail, which is first `thumbnail`."""
    for group in groups:
        yield group, thumbnail
        thumbnail = group[-1].thumbnail
