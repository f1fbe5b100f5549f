"""The interface of the model families, and their shared decoding of a stream of frames."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from carq_cli.annotations import Category
from carq_cli.model.caroq.decoder import Decoder
from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.config import ModelConfig
from carq_cli.model.features import DecoderState, Features, WindowedMasks
from carq_cli.model.preprocessing import PIXEL_MEAN, PIXEL_STD

DEFAULT_INPUT_AREA = 854 * 480


def compute_input_size(
    height: int, width: int, short_side: int | None, multiple: int
) -> tuple[int, int]:
    """Return the input (height, width) for a frame of `height` × `width` pixels.

    The short side is scaled to `short_side`, or if that is None, the area to `DEFAULT_INPUT_AREA`.
    Each side is then rounded to a multiple of `multiple`.
    """
    scale = (
        short_side / min(height, width)
        if short_side
        else (DEFAULT_INPUT_AREA / (height * width)) ** 0.5
    )
    rows, columns = (max(1, round(side * scale / multiple)) for side in (height, width))
    return rows * multiple, columns * multiple


class Network(nn.Module, ABC):
    """A query-based segmentation network.

    `classes` are the categories that queries predict. The classifier's last logit is no-object.
    "Normalized" queries are the decoder's output after its final layer norm.
    """

    mean: Tensor
    std: Tensor
    trunk: nn.Module
    objectives: tuple[str, ...] = ("clips", "propagation")
    """The names of the training objectives that it supports."""
    decoder_class = Decoder
    cross_first = True
    """Whether cross-attention precedes self-attention in a decoder block."""
    size_multiple = 1
    """An input's height and width must be multiples of this."""
    appearance_maps = slice(None)
    """The maps in `Features.pixels` that distinguish objects of one class."""
    bfloat16_modules: tuple[str, ...] = ()
    """The names of the submodules that are accurate enough in bfloat16."""

    default_threshold = 0.8
    """The minimum score of an object, unless the user sets one. This is the paper's value."""
    stuff_classes: tuple[Category, ...] = ()
    """The categories that `predict_stuff` labels, in addition to any stuff in `classes`."""

    def __init__(self, config: ModelConfig, classes: Sequence[Category]) -> None:
        super().__init__()
        self.config = config
        self.classes = tuple(classes)
        self.decoder = self.decoder_class(config, self.cross_first)
        self.classifier = nn.Linear(config.dim, len(classes) + 1)
        self.propagator = Propagator(config.propagator) if config.propagator else None
        self.mask_embedding: nn.Module | None = None
        for name, values in ("mean", PIXEL_MEAN), ("std", PIXEL_STD):
            constant = torch.tensor(values, device="cpu")[:, None, None]
            self.register_buffer(name, constant, persistent=False)

    @abstractmethod
    def encode_images(self, images: Tensor) -> Features:
        """Return features with T = 1 for RGB `images` [B, 3, H, W], valued 0 to 255."""

    def encode_frozen_features(self, images: Tensor) -> Features:
        """Return the part of `encode_images` that training can cache. By default, all of it."""
        return self.encode_images(images)

    def complete_features(self, frozen: Features) -> Features:
        """Apply the rest of `encode_images` to `frozen`, from `encode_frozen_features`."""
        return frozen

    @abstractmethod
    def predict_boxes(self, features: Features, queries: Tensor) -> Tensor:
        """Return the boxes [B, N, 4] of normalized `queries` [B, N, C].

        They are left, top, right and bottom, as fractions of the newest frame of `features`.
        """

    @abstractmethod
    def predict_masks(self, features: Features, queries: Tensor, boxes: Tensor) -> WindowedMasks:
        """Return the masks of normalized `queries` [K, C], whose `boxes` are [K, 4].

        `features` holds one frame (B = T = 1).
        """

    def predict_masks_in_frames(
        self, requests: Sequence[tuple[Features, Tensor, Tensor]]
    ) -> list[WindowedMasks]:
        """Return `predict_masks` of each of `requests`, in a way that suits an accelerator."""
        return [self.predict_masks(*request) for request in requests]

    def predict_class_logits(self, queries: Tensor) -> Tensor:
        """Return the classifier's logits [..., classes + 1] of normalized `queries` [..., C]."""
        return self.classifier(queries)

    def compute_query_ids(self, queries: Tensor) -> Tensor:
        """Return the ids [B, N] of the objects of `queries` [B, N, C], which are their indices."""
        return torch.arange(queries.shape[1], device=queries.device).expand(len(queries), -1)

    def predict_probabilities(self, features: Features, queries: Tensor) -> Tensor:
        """Return the class probabilities [B, N, classes] of normalized `queries` [B, N, C]."""
        return self.predict_class_logits(queries).softmax(-1)[..., :-1]

    def get_size_penalized_classes(self) -> Tensor:
        """Return flags [classes]: whether `config.reliable_side` lowers small objects' scores."""
        return self.mean.new_full((len(self.classes),), self.config.reliable_side > 0).bool()

    def predict_stuff(self, features: Features) -> Tensor | None:
        """Return logits [stuff_classes + 1, h, w], or None if there is no stuff head.

        `features` holds one frame (B = T = 1).
        """
        return None

    def quantize_trunk(self) -> None:
        """Replace the trunk with an int8 version for CPUs, if this network has one."""

    def normalize_images(self, images: Tensor) -> Tensor:
        """Standardize RGB `images` [B, 3, H, W], valued 0 to 255, with ImageNet's statistics."""
        return (images - self.mean) / self.std

    def compute_input_size(
        self, height: int, width: int, size: int | None = None
    ) -> tuple[int, int]:
        """Return the (height, width) to which a frame of `height` × `width` pixels is resized.

        `size` is the short side in pixels, and defaults to `config.size`.
        """
        return compute_input_size(height, width, size or self.config.size, self.size_multiple)

    def decode_queries(
        self,
        features: Features,
        previous: Tensor | None = None,
        carried: Tensor | None = None,
        filled: Tensor | None = None,
    ) -> list[Tensor]:
        """Return the queries [B, N, C] after each block. `Decoder.forward` has the parameters."""
        return self.decoder(features, previous, carried, filled, self.mask_embedding)

    def create_initial_state(self, frame: Features) -> DecoderState:
        """Return the state before a video's first frame, shaped for the features `frame`."""
        like, bank_length = frame.levels[0], self.config.context - 1
        queries = self.decoder.learnt_queries.new_zeros(
            len(like), self.config.queries, self.decoder.query_dim
        )
        bank = frame._replace(pixels=()).map_tensors(
            lambda x: x.new_zeros(len(x), bank_length, *x.shape[2:])
        )
        return DecoderState(
            queries, queries[..., 0].bool(), bank, like.new_zeros(bank_length).bool()
        )

    def decode_frame(self, frame: Features, state: DecoderState) -> tuple[Tensor, DecoderState]:
        """Decode the features `frame` (T = 1), given the previous frame's `state`.

        Returns the normalized queries [B, N, C] and the next state.
        """
        context = Features.concatenate_all([state.bank, frame._replace(pixels=())], 1)
        output = self.decode_queries(context, state.queries, state.carried, state.filled)[-1]
        queries = self.decoder.normalize_queries(output)
        return queries, DecoderState(
            output,
            torch.full_like(state.carried, self.config.propagate == "all"),
            context.map_tensors(lambda x: x[:, 1:]),
            torch.cat([state.filled, state.filled.new_ones(1)])[1:],
        )
